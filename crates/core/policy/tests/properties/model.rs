//! Small random policies and users: four people, three levels, two compartments and two categories.

use std::collections::{BTreeMap, BTreeSet};

use ppce_policy::*;
use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

pub const PEOPLE: i64 = 4;
pub const LEVELS: [&str; 3] = ["public", "internal", "secret"];
pub const COLLECTIONS: [&str; 4] = ["reports", "plans", "sessions", "injuries"];
pub const SERVICES: [&str; 2] = ["mail", "warehouse"];

#[derive(Clone, Debug)]
pub struct Model {
    pub policy: Policy,
    pub users: Vec<User>,
    pub trainers: BTreeSet<(i64, i64)>,
    pub consents: BTreeSet<i64>,
    pub emergencies: BTreeSet<(i64, i64)>,
}

impl Facts for Model {
    fn exists(&self, person: UserId) -> bool {
        (0..PEOPLE).contains(&person.0)
    }

    fn related(&self, user: UserId, relation: &str, person: UserId) -> bool {
        relation == "trainer" && self.trainers.contains(&(user.0, person.0))
    }

    fn consents(&self, person: UserId, _: &str) -> bool {
        self.consents.contains(&person.0)
    }

    fn emergency(&self, user: UserId, person: UserId) -> bool {
        self.emergencies.contains(&(user.0, person.0))
    }
}

impl Model {
    pub fn evaluator(&self) -> Evaluator<'_> {
        Evaluator { policy: &self.policy, facts: self }
    }

    pub fn ceiling<'a>(&'a self, key: &'a InstanceKey, app: &'a App) -> Ceiling<'a> {
        let user = key.user().map(|id| &self.users[id.0 as usize]);
        let scope = key.scope(user).unwrap();
        Ceiling { evaluator: self.evaluator(), scope, purpose: app.purpose.as_deref() }
    }
}

pub fn set(names: &[&str]) -> BTreeSet<String> {
    names.iter().map(|name| name.to_string()).collect()
}

pub fn all_tags() -> Vec<Tag> {
    let mut tags = vec![
        Tag::Level("internal".into()),
        Tag::Level("secret".into()),
        Tag::Compartment("tactics".into()),
        Tag::Compartment("board".into()),
    ];
    for category in ["training", "medical"] {
        let person = |id| Tag::Personal { category: category.into(), person: UserId(id) };
        tags.extend((0..=PEOPLE).map(person));
    }
    tags
}

pub fn label() -> impl Strategy<Value = Label> {
    subsequence(all_tags(), 0..6).prop_map(Label::from_iter)
}

fn rules() -> impl Strategy<Value = Vec<Rule>> {
    let all = ["self", "role:medic", "role:trainer", "relation:trainer", "user:u0"];
    subsequence(all.map(|rule| Rule::parse(rule).unwrap()).to_vec(), 1..=5)
}

fn category() -> impl Strategy<Value = Category> {
    let purposes =
        BTreeMap::from([("care".into(), Basis::Always), ("research".into(), Basis::Consent)]);
    (rules(), any::<bool>())
        .prop_map(move |(read, bound)| Category { read, purposes: bound.then(|| purposes.clone()) })
}

fn policy() -> impl Strategy<Value = Policy> {
    (vec(rules(), 7), vec(category(), 2), vec(select(&LEVELS[..2]), 6)).prop_map(
        |(rules, categories, levels)| {
            let mut policy = Policy {
                levels: LEVELS.map(String::from).to_vec(),
                compartments: [("tactics", 0), ("board", 1)]
                    .map(|(name, i)| (name.into(), rules[i].clone()))
                    .into(),
                categories: ["training".into(), "medical".into()]
                    .into_iter()
                    .zip(categories)
                    .collect(),
                emergency: rules[2].clone(),
                ..Policy::default()
            };
            let personal: [&[&str]; 4] = [&[], &[], &["training"], &["training", "medical"]];
            for (i, name) in COLLECTIONS.into_iter().enumerate() {
                let mut label = policy.label(levels[i]).unwrap();
                if name == "plans" {
                    label = label.join(&policy.label("tactics").unwrap());
                }
                let categories = set(personal[i]);
                let write = rules[3 + i].clone();
                policy.collections.insert(name.into(), Collection { label, categories, write });
            }
            for (i, name) in SERVICES.into_iter().enumerate() {
                let label = policy.label(levels[4 + i]).unwrap();
                policy.services.insert(
                    name.into(),
                    Service {
                        label,
                        holds: set(personal[1 + i]),
                        receives: if i == 0 {
                            policy.label("tactics").unwrap()
                        } else {
                            Label::default()
                        },
                    },
                );
            }
            policy
        },
    )
}

pub fn model() -> impl Strategy<Value = Model> {
    let user = (select(&LEVELS[..]), subsequence(vec!["medic", "trainer"], 0..=2));
    let pairs = || btree_set((0..PEOPLE, 0..PEOPLE), 0..5);
    (policy(), vec(user, PEOPLE as usize), pairs(), btree_set(0..PEOPLE, 0..=4), pairs()).prop_map(
        |(policy, users, trainers, consents, emergencies)| {
            let users = (0..).zip(users).map(|(id, (level, roles))| User {
                disabled: false,
                id: UserId(id),
                name: format!("u{id}"),
                level: Some(level.into()),
                roles: set(&roles),
            });
            Model { policy, users: users.collect(), trainers, consents, emergencies }
        },
    )
}

pub fn app() -> impl Strategy<Value = App> {
    let per = select(vec![Per::Request, Per::User, Per::Person, Per::Class]);
    let allow =
        prop_oneof![Just(Allow::Anyone), Just(Allow::SignedIn), rules().prop_map(Allow::Rules)];
    let purpose = select(vec![None, Some("care"), Some("care"), Some("research")]);
    (per, allow, purpose, proptest::bool::weighted(0.3)).prop_map(|(per, allow, purpose, inner)| {
        App {
            databases: Default::default(),
            mixes_people: false,
            per,
            allow,
            label: inner.then(|| Tag::Level("internal".into())).into_iter().collect(),
            purpose: purpose.map(String::from),
            about: set(&["training"]),
            has_backends: false,
            reads: set(&COLLECTIONS),
            writes: set(&COLLECTIONS),
            uses: set(&SERVICES),
            calls: set(&["callee"]),
        }
    })
}

pub fn subject(person: Option<UserId>) -> Option<Subject> {
    person.map(|person| Subject { person, categories: set(&["training"]) })
}

/// Nobody, one of the people, or (the last id) a person who does not exist.
pub fn person() -> impl Strategy<Value = Option<UserId>> {
    proptest::option::of((0..=PEOPLE).prop_map(UserId))
}
