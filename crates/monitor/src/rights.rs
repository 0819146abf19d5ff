//! What users can do about people's data: see who has read their own, and open another's in an emergency.

use audit::{Actor, Event, Row};
use labels::{Ceiling, Scope, User, UserId};
use store::Filter;

use crate::{Error, Monitor};

impl Monitor {
    /// The entries about a person, newest first.
    pub async fn trail(
        &self,
        person: UserId,
        before: Option<u64>,
        limit: usize,
    ) -> Result<Vec<Row>, Error> {
        let filter = Filter { person: Some(person), user: None };
        Ok(self.ask(move |store| store.log().newest(filter, before, limit)).await?)
    }

    /// Opens a person's data to `user`, and returns until when, in milliseconds since 1970.
    pub async fn open_emergency(
        &self,
        user: &User,
        name: &str,
        reason: &str,
    ) -> Result<i64, Error> {
        let (person, allowed, duration) = {
            let current = self.current.read();
            let ceiling =
                Ceiling { world: current.world(), scope: Scope::User(user), purpose: None };
            let id = current.people.id_of(name);
            (
                current.people.user(id).cloned(),
                ceiling.may_declare_emergency(id),
                current.site.config.emergency,
            )
        };
        let (accounts, user, reason) =
            (self.accounts(Actor::User(user.clone())), user.clone(), reason.to_owned());
        let Some(person) = person.clone().filter(|_| allowed) else {
            let why = "no `allow` rule of [emergency] matches for this person";
            let entry = accounts.by.entry(Event::Refused, "emergency").because(why);
            let _ = self
                .recorder
                .record(vec![
                    person.iter().fold(entry, |entry, it| entry.on(&it.name).about(it.id)),
                ])
                .await;
            return Err(Error::Refused(why.to_owned()));
        };
        let until = store::now_ms() + duration.as_millis() as i64;
        identity::blocking(move || accounts.open_emergency(&user, &person, &reason, until)).await?;
        self.revoke().await.map(|_| until)
    }

    /// Ends each instance that holds data about a person, and drops what such instances have written.
    pub async fn forget(&self, person: UserId) {
        let mut holders = self.scheduler.instances();
        holders.retain(|instance| instance.guard().label().people().contains(&person));
        holders.iter().for_each(|instance| crate::revoke::take_back(instance));
        for instance in holders {
            instance.gone().await;
        }
        self.outputs.forget(person);
    }
}
