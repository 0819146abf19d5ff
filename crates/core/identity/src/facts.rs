//! Audit-logged changes to relations, consents and emergencies.

use audit::Event;
use policy::{User, UserId};
use store::Change;

use crate::accounts::Accounts;
use crate::error::Error;
use crate::exposure::Exposure;
use crate::names::check_text;

const MAX_REASON: usize = 2000;

/// A user's id and name.
type NamedUser<'a> = (UserId, &'a str);

impl Accounts {
    /// Sets whether `user` is, say, the trainer of `person`. Returns whether that changed anything.
    pub fn set_relation(
        &self,
        user: &str,
        relation: &str,
        person: &str,
        holds: bool,
        config: &config::Config,
    ) -> Result<bool, Error> {
        let user = self.find(user)?;
        let person = self.find(person)?;
        self.store.change(|change| {
            let changed = self.set_relation_within(
                change,
                (user.id, &user.name),
                relation,
                (person.id, &person.name),
                holds,
            )?;
            let relate = |holder: Option<store::Person>| {
                let mut holder = holder?;
                holder.relations.entry(person.id).or_default().insert(relation.to_owned());
                Some(holder)
            };
            if changed
                && holds
                && let Some(exposure) =
                    Exposure::of(&self.store, &self.by, config, user.id, relate)?
            {
                change.log(exposure.of_new_rights()?);
            }
            Ok(changed)
        })
    }

    pub fn set_relation_within(
        &self,
        change: &mut Change<'_>,
        (user, user_name): NamedUser<'_>,
        relation: &str,
        (person, person_name): NamedUser<'_>,
        holds: bool,
    ) -> Result<bool, Error> {
        check_text("relation", relation)?;
        let changed = change.set_relation(user, relation, person, holds)?;
        let action = if holds { "relation add" } else { "relation remove" };
        if changed {
            let target = format!("{user_name} as {relation} of {person_name}");
            change.log([self.by.manages(action, target).about(person)]);
        }
        Ok(changed)
    }

    /// Gives or withdraws a consent. Returns whether that changed anything.
    pub fn set_consent(&self, person: &User, purpose: &str, given: bool) -> Result<bool, Error> {
        self.store.change(|change| {
            self.set_consent_within(change, (person.id, &person.name), purpose, given)
        })
    }

    pub fn set_consent_within(
        &self,
        change: &mut Change<'_>,
        (id, name): NamedUser<'_>,
        purpose: &str,
        given: bool,
    ) -> Result<bool, Error> {
        let changed = change.set_consent(id, purpose, given)?;
        let mut entry =
            self.by.manages(if given { "consent give" } else { "consent withdraw" }, name);
        entry.purpose = Some(purpose.to_owned());
        change.log(changed.then(|| entry.about(id)));
        Ok(changed)
    }

    /// Opens a person's data to a user until a time, in milliseconds since 1970. The caller must
    /// have asked the policy.
    pub fn open_emergency(
        &self,
        user: &User,
        person: &User,
        reason: &str,
        until: i64,
    ) -> Result<(), Error> {
        let reason = reason.trim();
        if reason.is_empty() || reason.len() > MAX_REASON {
            return Err(Error::invalid(format!(
                "give a reason of up to {MAX_REASON} bytes, which the person will see"
            )));
        }
        let mut entry = self.by.entry(Event::Emergency, "open").on(&person.name).because(reason);
        entry.emergency = true;
        self.store.change(|change| {
            change.log([entry.about(person.id)]);
            Ok(change.set_emergency(user.id, person.id, Some(until)).map(drop)?)
        })
    }

    /// Ends an emergency early. Returns false if there was none.
    pub fn end_emergency(&self, user: &str, person: &str) -> Result<bool, Error> {
        let user = self.find(user)?;
        let person = self.find(person)?;
        let entry = self.by.manages("emergency end", format!("{} to {}", user.name, person.name));
        self.store.change(|change| {
            let was_open = change.set_emergency(user.id, person.id, None)?;
            change.log(was_open.then(|| entry.about(person.id)));
            Ok(was_open)
        })
    }
}
