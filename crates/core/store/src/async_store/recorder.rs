//! Group commit for the audit log: one thread writes all entries that were queued during its last
//! write.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use audit::Entry;
use parking_lot::{Condvar, Mutex};
use telemetry::metrics::METRICS;
use tokio::sync::oneshot;

use crate::error::Error;
use crate::store::Store;

/// How long an entry that nobody waits for may stay in the queue.
pub(super) const MAX_DELAY: Duration = Duration::from_millis(200);
/// How long a write may wait for further requests to share it, if they have lately been overlapping.
const MAX_GATHERING: Duration = Duration::from_micros(500);
/// Waiting for more would save little, and leave the cores without work during the sync.
const ENOUGH_WAITERS: usize = 10;
/// The entries of either kind that may wait. Beyond this, whatever needs another entry is refused.
const MAX_QUEUED: usize = 100_000;

/// The queue of the thread that writes the audit log.
#[derive(Clone)]
pub struct Recorder(Arc<RecorderState>);

/// Why entries did not reach the audit log.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AuditError {
    #[error("the audit log is overloaded")]
    Overloaded,
    #[error("nothing is read or written, as the audit log cannot be: {0}")]
    Failed(#[source] Arc<Error>),
}

struct RecorderState {
    store: Arc<Store>,
    queue: Mutex<Queue>,
    wake: Condvar,
    is_failing: AtomicBool,
    /// Each request reads this, and so need not take the queue's lock.
    is_backed_up: AtomicBool,
}

#[derive(Default)]
struct Queue {
    /// Entries for things that have happened. They stay in the queue until they are written.
    noted: Vec<Entry>,
    /// Entries for things that happen only if the entries are written. A failed write drops them.
    awaited: Vec<Entry>,
    waiters: Vec<oneshot::Sender<Result<(), AuditError>>>,
    /// While the thread gathers waiters, how many it wants. Fewer do not wake it.
    wanted: usize,
}

impl Recorder {
    pub(super) fn start(store: Arc<Store>) -> std::io::Result<Recorder> {
        let recorder = Recorder::new(store);
        let shared = recorder.0.clone();
        std::thread::Builder::new().name("ppce-audit".into()).spawn(move || shared.run())?;
        Ok(recorder)
    }

    fn new(store: Arc<Store>) -> Recorder {
        Recorder(Arc::new(RecorderState {
            store,
            queue: Mutex::default(),
            wake: Condvar::new(),
            is_failing: AtomicBool::new(false),
            is_backed_up: AtomicBool::new(false),
        }))
    }

    /// Writes the entries of a refusal, or only counts them if they repeat a recent one.
    ///
    /// A failure is ignored, because the operation is refused either way.
    pub async fn record_refusal(&self, entries: Vec<Entry>) {
        let new = self.0.store.log().deduplicate_refusals(entries);
        if !new.is_empty() {
            let _ = self.record(new).await;
        }
    }

    /// Writes all entries that are queued, and the counts of repeated refusals.
    pub async fn flush(&self) -> Result<(), AuditError> {
        let repeats = self.0.store.log().take_all_repeats();
        self.0.queue.lock().noted.extend(repeats);
        self.record(Vec::new()).await
    }

    /// Queues entries at once. The future completes when they, and all entries before them, are
    /// durable.
    pub fn record(
        &self,
        entries: Vec<Entry>,
    ) -> impl Future<Output = Result<(), AuditError>> + use<> {
        let (sender, written) = oneshot::channel();
        let mut queue = self.0.queue.lock();
        if queue.awaited.len() < MAX_QUEUED {
            queue.awaited.extend(entries);
            queue.waiters.push(sender);
        }
        let is_enough = queue.waiters.len() >= queue.wanted;
        drop(queue);
        if is_enough {
            self.0.wake.notify_one();
        }
        async { written.await.unwrap_or(Err(AuditError::Overloaded)) }
    }

    /// Queues an entry that nothing waits for, without waking the thread.
    pub fn note(&self, entry: Entry) {
        let mut queue = self.0.queue.lock();
        queue.noted.push(entry);
        if queue.noted.len() >= MAX_QUEUED {
            self.0.is_backed_up.store(true, Relaxed);
        }
    }

    /// Whether the log has been failing for so long that no more entries may be noted.
    pub fn is_backed_up(&self) -> bool {
        self.0.is_backed_up.load(Relaxed)
    }

    /// Whether the last write failed.
    pub fn is_failing(&self) -> bool {
        self.0.is_failing.load(Relaxed)
    }

    /// The number of entries that wait for the next write.
    pub fn queue_length(&self) -> usize {
        let queue = self.0.queue.lock();
        queue.noted.len() + queue.awaited.len()
    }
}

impl RecorderState {
    fn run(&self) {
        let mut repeats_taken = Instant::now();
        let mut last_waiters = 0;
        loop {
            if repeats_taken.elapsed() >= MAX_DELAY {
                repeats_taken = Instant::now();
                let repeats = self.store.log().take_due_repeats();
                self.queue.lock().noted.extend(repeats);
            }
            let mut queue = self.queue.lock();
            // A sync costs as much CPU time as ten entries, so it waits for most of the requests that were
            // under way during the last one.
            let wanted = ((last_waiters + queue.waiters.len()) * 3 / 4).min(ENOUGH_WAITERS);
            if queue.waiters.is_empty() {
                self.wake.wait_for(&mut queue, MAX_DELAY);
            }
            if (1..wanted).contains(&queue.waiters.len()) {
                queue.wanted = wanted;
                self.wake.wait_for(&mut queue, MAX_GATHERING);
            }
            let batch = std::mem::take(&mut *queue);
            last_waiters = batch.waiters.len();
            drop(queue);
            self.write(batch);
            let queue = self.queue.lock();
            self.is_backed_up.store(queue.noted.len() >= MAX_QUEUED, Relaxed);
        }
    }

    fn write(&self, Queue { noted: mut entries, awaited, waiters, .. }: Queue) {
        let noted_count = entries.len();
        entries.extend(awaited);
        let began = Instant::now();
        let result =
            self.store.log().append(&entries).map_err(|error| AuditError::Failed(error.into()));
        let took = began.elapsed();
        for waiter in waiters {
            let _ = waiter.send(result.clone());
        }
        match result {
            Ok(()) if entries.is_empty() => {}
            Ok(()) => {
                METRICS.audit_sync.observe(took.as_secs_f64());
                if self.is_failing.swap(false, Relaxed) {
                    tracing::info!("the audit log is being written again");
                }
            }
            Err(error) => {
                METRICS.audit_failures.inc();
                entries.truncate(noted_count);
                self.queue.lock().noted.splice(..0, entries);
                if !self.is_failing.swap(true, Relaxed) {
                    tracing::error!("{error}");
                }
            }
        }
    }
}

impl From<AuditError> for errors::Error {
    fn from(error: AuditError) -> errors::Error {
        errors::Error::wrap(errors::Kind::Unavailable, error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A recorder without the thread that would empty its queue.
    fn stalled_recorder() -> Recorder {
        let state = tempfile::tempdir().unwrap();
        Recorder::new(Arc::new(Store::open(state.path()).unwrap()))
    }

    #[test]
    fn the_queue_is_backed_up_when_too_much_is_unwritten() {
        let recorder = stalled_recorder();
        let entry = Entry::new(audit::Event::Use, "");
        (1..MAX_QUEUED).for_each(|_| recorder.note(entry.clone()));
        assert!(!recorder.is_backed_up());
        recorder.note(entry);
        assert!(recorder.is_backed_up());
    }

    #[test]
    fn the_queue_takes_no_more_than_may_wait() {
        let recorder = stalled_recorder();
        let entry = Entry::new(audit::Event::Read, "");
        drop([MAX_QUEUED, 1].map(|count| recorder.record(vec![entry.clone(); count])));
        assert_eq!(recorder.queue_length(), MAX_QUEUED);
    }
}
