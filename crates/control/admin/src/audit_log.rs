//! Reads the audit log: all of it for an auditor, and a person's own trail for anybody.

use std::io;
use std::sync::Arc;

use audit::{Entry, Event, Head, Query, Row};
use errors::Error;
use identity::{Accounts, GRANTED, GRANTED_EMERGENCY, PASSWORD_SET};
use monitor::Authenticated;
use policy::UserId;
use store::{Filter, Store};

use crate::handle::PortalHandle;

/// The number of entries that one search looks at. Its result says where the next one goes on.
const SEARCH_EFFORT: usize = 250_000;
/// The number of a user's latest entries that are searched for instances that have ended.
const ENDINGS_EFFORT: usize = 20_000;

/// The entries that one reader may see and has asked for. Its methods block.
pub struct LogSelection {
    store: Arc<Store>,
    filter: Filter,
    query: Query,
    /// For a trail, the name of the person for whom each entry is redacted.
    trail_of: Option<String>,
}

/// The result of checking the whole log.
pub enum Verification {
    /// The log is intact up to this head.
    Intact(Head),
    Damaged(String),
}

pub struct EndedInstance {
    pub id: String,
    pub app: String,
    /// The time in RFC 3339.
    pub time: String,
    pub reason: String,
}

impl LogSelection {
    /// Visits the entries, oldest first.
    pub fn each(&self, mut visit: impl FnMut(Row) -> io::Result<()>) -> Result<(), Error> {
        self.store.log().each((self.filter, &self.query), |row| Ok(visit(self.redact(row))?))
    }

    /// Writes the entries as JSON Lines, oldest first. An auditor gets them exactly as they are stored, so
    /// that they verify against a head, and gets a damaged line too, because it is evidence.
    pub fn write_lines(&self, to: &mut dyn io::Write) -> Result<(), Error> {
        if self.trail_of.is_some() {
            return self.each(|row| writeln!(to, "{}", serde_json::to_string(&row)?));
        }
        self.store.log().each_line(self.filter, |_, line| {
            if self.query.matches(line) {
                writeln!(to, "{line}")?;
            }
            Ok(())
        })
    }

    fn redact(&self, Row { seq, entry }: Row) -> Row {
        let is_grant = |action: &str| [GRANTED, GRANTED_EMERGENCY, PASSWORD_SET].contains(&action);
        match &self.trail_of {
            Some(person) => Row { seq, entry: entry.redacted_for(person, is_grant) },
            None => Row { seq, entry },
        }
    }
}

impl PortalHandle {
    /// The entries about the caller, as the caller may see them.
    pub fn select_trail(&self, caller: &Authenticated, query: Query) -> LogSelection {
        let person = &caller.user;
        LogSelection {
            store: self.store().blocking().clone(),
            filter: Filter { person: Some(person.id), user: None },
            query,
            trail_of: Some(person.name.clone()),
        }
    }

    /// Audit-logs an auditor's search or export as `action` on `terms`, and selects its entries. All that
    /// was waiting to be written is in the log when this returns.
    pub async fn select_log(
        &self,
        caller: &Authenticated,
        action: &str,
        terms: String,
        person: Option<String>,
        mut query: Query,
    ) -> Result<LogSelection, Error> {
        let by = self.monitor().authorize_audit(caller)?;
        let store = self.store().blocking().clone();
        let accounts = Accounts { store: store.clone(), by: by.clone() };
        let user = query.user.take();
        let find = move |name: Option<String>| {
            name.map(|name| accounts.find_ever(&name).map(|(id, _)| id)).transpose()
        };
        let filter = tasks::blocking(move || {
            Ok::<_, Error>(Filter { person: find(person)?, user: find(user)? })
        })
        .await?;
        let entry = filter.person.into_iter().fold(by.manages(action, terms), Entry::about);
        self.store().flush().await?;
        self.store().recorder().record(vec![entry]).await?;
        Ok(LogSelection { store, filter, query, trail_of: None })
    }

    /// One page of a selection, newest first, and where to go on from if there may be more.
    pub async fn search_log(
        &self,
        selection: LogSelection,
        before: Option<u64>,
        limit: usize,
    ) -> Result<(Vec<Row>, Option<u64>), Error> {
        // A trail has no way to go on from a short page, so its search does not stop early.
        let effort = if selection.trail_of.is_some() { usize::MAX } else { SEARCH_EFFORT };
        let search = move |store: &Store| {
            let (rows, next) =
                store.log().search((selection.filter, &selection.query), before, limit, effort)?;
            Ok((rows.into_iter().map(|row| selection.redact(row)).collect(), next))
        };
        self.store().search(search).await
    }

    /// A user's instances that have ended lately, newest first.
    pub async fn ended_instances(
        &self,
        user: UserId,
        limit: usize,
    ) -> Result<Vec<EndedInstance>, Error> {
        let filter = Filter { person: None, user: Some(user) };
        let query = Query { event: Some(Event::End), ..Query::default() };
        let search =
            move |store: &Store| store.log().search((filter, &query), None, limit, ENDINGS_EFFORT);
        let (rows, _) = self.store().search(search).await?;
        let ended = |Row { entry, .. }| {
            Some(EndedInstance {
                id: entry.instance?,
                app: entry.app?,
                time: entry.time,
                reason: entry.reason?,
            })
        };
        Ok(rows.into_iter().filter_map(ended).collect())
    }

    pub async fn log_head(&self) -> Result<Head, Error> {
        let _ = self.store().flush().await;
        Ok(self.store().run(|store| store.log().head()).await?)
    }

    /// Checks each entry against the last head, and against the earlier heads in `kept`.
    pub async fn verify_log(
        &self,
        kept: Vec<Head>,
        caller: &Authenticated,
    ) -> Result<Verification, Error> {
        let by = self.monitor().authorize_audit(caller)?;
        let permit = self.verifying().clone().try_acquire_owned();
        let permit = permit.map_err(|_| {
            Error::unavailable("the log is being verified just now; try again when that is over")
        })?;
        // A log that cannot be written must still be open to a check.
        self.store().recorder().note(by.entry(Event::Manage, "audit verify"));
        let _ = self.store().flush().await;
        let verify = move |store: &Store| {
            let _permit = permit;
            match store.log().verify(&kept, |_, _| {}) {
                Ok(head) => Ok(Verification::Intact(head)),
                Err(store::Error::Damaged(damage)) => Ok(Verification::Damaged(damage.to_string())),
                Err(error) => Err(error.into()),
            }
        };
        self.store().run(verify).await
    }
}
