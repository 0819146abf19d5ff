//! The reasons for which the policy refuses an operation.

use std::fmt;

use crate::http_rules::RequestRefusal;
use crate::label::Tag;

/// Why an operation is not allowed. A forbidden person and an unknown one give the same value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The app does not admit visitors.
    SignInNeeded,
    Disabled,
    /// No `allow` rule matches.
    NotAllowed,
    /// The ceiling lacks this level or compartment.
    NotCleared(String),
    /// The ceiling lacks this category of data about the person asked for.
    NotClearedForPerson(String),
    /// The name is missing from the app's `reads`, `writes`, `uses` or `calls`.
    Undeclared {
        list: &'static str,
        name: String,
    },
    /// The address lacks a person although its collection needs one, or the other way round.
    WrongAddress,
    NoWriteRule,
    /// The instance holds this tag, and the destination may not.
    WouldLeak(String),
    /// A spare or a template may not use this service.
    NeedsUser,
    Request(RequestRefusal),
    /// A statement or a row breaks this rule for databases.
    Sql(&'static str),
    TooFewPeople,
    BudgetSpent,
}

impl Refusal {
    pub(crate) fn missing(tag: &Tag) -> Refusal {
        match tag {
            Tag::Level(name) | Tag::Compartment(name) => Refusal::NotCleared(name.clone()),
            Tag::Personal { category, .. } => Refusal::NotClearedForPerson(category.clone()),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Refusal::SignInNeeded => f.write_str("this app does not admit visitors"),
            Refusal::Disabled => f.write_str("the user is disabled"),
            Refusal::NotAllowed => f.write_str("no `allow` rule of this app matches"),
            Refusal::NotCleared(tag) => write!(f, "not cleared for \"{tag}\""),
            Refusal::NotClearedForPerson(category) => {
                write!(f, "not cleared for this person's \"{category}\" data")
            }
            Refusal::Undeclared { list, name } => {
                write!(f, "\"{name}\" is not in the app's `{list}`")
            }
            Refusal::WrongAddress => f.write_str("the address does not fit its collection"),
            Refusal::NoWriteRule => f.write_str("no `write` rule matches"),
            Refusal::WouldLeak(tag) => {
                write!(f, "the instance holds data that the destination may not, with the tag \"{tag}\"")
            }
            Refusal::NeedsUser => f.write_str(
                "an instance that has no user yet may only use a service that `holds` nothing, and that has the app's own `label`",
            ),
            Refusal::Request(refusal) => refusal.fmt(f),
            Refusal::Sql(rule) => f.write_str(rule),
            Refusal::TooFewPeople => {
                f.write_str("fewer than `min_people` are in the group, or have records")
            }
            Refusal::BudgetSpent => f.write_str("the privacy budget is spent"),
        }
    }
}

impl std::error::Error for Refusal {}
