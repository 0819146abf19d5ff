//! An instance's ceiling, in the form that the policies test.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use policy::{App, Ceiling, Label, Scope, Tag, User, UserId};
use sha2::{Digest, Sha256};

use crate::catalog::Catalog;
use crate::stored_label;
use crate::table::Database;

/// Up to this many people are sent as a list, which PostgreSQL can look up in an index.
const MAX_LISTED: usize = 256;
/// There is a role for each combination of this many choices between a list and a bitmap.
const MAX_SLOTS: usize = 3;

/// What a connection may see.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Clearance {
    user: Option<(UserId, String)>,
    /// The tables whose levels and compartments are within the ceiling.
    tables: BTreeSet<usize>,
    /// The levels and compartments within the ceiling, for the labels of private rows.
    tags: Label,
    /// A set of people for each group of categories, and for private rows one for each category. The
    /// key is the end of the setting's name.
    people: BTreeMap<String, Arc<People>>,
    /// The position of the connection's role in [`Roles::members`].
    role: usize,
}

/// A set of people.
#[derive(Debug, PartialEq)]
pub struct People {
    sorted: Vec<UserId>,
    /// What `ppce_rls.is_among` reads: an array, or a bitmap with six bits in each character.
    text: String,
}

/// The roles of one database.
///
/// Instances connect as `login`, which has no rights, and then take one of the `members`. All members
/// have the same grants, and the policies of each are right for any clearance. They differ in speed:
/// one policy for "this person" and "everybody" alike would keep PostgreSQL from using an index.
#[derive(Clone, Debug, PartialEq)]
pub struct Roles {
    pub login: String,
    /// The first is for a user who sees at most one person. In the position of each other, less one,
    /// a bit says whether the groups of that slot have many people.
    pub members: Vec<String>,
}

impl People {
    /// Those of `candidates` whose data of all these categories is within the ceiling.
    pub fn within(
        ceiling: &Ceiling<'_>,
        categories: &BTreeSet<String>,
        candidates: impl Iterator<Item = UserId>,
    ) -> People {
        let holds = |person: &UserId| {
            let tag = |name: &String| Tag::Personal { category: name.clone(), person: *person };
            categories.iter().all(|category| ceiling.holds(&tag(category)))
        };
        let mut sorted: Vec<UserId> = candidates.filter(holds).collect();
        sorted.sort_unstable();
        sorted.dedup();
        let text = if sorted.len() <= MAX_LISTED {
            format!("{{{}}}", join(sorted.iter().map(|id| id.0)))
        } else {
            let mut bits = vec![0; sorted.last().map_or(0, |last| last.0 as usize / 6 + 1)];
            sorted.iter().for_each(|id| bits[id.0 as usize / 6] |= 1 << (id.0 % 6));
            bits.into_iter().map(|bits: u8| char::from(b'0' + bits)).collect()
        };
        People { sorted, text }
    }

    fn covers(&self, other: &People) -> bool {
        self == other || other.sorted.iter().all(|id| self.sorted.binary_search(id).is_ok())
    }
}

/// Whether the ceiling reads these categories by a rule that names no person. The set of people then
/// depends on the purpose alone. Otherwise it has only the user, and people with a relation or an emergency.
pub fn is_read_by_role(ceiling: &Ceiling<'_>, categories: &BTreeSet<String>) -> bool {
    let is_read = |name: &String| {
        let category = ceiling.evaluator.policy.categories.get(name);
        category.is_some_and(|category| ceiling.matches(&category.read, None))
    };
    !matches!(ceiling.scope, Scope::Person(..)) && categories.iter().all(is_read)
}

impl Clearance {
    /// `people` must return [`People::within`] for all who could be within the ceiling.
    pub fn new(
        database: &Database,
        ceiling: &Ceiling<'_>,
        user: Option<&User>,
        people: impl Fn(&BTreeSet<String>) -> Arc<People>,
    ) -> Clearance {
        let policy = ceiling.evaluator.policy;
        let open = database.tables.iter().enumerate().filter(|(_, table)| {
            ceiling.check(&table.rules.label).is_ok() && (table.private.is_none() || user.is_some())
        });
        let levels = policy.levels.iter().cloned().map(Tag::Level);
        let compartments = policy.compartments.keys().cloned().map(Tag::Compartment);
        let mut clearance = Clearance {
            user: user.map(|user| (user.id, user.name.clone())),
            tables: open.map(|(index, _)| index).collect(),
            tags: levels.chain(compartments).filter(|tag| ceiling.holds(tag)).collect(),
            ..Clearance::default()
        };
        let mut slots_with_many = 0;
        let mut sees_one = true;
        for (group, categories) in database.groups().into_iter().enumerate() {
            let people = people(categories);
            slots_with_many |= usize::from(people.sorted.len() > MAX_LISTED) << (group % MAX_SLOTS);
            // Who reads by a role can add a person, and must then see both.
            sees_one &= people.sorted.len() <= 1 && !is_read_by_role(ceiling, categories);
            clearance.people.insert(format!("g{group}"), people);
        }
        clearance.role = if sees_one { 0 } else { 1 + slots_with_many };
        for category in policy.categories.keys().filter(|_| database.has_labelled_private_tables())
        {
            let key = format!("c{}", hex::encode(category));
            clearance.people.insert(key, people(&[category.clone()].into()));
        }
        clearance
    }

    /// The clearance of a spare or a template. What it reads must leave it fit for any user of the app.
    pub fn for_spare(database: &Database, app: &App) -> Clearance {
        let open = database.tables.iter().enumerate().filter(|(_, table)| {
            !table.is_personal()
                && table.private.is_none()
                && table.rules.label.flows_to(&app.label)
        });
        Clearance { tables: open.map(|(index, _)| index).collect(), ..Clearance::default() }
    }

    pub fn user(&self) -> Option<UserId> {
        self.user.as_ref().map(|(id, _)| *id)
    }

    /// Whether a table's levels and compartments are within it.
    pub fn opens(&self, table: usize) -> bool {
        self.tables.contains(&table)
    }

    /// Whether it allows all that `old` does. If not, what was opened under `old` must end.
    pub fn covers(&self, old: &Clearance) -> bool {
        let has_people = |(key, old): (&String, &Arc<People>)| {
            self.people.get(key).is_some_and(|new| new.covers(old))
        };
        (old.user.is_none() || old.user == self.user)
            && old.tables.is_subset(&self.tables)
            && old.tags.flows_to(&self.tags)
            && old.people.iter().all(has_people)
    }

    /// The settings that bind a connection to this clearance. All but the role are under a name that
    /// starts with `secret`, which PostgreSQL lists nowhere, so SQL that escapes the allow-list still
    /// cannot change them.
    pub fn settings(&self, roles: &Roles, secret: &str) -> Vec<(String, String)> {
        let role = &roles.members[self.role];
        let (id, name) = self.user.clone().map(|(id, name)| (id.0.to_string(), name)).unzip();
        let own = [
            ("role", role.clone()),
            ("user", id.unwrap_or_default()),
            ("name", name.unwrap_or_default()),
            ("tables", format!(",{},", join(&self.tables))),
            ("tags", stored_label::common_tags(&self.tags)),
        ];
        let people = self.people.iter().map(|(key, people)| (&**key, people.text.clone()));
        let hidden =
            own.into_iter().chain(people).map(|(key, value)| (format!("{secret}{key}"), value));
        hidden.chain([("role".to_owned(), role.clone())]).collect()
    }
}

impl Roles {
    /// Roles belong to a whole server, so their names contain that of the database.
    pub fn new(catalog: &Catalog, database: &Database) -> Roles {
        let database_name =
            [catalog.scratch.trim_start_matches("ppce_"), &catalog.database].concat();
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let plain = database_name.chars().map(|c| if is_plain(c) { c } else { '_' });
        let hash = hex::encode(&Sha256::digest(&database_name)[..3]);
        let login = format!("ppce_{}_{hash}", plain.take(40).collect::<String>());
        let count = 1 + (1 << database.groups().len().min(MAX_SLOTS));
        Roles { members: (0..count).map(|index| format!("{login}_{index}")).collect(), login }
    }

    /// The login role, and then the members.
    pub fn all(&self) -> Vec<String> {
        [&self.login].into_iter().chain(&self.members).cloned().collect()
    }

    pub(crate) fn for_one(&self) -> &[String] {
        &self.members[..1]
    }

    /// The other members: those that see few people of a group, and those that see many.
    pub(crate) fn for_few_and_many(&self, group: usize) -> (Vec<String>, Vec<String>) {
        let with_bit = |bit: usize| {
            let others = self.members[1..].iter().enumerate();
            let fitting = others.filter(|(slots, _)| slots >> (group % MAX_SLOTS) & 1 == bit);
            fitting.map(|(_, name)| name.clone()).collect()
        };
        (with_bit(0), with_bit(1))
    }
}

fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}
