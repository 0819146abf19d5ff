//! Finds whose data a change of rights exposes, and to whom.
//!
//! When an admin opens a person's data to somebody, the admin included, that shows in the person's
//! trail. The entries are in the audit log before the change is in force. An operator's changes get
//! no such entries, because the operator can read the state directory anyway.

use std::collections::{BTreeSet, HashMap};

use audit::{Actor, Entry};
use config::Config;
use policy::{Evaluator, Facts, Label, Tag, UserId};
use store::{Error, Person, Store};

/// Stands for each person to whom the user has neither a relation nor an emergency. Rules treat all of
/// those alike, so they are loaded only if the user gains something of them.
const STRANGER: UserId = UserId(i64::MAX);

/// The action of an entry for data that a user can now read. Its target is that user.
pub const GRANTED: &str = "access granted";
/// The same for data that the user can now open in an emergency.
pub const GRANTED_EMERGENCY: &str = "emergency access granted";
/// Whoever sets a user's password can sign in as that user, and so gains all that the user can
/// read.
pub const PASSWORD_SET: &str = "reader's password set";

/// One user's rights before and after a change that has not been committed yet.
pub(crate) struct Exposure<'a> {
    store: &'a Store,
    by: &'a Actor,
    config: &'a Config,
    before: Option<Rights>,
    after: Rights,
}

type Names = HashMap<UserId, String>;

/// The facts on which one user's reach depends.
struct Rights(Person);

/// The categories of one person's data that the user gains.
#[derive(Default)]
struct Gain<'a> {
    readable: BTreeSet<&'a str>,
    in_emergency: BTreeSet<&'a str>,
}

impl<'a> Exposure<'a> {
    /// Returns None unless `by` is an admin. `change` turns the user as they are into what they
    /// will be.
    ///
    /// Call it within the store's transaction, which is invisible to this read and keeps other
    /// changes out.
    pub fn of(
        store: &'a Store,
        by: &'a Actor,
        config: &'a Config,
        user: UserId,
        change: impl FnOnce(Option<Person>) -> Option<Person>,
    ) -> Result<Option<Exposure<'a>>, Error> {
        if !matches!(by, Actor::User(_)) {
            return Ok(None);
        }
        let before = store.person(user)?;
        let after = change(before.clone()).map(Rights);
        Ok(after.map(|after| Exposure { store, by, config, before: before.map(Rights), after }))
    }

    /// The entries for all that the user can read after the change, and could not before.
    pub fn of_new_rights(&self) -> Result<Vec<Entry>, Error> {
        let ([readable, in_emergency], names) = self.gains(self.before.as_ref(), None)?;
        let mut entries = self.entries(GRANTED, readable, &names);
        entries.extend(self.entries(GRANTED_EMERGENCY, in_emergency, &names));
        Ok(entries)
    }

    /// The entries for all that somebody with the user's password can read, unless that is the
    /// user.
    pub fn of_new_password(&self) -> Result<Vec<Entry>, Error> {
        let user = self.after.0.user.id;
        if matches!(self.by, Actor::User(admin) if admin.id == user) {
            return Ok(Vec::new());
        }
        let ([readable, in_emergency], names) = self.gains(None, Some(user))?;
        Ok(self.entries(PASSWORD_SET, [readable, in_emergency].concat(), &names))
    }

    /// The tags that the user gains of all others and of `also`: those to read, those to open in an
    /// emergency, and the names of their people.
    fn gains(
        &self,
        before: Option<&Rights>,
        also: Option<UserId>,
    ) -> Result<([Vec<Tag>; 2], Names), Error> {
        let Person { user, relations, emergencies, .. } = &self.after.0;
        let known = relations.keys().chain(emergencies.keys()).filter(|id| **id != user.id);
        let known: HashMap<_, _> =
            known.copied().chain(also).map(|id| (id, self.gain(before, id))).collect();
        let of_strangers = self.gain(before, STRANGER);
        let mut names = HashMap::new();
        if of_strangers.is_empty() {
            for (id, _) in known.iter().filter(|(_, gain)| !gain.is_empty()) {
                names.extend(self.store.user(*id)?.map(|person| (*id, person.name)));
            }
        } else {
            names.extend(self.store.users()?.into_iter().map(|person| (person.id, person.name)));
        }
        let (mut readable, mut in_emergency) = (Vec::new(), Vec::new());
        for person in names.keys().copied().filter(|id| *id != user.id || also.is_some()) {
            let gain = known.get(&person).unwrap_or(&of_strangers);
            let tag = |category: &&str| Tag::Personal { category: (*category).to_owned(), person };
            readable.extend(gain.readable.iter().map(tag));
            in_emergency.extend(gain.in_emergency.iter().map(tag));
        }
        Ok(([readable, in_emergency], names))
    }

    fn gain<'b>(&'b self, before: Option<&'b Rights>, person: UserId) -> Gain<'b> {
        let policy = &self.config.policy;
        let shows_people = |app: &&config::App| app.has_about() || !app.policy.uses.is_empty();
        let apps = self.config.apps.values().filter(shows_people);
        let apps: Vec<_> = apps.map(|app| (&*app.name, &app.policy)).collect();
        let [old, new] = [before, Some(&self.after)].map(|rights| {
            let reach =
                |facts: &'b Rights| Evaluator { policy, facts }.reach(&facts.0.user, person, &apps);
            rights.map(reach).unwrap_or_default()
        });
        let all = policy.categories.keys().map(String::as_str);
        Gain {
            readable: Evaluator { policy, facts: &self.after }.gained(&old, &new),
            in_emergency: all.filter(|_| new.opens_more_than(&old)).collect(),
        }
    }

    fn entries(&self, action: &str, tags: Vec<Tag>, names: &Names) -> Vec<Entry> {
        if tags.is_empty() {
            return Vec::new();
        }
        let entry = self.by.manages(action, &self.after.0.user.name);
        entry.tagged(&Label::from_iter(tags), |id| names.get(&id).cloned().unwrap_or_default())
    }
}

impl Gain<'_> {
    fn is_empty(&self) -> bool {
        self.readable.is_empty() && self.in_emergency.is_empty()
    }
}

impl Facts for Rights {
    fn exists(&self, _: UserId) -> bool {
        true
    }

    fn related(&self, _: UserId, relation: &str, person: UserId) -> bool {
        self.0.relations.get(&person).is_some_and(|all| policy::is_among(relation, all))
    }

    /// A reach is for any purpose.
    fn consents(&self, _: UserId, _: &str) -> bool {
        true
    }

    fn emergency(&self, _: UserId, person: UserId) -> bool {
        self.0.emergencies.get(&person).is_some_and(|until| *until > clock::now_ms())
    }
}
