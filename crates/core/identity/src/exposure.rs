//! Finds whose data a change of rights exposes, and to whom.
//!
//! When an admin opens a person's data to somebody, the admin included, that shows in the person's
//! trail. The entries are in the audit log before the change is in force. An operator's changes get
//! no such entries, because the operator can read the state directory anyway.

use audit::{Actor, Entry};
use config::Config;
use policy::{Evaluator, Label, Tag, UserId};
use store::{Person, Store};

use crate::directory::UserDirectory;

/// The action of an entry for data that a user can now read. Its target is that user.
pub const GRANTED: &str = "access granted";
/// The same for data that the user can now open in an emergency.
pub const GRANTED_EMERGENCY: &str = "emergency access granted";
/// Whoever sets a user's password can sign in as that user, and so gains all that the user can
/// read.
pub const PASSWORD_SET: &str = "reader's password set";

/// One user's rights before and after a change that has not been committed yet.
pub(crate) struct Exposure<'a> {
    by: &'a Actor,
    config: &'a Config,
    user: UserId,
    before: UserDirectory,
    after: UserDirectory,
}

impl<'a> Exposure<'a> {
    /// Returns None unless `by` is an admin. `change` turns the user as they are into what they
    /// will be.
    ///
    /// Call it within the store's transaction, which is invisible to this read and keeps other
    /// changes out.
    pub fn of(
        store: &Store,
        by: &'a Actor,
        config: &'a Config,
        user: UserId,
        change: impl FnOnce(Option<Person>) -> Option<Person>,
    ) -> Result<Option<Exposure<'a>>, store::Error> {
        if !matches!(by, Actor::User(_)) {
            return Ok(None);
        }
        let before = UserDirectory::load(store)?;
        let mut after = before.clone();
        if let Some(person) = change(before.person(user).cloned()) {
            after.preview(person);
        }
        Ok(Some(Exposure { by, config, user, before, after }))
    }

    /// The entries for all that the user can read after the change, and could not before.
    pub fn of_new_rights(&self) -> Vec<Entry> {
        let others = self.everybody().filter(|person| *person != self.user);
        let (readable, in_emergency) = self.gains(Some(&self.before), others);
        [self.entries(GRANTED, readable), self.entries(GRANTED_EMERGENCY, in_emergency)].concat()
    }

    /// The entries for all that somebody with the user's password can read, unless that is the
    /// user.
    pub fn of_new_password(&self) -> Vec<Entry> {
        if matches!(self.by, Actor::User(admin) if admin.id == self.user) {
            return Vec::new();
        }
        let (readable, in_emergency) = self.gains(None, self.everybody());
        self.entries(PASSWORD_SET, [readable, in_emergency].concat())
    }

    fn everybody(&self) -> impl Iterator<Item = UserId> {
        self.after.people(None).map(|person| person.user.id)
    }

    /// The tags of `people` that the user gains: those to read, and those to open in an emergency.
    fn gains(
        &self,
        before: Option<&UserDirectory>,
        people: impl Iterator<Item = UserId>,
    ) -> (Vec<Tag>, Vec<Tag>) {
        let policy = &self.config.policy;
        let shows_people = |app: &&config::App| app.has_about() || !app.policy.uses.is_empty();
        let apps: Vec<_> = self
            .config
            .apps
            .values()
            .filter(shows_people)
            .map(|app| (&*app.name, &app.policy))
            .collect();
        let mut readable = Vec::new();
        let mut in_emergency = Vec::new();
        for person in people {
            let [old, new] = [before, Some(&self.after)].map(|facts| {
                let reach = facts.and_then(|facts| {
                    Some(Evaluator { policy, facts }.reach(facts.user(self.user)?, person, &apps))
                });
                reach.unwrap_or_default()
            });
            let tag = |category: &str| Tag::Personal { category: category.to_owned(), person };
            readable.extend(
                Evaluator { policy, facts: &self.after }.gained(&old, &new).into_iter().map(tag),
            );
            if new.opens_more_than(&old) {
                in_emergency.extend(policy.categories.keys().map(|category| tag(category)));
            }
        }
        (readable, in_emergency)
    }

    fn entries(&self, action: &str, tags: Vec<Tag>) -> Vec<Entry> {
        if tags.is_empty() {
            return Vec::new();
        }
        let entry = self.by.manages(action, self.after.name_of(self.user));
        entry.tagged(&Label::from_iter(tags), |id| self.after.name_of(id))
    }
}
