//! Writing, renaming and deleting records, and what an instance may know of file locks.

use std::sync::Arc;

use audit::Event;
use policy::{Flow, Label, Refusal, UserId};
use store::{Durability, Edit, Meta, PendingEdit, Recheck, RecordKey, RecordSet};

use super::context::{Context, Operation};
use super::error::InstanceError;
use super::location::Location;
use super::monitor::InstanceMonitor;
use super::outcome::Stop;

/// Why an instance asks whether it may write.
#[derive(Clone, Copy, PartialEq)]
pub enum WriteIntent {
    /// It is about to write, so a refusal is audit-logged.
    Write,
    /// It only wants to know, as for `access(2)`.
    Probe,
}

impl InstanceMonitor {
    /// Decides an edit, and applies it with its audit entry. A put returns what it stored.
    ///
    /// `destination` is where a rename puts the record, if that is not `location`.
    pub async fn edit(
        self: &Arc<Self>,
        location: &Location,
        key: RecordKey,
        edit: Edit,
        destination: Option<&Location>,
        mut durability: Durability,
    ) -> Result<Option<Meta>, InstanceError> {
        let mut target = location.address(Some(&key));
        let (action, destination) = match &edit {
            Edit::Put { .. } => ("put", None),
            Edit::SetAttributes(_) => ("set attributes", None),
            Edit::Delete(_) => ("delete", None),
            Edit::MakeDirectory => ("make folder", None),
            Edit::RemoveDirectory => ("remove folder", None),
            Edit::Rename { to, .. } => {
                let destination = destination.unwrap_or(location);
                target += &format!(" to {}", destination.address(Some(to)));
                ("rename", Some(destination))
            }
        };
        let (pending_edit, label, entries_as_read) = self
            .decide(|context, state| {
                let Context { ceiling, app, .. } = context;
                let (record_set, label) = context.resolve(location)?;
                let (destination, decision) = match destination {
                    Some(destination) => {
                        let (to, _) = context.resolve(destination)?;
                        let decision = state.flow.rename(
                            ceiling,
                            &app.policy,
                            record_set.address(),
                            to.address(),
                        );
                        (to, decision)
                    }
                    None => (
                        record_set.clone(),
                        state.flow.write(ceiling, &app.policy, record_set.address()),
                    ),
                };
                let operation = Operation::new(Event::Write, action, &target);
                let effect =
                    decision.map_err(|refusal| context.refuse(operation, &label, refusal))?;
                let as_read = context
                    .tagged(context.entry(Operation::new(Event::Read, "look", &target)), &label);
                let pending = context.apply_allowed(state, operation, label.clone(), effect);
                let recheck = {
                    let instance = self.clone();
                    let record_sets = [record_set.clone(), destination.clone()];
                    let target = target.clone();
                    move || {
                        instance.recheck_edit(
                            Operation::new(Event::Write, action, &target),
                            &record_sets,
                            &label,
                        )
                    }
                };
                if !self.defers(durability, context, state) {
                    durability = Durability::Now;
                }
                let pending_edit = PendingEdit {
                    record_set,
                    key,
                    edit,
                    destination,
                    author: context.user.map(|user| user.name.clone()),
                    owner: quota_owner(context),
                    record_quota: context.rules.config.record_quota,
                    entries: pending.entries,
                    durability,
                    recheck: Box::new(recheck),
                };
                Ok((pending_edit, pending.label, as_read))
            })
            .await?;
        self.raise_home(&label).await?;
        self.settle_reads().await?;
        let result = self.monitor.storage.commit(pending_edit).await.map_err(InstanceError::from);
        if durability == Durability::Deferred {
            self.deferral.writes.add();
        }
        // A conflict tells the instance something about what is stored, so it counts as a read.
        if let Err(InstanceError::Conflict(_)) = result {
            self.monitor.storage.record(entries_as_read).await?;
        }
        result
    }

    /// Checks whether a write would be allowed now. The label does not rise.
    pub async fn check_write(
        &self,
        location: &Location,
        key: Option<&RecordKey>,
        intent: WriteIntent,
    ) -> Result<(), InstanceError> {
        self.decide(|context, state| {
            let (record_set, label) = context.resolve(location)?;
            match state.flow.may_write(&context.ceiling, &context.app.policy, record_set.address())
            {
                Ok(_) => Ok(()),
                Err(refusal) if intent == WriteIntent::Probe => Err(Stop::Failed(refusal.into())),
                Err(refusal) => {
                    let target = location.address(key);
                    Err(context.refuse(
                        Operation::new(Event::Write, "put", &target),
                        &label,
                        refusal,
                    ))
                }
            }
        })
        .await
    }

    /// Refuses an instance whose app writes to no collection.
    pub fn check_writes_anything(&self) -> Result<(), InstanceError> {
        self.with(|context, _| {
            if context.app.policy.writes.is_empty() {
                Err(Refusal::NoWriteRule.into())
            } else {
                Ok(())
            }
        })
    }

    /// The user whose quota the instance's writes count against, and the configured `record_quota`.
    pub fn quota(&self) -> Result<(UserId, Option<u64>), InstanceError> {
        self.with(|context, _| Ok((quota_owner(context), context.rules.config.record_quota)))
    }

    /// The directory at a location, and whether the instance may know of other instances' locks there.
    pub fn record_set_for_locks(
        &self,
        location: &Location,
    ) -> Result<(RecordSet, bool), InstanceError> {
        self.with(|context, state| {
            let (record_set, label) = context.resolve(location)?;
            // The instance has opened the file, so it holds the label unless it can only write there.
            let has_read = context.app.policy.reads.contains(&location.collection)
                && label.flows_to(state.flow.label());
            let is_cleared =
                Flow::reaches(&context.ceiling, &context.app.policy, record_set.address()).is_ok();
            Ok((record_set, has_read && is_cleared))
        })
    }

    /// Whether a write to a directory would be allowed now. Nothing is audit-logged.
    pub fn can_write(&self, record_set: &RecordSet) -> bool {
        self.with(|context, state| {
            Ok(state.flow.may_write(&context.ceiling, &context.app.policy, record_set.address())?)
        })
        .is_ok()
    }

    /// Runs inside the transaction. The label may have risen, or a right been lost, while the edit waited.
    fn recheck_edit(
        &self,
        operation: Operation<'_>,
        record_sets: &[RecordSet],
        label: &Label,
    ) -> Recheck {
        let checked = self.with(|context, state| {
            let may_write = |record_set: &RecordSet| {
                state.flow.may_write(&context.ceiling, &context.app.policy, record_set.address())
            };
            let refusal = record_sets.iter().find_map(|record_set| may_write(record_set).err());
            Ok(refusal.map(|refusal| context.refuse(operation, label, refusal)))
        });
        match checked {
            Ok(None) => Recheck::Allowed,
            Ok(Some(Stop::Refused(refusal, entries))) => Recheck::Refused(refusal, entries),
            Ok(Some(Stop::Failed(_))) | Err(_) => Recheck::InstanceEnded,
        }
    }
}

/// An instance without a user matches no write rule, so it never stores anything under this id.
fn quota_owner(context: &Context<'_>) -> UserId {
    context.user.map_or(UserId::UNKNOWN, |user| user.id)
}
