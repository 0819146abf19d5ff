//! Single decisions, in a small clinic.

use ppce_labels::*;

use crate::model::{Model, set};

const PLAYER: usize = 0;
const TRAINER: usize = 2;
const MEDIC: usize = 3;

fn rules(rules: &[&str]) -> Vec<Rule> {
    rules.iter().map(|rule| Rule::parse(rule).unwrap()).collect()
}

fn clinic() -> Model {
    let mut policy = Policy {
        levels: vec!["public".into(), "internal".into(), "secret".into()],
        compartments: [("board".into(), rules(&["user:u3"]))].into(),
        emergency: rules(&["role:trainer"]),
        ..Policy::default()
    };
    let purposes = [("care".into(), Basis::Always), ("research".into(), Basis::Consent)];
    let read = rules(&["self", "relation:trainer", "role:medic"]);
    policy.categories.insert("training".into(), Category { read, purposes: Some(purposes.into()) });
    let sessions = Collection {
        label: policy.label("internal").unwrap(),
        categories: set(&["training"]),
        write: rules(&["self", "role:medic"]),
    };
    policy.collections.insert("sessions".into(), sessions);
    let holds = set(&["training"]);
    policy.services.insert("db".into(), Service { label: Label::default(), holds });
    let users = (0..).zip(["player", "player", "trainer", "medic"]).map(|(id, role)| User {
        id: UserId(id),
        name: format!("u{id}"),
        level: Some("internal".into()),
        roles: set(&[role]),
    });
    let (consents, emergencies) = Default::default();
    Model { policy, users: users.collect(), trainers: [(2, 0)].into(), consents, emergencies }
}

fn journal(per: Per, purpose: &str) -> App {
    let (reads, writes, uses) = (set(&["sessions"]), set(&["sessions"]), set(&["db"]));
    App { per, purpose: Some(purpose.into()), reads, writes, uses, ..App::default() }
}

fn sessions(person: i64) -> Address<'static> {
    Address { collection: "sessions", person: Some(UserId(person)) }
}

fn read(model: &Model, app: &App, user: usize, person: i64) -> Result<Effect, Refusal> {
    let admission = model.world().admit(app, Some(&model.users[user]), Some(UserId(0)))?;
    Flow::new(&admission).read(&model.ceiling(admission.key(), app), app, sessions(person))
}

#[test]
fn a_level_stands_for_those_below_and_the_lowest_is_empty() {
    let policy = clinic().policy;
    assert!(policy.label("public").unwrap().is_empty());
    assert_eq!(policy.label("secret").unwrap().names(|_| String::new()), ["internal", "secret"]);
    assert_eq!(policy.effective_level(Some("dropped")), "public");
}

#[test]
fn a_forbidden_person_and_an_unknown_one_get_the_same_refusal() {
    let (model, app) = (clinic(), journal(Per::User, "care"));
    assert!(read(&model, &app, PLAYER, 0).is_ok() && read(&model, &app, TRAINER, 0).is_ok());
    assert!(read(&model, &app, TRAINER, 1).is_err());
    assert_eq!(read(&model, &app, TRAINER, 1), read(&model, &app, TRAINER, 99));
}

#[test]
fn a_purpose_must_be_listed_and_may_need_consent() {
    let mut model = clinic();
    assert!(read(&model, &journal(Per::User, "marketing"), MEDIC, 0).is_err());
    assert!(read(&model, &journal(Per::User, "research"), MEDIC, 0).is_err());
    model.consents.insert(0);
    assert!(read(&model, &journal(Per::User, "research"), MEDIC, 0).is_ok());
}

#[test]
fn an_emergency_opens_one_person_to_those_whom_the_policy_names() {
    let (mut model, app) = (clinic(), journal(Per::User, "care"));
    model.emergencies.extend([(2, 1), (0, 1)]);
    assert!(read(&model, &app, TRAINER, 1).is_ok());
    assert!(read(&model, &app, TRAINER, 3).is_err() && read(&model, &app, PLAYER, 1).is_err());
}

#[test]
fn per_narrows_the_ceiling() {
    let model = clinic();
    let (person, class) = (journal(Per::Person, "care"), journal(Per::Class, "care"));
    assert!(read(&model, &person, MEDIC, 0).is_ok() && read(&model, &person, MEDIC, 1).is_err());
    assert!(read(&model, &class, MEDIC, 0).is_ok());
    assert!(read(&model, &class, PLAYER, 0).is_err() && read(&model, &class, TRAINER, 0).is_err());

    let board = App { label: model.policy.label("board").unwrap(), ..class };
    assert_eq!(read(&model, &board, MEDIC, 0), Err(Refusal::NotCleared("board".into())));

    let nobody = model.world().admit(&person, Some(&model.users[MEDIC]), None).unwrap();
    let now = model.ceiling(nobody.key(), &person);
    assert!(Flow::new(&nobody).connect(&now, &person, "db").is_err());
}

#[test]
fn an_instance_that_touched_two_people_writes_for_neither() {
    let (model, app) = (clinic(), journal(Per::User, "care"));
    let admission = model.world().admit(&app, Some(&model.users[MEDIC]), None).unwrap();
    let (now, mut flow) = (model.ceiling(admission.key(), &app), Flow::new(&admission));
    assert!(flow.connect(&now, &app, "db").is_ok());
    assert_eq!(flow.write(&now, &app, sessions(0)).unwrap().cut, ["db"]);
    assert!(flow.read(&now, &app, sessions(1)).is_ok());
    assert_eq!(flow.write(&now, &app, sessions(0)), Err(Refusal::WouldLeak));
    assert_eq!(flow.write(&now, &app, sessions(1)), Err(Refusal::WouldLeak));
}

#[test]
fn an_app_reaches_only_what_it_declares() {
    let (model, app) = (clinic(), App { purpose: Some("care".into()), ..App::default() });
    let admission = model.world().admit(&app, Some(&model.users[MEDIC]), None).unwrap();
    let (now, mut flow) = (model.ceiling(admission.key(), &app), Flow::new(&admission));
    for result in [
        flow.read(&now, &app, sessions(0)),
        flow.write(&now, &app, sessions(0)),
        flow.connect(&now, &app, "db"),
        flow.call(&now, &app, ("other", &app), None),
    ] {
        assert!(matches!(result, Err(Refusal::Undeclared { .. })));
    }
}

#[test]
fn a_visitor_gets_a_fresh_instance_unless_it_is_per_class() {
    let model = clinic();
    let key = |per, allow| {
        let app = App { per, allow, ..App::default() };
        model.world().admit(&app, None, None).map(|admission| admission.key().clone())
    };
    assert_eq!(key(Per::User, Allow::Anyone), Ok(Key::Fresh(None)));
    assert_eq!(key(Per::Class, Allow::Anyone), Ok(Key::Class(None)));
    assert_eq!(key(Per::User, Allow::SignedIn), Err(Refusal::SignInNeeded));
}

#[test]
fn an_instance_ends_when_its_user_loses_her_level_or_role() {
    let mut model = clinic();
    let label = model.policy.label("internal").unwrap();
    let app = App { label, allow: Allow::Rules(rules(&["role:medic"])), ..App::default() };
    let admission = model.world().admit(&app, Some(&model.users[MEDIC]), None).unwrap();
    let recheck =
        |model: &Model| Flow::new(&admission).recheck(&model.ceiling(admission.key(), &app), &app);
    assert_eq!(recheck(&model), Ok(()));
    model.users[MEDIC].level = None;
    assert_eq!(recheck(&model), Err(Refusal::NotCleared("internal".into())));
    model.users[MEDIC].roles.clear();
    assert_eq!(recheck(&model), Err(Refusal::NotAllowed));
}

#[test]
fn a_policy_that_lowers_stored_data_is_noticed() {
    let before = clinic().policy;
    let lowers = |change: fn(&mut Policy)| {
        let mut after = before.clone();
        change(&mut after);
        after.lowers(&before) == ["sessions"]
    };
    assert!(!lowers(|policy| policy.levels.push("top".into())));
    assert!(lowers(|policy| policy.levels.swap(0, 2)));
    assert!(lowers(|policy| policy.collections.get_mut("sessions").unwrap().categories.clear()));
    assert!(lowers(|it| it.collections.get_mut("sessions").unwrap().label = Label::default()));
}
