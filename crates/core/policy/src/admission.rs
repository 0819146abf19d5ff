//! Decides whether a request may reach an app, and which instance serves it.

use std::collections::BTreeSet;

use crate::ceiling::{Ceiling, Class, Evaluator, Scope};
use crate::label::{Label, Tag};
use crate::policy::Rule;
use crate::refusal::Refusal;
use crate::user::{User, UserId};

/// What the policy says about one app.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct App {
    pub per: Per,
    pub allow: Allow,
    /// The label that each instance starts with.
    pub label: Label,
    pub purpose: Option<String>,
    /// The categories of data that the app shows about the people whom its paths name.
    pub about: BTreeSet<String>,
    /// Whether the app runs on servers that ppce does not confine, so that it has no instances.
    pub has_backends: bool,
    pub reads: BTreeSet<String>,
    pub writes: BTreeSet<String>,
    /// The services that it uses.
    pub uses: BTreeSet<String>,
    pub databases: BTreeSet<String>,
    /// Whether the operator trusts it to write one person's data while it holds another's.
    pub mixes_people: bool,
    pub calls: BTreeSet<String>,
}

/// The person whom a request's path names, and the categories of data that it shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub person: UserId,
    pub categories: BTreeSet<String>,
}

/// Who shares an instance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Per {
    Request,
    #[default]
    User,
    Person,
    Class,
}

/// Who may use an app.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Allow {
    /// Anonymous visitors too.
    Anyone,
    #[default]
    SignedIn,
    Rules(Vec<Rule>),
}

/// Identifies the instance that serves a request. `None` stands for a visitor, or for a path that
/// names nobody.
///
/// An instance's key never changes: routing by its current label would tell a user what somebody
/// else has read.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum InstanceKey {
    /// Matches no instance: each request gets a new one.
    Fresh(Option<UserId>),
    User(UserId),
    Person(UserId, Option<UserId>),
    Class(Option<Class>),
}

/// Proof that a request was admitted. Only [`Evaluator::admit`] makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admission {
    key: InstanceKey,
    label: Label,
}

impl Evaluator<'_> {
    /// Decides a request by `user` (None for a visitor) whose path names `subject`.
    pub fn admit(
        &self,
        app: &App,
        user: Option<&User>,
        subject: Option<&Subject>,
    ) -> Result<Admission, Refusal> {
        let person = subject.map(|subject| subject.person);
        if user.is_some_and(|user| user.disabled) {
            return Err(Refusal::Disabled);
        }
        let scope = user.map_or(Scope::Visitor, Scope::User);
        let own = Ceiling { evaluator: *self, scope, purpose: app.purpose.as_deref() };
        app.check_allow(&own, person)?;
        let key = match (app.per, user) {
            (Per::Class, _) => InstanceKey::Class(user.map(|user| self.class_of(user))),
            (Per::Request, _) | (_, None) => InstanceKey::Fresh(user.map(|user| user.id)),
            (Per::User, Some(user)) => InstanceKey::User(user.id),
            (Per::Person, Some(user)) => InstanceKey::Person(user.id, person),
        };
        let label = app.label_about(subject);
        // A backend is trusted to keep the users of its level apart, so each has their own ceiling.
        let scope = if app.has_backends { Some(scope) } else { key.scope(user) };
        let scope = scope.ok_or(Refusal::NotAllowed)?;
        Ceiling { scope, ..own }.check(&label)?;
        Ok(Admission { key, label })
    }
}

impl Admission {
    pub fn key(&self) -> &InstanceKey {
        &self.key
    }

    pub fn into_key(self) -> InstanceKey {
        self.key
    }

    /// The tags that the instance holds once it has received the request.
    pub fn label(&self) -> &Label {
        &self.label
    }
}

impl App {
    pub(crate) fn check_allow(
        &self,
        ceiling: &Ceiling<'_>,
        person: Option<UserId>,
    ) -> Result<(), Refusal> {
        match (&self.allow, ceiling.scope) {
            (Allow::Anyone, _) => Ok(()),
            (_, Scope::Visitor) => Err(Refusal::SignInNeeded),
            (Allow::SignedIn, _) => Ok(()),
            (Allow::Rules(rules), _) if ceiling.matches(rules, person) => Ok(()),
            (Allow::Rules(_), _) => Err(Refusal::NotAllowed),
        }
    }

    /// The tags that an instance holds once it has received a request whose path names `subject`.
    pub fn label_about(&self, subject: Option<&Subject>) -> Label {
        let personal = subject.into_iter().flat_map(|Subject { person, categories }| {
            categories.iter().map(|name| Tag::Personal { category: name.clone(), person: *person })
        });
        self.label.tags().cloned().chain(personal).collect()
    }

    /// Whether the app uses the database of `DATABASE.TABLE`.
    pub fn has_table(&self, name: &str) -> bool {
        name.split_once('.').is_some_and(|(database, _)| self.databases.contains(database))
    }

    /// Each way in which one of the app's paths can name a person: one for each category.
    pub fn subjects(&self, person: UserId) -> impl Iterator<Item = Subject> {
        self.about.iter().map(move |name| Subject { person, categories: [name.clone()].into() })
    }
}

impl InstanceKey {
    /// The user whom the instance serves. A class's instance and a visitor's have none.
    pub fn user(&self) -> Option<UserId> {
        match self {
            InstanceKey::Fresh(user) => *user,
            InstanceKey::User(user) | InstanceKey::Person(user, _) => Some(*user),
            InstanceKey::Class(_) => None,
        }
    }

    /// The scope of an instance with this key, given the current state of its user. Returns None if
    /// that user has been removed or disabled.
    pub fn scope<'a>(&'a self, user: Option<&'a User>) -> Option<Scope<'a>> {
        let user = user.filter(|user| Some(user.id) == self.user() && !user.disabled);
        match self {
            InstanceKey::Fresh(None) | InstanceKey::Class(None) => Some(Scope::Visitor),
            InstanceKey::Fresh(Some(_)) | InstanceKey::User(_) => user.map(Scope::User),
            InstanceKey::Person(_, person) => user.map(|user| Scope::Person(user, *person)),
            InstanceKey::Class(Some(class)) => Some(Scope::Class(class)),
        }
    }
}

impl Per {
    pub fn as_str(self) -> &'static str {
        match self {
            Per::Request => "request",
            Per::User => "user",
            Per::Person => "person",
            Per::Class => "class",
        }
    }
}
