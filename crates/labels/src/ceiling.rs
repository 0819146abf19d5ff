use std::collections::BTreeSet;

use crate::{Basis, Facts, Label, Policy, Refusal, Rule, Tag, User, UserId};

/// Today's policy and facts, against which each decision is made.
#[derive(Clone, Copy)]
pub struct World<'a> {
    pub policy: &'a Policy,
    pub facts: &'a dyn Facts,
}

/// Users with exactly the same level, compartments and roles.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    pub level: String,
    pub compartments: BTreeSet<String>,
    pub roles: BTreeSet<String>,
}

/// Whose clearance a ceiling is, and how `per` narrows it.
#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    Visitor,
    User(&'a User),
    /// Of personal tags, only those of this person, if any.
    Person(&'a User, Option<UserId>),
    /// Only what the level and roles grant.
    Class(&'a Class),
}

/// The tags that an instance may come to hold. It is a test and not a set: a medic's would hold a
/// tag for every patient.
#[derive(Clone, Copy)]
pub struct Ceiling<'a> {
    pub world: World<'a>,
    pub scope: Scope<'a>,
    pub purpose: Option<&'a str>,
}

impl World<'_> {
    pub fn class_of(&self, user: &User) -> Class {
        let own = Ceiling { world: *self, scope: Scope::User(user), purpose: None };
        let readable = self.policy.compartments.iter().filter(|(_, read)| own.matches(read, None));
        Class {
            level: self.policy.effective_level(user.level.as_deref()).to_owned(),
            compartments: readable.map(|(name, _)| name.clone()).collect(),
            roles: user.roles.clone(),
        }
    }

    /// Whether data of this category about `person` may be used for `purpose` now.
    pub(crate) fn serves(&self, category: &str, person: UserId, purpose: Option<&str>) -> bool {
        let Some(category) = self.policy.categories.get(category) else { return false };
        let Some(purposes) = &category.purposes else { return true };
        purpose.is_some_and(|purpose| match purposes.get(purpose) {
            Some(Basis::Always) => true,
            Some(Basis::Consent) => self.facts.consents(person, purpose),
            None => false,
        })
    }
}

impl<'a> Scope<'a> {
    /// The one user that this scope stands for. A class has none.
    fn user(self) -> Option<&'a User> {
        match self {
            Scope::User(user) | Scope::Person(user, _) => Some(user),
            Scope::Visitor | Scope::Class(_) => None,
        }
    }

    fn level(self) -> Option<&'a str> {
        match self {
            Scope::Class(class) => Some(&class.level),
            _ => self.user()?.level.as_deref(),
        }
    }

    fn has_role(self, role: &str) -> bool {
        match self {
            Scope::Class(class) => class.roles.contains(role),
            _ => self.user().is_some_and(|user| user.roles.contains(role)),
        }
    }
}

impl Ceiling<'_> {
    /// Allows a label if each of its tags is within the ceiling.
    pub fn check(&self, label: &Label) -> Result<(), Refusal> {
        match label.tags().find(|tag| !self.holds(tag)) {
            Some(tag) => Err(Refusal::missing(tag)),
            None => Ok(()),
        }
    }

    pub fn holds(&self, tag: &Tag) -> bool {
        let policy = self.world.policy;
        match tag {
            Tag::Level(level) => {
                let own = self.scope.level().and_then(|own| policy.rank(own)).unwrap_or(0);
                policy.rank(level).is_some_and(|rank| rank <= own)
            }
            Tag::Compartment(name) => {
                policy.compartments.get(name).is_some_and(|read| self.matches(read, None))
            }
            Tag::Personal { category, person } => self.holds_personal(category, *person),
        }
    }

    /// Whether any of `rules` matches, for data about `person`.
    pub fn matches(&self, rules: &[Rule], person: Option<UserId>) -> bool {
        let user = self.scope.user();
        rules.iter().any(|rule| match rule {
            Rule::Role(role) => self.scope.has_role(role),
            Rule::User(name) => {
                user.is_some_and(|user| user.name.to_lowercase() == name.to_lowercase())
            }
            Rule::Oneself => user.is_some_and(|user| Some(user.id) == person),
            Rule::Relation(relation) => user
                .zip(person)
                .is_some_and(|(user, person)| self.world.facts.related(user.id, relation, person)),
        })
    }

    fn holds_personal(&self, category: &str, person: UserId) -> bool {
        let World { policy, facts } = self.world;
        if matches!(self.scope, Scope::Person(_, only) if only != Some(person)) {
            return false;
        }
        let by_rule = (policy.categories.get(category))
            .is_some_and(|category| self.matches(&category.read, Some(person)));
        let by_emergency = || {
            self.scope.user().is_some_and(|user| facts.emergency(user.id, person))
                && self.matches(&policy.emergency, Some(person))
        };
        facts.exists(person)
            && self.world.serves(category, person, self.purpose)
            && (by_rule || by_emergency())
    }
}
