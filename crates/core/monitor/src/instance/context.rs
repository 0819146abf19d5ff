//! The current policy and users, as they apply to one instance.

use audit::{Entry, Event};
use policy::{Ceiling, Label, Scope, User};
use store::RecordSet;
use telemetry::{InstanceId, RequestId};

use super::error::InstanceError;
use super::location::Location;
use crate::rules::Rules;

/// Text that an app has chosen is cut to this many bytes in an audit entry. Any valid address is shorter.
const MAX_TEXT: usize = 2048;

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub rules: &'a Rules,
    pub instance: InstanceId,
    pub app: &'a config::App,
    pub ceiling: Ceiling<'a>,
    /// None for an instance that serves a class or a visitor.
    pub user: Option<&'a User>,
    /// The operator or the job that runs a command in that user's name.
    pub operator: Option<&'a str>,
    /// The request that the instance is serving, if it is serving exactly one.
    pub request: Option<RequestId>,
}

/// Whom an instance serves.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Principal {
    /// None for a visitor, a class or a spare.
    pub user: Option<String>,
    pub roles: Vec<String>,
    pub level: String,
}

/// An operation of an instance, in the terms of the audit log.
#[derive(Clone, Copy)]
pub(super) struct Operation<'a> {
    pub event: Event,
    pub action: &'static str,
    pub target: Option<&'a str>,
}

impl<'a> Operation<'a> {
    pub fn new(event: Event, action: &'static str, target: &'a str) -> Operation<'a> {
        Operation { event, action, target: Some(target) }
    }
}

impl Context<'_> {
    pub fn principal(&self) -> Principal {
        let roles = match self.ceiling.scope {
            Scope::Class(class) => Some(&class.roles),
            _ => self.user.map(|user| &user.roles),
        };
        Principal {
            user: self.user.map(|user| user.name.clone()),
            roles: roles.into_iter().flatten().cloned().collect(),
            level: self.rules.config.policy.effective_level(self.ceiling.scope.level()).to_owned(),
        }
    }

    /// The directory at a location, and its label. Neither shows whether there is such a person.
    pub fn resolve(&self, location: &Location) -> Result<(RecordSet, Label), InstanceError> {
        if self.rules.relabelled.contains(&location.collection) {
            return Err(InstanceError::Unavailable(
                "the collection's label has been changed, and ppce has yet to be reloaded".into(),
            ));
        }
        let person = location.person.as_deref().map(|name| self.rules.people.id_of(name));
        let record_set = RecordSet { collection: location.collection.clone(), person };
        let label = self.ceiling.evaluator.label_at(record_set.address()).unwrap_or_default();
        Ok((record_set, label))
    }

    /// An audit entry for an operation, without tags.
    pub fn entry(&self, operation: Operation<'_>) -> Entry {
        let mut entry = Entry::new(operation.event, operation.action).by(self.user);
        entry.target = operation.target.map(|target| clip(target).to_owned());
        entry.app = Some(self.app.name.clone());
        entry.operator = self.operator.map(str::to_owned);
        entry.instance = Some(self.instance.to_string());
        entry.purpose = self.ceiling.purpose.map(str::to_owned);
        entry.request_id = entry.request_id.or_else(|| self.request.map(|id| id.to_string()));
        entry
    }

    /// Gives an entry the tags of `label`, and flags it if only an emergency allows one of them.
    pub fn tagged(&self, mut entry: Entry, label: &Label) -> Vec<Entry> {
        entry.emergency = self.ceiling.needs_emergency(label);
        self.rules.tagged(entry, label)
    }
}

pub(super) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT)]
}
