//! Makes sure that each decision about an instance is in the audit log before it takes effect.

use policy::Label;
use store::Author;

use super::context::Context;
use super::error::{InstanceError, NotDurable};
use super::monitor::InstanceMonitor;
use super::outcome::{PendingAudit, Stop};
use super::state::State;
use crate::rules::Rules;

impl InstanceMonitor {
    /// Calls `decide` under the instance's lock, and audit-logs a refusal.
    pub(super) async fn decide<T>(
        &self,
        decide: impl FnOnce(&Context<'_>, &mut State) -> Result<T, Stop>,
    ) -> Result<T, InstanceError> {
        self.until_serving().await?;
        let decision = self.with(|context, state| {
            let author = || match context.user {
                Some(user) => Author::User(user.id),
                None => Author::App(context.app.name.clone()),
            };
            self.check_log_share(context.rules, author)?;
            let decision = decide(context, state);
            if let Err(Stop::Refused(refusal, entries)) = &decision {
                state.note_refusal(refusal, entries);
            }
            Ok(decision)
        })?;
        match decision {
            Ok(allowed) => Ok(allowed),
            Err(Stop::Failed(error)) => Err(error),
            Err(Stop::Refused(refusal, entries)) => {
                self.monitor.storage.record_refusal(entries).await;
                Err(refusal.into())
            }
        }
    }

    pub(super) async fn until_serving(&self) -> Result<(), InstanceError> {
        let placement = &self.monitor.placement;
        let is_serving = placement.is_serving() || placement.until_serving().await;
        is_serving.then_some(()).ok_or(InstanceError::Ended)
    }

    pub(super) fn check_log_share(
        &self,
        rules: &Rules,
        author: impl Fn() -> Author,
    ) -> Result<(), InstanceError> {
        let used = || InstanceError::Unavailable(identity::Error::LogShareUsed.to_string());
        self.monitor.has_log_share(rules, author).then_some(()).ok_or_else(used)
    }

    /// Waits until an operation's audit entries, and the label of the instance's home, are durable.
    pub(crate) async fn wait_durable(&self, pending: PendingAudit) -> Result<(), NotDurable> {
        let PendingAudit { entries, label, disclosures } = pending;
        let recorded = (!entries.is_empty()).then(|| self.monitor.storage.record(entries));
        self.raise_home(&label).await.map_err(NotDurable::HomeLabel)?;
        if let Some(recorded) = recorded {
            recorded.await.map_err(NotDurable::Entries)?;
        }
        self.with_state(|state| state.audience.confirm(disclosures));
        Ok(())
    }

    /// Adds tags to the stored label of the instance's home, if it has one open.
    pub(super) async fn raise_home(&self, by: &Label) -> Result<(), InstanceError> {
        let missing = self.with_state(|state| {
            state.home.as_ref().map(|home| (home.id, by.beyond(&home.durable_label)))
        });
        let Some((home, missing)) = missing.flatten().filter(|(_, tags)| !tags.is_empty()) else {
            return Ok(());
        };
        self.monitor.storage.raise_home(home, missing.clone()).await?;
        self.with_state(|state| {
            if let Some(home) = &mut state.home {
                home.durable_label.raise(&missing);
            }
        });
        Ok(())
    }
}
