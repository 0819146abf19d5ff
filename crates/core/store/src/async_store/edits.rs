//! Group commit for records: the edit that gets the database also commits those that wait for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use audit::Entry;
use parking_lot::Mutex;
use policy::{Refusal, UserId};
use tokio::sync::oneshot;

use crate::bodies::Content;
use crate::change::Change;
use crate::error::Error;
use crate::records::{Attributes, Expect, Meta, NewRecord, RecordKey, RecordSet};
use crate::sql::Durability;
use crate::store::Store;

/// The edits in one transaction. With more savepoints than this, PostgreSQL's readers slow down.
const MAX_EDITS: usize = 64;

/// A change at one key.
///
/// A body is complete before the edit is checked, so nothing that the instance reads later can get
/// into it.
#[expect(clippy::large_enum_variant, reason = "most edits are puts")]
pub enum Edit {
    Put { content: Content, content_type: Option<String>, expect: Expect, attributes: Attributes },
    SetAttributes(Attributes),
    Delete(Expect),
    MakeDirectory,
    RemoveDirectory,
    Rename { to: RecordKey, replace: bool },
}

/// An edit that the policy has allowed, and that waits for the database.
pub struct PendingEdit {
    pub record_set: RecordSet,
    pub key: RecordKey,
    pub edit: Edit,
    /// Where a rename puts the record. For any other edit it equals `record_set`.
    pub destination: RecordSet,
    pub author: Option<String>,
    /// The user whose quota the edit counts against.
    pub owner: UserId,
    /// The `record_quota` of the configuration, if it has one.
    pub record_quota: Option<u64>,
    /// These are durable no later than the edit.
    pub entries: Vec<Entry>,
    pub durability: Durability,
    /// Asks the policy again inside the transaction, because the wait may have been long.
    pub recheck: Box<dyn FnOnce() -> Recheck + Send>,
}

/// The result of checking an edit again.
pub enum Recheck {
    Allowed,
    /// The entries for the refusal are committed with the transaction.
    Refused(Refusal, Vec<Entry>),
    InstanceEnded,
}

/// Why an edit was not stored.
#[derive(Clone, Debug)]
pub enum EditError {
    Refused(Refusal),
    InstanceEnded,
    Store(Arc<Error>),
    /// The transaction ended without a result.
    Interrupted,
}

type Outcome = Result<Option<Meta>, EditError>;

/// The edits that wait, oldest first. Each is here only for as long as its request waits.
#[derive(Default)]
pub(super) struct EditQueue {
    waiting: Mutex<BTreeMap<u64, (PendingEdit, oneshot::Sender<Outcome>)>>,
    next_number: AtomicU64,
}

/// An edit's position in the queue. Dropping it withdraws the edit, unless a transaction has taken
/// that.
pub(super) struct QueuedEdit<'a> {
    queue: &'a EditQueue,
    number: u64,
}

impl EditQueue {
    pub fn push(&self, edit: PendingEdit) -> (QueuedEdit<'_>, oneshot::Receiver<Outcome>) {
        let (sender, outcome) = oneshot::channel();
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        self.waiting.lock().insert(number, (edit, sender));
        (QueuedEdit { queue: self, number }, outcome)
    }

    /// Commits the edit with this number together with others, unless it has been taken already.
    pub fn commit_with(&self, store: &Store, number: u64) {
        let Some(durability) = self.waiting.lock().get(&number).map(|(own, _)| own.durability)
        else {
            return;
        };
        let fits =
            |other: &PendingEdit| durability == Durability::Now || other.durability == durability;
        let mut senders = Vec::new();
        let outcomes: Result<Vec<Outcome>, Error> = store.change_with(durability, |change| {
            let own = self.waiting.lock().remove(&number);
            let others = std::iter::from_fn(|| {
                let mut waiting = self.waiting.lock();
                Some(waiting.first_entry().filter(|first| fits(&first.get().0))?.remove())
            });
            let run = |(edit, sender)| {
                senders.push(sender);
                try_edit(store, change, edit)
            };
            own.into_iter().chain(others).take(MAX_EDITS).map(run).collect()
        });
        // A conflict may have been with an earlier edit of the batch, so it too holds only if all
        // commit.
        let outcomes = outcomes.unwrap_or_else(|error| {
            // The transaction may have failed to begin, before it took any edit.
            let own = self.waiting.lock().remove(&number);
            senders.extend(own.map(|(_, sender)| sender));
            vec![Err(EditError::Store(Arc::new(error))); senders.len()]
        });
        for (sender, outcome) in senders.into_iter().zip(outcomes) {
            let _ = sender.send(outcome);
        }
    }
}

impl QueuedEdit<'_> {
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Removes the edit from the queue. Returns false if a transaction has taken it.
    pub fn withdraw(&self) -> bool {
        // The binding lets the body be discarded after the lock is released.
        let edit = self.queue.waiting.lock().remove(&self.number);
        edit.is_some()
    }
}

impl Drop for QueuedEdit<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

/// Applies one edit under a savepoint. The outer error ends the transaction for all edits in it.
fn try_edit(
    store: &Store,
    change: &mut Change<'_>,
    pending: PendingEdit,
) -> Result<Outcome, Error> {
    let PendingEdit { record_set, key, edit, destination, author, entries, recheck, .. } = pending;
    match recheck() {
        Recheck::Allowed => {}
        Recheck::InstanceEnded => return Ok(Err(EditError::InstanceEnded)),
        Recheck::Refused(refusal, entries) => {
            change.log(store.log().deduplicate_refusals(entries));
            return Ok(Err(EditError::Refused(refusal)));
        }
    }
    let apply = |change: &mut Change<'_>| {
        match edit {
            Edit::Put { content, content_type, expect, attributes } => {
                let record = NewRecord { content, content_type, author };
                let meta = change.put(&record_set, &key, record, &expect)?;
                if attributes == Attributes::default() {
                    return Ok(Some(meta));
                }
                return change.set_attributes(&record_set, &key, attributes).map(Some);
            }
            Edit::SetAttributes(attributes) => {
                change.set_attributes(&record_set, &key, attributes)?;
            }
            Edit::Delete(expect) => change.delete(&record_set, &key, &expect)?,
            Edit::MakeDirectory => change.make_directory(&record_set, &key)?,
            Edit::RemoveDirectory => change.remove_directory(&record_set, &key)?,
            Edit::Rename { to, replace } => {
                change.rename((&record_set, &key), (&destination, &to), replace)?
            }
        }
        Ok(None)
    };
    let applied = change.attempt(|change| {
        change.log(entries);
        change.within_quota(store.quota(pending.owner, pending.record_quota), apply)
    })?;
    if applied.is_ok() && pending.durability == Durability::Deferred {
        store.note_unsynced([record_set, destination]);
    }
    Ok(applied.map_err(|error| EditError::Store(Arc::new(error))))
}
