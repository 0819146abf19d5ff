//! Single decisions, in a small clinic.

use ppce_policy::*;

use crate::clinic::*;
use crate::model::{Model, set, subject};

fn read(model: &Model, app: &App, user: usize, person: i64) -> Result<Effect, Refusal> {
    let admission = model.evaluator().admit(
        app,
        Some(&model.users[user]),
        subject(Some(UserId(0))).as_ref(),
    )?;
    Flow::new(&admission)
        .read(&model.ceiling(admission.key(), app), app, sessions(person))
        .map(|(effect, _)| effect)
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
    let model = clinic();
    let app = journal(Per::User, "care");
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
    let mut model = clinic();
    let app = journal(Per::User, "care");
    model.emergencies.extend([(2, 1), (0, 1)]);
    assert!(read(&model, &app, TRAINER, 1).is_ok());
    assert_eq!(
        [0, 1].map(|person| as_user(&model, TRAINER).needs_emergency(&training(person))),
        [false, true]
    );
    assert!(read(&model, &app, TRAINER, 3).is_err() && read(&model, &app, PLAYER, 1).is_err());
}

#[test]
fn per_narrows_the_ceiling() {
    let model = clinic();
    let person = journal(Per::Person, "care");
    let class = journal(Per::Class, "care");
    assert!(read(&model, &person, MEDIC, 0).is_ok() && read(&model, &person, MEDIC, 1).is_err());
    assert!(read(&model, &class, MEDIC, 0).is_ok());
    assert!(read(&model, &class, PLAYER, 0).is_err() && read(&model, &class, TRAINER, 0).is_err());

    let board = App { label: model.policy.label("board").unwrap(), ..class };
    assert_eq!(read(&model, &board, MEDIC, 0), Err(Refusal::NotCleared("board".into())));

    let nobody = model.evaluator().admit(&person, Some(&model.users[MEDIC]), None).unwrap();
    let now = model.ceiling(nobody.key(), &person);
    assert!(Flow::new(&nobody).connect(&now, &person, "db").is_err());
}

#[test]
fn an_instance_that_touched_two_people_writes_for_neither() {
    let model = clinic();
    let app = journal(Per::User, "care");
    let admission = model.evaluator().admit(&app, Some(&model.users[MEDIC]), None).unwrap();
    let now = model.ceiling(admission.key(), &app);
    let mut flow = Flow::new(&admission);
    assert!(flow.connect(&now, &app, "db").is_ok());
    assert_eq!(flow.write(&now, &app, sessions(0)).unwrap().disconnect, ["db"]);
    assert!(flow.read(&now, &app, sessions(1)).is_ok());
    assert_eq!(flow.write(&now, &app, sessions(0)), Err(Refusal::WouldLeak("training:#1".into())));
    assert_eq!(flow.write(&now, &app, sessions(1)), Err(Refusal::WouldLeak("training:#0".into())));
}

#[test]
fn an_app_reaches_only_what_it_declares() {
    let model = clinic();
    let app = App { purpose: Some("care".into()), ..App::default() };
    let admission = model.evaluator().admit(&app, Some(&model.users[MEDIC]), None).unwrap();
    let now = model.ceiling(admission.key(), &app);
    let mut flow = Flow::new(&admission);
    for result in [
        flow.read(&now, &app, sessions(0)).map(|(effect, _)| effect),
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
        model.evaluator().admit(&app, None, None).map(|admission| admission.key().clone())
    };
    assert_eq!(key(Per::User, Allow::Anyone), Ok(InstanceKey::Fresh(None)));
    assert_eq!(key(Per::Class, Allow::Anyone), Ok(InstanceKey::Class(None)));
    assert_eq!(key(Per::User, Allow::SignedIn), Err(Refusal::SignInNeeded));
}

#[test]
fn an_instance_ends_when_its_user_loses_the_level_or_role() {
    let mut model = clinic();
    let label = model.policy.label("internal").unwrap();
    let app = App { label, allow: Allow::Rules(rules(&["role:medic"])), ..App::default() };
    let admission = model.evaluator().admit(&app, Some(&model.users[MEDIC]), None).unwrap();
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
    assert!(lowers(
        |policy| policy.collections.get_mut("sessions").unwrap().label = Label::default()
    ));
}

fn as_user<'a>(model: &'a Model, user: usize) -> Ceiling<'a> {
    Ceiling {
        evaluator: model.evaluator(),
        scope: Scope::User(&model.users[user]),
        purpose: Some("care"),
    }
}

fn flow(model: &Model, app: &App, user: usize, person: Option<i64>) -> Flow {
    Flow::new(
        &model
            .evaluator()
            .admit(app, Some(&model.users[user]), subject(person.map(UserId)).as_ref())
            .unwrap(),
    )
}

fn training(person: i64) -> Label {
    Label::from_iter([Tag::Personal { category: "training".into(), person: UserId(person) }])
}

#[test]
fn only_people_within_the_ceiling_are_listed_or_reached() {
    let model = clinic();
    let app = journal(Per::User, "care");
    let now = as_user(&model, TRAINER);
    let listed = Flow::people(&now, &app, "sessions", (0..9).map(UserId));
    assert_eq!(listed, Ok(vec![UserId(0), UserId(2)]));
    assert!(Flow::reaches(&now, &app, sessions(0)).is_ok());
    assert!(Flow::reaches(&now, &app, sessions(1)).is_err());
    assert!(Flow::reaches(&now, &App::default(), sessions(0)).is_err());
}

#[test]
fn a_record_moves_only_within_its_label_and_that_is_a_read() {
    let model = clinic();
    let app = journal(Per::User, "care");
    let now = as_user(&model, MEDIC);
    let mut flow = flow(&model, &app, MEDIC, None);
    assert_eq!(
        flow.rename(&now, &app, sessions(0), sessions(1)),
        Err(Refusal::WouldLeak("training:#0".into()))
    );
    assert!(flow.rename(&now, &app, sessions(0), sessions(0)).is_ok());
    assert_eq!(flow.label(), &model.evaluator().label_at(sessions(0)).unwrap());
    assert!(training(0).flows_to(flow.label()));
}

#[test]
fn a_home_and_a_further_request_raise_the_label_or_are_refused() {
    let model = clinic();
    let app = App { about: set(&["training"]), ..journal(Per::User, "care") };
    let now = as_user(&model, TRAINER);
    let mut flow = flow(&model, &app, TRAINER, None);
    assert!(flow.raise(&now, &training(1)).is_err());
    assert!(flow.raise(&now, &training(2)).is_ok());
    let next = model
        .evaluator()
        .admit(&app, Some(&model.users[TRAINER]), subject(Some(UserId(0))).as_ref())
        .unwrap();
    assert!(flow.request(&now, &next).is_ok());
    assert_eq!(flow.label().people(), [UserId(0), UserId(2)].into());
    assert_eq!(flow.label().beyond(&training(0)), training(2));
}

#[test]
fn an_instance_is_held_against_the_rule_that_let_it_in() {
    let recheck = |per, allow: &[&str], change: fn(&mut Model)| {
        let mut model = clinic();
        let about = set(&["training"]);
        model.users[TRAINER].roles.insert("medic".into());
        let app = App { about, allow: Allow::Rules(rules(allow)), ..journal(per, "care") };
        let person = (per != Per::Class).then_some(UserId(0));
        let admission = model
            .evaluator()
            .admit(&app, Some(&model.users[TRAINER]), subject(person).as_ref())
            .unwrap();
        change(&mut model);
        Flow::new(&admission).recheck(&model.ceiling(admission.key(), &app), &app).is_ok()
    };
    for per in [Per::User, Per::Person] {
        assert!(recheck(per, &["relation:trainer"], |_| ()));
        assert!(!recheck(per, &["relation:trainer"], |model| model.trainers.clear()));
    }
    assert!(recheck(Per::Class, &["user:u2"], |_| ()));

    let model = clinic();
    let app = journal(Per::Class, "care");
    let admission = model.evaluator().admit(&app, Some(&model.users[MEDIC]), None).unwrap();
    let closed = App { allow: Allow::Rules(rules(&["role:player"])), ..app };
    let now = model.ceiling(admission.key(), &closed);
    assert_eq!(Flow::new(&admission).recheck(&now, &closed), Err(Refusal::NotAllowed));
}

#[test]
fn an_emergency_needs_the_rule_and_a_person() {
    let model = clinic();
    let may = |user, person| as_user(&model, user).may_declare_emergency(UserId(person));
    assert!(may(TRAINER, 1) && !may(TRAINER, 99) && !may(PLAYER, 1));
}

#[test]
fn a_node_runs_only_levels_under_its_ceiling() {
    let policy = clinic().policy;
    assert!(policy.fits_under("secret", None) && policy.fits_under("internal", Some("internal")));
    assert!(!policy.fits_under("secret", Some("internal")));
    assert!(!policy.fits_under("public", Some("dropped")));
}

#[test]
fn rules_are_read_as_they_are_written() {
    let all = rules(&["self", "role:a", "relation:b", "user:c:d"]);
    assert_eq!(Rule::either(&all), "self or role:a or relation:b or user:c:d");
    assert_eq!(Vec::from_iter(all.iter().map(Rule::needs_person)), [true, false, true, false]);
    assert!(["anybody", "role:", "group:a"].into_iter().all(|text| Rule::parse(text).is_none()));

    let policy = clinic().policy;
    assert_eq!(policy.relations(), ["trainer"].into());
    assert_eq!(policy.purposes_by_consent(), ["research"].into());
}

#[test]
fn a_release_needs_enough_of_its_group_who_consent() {
    let mut model = clinic();
    let group = rules(&["role:player"]);
    let privacy = Privacy::Exact;
    let release = Release {
        from: "sessions".into(),
        group,
        purpose: "research".into(),
        min_people: 2,
        privacy,
    };
    let covered = |model: &Model| {
        let proof = model.evaluator().release(&release, &model.users, |_| Epsilon(0))?;
        Ok(Vec::from_iter(proof.people().keys().map(|id| id.0)))
    };
    model.consents.extend([0, 2, 3]);
    assert_eq!(covered(&model), Err(Refusal::TooFewPeople));
    model.consents.insert(1);
    assert_eq!(covered(&model), Ok(vec![0, 1]));
    let proof = model.evaluator().release(&release, &model.users, |_| Epsilon(0)).unwrap();
    let proofs = Vec::from_iter(proof.proofs());
    assert_eq!(Vec::from_iter(proofs.iter().map(ReadProof::address)), [sessions(0), sessions(1)]);
}

#[test]
fn a_rule_for_one_user_admits_no_other() {
    let model = clinic();
    let board = Tag::Compartment("board".into());
    assert!(as_user(&model, MEDIC).holds(&board) && !as_user(&model, TRAINER).holds(&board));
}

#[test]
fn a_write_needs_a_rule_and_one_user() {
    let model = clinic();
    let write = |per, user| {
        let app = journal(per, "care");
        let admission = model.evaluator().admit(&app, Some(&model.users[user]), None).unwrap();
        Flow::new(&admission).write(&model.ceiling(admission.key(), &app), &app, sessions(0))
    };
    assert!(write(Per::User, MEDIC).is_ok());
    assert_eq!(write(Per::User, TRAINER), Err(Refusal::NoWriteRule));
    assert_eq!(write(Per::Class, MEDIC), Err(Refusal::NoWriteRule));
}

#[test]
fn a_service_takes_only_the_categories_that_it_holds() {
    let connect = |holds: &[&str]| {
        let mut model = clinic();
        let app = journal(Per::User, "care");
        model.policy.services.get_mut("db").unwrap().holds = set(holds);
        let now = as_user(&model, MEDIC);
        let mut flow = flow(&model, &app, MEDIC, None);
        flow.raise(&now, &training(0)).and_then(|_| flow.connect(&now, &app, "db"))
    };
    assert!(connect(&["training"]).is_ok());
    assert_eq!(connect(&["medical"]), Err(Refusal::WouldLeak("training:#0".into())));
}

#[test]
fn nothing_is_known_of_nobody() {
    let model = clinic();
    let id = UserId(0);
    assert!(!model.exists(UserId::UNKNOWN) && !NoFacts.exists(id) && !NoFacts.emergency(id, id));
    assert!(!NoFacts.related(id, "trainer", id) && !NoFacts.consents(id, "research"));
    assert!(Label::default().is_empty() && !training(0).is_empty());
}

#[test]
fn a_user_gets_proofs_for_their_own_records_only() {
    let model = clinic();
    let proofs = model.evaluator().own_records(&model.users[MEDIC]);
    assert_eq!(Vec::from_iter(proofs.iter().map(ReadProof::address)), [sessions(MEDIC as i64)]);
}

#[test]
fn a_key_has_a_scope_only_for_its_own_enabled_user() {
    let users = clinic().users;
    let key = InstanceKey::User(users[PLAYER].id);
    assert!(key.scope(Some(&users[PLAYER])).is_some() && key.scope(Some(&users[MEDIC])).is_none());
    assert!(key.scope(Some(&User { disabled: true, ..users[PLAYER].clone() })).is_none());
}

#[test]
fn a_portal_role_needs_its_own_name_and_an_enabled_user() {
    let roles_of = |role, disabled| {
        let user = User { roles: set(&[role]), disabled, ..clinic().users[PLAYER].clone() };
        [PortalRole::Admin, PortalRole::Auditor].map(|role| user.has_portal_role(role))
    };
    assert_eq!(roles_of("admin", false), [true, false]);
    assert_eq!(roles_of("auditor", false), [false, true]);
    assert_eq!([roles_of("admin", true), roles_of("medic", false)], [[false; 2]; 2]);
}

#[test]
fn names_compare_without_case_and_roles_with_it() {
    assert_eq!(fold(" Zoe\u{308}\u{200d} "), "zo\u{eb}");
    assert!(same_name("BOB ", "bob") && same_name("ZO\u{cb}", "zoe\u{308}"));
    assert!(same_name("bo\u{200c}b", "bob") && !same_name("zo\u{eb}", "zoe"));
    let roles = set(&["l\u{e4}kare", "medic"]);
    assert!(is_among("medic", &roles) && is_among("la\u{308}kare", &roles));
    assert!(!is_among("Medic", &roles) && !is_among("L\u{e4}kare", &roles));
}

#[test]
fn an_app_that_mixes_people_must_still_cover_levels_and_categories() {
    let model = clinic();
    let (plain, now) = (journal(Per::User, "care"), as_user(&model, MEDIC));
    let mixing = App { mixes_people: true, ..plain.clone() };
    let mut flow = flow(&model, &plain, MEDIC, None);
    let internal = model.policy.label("internal").unwrap();
    let _effect = flow.raise(&now, &internal.join(&training(0))).unwrap();
    let others = internal.join(&training(1));
    assert!(flow.check_covered(&now, &plain, &others).is_err());
    assert!(flow.check_covered(&now, &mixing, &others).is_ok());
    let tag = Tag::Personal { category: "diet".into(), person: UserId(0) };
    let board = Label::from_iter([Tag::Compartment("board".into())]);
    for label in [training(1).join(&board), internal.join(&Label::from_iter([tag])), internal] {
        assert!(flow.check_covered(&now, &mixing, &label).is_err());
    }
}
