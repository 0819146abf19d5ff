//! Decides which tags a user, or an instance that acts for users, may hold.

use std::collections::BTreeSet;

use crate::label::{Label, Tag};
use crate::name::{is_among, same_name};
use crate::policy::{Basis, Policy, Rule};
use crate::refusal::Refusal;
use crate::user::{Facts, User, UserId};

/// Makes decisions against the current policy and the current facts about people.
#[derive(Clone, Copy)]
pub struct Evaluator<'a> {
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

/// Whose clearance a ceiling stands for, and how the app's `per` narrows it.
#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    Visitor,
    User(&'a User),
    /// The user's clearance, without the personal tags of anybody but this person.
    Person(&'a User, Option<UserId>),
    /// Only what the class's level and roles grant.
    Class(&'a Class),
}

/// The tags that an instance may come to hold. It is a predicate and not a set, because a medic's
/// set would have a tag for every patient.
#[derive(Clone, Copy)]
pub struct Ceiling<'a> {
    pub evaluator: Evaluator<'a>,
    pub scope: Scope<'a>,
    pub purpose: Option<&'a str>,
}

/// Why a tag is within a ceiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AllowReason<'a> {
    Level,
    Rule(&'a Rule),
    /// Only an open emergency allows the tag, by this rule of `[emergency]`.
    Emergency(&'a Rule),
}

/// Why a tag is outside a ceiling. Show this only to operators, because it tells an unknown person
/// from a forbidden one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DenyReason {
    Level,
    Rule,
    /// There is no such person, or the instance is for another person.
    Person,
    Purpose,
    Consent,
}

impl Evaluator<'_> {
    pub fn class_of(&self, user: &User) -> Class {
        let own = Ceiling { evaluator: *self, scope: Scope::User(user), purpose: None };
        let readable = self.policy.compartments.iter().filter(|(_, read)| own.matches(read, None));
        Class {
            level: self.policy.effective_level(user.level.as_deref()).to_owned(),
            compartments: readable.map(|(name, _)| name.clone()).collect(),
            roles: user.roles.clone(),
        }
    }

    /// Checks that data of this category about `person` may currently be used for `purpose`.
    pub(crate) fn check_purpose(
        &self,
        category: &str,
        person: UserId,
        purpose: Option<&str>,
    ) -> Result<(), DenyReason> {
        let category = self.policy.categories.get(category).ok_or(DenyReason::Rule)?;
        let Some(purposes) = &category.purposes else { return Ok(()) };
        let purpose = purpose.ok_or(DenyReason::Purpose)?;
        match purposes.get(purpose).ok_or(DenyReason::Purpose)? {
            Basis::Always => Ok(()),
            Basis::Consent => {
                self.facts.consents(person, purpose).then_some(()).ok_or(DenyReason::Consent)
            }
        }
    }
}

impl<'a> Scope<'a> {
    /// The user whom this scope stands for. A class has none.
    fn user(self) -> Option<&'a User> {
        match self {
            Scope::User(user) | Scope::Person(user, _) => Some(user),
            Scope::Visitor | Scope::Class(_) => None,
        }
    }

    pub fn level(self) -> Option<&'a str> {
        match self {
            Scope::Class(class) => Some(&class.level),
            _ => self.user()?.level.as_deref(),
        }
    }

    fn has_role(self, role: &str) -> bool {
        match self {
            Scope::Class(class) => is_among(role, &class.roles),
            _ => self.user().is_some_and(|user| is_among(role, &user.roles)),
        }
    }
}

impl<'a> Ceiling<'a> {
    /// Allows a label if each of its tags is within the ceiling.
    pub fn check(&self, label: &Label) -> Result<(), Refusal> {
        match label.tags().find(|tag| !self.holds(tag)) {
            Some(tag) => Err(Refusal::missing(tag)),
            None => Ok(()),
        }
    }

    pub fn holds(&self, tag: &Tag) -> bool {
        self.explain(tag).is_ok()
    }

    /// Whether only an open emergency allows some tag of `label`.
    pub fn needs_emergency(&self, label: &Label) -> bool {
        label.tags().any(|tag| matches!(self.explain(tag), Ok(AllowReason::Emergency(_))))
    }

    /// Whether a tag is within the ceiling, and why.
    pub fn explain(&self, tag: &Tag) -> Result<AllowReason<'a>, DenyReason> {
        let policy = self.evaluator.policy;
        match tag {
            Tag::Level(level) => {
                let own = self.scope.level().and_then(|own| policy.rank(own)).unwrap_or(0);
                policy
                    .rank(level)
                    .filter(|rank| *rank <= own)
                    .map(|_| AllowReason::Level)
                    .ok_or(DenyReason::Level)
            }
            Tag::Compartment(name) => {
                let rule = policy.compartments.get(name).and_then(|read| self.matching(read, None));
                rule.map(AllowReason::Rule).ok_or(DenyReason::Rule)
            }
            Tag::Personal { category, person } => {
                let reason = self.check_reader(category, *person)?;
                self.evaluator.check_purpose(category, *person, self.purpose).map(|()| reason)
            }
        }
    }

    /// Whether any of `rules` matches, for data about `person`.
    pub fn matches(&self, rules: &[Rule], person: Option<UserId>) -> bool {
        self.matching(rules, person).is_some()
    }

    pub fn matching<'r>(&self, rules: &'r [Rule], person: Option<UserId>) -> Option<&'r Rule> {
        let user = self.scope.user();
        rules.iter().find(|rule| match rule {
            Rule::Role(role) => self.scope.has_role(role),
            Rule::User(name) => user.is_some_and(|user| same_name(&user.name, name)),
            Rule::Oneself => user.is_some_and(|user| Some(user.id) == person),
            Rule::Relation(relation) => user.zip(person).is_some_and(|(user, person)| {
                self.evaluator.facts.related(user.id, relation, person)
            }),
        })
    }

    /// Whether the ceiling's user may open the data of `person` by giving a reason.
    pub fn may_declare_emergency(&self, person: UserId) -> bool {
        self.evaluator.facts.exists(person)
            && self.matches(&self.evaluator.policy.emergency, Some(person))
    }

    /// Checks who may read a category of a person's data. [`Evaluator::check_purpose`] checks what
    /// for.
    pub(crate) fn check_reader(
        &self,
        category: &str,
        person: UserId,
    ) -> Result<AllowReason<'a>, DenyReason> {
        let Evaluator { policy, facts } = self.evaluator;
        if matches!(self.scope, Scope::Person(_, only) if only != Some(person))
            || !facts.exists(person)
        {
            return Err(DenyReason::Person);
        }
        let by_rule = (policy.categories.get(category))
            .and_then(|category| self.matching(&category.read, Some(person)));
        let by_emergency = || {
            self.scope.user().filter(|user| facts.emergency(user.id, person))?;
            self.matching(&policy.emergency, Some(person)).map(AllowReason::Emergency)
        };
        by_rule.map(AllowReason::Rule).or_else(by_emergency).ok_or(DenyReason::Rule)
    }
}
