//! The rules that an operator declares, and questions about them that involve no user.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::label::{Label, Tag};

/// The operator's rules about data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The names of the levels, lowest first.
    pub levels: Vec<String>,
    /// Each compartment with its `read` rules.
    pub compartments: BTreeMap<String, Vec<Rule>>,
    pub categories: BTreeMap<String, Category>,
    pub collections: BTreeMap<String, Collection>,
    /// The label and the `write` rules of each table of a database, as `DATABASE.TABLE`.
    pub tables: BTreeMap<String, Collection>,
    pub services: BTreeMap<String, Service>,
    /// Who may open one person's data by giving a reason.
    pub emergency: Vec<Rule>,
}

/// One way to be allowed. A list of rules means "any of these".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rule {
    /// `self`: the user is the person whom the data is about.
    Oneself,
    Role(String),
    Relation(String),
    User(String),
}

/// A kind of personal data, with one tag per person.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Category {
    pub read: Vec<Rule>,
    /// The purposes that the data may be used for. None allows every purpose.
    pub purposes: Option<BTreeMap<String, Basis>>,
}

/// Whether a purpose needs the person's consent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Always,
    Consent,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Collection {
    /// The collection's levels and compartments.
    pub label: Label,
    /// If there is any category, the collection has a separate set of records for each person.
    pub categories: BTreeSet<String>,
    pub write: Vec<Rule>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub label: Label,
    /// The categories of personal data that the service is trusted with.
    pub holds: BTreeSet<String>,
    /// Further levels and compartments that it may be sent, and that its responses do not carry.
    pub receives: Label,
}

impl Policy {
    /// The label that a level or compartment stands for.
    pub fn label(&self, name: &str) -> Option<Label> {
        if let Some(rank) = self.rank(name) {
            return Some(self.levels[1..=rank].iter().cloned().map(Tag::Level).collect());
        }
        let known = self.compartments.contains_key(name);
        known.then(|| Label::from_iter([Tag::Compartment(name.to_owned())]))
    }

    pub fn collection_or_table(&self, name: &str) -> Option<&Collection> {
        self.collections.get(name).or_else(|| self.tables.get(name))
    }

    /// The position of a level, from 0 for the lowest.
    pub fn rank(&self, level: &str) -> Option<usize> {
        self.levels.iter().position(|known| known == level)
    }

    /// The level that a stored level counts as. One that is missing or unknown counts as the
    /// lowest.
    pub fn effective_level(&self, level: Option<&str>) -> &str {
        let rank = level.and_then(|level| self.rank(level)).unwrap_or(0);
        self.levels.get(rank).map_or("", String::as_str)
    }

    /// Whether a node with this ceiling may run an instance for a user of `level`.
    pub fn fits_under(&self, level: &str, ceiling: Option<&str>) -> bool {
        ceiling.is_none_or(|ceiling| {
            self.rank(level).zip(self.rank(ceiling)).is_some_and(|(own, most)| own <= most)
        })
    }

    /// The relations that rules about data refer to.
    pub fn relations(&self) -> BTreeSet<&str> {
        let lists = self
            .categories
            .values()
            .map(|category| &category.read)
            .chain(self.collections.values().chain(self.tables.values()).map(|it| &it.write));
        let rules = lists.chain([&self.emergency]).flatten();
        rules
            .filter_map(|rule| if let Rule::Relation(name) = rule { Some(&**name) } else { None })
            .collect()
    }

    /// The purposes that some category needs consent for.
    pub fn purposes_by_consent(&self) -> BTreeSet<&str> {
        let all = self.categories.values().flat_map(|category| category.purposes.iter().flatten());
        all.filter(|(_, basis)| **basis == Basis::Consent).map(|(name, _)| &**name).collect()
    }

    /// The collections of `before` whose records this policy would protect less.
    pub fn lowers<'a>(&self, before: &'a Policy) -> Vec<&'a str> {
        let lowered = |name: &str, old: &Collection| {
            self.collections.get(name).is_some_and(|new| {
                !old.label.flows_to(&new.label)
                    || !old.categories.is_subset(&new.categories)
                    || before.levels.iter().any(|level| {
                        !before.is_cleared_for(level, &old.label)
                            && self.is_cleared_for(level, &new.label)
                    })
            })
        };
        let collections = before.collections.iter();
        collections.filter(|(name, old)| lowered(name, old)).map(|(name, _)| &**name).collect()
    }

    /// Whether a user at `level` is cleared for each level in `label`.
    fn is_cleared_for(&self, level: &str, label: &Label) -> bool {
        let own = self.label(self.effective_level(Some(level))).unwrap_or_default();
        label.tags().all(|tag| !matches!(tag, Tag::Level(_)) || own.contains(tag))
    }
}

impl Rule {
    /// Reads `self`, `role:NAME`, `relation:NAME` or `user:NAME`.
    pub fn parse(text: &str) -> Option<Rule> {
        match text.split_once(':') {
            None => (text == "self").then_some(Rule::Oneself),
            Some((_, "")) => None,
            Some(("role", name)) => Some(Rule::Role(name.to_owned())),
            Some(("relation", name)) => Some(Rule::Relation(name.to_owned())),
            Some(("user", name)) => Some(Rule::User(name.to_owned())),
            Some(_) => None,
        }
    }

    /// Describes a list of rules, as in "self or role:medic".
    pub fn either(rules: &[Rule]) -> String {
        let words: Vec<String> = rules.iter().map(ToString::to_string).collect();
        if words.is_empty() { "nobody".to_owned() } else { words.join(" or ") }
    }

    /// Whether the rule only makes sense for data that is about a person.
    pub fn needs_person(&self) -> bool {
        matches!(self, Rule::Oneself | Rule::Relation(_))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Rule::Oneself => f.write_str("self"),
            Rule::Role(name) => write!(f, "role:{name}"),
            Rule::Relation(name) => write!(f, "relation:{name}"),
            Rule::User(name) => write!(f, "user:{name}"),
        }
    }
}
