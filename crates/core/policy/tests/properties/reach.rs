//! What a person is told of who can read their data. Telling them too little hides a reader.

use ppce_policy::*;

use crate::clinic::*;
use crate::model::{Model, set};

const PERSON: UserId = UserId(1);

/// What a change opens of the person's data to somebody else's trainer: the number of categories,
/// and whether an emergency would open more.
fn opened(start: fn(&mut Model), change: fn(&mut Model)) -> (usize, bool) {
    let mut before = clinic();
    start(&mut before);
    let mut after = before.clone();
    change(&mut after);
    let about = set(&["training"]);
    let allow = Allow::Rules(rules(&["role:staff"]));
    let page =
        App { about, allow, label: before.policy.label("internal").unwrap(), ..App::default() };
    let apps = [("page", &page)];
    let [old, new] = [&before, &after]
        .map(|model| model.evaluator().reach(&model.users[TRAINER], PERSON, &apps));
    (after.evaluator().gained(&old, &new).len(), new.opens_more_than(&old))
}

fn give(model: &mut Model, role: &str) {
    model.users[TRAINER].roles.insert(role.into());
}

fn lower(model: &mut Model) {
    model.users[TRAINER].level = None;
}

fn raise(model: &mut Model) {
    model.users[TRAINER].level = Some("internal".into());
}

#[test]
fn each_way_to_come_nearer_to_a_persons_data_is_a_gain() {
    assert_eq!(opened(|_| (), |_| ()), (0, false));
    assert_eq!(opened(|model| give(model, "medic"), |_| ()), (0, false));
    assert_eq!(opened(lower, |model| give(model, "medic")), (1, false));
    assert_eq!(
        opened(|model| _ = model.emergencies.insert((2, 1)), |model| give(model, "medic")),
        (1, false)
    );
    assert_eq!(opened(|model| give(model, "medic"), |model| give(model, "staff")), (1, true));
    let low_medic = |model: &mut Model| {
        give(model, "medic");
        lower(model);
    };
    assert_eq!(opened(low_medic, raise), (1, true));
}

#[test]
fn so_is_what_an_emergency_would_open() {
    assert_eq!(opened(lower, raise), (0, true));
    assert_eq!(opened(|_| (), |model| give(model, "staff")), (0, true));
    assert_eq!(opened(lower, |model| give(model, "staff")), (0, false));
    assert_eq!(
        opened(|model| model.users[TRAINER].roles.clear(), |model| give(model, "trainer")),
        (0, true)
    );
    assert_eq!(
        opened(|model| model.users[TRAINER].roles.clear(), |model| give(model, "staff")),
        (0, false)
    );
}

#[test]
fn an_app_shows_a_persons_data_by_a_record_a_path_or_a_service() {
    let mut model = clinic();
    let plain = App { purpose: Some("care".into()), ..App::default() };
    let shows = |app: &App, user: usize| {
        model.evaluator().shows(app, &model.users[user], "training", PERSON)
    };
    assert!(!shows(&plain, MEDIC));
    for app in [
        App { reads: set(&["sessions"]), ..plain.clone() },
        App { about: set(&["training"]), ..plain.clone() },
        App { uses: set(&["db"]), ..plain.clone() },
    ] {
        assert!(shows(&app, MEDIC) && !shows(&app, TRAINER));
    }
    assert_eq!(model.evaluator().purposes("training", PERSON), Some(vec!["care"]));
    model.consents.insert(PERSON.0);
    assert_eq!(model.evaluator().purposes("training", PERSON), Some(vec!["care", "research"]));
}

#[test]
fn a_table_is_reached_and_shown_as_a_collection_is_but_has_no_records() {
    let mut model = clinic();
    let table = model.policy.collections["sessions"].clone();
    let other = Collection { categories: set(&[]), ..table.clone() };
    model.policy.tables = [("db.note".into(), table), ("shop.item".into(), other)].into();
    let app = |database: &str| App {
        purpose: Some("care".into()),
        databases: set(&[database]),
        ..App::default()
    };
    let shows = |model: &Model, database: &str| {
        model.evaluator().shows(&app(database), &model.users[MEDIC], "training", PERSON)
    };
    assert!(shows(&model, "db") && !shows(&model, "shop"));
    let reach = model.evaluator().reach(&model.users[MEDIC], PERSON, &[]);
    assert_eq!(Vec::from_iter(reach.collections), ["db.note", "sessions"]);
    assert_eq!(model.evaluator().own_records(&model.users[PLAYER]).len(), 1);
    model.users[MEDIC].level = None;
    assert!(!shows(&model, "db"));
}
