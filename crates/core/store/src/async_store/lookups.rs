//! Runs look-ups for the event loops. Waking another thread costs more than a look-up. So one row is read
//! on the event loop for as long as the rows are in memory, and the other look-ups of one turn of an event
//! loop go to one thread together.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

/// A look-up that waits for the disk holds up no more than this many others.
const BATCH_SIZE: usize = 16;

/// After a look-up on the event loop has taken this long, so many more run on other threads.
const SLOW: Duration = Duration::from_millis(2);
const ELSEWHERE_AFTER_SLOW: u32 = 100;

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    /// Each event loop has one thread. The limit on connections bounds the length of this list.
    static WAITING: RefCell<Vec<Job>> = const { RefCell::new(Vec::new()) };
    static LEFT_ELSEWHERE: Cell<u32> = const { Cell::new(0) };
}

/// Whether the next look-up of a row must run on another thread.
pub(super) fn has_been_slow() -> bool {
    LEFT_ELSEWHERE.replace(LEFT_ELSEWHERE.get().saturating_sub(1)) > 0
}

pub(super) fn run_here<T>(work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let result = work();
    if began.elapsed() > SLOW {
        LEFT_ELSEWHERE.set(ELSEWHERE_AFTER_SLOW);
    }
    result
}

/// Starts `work` whether or not the result is awaited yet.
pub(super) fn start<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> {
    let (sender, result) = oneshot::channel();
    let is_first = WAITING.with_borrow_mut(|waiting| {
        waiting.push(Box::new(move || drop(sender.send(work()))));
        waiting.len() == 1
    });
    if is_first {
        tokio::spawn(async {
            tokio::task::yield_now().await;
            let mut jobs = WAITING.take();
            while !jobs.is_empty() {
                let batch = jobs.split_off(jobs.len().saturating_sub(BATCH_SIZE));
                tokio::task::spawn_blocking(move || batch.into_iter().for_each(|job| job()));
            }
        });
    }
    async {
        match result.await {
            Ok(result) => result,
            // The event loop is shutting down, and is about to drop this task too.
            Err(_) => std::future::pending().await,
        }
    }
}
