//! A small clinic: two players, the trainer of the first, and a medic.

use ppce_policy::*;

use crate::model::{Model, set};

pub const PLAYER: usize = 0;
pub const TRAINER: usize = 2;
pub const MEDIC: usize = 3;

pub fn rules(rules: &[&str]) -> Vec<Rule> {
    rules.iter().map(|rule| Rule::parse(rule).unwrap()).collect()
}

pub fn clinic() -> Model {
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
    policy.services.insert(
        "db".into(),
        Service { label: Label::default(), holds, receives: Label::default() },
    );
    let users = (0..).zip(["player", "player", "trainer", "medic"]).map(|(id, role)| User {
        disabled: false,
        id: UserId(id),
        name: format!("u{id}"),
        level: Some("internal".into()),
        roles: set(&[role]),
    });
    Model {
        policy,
        users: users.collect(),
        trainers: [(2, 0)].into(),
        consents: Default::default(),
        emergencies: Default::default(),
    }
}

pub fn journal(per: Per, purpose: &str) -> App {
    let reads = set(&["sessions"]);
    let writes = set(&["sessions"]);
    let uses = set(&["db"]);
    App { per, purpose: Some(purpose.into()), reads, writes, uses, ..App::default() }
}

pub fn sessions(person: i64) -> Address<'static> {
    Address { collection: "sessions", person: Some(UserId(person)) }
}
