use std::collections::BTreeMap;

use crate::{Ceiling, Refusal, Rule, Scope, User, UserId, World};

/// The rules of a release, the only way that a label goes down.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Release {
    /// The collection that it reads.
    pub from: String,
    pub group: Vec<Rule>,
    pub purpose: String,
    pub min_people: usize,
    pub privacy: Privacy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privacy {
    /// An exact aggregate, or certified code.
    Exact,
    Noisy {
        epsilon: Epsilon,
        budget: Epsilon,
    },
}

/// Privacy loss in millionths, so that sums are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epsilon(pub u64);

/// Proof that a release may run. Only [`World::release`] makes one.
#[derive(Debug, PartialEq, Eq)]
pub struct Cleared(BTreeMap<UserId, Epsilon>);

impl Cleared {
    /// The people whom it covers, each with the total to record as spent before it runs.
    pub fn people(&self) -> &BTreeMap<UserId, Epsilon> {
        &self.0
    }
}

impl World<'_> {
    /// Decides a release over `people`, on each of whom `spent` has been spent so far.
    pub fn release<'a>(
        &self,
        release: &Release,
        people: impl IntoIterator<Item = &'a User>,
        spent: impl Fn(UserId) -> Epsilon,
    ) -> Result<Cleared, Refusal> {
        let from = self.policy.collections.get(&release.from).ok_or(Refusal::WrongAddress)?;
        let purpose = Some(release.purpose.as_str());
        let mut totals = BTreeMap::new();
        for person in people {
            let own = Ceiling { world: *self, scope: Scope::User(person), purpose };
            let agrees =
                from.categories.iter().all(|it| self.serves(it, person.id, purpose).is_ok());
            if agrees && own.matches(&release.group, None) {
                totals.insert(person.id, spent(person.id));
            }
        }
        if totals.len() < release.min_people {
            return Err(Refusal::TooFewPeople);
        }
        if let Privacy::Noisy { epsilon, budget } = release.privacy {
            for total in totals.values_mut() {
                let after = total.0.checked_add(epsilon.0).map(Epsilon);
                *total = after.filter(|after| *after <= budget).ok_or(Refusal::BudgetSpent)?;
            }
        }
        Ok(Cleared(totals))
    }
}
