//! Gives a session a server connection that has its clearance and its settings, and takes that back.

use std::sync::Arc;

use monitor::InstanceMonitor;
use pgwire::messages::startup::ParameterStatus;
use rows::AllowList;

use super::state::{Rights, Session, Transaction};
use crate::databases::Databases;
use crate::error::{Fatal, SqlError};

/// Takes a JSON array of pairs, and applies them in order.
const SET_ALL: &str = "SELECT pg_catalog.count(pg_catalog.set_config(pg_catalog.json_array_element_text(pair, 0),
    pg_catalog.json_array_element_text(pair, 1), false)) FROM pg_catalog.json_array_elements($1) AS pair";
/// This is `DISCARD ALL`, except that ppce's functions keep their plans.
const RESET: [&str; 7] = [
    "RESET ALL",
    "CLOSE ALL",
    "DEALLOCATE ALL",
    "DISCARD SEQUENCES",
    "DISCARD TEMP",
    "UNLISTEN *",
    "SELECT pg_catalog.pg_advisory_unlock_all()",
];

/// A request has failed if the inner result is an error, and the session goes on.
pub(super) type Outcome<T = ()> = Result<Result<T, SqlError>, Fatal>;

/// Ends a request with an error that the session survives.
macro_rules! or_refuse {
    ($result:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Ok(Err(error.into())),
        }
    };
}
pub(super) use or_refuse;

pub(super) fn current_rights(
    databases: &Databases,
    monitor: &InstanceMonitor,
    name: &str,
) -> Result<Rights, SqlError> {
    let is_bound = monitor.is_bound();
    let (settings, clearance) = monitor.clearance(name)?;
    monitor.note_rows();
    let database = databases.get(&settings);
    Ok(Rights {
        is_bound,
        share: database.pool.share_of(clearance.user()),
        database,
        clearance: Arc::new(clearance),
    })
}

pub(super) fn lost_rights() -> SqlError {
    SqlError::new("57P01", "ppce has ended this transaction, because the user's rights or the database's settings have changed")
        .with_hint("Connect again.")
}

impl Session<'_> {
    /// Brings the session's rights and the allow-list up to date. Every request starts with this.
    pub async fn refresh(&mut self) -> Outcome {
        self.refresh_rights()?;
        match self.rights.database.verified().await {
            Ok(verified) => self.verified = verified,
            Err(error) if self.lease.is_some() || self.transaction.is_block => {
                return Err(error.into());
            }
            Err(error) => return Ok(Err(error)),
        }
        Ok(Ok(()))
    }

    fn refresh_rights(&mut self) -> Result<(), SqlError> {
        let has_changed = self.rights_changes.has_changed().unwrap_or(true)
            || self.monitor.is_bound() != self.rights.is_bound;
        if !has_changed && !self.monitor.has_ended() && !self.rights.database.is_retired() {
            return Ok(());
        }
        self.rights_changes.mark_unchanged();
        let mut new = current_rights(self.databases, self.monitor, &self.saved.database)?;
        let is_same_database = Arc::ptr_eq(&new.database, &self.rights.database);
        if let Some((_, widest)) = &mut *self.in_use.lock() {
            if !is_same_database || !new.clearance.covers(widest) {
                return Err(lost_rights());
            }
            *widest = new.clearance.clone();
        }
        if is_same_database && new.clearance == self.rights.clearance {
            new.clearance = self.rights.clearance.clone();
        }
        self.rights = new;
        Ok(())
    }

    /// Makes sure that the session has a connection.
    pub async fn attach(&mut self) -> Outcome {
        if self.lease.is_some() {
            return Ok(Ok(()));
        }
        let database = self.rights.database.clone();
        let leased = async {
            let mut lease = database.pool.lease(&self.id, &self.rights.share).await?;
            let is_new = lease.connection.is_none();
            if is_new {
                lease.connection =
                    Some(Box::new(Box::pin(database.connect(&self.verified)).await?));
            }
            Ok::<_, SqlError>((lease, is_new))
        };
        let (lease, is_new) = match leased.await {
            Err(error) if !self.transaction.is_block => return Ok(Err(error)),
            result => result?,
        };
        // The wait may have been long. From here on, a change of rights is noticed at once.
        let is_own = lease.is_own;
        self.lease = Some(lease);
        self.verified = database.verified().await?;
        self.refresh_rights()?;
        if !Arc::ptr_eq(&database, &self.rights.database) {
            return Err(lost_rights().into());
        }
        let clearance = self.rights.clearance.clone();
        *self.in_use.lock() = Some((database, clearance.clone()));
        let canceller = self.connection()?.canceller.clone();
        *self.cancel_slot.lock() = Some(canceller);

        let is_bound = self
            .connection()?
            .clearance
            .as_ref()
            .is_some_and(|bound| Arc::ptr_eq(bound, &clearance));
        if is_new || !is_own || !is_bound {
            let has_custom_settings = self.saved.settings.keys().any(|name| name.contains('.'));
            let settings = self.saved.settings.clone().into_iter().filter(|_| is_new || !is_own);
            let json =
                serde_json::json!(settings.chain(self.binding()).collect::<Vec<_>>()).to_string();
            let parameters = [&*json];
            let reset = RESET.iter().filter(|_| !is_own).map(|sql| (*sql, &[][..]));
            let statements: Vec<_> = reset.chain([(SET_ALL, &parameters[..])]).collect();
            let connection = self.connection()?;
            connection.prepared.retain(|_, _| is_own);
            connection.has_custom_settings |= has_custom_settings;
            connection.run(&statements).await?;
            connection.clearance = Some(clearance);
        }
        if let Some(is_read_only) = self.saved.suspended.take() {
            let mode = if is_read_only { "ONLY" } else { "WRITE" };
            self.connection()?
                .run(&[(&format!("BEGIN ISOLATION LEVEL READ COMMITTED READ {mode}"), &[])])
                .await?;
        }
        Ok(Ok(()))
    }

    /// Binds the connection again within a transaction, if the clearance has widened or the binding was reset.
    pub fn queue_binding(&mut self) -> Result<(), SqlError> {
        let clearance = self.rights.clearance.clone();
        let bound = self.connection()?.clearance.replace(clearance.clone());
        if !bound.is_some_and(|bound| Arc::ptr_eq(&bound, &clearance)) {
            self.transaction.has_rebound = true;
            self.queue_settings(self.binding())?;
        }
        Ok(())
    }

    pub fn queue_settings(&mut self, settings: Vec<(String, String)>) -> Result<(), SqlError> {
        self.queue_own(SET_ALL, &[&serde_json::json!(settings).to_string()], false)
    }

    /// Call this after anything that may have been rolled back.
    pub fn doubt_binding(&mut self) -> Result<(), SqlError> {
        self.transaction.allows_writes = false;
        if self.transaction.has_rebound {
            self.connection()?.clearance = None;
        }
        Ok(())
    }

    /// Notes what a finished transaction has changed in the session, and gives the connection back unless a
    /// cursor needs it.
    pub async fn end_transaction(&mut self) -> Result<(), SqlError> {
        let Transaction { mut changed_settings, has_changed_cursors, .. } =
            std::mem::take(&mut self.transaction);
        self.portals.clear();
        changed_settings.retain(|name| {
            !AllowList::needs_value(name) && !AllowList::ends_with_transaction(name)
        });
        if !changed_settings.is_empty() {
            let sql = "SELECT name, pg_catalog.current_setting(name, true) FROM pg_catalog.json_array_elements_text($1) AS name";
            for row in self
                .connection()?
                .run(&[(sql, &[&serde_json::json!(changed_settings).to_string()])])
                .await?
            {
                if let Ok([Some(name), Some(value)]) = <[_; 2]>::try_from(row) {
                    self.saved.settings.insert(name, value);
                }
            }
            self.check_settings_size()?;
        }
        if has_changed_cursors {
            let sql = "SELECT FROM pg_catalog.pg_cursors WHERE is_holdable LIMIT 1";
            self.is_pinned = !self.connection()?.run(&[(sql, &[])]).await?.is_empty();
        }
        self.report_parameters();
        if !self.is_pinned {
            self.release();
        }
        Ok(())
    }

    /// Gives the connection back although a transaction is open, if that has only read under `READ COMMITTED`.
    /// Beginning again then changes nothing but `now()`. Call this only when the session is at rest.
    pub async fn suspend(&mut self) -> Result<bool, SqlError> {
        let Transaction { is_block, is_failed, has_state, .. } = self.transaction;
        if is_failed || has_state || self.is_pinned {
            return Ok(false);
        }
        // The client has prepared a statement, and has sent `Flush` in place of `Sync`.
        if !is_block {
            self.connection()?.run(&[]).await?;
            return self.end_transaction().await.map(|()| true);
        }
        let statements =
            [("SHOW transaction_isolation", &[][..]), ("SHOW transaction_read_only", &[])];
        let shown: Vec<String> =
            self.connection()?.run(&statements).await?.into_iter().flatten().flatten().collect();
        if shown.first().is_none_or(|level| level != "read committed") {
            self.transaction.has_state = true;
            return Ok(false);
        }
        self.roll_back_and_release().await?;
        self.saved.suspended = Some(shown.last().is_some_and(|value| value == "on"));
        Ok(true)
    }

    /// Keeps the connection open for others, if the client has left it at rest.
    pub async fn terminate(&mut self, is_at_rest: bool) -> Result<(), Fatal> {
        if is_at_rest && self.lease.is_some() && !self.is_pinned {
            self.roll_back_and_release().await?;
        }
        Ok(())
    }

    /// Tells the client of each reported setting that differs from what it knows.
    pub fn report_parameters(&mut self) {
        let Some(connection) = self.lease.as_ref().and_then(|lease| lease.connection.as_ref())
        else {
            return;
        };
        for (name, told) in &mut self.saved.parameters {
            let is_own = name != "application_name" || self.saved.settings.contains_key(name);
            if let Some(value) =
                connection.parameters.get(name).filter(|value| is_own && *value != told)
            {
                told.clone_from(value);
                self.client.push(&ParameterStatus::new(name.clone(), value.clone()));
            }
        }
    }

    async fn roll_back_and_release(&mut self) -> Result<(), SqlError> {
        self.doubt_binding()?;
        self.connection()?.run(&[("ROLLBACK", &[])]).await?;
        self.portals.clear();
        self.release();
        Ok(())
    }

    fn release(&mut self) {
        *self.cancel_slot.lock() = None;
        *self.in_use.lock() = None;
        if let Some(lease) = self.lease.take() {
            lease.release(&self.id);
        }
    }

    fn binding(&self) -> Vec<(String, String)> {
        self.rights.clearance.settings(&self.verified.roles, &self.verified.secret)
    }

    fn check_settings_size(&self) -> Result<(), SqlError> {
        let bytes: usize =
            self.saved.settings.iter().map(|(name, value)| name.len() + value.len()).sum();
        (bytes <= 64 << 10)
            .then_some(())
            .ok_or_else(|| SqlError::new("54000", "a session's settings may take 64 KiB"))
    }
}
