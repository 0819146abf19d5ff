//! An in-memory copy of all users.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use clock::{Clock, SystemClock};
use policy::{Facts, User, UserId, fold};
use store::{Person, Store};

use crate::error::Error;

/// Loading one user costs about ten times as much as that user's share of loading all.
const MAX_LOADED_SINGLY: usize = 2000;

/// All users and the facts about them, in memory, so that no decision waits for a database.
#[derive(Clone)]
pub struct UserDirectory {
    /// The store's revision that this copy shows. None until it is first loaded.
    pub revision: Option<i64>,
    by_id: HashMap<UserId, Person>,
    by_name: BTreeMap<String, UserId>,
    by_alias: HashMap<String, UserId>,
    /// When emergencies end, in milliseconds since 1970.
    endings: BTreeSet<i64>,
    clock: Arc<dyn Clock>,
}

impl UserDirectory {
    /// An empty directory, in which emergencies end by `clock`.
    pub fn new(clock: Arc<dyn Clock>) -> UserDirectory {
        UserDirectory {
            revision: None,
            by_id: HashMap::new(),
            by_name: BTreeMap::new(),
            by_alias: HashMap::new(),
            endings: BTreeSet::new(),
            clock,
        }
    }

    pub fn load(store: &Store) -> Result<UserDirectory, store::Error> {
        let mut directory = UserDirectory::new(Arc::new(SystemClock));
        directory.update(store.people(None)?);
        Ok(directory)
    }

    /// Loads at least these users, for a question that concerns nobody else.
    pub fn load_some(
        store: &Store,
        ids: impl IntoIterator<Item = UserId>,
    ) -> Result<UserDirectory, store::Error> {
        let ids = BTreeSet::from_iter(ids);
        if ids.len() > MAX_LOADED_SINGLY {
            return UserDirectory::load(store);
        }
        let people = ids.into_iter().map(|id| store.person(id).map(|person| (id, person)));
        let mut directory = UserDirectory::new(Arc::new(SystemClock));
        directory.update((0, people.collect::<Result<_, _>>()?));
        Ok(UserDirectory { revision: None, ..directory })
    }

    /// Loads a user, and all who have a relation or an emergency with that user.
    pub fn load_around(store: &Store, id: UserId) -> Result<UserDirectory, store::Error> {
        UserDirectory::load_some(store, store.linked_to(id)?.into_iter().chain([id]))
    }

    /// Applies the changes that [`Store::people`] has found since this directory's revision.
    pub fn update(&mut self, (revision, changed): (i64, BTreeMap<UserId, Option<Person>>)) {
        self.by_id.reserve(changed.len().saturating_sub(self.by_id.len()));
        // The changes are in the order of ids, so a name is released before it is taken again.
        for (id, person) in changed {
            if let Some(old) = self.by_id.remove(&id) {
                self.by_name.remove(&old.folded);
                // The alias may have passed to a user with a lower id.
                for alias in old.aliases.iter().map(|alias| fold(alias)) {
                    if self.by_alias.get(&alias) == Some(&id) {
                        self.by_alias.remove(&alias);
                    }
                }
            }
            if let Some(person) = person {
                self.endings.extend(person.emergencies.values());
                self.by_alias.extend(person.aliases.iter().map(|alias| (fold(alias), id)));
                self.by_name.insert(person.folded.clone(), id);
                self.by_id.insert(id, person);
            }
        }
        self.revision = Some(revision);
    }

    /// Whether an emergency has ended since the last call to [`UserDirectory::forget_ended`].
    pub fn has_ended(&self) -> bool {
        self.endings.first().is_some_and(|first| *first <= self.clock.now_ms())
    }

    /// Whether the user has an emergency open, for any person.
    pub fn is_in_emergency(&self, user: UserId) -> bool {
        self.person(user).is_some_and(|holder| {
            holder.emergencies.values().any(|until| *until > self.clock.now_ms())
        })
    }

    pub fn forget_ended(&mut self) {
        self.endings = self.endings.split_off(&(self.clock.now_ms() + 1));
    }

    pub fn user(&self, id: UserId) -> Option<&User> {
        self.by_id.get(&id).map(|person| &person.user)
    }

    pub fn person(&self, id: UserId) -> Option<&Person> {
        self.by_id.get(&id)
    }

    pub fn find(&self, name: &str) -> Result<&User, Error> {
        self.user(self.id_of(name)).ok_or_else(|| Error::NoUser(name.to_owned()))
    }

    /// Returns the id of the user with this name, or [`UserId::UNKNOWN`] if there is none.
    pub fn id_of(&self, name: &str) -> UserId {
        self.by_name.get(&fold(name)).copied().unwrap_or(UserId::UNKNOWN)
    }

    pub fn with_alias(&self, alias: &str) -> Option<UserId> {
        self.by_alias.get(&fold(alias)).copied()
    }

    /// Returns a user's name. A removed user is named by id.
    pub fn name_of(&self, id: UserId) -> String {
        match self.user(id) {
            Some(user) => user.name.clone(),
            None if id == UserId::UNKNOWN => "?".to_owned(),
            None => format!("#{}", id.0),
        }
    }

    /// Lists each relation as (user, relation, person), in the order of the users' names.
    pub fn relations(&self) -> impl Iterator<Item = (&User, &str, &User)> {
        self.people(None).flat_map(move |holder| {
            let others =
                holder.relations.iter().filter_map(|(id, all)| Some((self.user(*id)?, all)));
            others.flat_map(move |(person, all)| {
                all.iter().map(move |relation| (&holder.user, &**relation, person))
            })
        })
    }

    /// Lists people in the order of their names, starting after the name `after`.
    pub fn people(&self, after: Option<&str>) -> impl Iterator<Item = &Person> {
        let start = after.map_or(Bound::Unbounded, |name| Bound::Excluded(fold(name)));
        self.by_name.range((start, Bound::Unbounded)).filter_map(|(_, id)| self.by_id.get(id))
    }
}

impl Facts for UserDirectory {
    fn exists(&self, person: UserId) -> bool {
        self.by_id.contains_key(&person)
    }

    fn name_of(&self, user: UserId) -> String {
        UserDirectory::name_of(self, user)
    }

    fn related(&self, user: UserId, relation: &str, person: UserId) -> bool {
        let relations = self.by_id.get(&user).and_then(|user| user.relations.get(&person));
        relations.is_some_and(|relations| policy::is_among(relation, relations))
    }

    fn consents(&self, person: UserId, purpose: &str) -> bool {
        self.by_id.get(&person).is_some_and(|person| person.consents.contains(purpose))
    }

    fn emergency(&self, user: UserId, person: UserId) -> bool {
        let until = self.by_id.get(&user).and_then(|user| user.emergencies.get(&person));
        until.is_some_and(|until| *until > self.clock.now_ms())
    }
}
