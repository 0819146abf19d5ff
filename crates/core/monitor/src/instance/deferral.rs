//! Lets an instance go on before its reads and its writes under `/data` are durable, if all that it sends
//! is held back until they are. Nobody outside it can then tell the difference, even after a crash.

use std::sync::atomic::Ordering::SeqCst;

use store::Durability;

use super::context::Context;
use super::error::InstanceError;
use super::monitor::InstanceMonitor;
use super::state::State;

impl InstanceMonitor {
    /// The runtime promises to pass on nothing from the instance's connections before [`Self::settle`].
    pub fn note_output_is_held(&self) {
        self.deferral.is_output_held.store(true, SeqCst);
    }

    pub fn is_output_held(&self) -> bool {
        self.deferral.is_output_held.load(SeqCst)
    }

    pub fn is_settled(&self) -> bool {
        self.deferral.reads.waiting().or(self.deferral.writes.waiting()).is_none()
    }

    /// Waits until all that the instance has read and written so far is durable, with its audit entries.
    pub async fn settle(&self) -> Result<(), InstanceError> {
        if let Some(writes) = self.deferral.writes.waiting() {
            self.monitor.storage.sync_edits().await?;
            self.deferral.writes.confirm(writes);
        }
        self.settle_reads().await
    }

    /// Waits until the entries of the instance's reads are durable.
    pub async fn settle_reads(&self) -> Result<(), InstanceError> {
        if let Some(reads) = self.deferral.reads.waiting() {
            self.monitor.storage.record(Vec::new()).await?;
            self.deferral.reads.confirm(reads);
        }
        Ok(())
    }

    /// Nothing can hold back writes to a home or the output of a command. A callee's output is not held.
    pub(super) fn defers(&self, wanted: Durability, context: &Context<'_>, state: &State) -> bool {
        wanted == Durability::Deferred
            && self.is_output_held()
            && state.home.is_none()
            && context.operator.is_none()
            && self.caller().is_none()
            && self.monitor.storage.is_log_healthy()
    }
}
