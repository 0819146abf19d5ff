//! Users, and the facts about them that rules refer to.

use std::collections::BTreeSet;

/// Identifies a user or a person. Ids are never reused, so a reused name inherits nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UserId(pub i64);

impl UserId {
    /// Stands for a name that nobody has, which is then refused like any forbidden person.
    pub const UNKNOWN: UserId = UserId(-1);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub id: UserId,
    pub name: String,
    /// None, or a level that the policy does not list, counts as the lowest.
    pub level: Option<String>,
    pub roles: BTreeSet<String>,
    /// A disabled user is admitted to nothing. Their data stays open to those who may read it.
    pub disabled: bool,
}

/// A role that opens a part of the portal and the API. Neither gives clearance for any data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortalRole {
    /// Manages users, apps, instances and nodes.
    Admin,
    /// Searches, exports and verifies the audit log.
    Auditor,
}

impl PortalRole {
    pub fn name(self) -> &'static str {
        match self {
            PortalRole::Admin => "admin",
            PortalRole::Auditor => "auditor",
        }
    }
}

impl User {
    pub fn has_portal_role(&self, role: PortalRole) -> bool {
        !self.disabled && self.roles.contains(role.name())
    }
}

/// What is true of people right now, beyond a user's own level and roles.
pub trait Facts {
    fn exists(&self, person: UserId) -> bool;
    /// A user's name, for a message.
    fn name_of(&self, user: UserId) -> String {
        format!("#{}", user.0)
    }
    /// Whether `user` is, say, the `"trainer"` of `person`.
    fn related(&self, user: UserId, relation: &str, person: UserId) -> bool;
    fn consents(&self, person: UserId, purpose: &str) -> bool;
    /// Whether `user` has opened the data of `person` in an emergency that still lasts.
    fn emergency(&self, user: UserId, person: UserId) -> bool;
}

/// Facts in which no person exists, so every personal tag is refused.
pub struct NoFacts;

impl Facts for NoFacts {
    fn exists(&self, _: UserId) -> bool {
        false
    }

    fn related(&self, _: UserId, _: &str, _: UserId) -> bool {
        false
    }

    fn consents(&self, _: UserId, _: &str) -> bool {
        false
    }

    fn emergency(&self, _: UserId, _: UserId) -> bool {
        false
    }
}
