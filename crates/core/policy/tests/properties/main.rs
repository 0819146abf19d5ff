//! Properties that hold for every policy, checked on small random ones.

mod about;
mod claims;
mod clinic;
mod examples;
mod machine;
mod model;
mod reach;
mod services;

use std::collections::BTreeMap;

use machine::{Machine, requests};
use model::{Model, all_tags, app, label, model, person, subject};
use ppce_policy::*;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

/// Takes away the `pick`-th thing that could grant something.
fn weaken(model: &mut Model, kind: usize, pick: usize) {
    let user = pick % model.users.len();
    let mut rules: Vec<&mut Vec<Rule>> = vec![&mut model.policy.emergency];
    rules.extend(model.policy.compartments.values_mut());
    rules.extend(model.policy.categories.values_mut().map(|category| &mut category.read));
    rules.extend(model.policy.collections.values_mut().map(|collection| &mut collection.write));
    let list = rules.swap_remove(pick % rules.len());
    match kind {
        0 => drop(list.remove(pick % list.len())),
        1 => drop(model.users[user].roles.pop_first()),
        2 => model.users[user].level = None,
        3 => drop(model.consents.pop_first()),
        4 => drop(model.trainers.pop_first()),
        _ => drop(model.emergencies.pop_first()),
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn labels_form_a_lattice(a in label(), b in label(), c in label()) {
        prop_assert_eq!(a.join(&b), b.join(&a));
        prop_assert_eq!(a.join(&b).join(&c), a.join(&b.join(&c)));
        prop_assert_eq!(&a.join(&a), &a);
        prop_assert!(Label::default().flows_to(&a) && a.flows_to(&a.join(&b)));
        prop_assert_eq!(a.flows_to(&b), a.join(&b) == b);
        prop_assert_eq!(a.flows_to(&c) && b.flows_to(&c), a.join(&b).flows_to(&c));
    }

    /// The machine asserts at each step: a label never falls or passes its ceiling, it covers the
    /// origins of all that the instance holds, and only a class's instance serves two users.
    #[test]
    fn data_stays_within_its_label(
        model in model(), app in app(), callee in app(), requests in requests(),
    ) {
        let mut machine = Machine::new(&model, &app, &callee);
        requests.iter().for_each(|request| machine.run(request));
        for (&(collection, person), record) in &machine.records {
            let label = model.evaluator().label_at(Address { collection, person }).unwrap();
            prop_assert!(record.origins.flows_to(&label));
        }
    }

    #[test]
    fn records_outside_a_users_clearance_change_no_response(
        model in model(), app in app(), callee in app(), requests in requests(), reader in 0..4usize,
    ) {
        let scope = Scope::User(&model.users[reader]);
        let clearance = Ceiling { evaluator: model.evaluator(), scope, purpose: app.purpose.as_deref() };
        let mut plain = Machine::new(&model, &app, &callee);
        let mut changed = Machine::new(&model, &app, &callee);
        for record in changed.records.values_mut() {
            if clearance.check(&record.origins).is_err() {
                record.value += 1000;
            }
        }
        for request in &requests {
            plain.run(request);
            changed.run(request);
        }
        prop_assert_eq!(plain.responses.get(&Some(reader)), changed.responses.get(&Some(reader)));
    }

    #[test]
    fn taking_away_never_permits_more(
        model in model(), app in app(), person in person(), kind in 0..6usize, pick in 0..100usize,
    ) {
        let mut less = model.clone();
        weaken(&mut less, kind, pick);
        for (before, after) in model.users.iter().zip(&less.users) {
            let Ok(narrow) = less.evaluator().admit(&app, Some(after), subject(person).as_ref()) else { continue };
            let wide = model.evaluator().admit(&app, Some(before), subject(person).as_ref());
            prop_assert!(wide.is_ok());
            let wide = wide.unwrap();
            let now = less.ceiling(narrow.key(), &app);
            let then = model.ceiling(wide.key(), &app);
            for tag in all_tags() {
                prop_assert!(!now.holds(&tag) || then.holds(&tag));
            }
            for collection in model::COLLECTIONS {
                let address = Address { collection, person };
                let writes = |ceiling, admission| Flow::new(admission).write(ceiling, &app, address).is_ok();
                prop_assert!(!writes(&now, &narrow) || writes(&then, &wide));
            }
        }
    }

    #[test]
    fn a_ceiling_is_within_the_clearance_of_each_user_it_serves(
        model in model(), app in app(), person in person(),
    ) {
        for user in &model.users {
            let Ok(admission) = model.evaluator().admit(&app, Some(user), subject(person).as_ref()) else { continue };
            let ceiling = model.ceiling(admission.key(), &app);
            let clearance = Ceiling { scope: Scope::User(user), ..ceiling };
            for tag in all_tags() {
                prop_assert!(!ceiling.holds(&tag) || clearance.holds(&tag));
            }
        }
    }

    #[test]
    fn a_budget_is_never_overspent(
        model in model(), min_people in 0..3usize,
        runs in proptest::collection::vec(prop_oneof![1..600u64, Just(u64::MAX)], 1..20),
    ) {
        let mut ledger: BTreeMap<UserId, Epsilon> = BTreeMap::new();
        let mut really: BTreeMap<UserId, u128> = BTreeMap::new();
        for epsilon in runs {
            let release = Release {
                from: "sessions".into(),
                group: vec![Rule::Role("medic".into())],
                purpose: "research".into(),
                min_people,
                privacy: Privacy::Noisy { epsilon: Epsilon(epsilon), budget: Epsilon(1000) },
            };
            let spent = |person| ledger.get(&person).copied().unwrap_or_default();
            let Ok(proof) = model.evaluator().release(&release, &model.users, spent) else { continue };
            prop_assert!(proof.people().len() >= min_people);
            for (person, total) in proof.people() {
                let needs_consent = model.policy.categories["training"].purposes.is_some();
                prop_assert!(!needs_consent || model.consents.contains(&person.0));
                prop_assert!(model.users[person.0 as usize].roles.contains("medic"));
                *really.entry(*person).or_default() += u128::from(epsilon);
                prop_assert!(really[person] <= 1000);
                ledger.insert(*person, *total);
            }
        }
    }
}

/// A model that refused everything would satisfy each property above.
#[test]
fn the_random_worlds_allow_writes() {
    let mut runner = TestRunner::new(seeded());
    let mut writes = 0;
    for _ in 0..50 {
        let (model, app, requests) =
            (model(), app(), requests()).new_tree(&mut runner).unwrap().current();
        let mut machine = Machine::new(&model, &app, &app);
        requests.iter().for_each(|request| machine.run(request));
        writes += machine.allowed_writes;
    }
    assert!(writes > 10, "only {writes} writes were allowed");
}
