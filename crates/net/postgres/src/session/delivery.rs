//! Sends results to the client once they are in the audit log, and waits for the client.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::state::Session;
use crate::error::{Fatal, SqlError};

/// How often a session that holds a connection, and waits for its client, looks whether others need it.
const TICK: Duration = Duration::from_millis(50);
/// A transaction that has only read gives its connection back after this long, even if nobody waits.
const SUSPEND_AFTER: Duration = Duration::from_secs(10);
/// Any other transaction or cursor is ended after this long if others wait, and else after the `timeout`.
const EVICT_AFTER: Duration = Duration::from_secs(5);

impl Session<'_> {
    /// This is the only way that a result reaches the client.
    pub async fn deliver(&mut self) -> Result<(), Fatal> {
        self.settle_reads().await?;
        self.confirm_policies().await?;
        self.reports.output_start = 0;
        if self.lease.is_none() {
            return self.client.send().await;
        }
        let since = Instant::now();
        loop {
            match timeout(TICK, self.client.send()).await {
                Ok(sent) => return sent,
                Err(_) => self.check_idle_time(since)?,
            }
        }
    }

    /// Raises the label by all that has been reported, and waits until that is in the audit log.
    pub async fn settle_reads(&mut self) -> Result<(), SqlError> {
        let reads = self.reports.take_reads();
        if !reads.is_empty() {
            self.monitor.read_rows(&self.rights.database.settings, &reads).await?;
        }
        Ok(())
    }

    /// Checks the database for drift, if some policy has not been seen to run.
    pub async fn confirm_policies(&mut self) -> Result<(), SqlError> {
        if std::mem::take(&mut self.reports.needs_verification) {
            Box::pin(self.rights.database.verify_since(Instant::now())).await?;
        }
        Ok(())
    }

    /// Waits for more of the client's requests.
    pub async fn receive(&mut self) -> Result<(), Fatal> {
        // PostgreSQL sends an error without waiting for `Flush` or `Sync`.
        if self.is_skipping && !self.client.output.is_empty() {
            self.deliver().await?;
        }
        let since = Instant::now();
        while self.lease.is_some() {
            if let Ok(received) = timeout(TICK, self.client.receive()).await {
                return received;
            }
            let is_wanted =
                self.rights.database.pool.is_contended() || since.elapsed() >= SUSPEND_AFTER;
            if !(self.is_at_rest() && is_wanted && Box::pin(self.suspend()).await?) {
                self.check_idle_time(since)?;
            }
        }
        self.client.receive().await
    }

    fn check_idle_time(&self, since: Instant) -> Result<(), SqlError> {
        let database = &self.rights.database;
        let limit =
            if database.pool.is_contended() { EVICT_AFTER } else { database.settings.timeout };
        (since.elapsed() < limit).then_some(()).ok_or_else(|| {
            SqlError::new(
                "25P03",
                "ppce has ended a transaction or a cursor that kept a connection idle for too long",
            )
            .with_hint("Commit or roll back before waiting, and close each WITH HOLD cursor.")
        })
    }
}
