//! Tags, and the labels that are made of them.

use std::collections::BTreeSet;

use crate::user::UserId;

/// One restriction on who may see a piece of data.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tag {
    /// A level above the lowest. [`Policy::label`](crate::Policy::label) adds the levels below it.
    Level(String),
    Compartment(String),
    Personal {
        category: String,
        person: UserId,
    },
}

/// A set of tags. The empty label is the lowest level.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Label(BTreeSet<Tag>);

impl Tag {
    pub fn person(&self) -> Option<UserId> {
        match self {
            Tag::Personal { person, .. } => Some(*person),
            Tag::Level(_) | Tag::Compartment(_) => None,
        }
    }

    pub fn category(&self) -> Option<&str> {
        if let Tag::Personal { category, .. } = self { Some(category) } else { None }
    }

    pub fn name(&self, name_of: impl Fn(UserId) -> String) -> String {
        match self {
            Tag::Personal { category, person } => format!("{category}:{}", name_of(*person)),
            Tag::Level(name) | Tag::Compartment(name) => name.clone(),
        }
    }
}

impl Label {
    /// The least label that both labels flow to.
    #[must_use]
    pub fn join(&self, other: &Label) -> Label {
        self.0.union(&other.0).cloned().collect()
    }

    /// Whether data under this label may go where `other` applies.
    pub fn flows_to(&self, other: &Label) -> bool {
        self.0.is_subset(&other.0)
    }

    /// Joins `other` in place, at a cost that does not grow with this label.
    pub fn raise(&mut self, other: &Label) {
        self.0.extend(other.tags().cloned());
    }

    /// The tags that `other` lacks.
    #[must_use]
    pub fn beyond(&self, other: &Label) -> Label {
        self.tags().filter(|tag| !other.contains(tag)).cloned().collect()
    }

    /// The people who have a personal tag in this label.
    pub fn people(&self) -> BTreeSet<UserId> {
        self.tags().filter_map(Tag::person).collect()
    }

    pub fn contains(&self, tag: &Tag) -> bool {
        self.0.contains(tag)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn tags(&self) -> impl Iterator<Item = &Tag> {
        self.0.iter()
    }

    /// The tags as sorted text, with `name_of` naming each person.
    pub fn names(&self, name_of: impl Fn(UserId) -> String) -> Vec<String> {
        let mut names: Vec<String> = self.tags().map(|tag| tag.name(&name_of)).collect();
        names.sort();
        names
    }
}

impl FromIterator<Tag> for Label {
    fn from_iter<I: IntoIterator<Item = Tag>>(tags: I) -> Label {
        Label(tags.into_iter().collect())
    }
}
