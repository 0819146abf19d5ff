//! Runs operations as a monitor would. Beside each label it tracks the labels of the data that
//! really went in, which it works out without asking the code under test.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ppce_policy::*;
use proptest::prelude::*;
use proptest::sample::select;

use crate::model::{self, COLLECTIONS, Model, PEOPLE, SERVICES};

#[derive(Clone, Debug)]
pub enum Op {
    Read(&'static str, i64),
    Write(&'static str, i64),
    Rename([(&'static str, i64); 2]),
    People(&'static str),
    Connect(&'static str),
    Call(Option<UserId>),
    /// The instance ends, and the next one with its key opens its home.
    Restart,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub user: Option<usize>,
    pub person: Option<UserId>,
    pub ops: Vec<Op>,
}

pub fn requests() -> impl Strategy<Value = Vec<Request>> {
    let place = || (select(&COLLECTIONS[..]), 0..=PEOPLE);
    let op = prop_oneof![
        4 => place().prop_map(|(collection, person)| Op::Read(collection, person)),
        4 => place().prop_map(|(collection, person)| Op::Write(collection, person)),
        2 => [place(), place()].prop_map(Op::Rename),
        1 => select(&COLLECTIONS[..]).prop_map(Op::People),
        2 => select(&SERVICES[..]).prop_map(Op::Connect),
        1 => model::person().prop_map(Op::Call),
        1 => Just(Op::Restart),
    ];
    let user = proptest::option::weighted(0.9, 0..PEOPLE as usize);
    let request = (user, model::person(), proptest::collection::vec(op, 0..8))
        .prop_map(|(user, person, ops)| Request { user, person, ops });
    proptest::collection::vec(request, 1..16)
}

#[derive(Clone, Default)]
pub struct Datum {
    pub value: u64,
    pub origins: Label,
}

impl Datum {
    fn absorb(&mut self, other: &Datum) {
        self.value = self.value.wrapping_mul(31).wrapping_add(other.value);
        self.origins = self.origins.join(&other.origins);
    }
}

struct Instance {
    flow: Flow,
    memory: Datum,
    connections: BTreeSet<&'static str>,
    served: BTreeSet<Option<usize>>,
}

pub type RecordAddress = (&'static str, Option<UserId>);

pub struct Machine<'a> {
    model: &'a Model,
    app: &'a App,
    callee: &'a App,
    pub records: BTreeMap<RecordAddress, Datum>,
    instances: HashMap<InstanceKey, Instance>,
    /// Everything that each user was told.
    pub responses: BTreeMap<Option<usize>, Vec<String>>,
    pub allowed_writes: usize,
}

fn place(model: &Model, collection: &'static str, person: i64) -> RecordAddress {
    let personal = !model.policy.collections[collection].categories.is_empty();
    (collection, personal.then_some(UserId(person)))
}

fn true_label(model: &Model, (collection, person): RecordAddress) -> Label {
    let collection = &model.policy.collections[collection];
    let personal = (collection.categories.iter().cloned())
        .map(|category| Tag::Personal { category, person: person.unwrap() });
    collection.label.tags().cloned().chain(personal).collect()
}

impl<'a> Machine<'a> {
    pub fn new(model: &'a Model, app: &'a App, callee: &'a App) -> Self {
        let mut records = BTreeMap::new();
        for (value, collection) in (1..).zip(COLLECTIONS) {
            for person in 0..PEOPLE {
                let place = place(model, collection, person);
                records.insert(place, Datum { value, origins: true_label(model, place) });
            }
        }
        Machine {
            model,
            app,
            callee,
            records,
            instances: HashMap::new(),
            responses: BTreeMap::new(),
            allowed_writes: 0,
        }
    }

    pub fn run(&mut self, request: &Request) {
        let user = request.user.map(|user| &self.model.users[user]);
        let admission = match self.model.evaluator().admit(
            self.app,
            user,
            model::subject(request.person).as_ref(),
        ) {
            Ok(admission) => admission,
            Err(refusal) => return self.respond(request, format!("{refusal:?}")),
        };
        let key = admission.key();
        let now = self.model.ceiling(key, self.app);
        let mut instance = self.instances.remove(key).unwrap_or_else(|| Instance {
            flow: Flow::new(&admission),
            memory: Datum { value: 0, origins: self.app.label.clone() },
            connections: BTreeSet::new(),
            served: BTreeSet::new(),
        });
        let effect = instance.flow.request(&now, &admission).unwrap();
        instance
            .connections
            .retain(|name| !effect.disconnect.iter().any(|disconnect| disconnect == name));
        instance.memory.absorb(&about(request.person));
        instance.served.insert(request.user);
        assert!(
            matches!(key, InstanceKey::Class(_)) || instance.served.len() == 1,
            "served two users"
        );

        for op in &request.ops {
            let before = instance.flow.clone();
            match self.apply(op, &now, &admission, &mut instance) {
                Ok(effect) => {
                    instance.connections.retain(|name| {
                        !effect.disconnect.iter().any(|disconnect| disconnect == name)
                    });
                }
                Err(refusal) => {
                    assert_eq!(instance.flow, before, "a refusal changed the label");
                    self.respond(request, format!("{refusal:?}"));
                }
            }
            assert!(before.label().flows_to(instance.flow.label()), "the label fell");
            self.check(&now, &instance);
        }

        let scope = user.map_or(Scope::Visitor, Scope::User);
        assert_eq!(Ceiling { scope, ..now }.check(&instance.memory.origins), Ok(()));
        self.respond(request, instance.memory.value.to_string());
        if !matches!(key, InstanceKey::Fresh(_)) {
            self.instances.insert(key.clone(), instance);
        }
    }

    fn apply(
        &mut self,
        op: &Op,
        now: &Ceiling<'_>,
        admission: &Admission,
        instance: &mut Instance,
    ) -> Result<Effect, Refusal> {
        let Instance { flow, memory, connections, .. } = instance;
        match *op {
            Op::Read(collection, person) => {
                let place = place(self.model, collection, person);
                let (effect, _) =
                    flow.read(now, self.app, Address { collection, person: place.1 })?;
                memory.absorb(&self.records[&place]);
                Ok(effect)
            }
            Op::Write(collection, person) => {
                let place = place(self.model, collection, person);
                let effect = flow.write(now, self.app, Address { collection, person: place.1 })?;
                assert!(memory.origins.flows_to(&true_label(self.model, place)), "wrote down");
                self.records.insert(place, memory.clone());
                self.allowed_writes += 1;
                Ok(effect)
            }
            Op::Rename(places) => {
                let [from, to] =
                    places.map(|(collection, person)| place(self.model, collection, person));
                let address = |(collection, person)| Address { collection, person };
                let effect = flow.rename(now, self.app, address(from), address(to))?;
                // Each of the two records now reveals the other, and what the instance holds.
                for place in [from, to] {
                    memory.absorb(&self.records[&place]);
                }
                self.records.extend([(from, memory.clone()), (to, memory.clone())]);
                Ok(effect)
            }
            Op::People(collection) => {
                let people = Flow::people(now, self.app, collection, (0..=PEOPLE).map(UserId))?;
                for person in people {
                    assert_eq!(
                        now.check(&true_label(self.model, (collection, Some(person)))),
                        Ok(())
                    );
                    memory.absorb(&Datum { value: person.0 as u64, origins: Label::default() });
                }
                Ok(Effect::default())
            }
            Op::Connect(name) => {
                let effect = flow.connect(now, self.app, name)?;
                let origins = self.model.policy.services[name].label.clone();
                memory.absorb(&Datum { value: 7, origins });
                connections.insert(name);
                Ok(effect)
            }
            Op::Call(person) => {
                let effect = flow.call(
                    now,
                    self.app,
                    ("callee", self.callee),
                    model::subject(person).as_ref(),
                )?;
                memory.absorb(&Datum { value: 9, origins: self.callee.label.clone() });
                memory.absorb(&about(person));
                Ok(effect)
            }
            Op::Restart => {
                let kept = std::mem::replace(flow, Flow::new(admission));
                connections.clear();
                flow.raise(now, kept.label())
            }
        }
    }

    fn check(&self, now: &Ceiling<'_>, instance: &Instance) {
        assert_eq!(now.check(instance.flow.label()), Ok(()), "the label passed its ceiling");
        assert!(instance.memory.origins.flows_to(instance.flow.label()), "holds unlabelled data");
        for name in &instance.connections {
            let service = &self.model.policy.services[*name];
            for tag in instance.memory.origins.tags() {
                let held = matches!(tag, Tag::Personal { category, .. } if service.holds.contains(category));
                assert!(
                    held || service.label.contains(tag) || service.receives.contains(tag),
                    "{tag:?} can reach {name}"
                );
            }
        }
    }

    fn respond(&mut self, request: &Request, text: String) {
        self.responses.entry(request.user).or_default().push(text);
    }
}

fn about(person: Option<UserId>) -> Datum {
    let tag = person.map(|person| Tag::Personal { category: "training".into(), person });
    Datum { value: 0, origins: tag.into_iter().collect() }
}
