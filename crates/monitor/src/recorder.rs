//! Group commit: one thread writes to the audit log whatever has gathered while it last did.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use audit::Entry;
use parking_lot::{Condvar, Mutex};
use store::Store;
use tokio::sync::oneshot;

use crate::{Fault, log};

/// How long an entry that nobody waits for may lie unwritten.
const LINGER: Duration = Duration::from_millis(200);
/// Entries of either kind that may wait. Beyond this, whatever needs another is refused.
const MAX_QUEUED: usize = 100_000;

#[derive(Clone, Default)]
pub(crate) struct Recorder(Arc<(Mutex<Queue>, Condvar)>, Arc<AtomicBool>);

#[derive(Default)]
struct Queue {
    /// Of things that have happened. They are kept until they are written.
    noted: Vec<Entry>,
    /// Of things that happen only if they are written.
    awaited: Vec<Entry>,
    waiters: Vec<oneshot::Sender<Result<(), Fault>>>,
}

impl Recorder {
    pub fn start(store: Arc<Store>) -> std::io::Result<Recorder> {
        let recorder = Recorder::default();
        let own = recorder.clone();
        std::thread::Builder::new().name("ppce-audit".into()).spawn(move || own.run(&store))?;
        Ok(recorder)
    }

    /// Queues entries at once. The result says when they, and all before them, are durable.
    pub fn record(&self, entries: Vec<Entry>) -> impl Future<Output = Result<(), Fault>> + use<> {
        let ((queue, wake), (sender, written)) = (&*self.0, oneshot::channel());
        let mut queue = queue.lock();
        if queue.awaited.len() < MAX_QUEUED {
            queue.awaited.extend(entries);
            queue.waiters.push(sender);
        }
        drop(queue);
        wake.notify_one();
        async {
            written
                .await
                .unwrap_or_else(|_| Err(Fault::Unavailable("the audit log is overloaded".into())))
        }
    }

    /// Queues an entry that nothing waits for. It wakes no thread.
    pub fn note(&self, entry: Entry) {
        self.0.0.lock().noted.push(entry);
    }

    /// Whether the log has been failing for so long that no more may be noted.
    pub fn is_backed_up(&self) -> bool {
        self.0.0.lock().noted.len() >= MAX_QUEUED
    }

    /// Whether the last write failed.
    pub fn is_failing(&self) -> bool {
        self.1.load(Relaxed)
    }

    fn run(&self, store: &Store) {
        let ((queue, wake), failing) = (&*self.0, &self.1);
        loop {
            let Queue { noted: mut batch, awaited, waiters } = {
                let mut queue = queue.lock();
                if queue.waiters.is_empty() {
                    wake.wait_for(&mut queue, LINGER);
                }
                std::mem::take(&mut *queue)
            };
            let noted = batch.len();
            batch.extend(awaited);
            let result = store.log().append(&batch).map_err(|error| Fault::unrecorded(&error));
            waiters.into_iter().for_each(|waiter| _ = waiter.send(result.clone()));
            match result {
                Ok(()) if batch.is_empty() || !failing.swap(false, Relaxed) => {}
                Ok(()) => log("the audit log is being written again"),
                Err(fault) => {
                    batch.truncate(noted);
                    queue.lock().noted.splice(..0, batch);
                    if !failing.swap(true, Relaxed) {
                        log(format_args!("error: {fault}"));
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_backed_up_when_too_much_is_unwritten() {
        let (recorder, entry) = (Recorder::default(), Entry::new(audit::Event::Use, ""));
        (1..MAX_QUEUED).for_each(|_| recorder.note(entry.clone()));
        assert!(!recorder.is_backed_up());
        recorder.note(entry);
        assert!(recorder.is_backed_up());
    }

    #[test]
    fn it_takes_no_more_than_may_wait() {
        let (recorder, entry) = (Recorder::default(), Entry::new(audit::Event::Read, ""));
        drop([MAX_QUEUED, 1].map(|count| recorder.record(vec![entry.clone(); count])));
        assert_eq!(recorder.0.0.lock().awaited.len(), MAX_QUEUED);
    }
}
