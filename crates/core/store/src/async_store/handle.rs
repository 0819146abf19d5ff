//! Runs calls to the store off the event loops, and limits how many of each kind run at once.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::Either;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::edits::{EditError, EditQueue, PendingEdit};
use super::lookups;
use super::recorder::{AuditError, MAX_DELAY, Recorder};
use crate::error::Error;
use crate::records::Meta;
use crate::sql::Durability;
use crate::store::Store;

/// The writes that may be at the database at once. The others wait without a thread, so that they
/// do not take the threads that reads need.
const WRITERS: u32 = 2;
/// The same limit for searches of the audit log and of the users.
const SEARCHERS: usize = 4;
/// How long an instance's write waits for its turn.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct AsyncStore {
    store: Arc<Store>,
    recorder: Recorder,
    edits: Arc<EditQueue>,
    /// Whether any edit has ever been deferred.
    has_deferred: Arc<AtomicBool>,
    writers: Arc<Semaphore>,
    searchers: Arc<Semaphore>,
}

impl AsyncStore {
    /// Starts the thread that writes the audit log.
    pub fn start(store: Arc<Store>) -> std::io::Result<AsyncStore> {
        Ok(AsyncStore {
            recorder: Recorder::start(store.clone())?,
            store,
            edits: Arc::default(),
            has_deferred: Arc::default(),
            writers: Arc::new(Semaphore::new(WRITERS as usize)),
            searchers: Arc::new(Semaphore::new(SEARCHERS)),
        })
    }

    /// The store itself, most of whose methods block.
    pub fn blocking(&self) -> &Arc<Store> {
        &self.store
    }

    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    /// Runs a short operation on a thread for blocking work.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> T {
        let store = self.store.clone();
        tasks::blocking(move || work(&store)).await
    }

    /// Starts a look-up at once, in a batch with the others of this turn of the event loop.
    pub fn look_up<T, F>(&self, work: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Store) -> T + Send + 'static,
    {
        let store = self.store.clone();
        lookups::start(move || work(&store))
    }

    /// Like [`AsyncStore::look_up`], for work that reads one row.
    pub fn look_up_row<T, F>(&self, work: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Store) -> T + Send + 'static,
    {
        if self.store.db.is_shared() || lookups::has_been_slow() {
            return Either::Left(self.look_up(work));
        }
        Either::Right(std::future::ready(lookups::run_here(|| work(&self.store))))
    }

    /// Runs a query that a user has asked for and that may take long, when its turn comes.
    pub async fn search<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> T {
        self.run_with(acquire(&self.searchers, 1).await, work).await
    }

    /// Runs a write when its turn comes, however long that takes.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> T {
        self.run_with(acquire(&self.writers, 1).await, work).await
    }

    /// Runs a write for an instance, or fails with [`Error::Busy`] if its turn does not come in
    /// time.
    pub async fn write_or_time_out<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let permit = tokio::time::timeout(WRITE_TIMEOUT, acquire(&self.writers, 1)).await;
        self.run_with(permit.map_err(|_| Error::Busy)?, work).await
    }

    /// Waits for the writes that are running, and holds up all others until the result is dropped.
    pub async fn pause_writes(&self) -> OwnedSemaphorePermit {
        acquire(&self.writers, WRITERS).await
    }

    /// Writes all that has been deferred or queued.
    pub async fn flush(&self) -> Result<(), AuditError> {
        let synced = self.run(Store::sync).await;
        self.recorder.flush().await.and(synced.map_err(|error| AuditError::Failed(error.into())))
    }

    /// Applies an edit. Unless that is deferred, this returns when it and its audit entries are durable. A
    /// put returns what it stored.
    pub async fn commit(&self, mut edit: PendingEdit) -> Result<Option<Meta>, EditError> {
        if self.store.db.is_shared() {
            edit.durability = Durability::Now;
        } else if edit.durability == Durability::Deferred && !self.has_deferred.swap(true, Relaxed)
        {
            tokio::spawn(self.clone().keep_synced());
        }
        let (queued, mut outcome) = self.edits.push(edit);
        let edits = self.edits.clone();
        let number = queued.number();
        let outcome = tokio::select! {
            outcome = &mut outcome => outcome,
            turn = self.write_or_time_out(move |store| {
                edits.commit_with(store, number);
                Ok(())
            }) => {
                // If a transaction has taken the edit, only that transaction knows whether it is
                // stored.
                if queued.withdraw() {
                    turn.map_err(|error| EditError::Store(Arc::new(error)))?;
                }
                outcome.await
            }
        };
        outcome.unwrap_or(Err(EditError::Interrupted))
    }

    /// Limits how long a deferred edit stays off the disk if its instance sends nothing.
    async fn keep_synced(self) {
        loop {
            tokio::time::sleep(MAX_DELAY).await;
            if let Err(error) = self.write_or_time_out(Store::sync).await
                && tasks::may_log("sync_failed")
            {
                tracing::error!("cannot sync the writes under /data: {error}");
            }
        }
    }

    async fn run_with<T: Send + 'static>(
        &self,
        permit: OwnedSemaphorePermit,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> T {
        self.run(move |store| {
            let _permit = permit;
            work(store)
        })
        .await
    }
}

async fn acquire(semaphore: &Arc<Semaphore>, count: u32) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_many_owned(count).await.expect("the semaphore is never closed")
}
