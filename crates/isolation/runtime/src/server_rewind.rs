//! The server's part in rewinding a copy: it decides when the copy has finished its work.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use sandbox::RewindProgress;
use snapshot::Obstacle;
use tokio::time::{Instant, sleep};

use crate::server::RunningServer;

/// A copy is rewound only for this long after it was made. Its monotonic clock cannot be rewound, so the
/// app sees that jump by the copy's age, and a timer that has become due fires after every rewind. V8 has
/// one that collects all garbage after 8 s.
const MAX_AGE: Duration = Duration::from_secs(5);
/// Each copy's limit is lower by up to this. Copies that were made together would otherwise end together, and
/// requests would queue for their replacements.
const AGE_JITTER_MILLIS: u64 = 2000;
/// An app that can have no lasting effect gets this long to log its response, and is then interrupted.
const LOG_TIME: Duration = Duration::from_millis(2);
const RETRY_DELAY: Duration = Duration::from_millis(1);

impl RunningServer {
    pub fn is_too_old_to_rewind(&self) -> bool {
        self.origin.as_ref().is_none_or(|(_, made)| {
            let jitter =
                BuildHasherDefault::<DefaultHasher>::new().hash_one(made) % AGE_JITTER_MILLIS;
            made.elapsed() + Duration::from_millis(jitter) > MAX_AGE
        })
    }

    /// Has the copy rewound once it is idle. Returns only if that fails, because otherwise
    /// [`RunningServer::run`] returns.
    ///
    /// `limit` is how long the app may stay busy, or `None` if no work of its own needs to finish.
    /// `is_quiet` tells whether the app, idle since the given time, waits on none of its connections.
    pub async fn rewind<F: Future<Output = bool>>(
        &self,
        limit: Option<Duration>,
        is_quiet: impl Fn(Duration) -> F,
    ) -> Obstacle {
        let deadline = Instant::now() + limit.unwrap_or(LOG_TIME);
        let mut progress = self.rewind_progress.subscribe();
        let mut may_retry_at_once = true;
        self.sandbox.rewind_when_idle(limit.unwrap_or(LOG_TIME), limit.is_none()).await;
        while progress.changed().await.is_ok() {
            let latest = *progress.borrow_and_update();
            match latest {
                Some(RewindProgress::Refused(obstacle) | RewindProgress::Failed(obstacle)) => {
                    return obstacle;
                }
                Some(RewindProgress::Idle(since)) if is_quiet(since).await => {
                    self.sandbox.rewind().await;
                }
                _ if Instant::now() >= deadline => return Obstacle::Busy,
                _ => {
                    // Most often, ppce has just closed a connection that the app was done with.
                    if !std::mem::take(&mut may_retry_at_once) {
                        sleep(RETRY_DELAY).await;
                    }
                    let left = deadline.saturating_duration_since(Instant::now());
                    self.sandbox.rewind_when_idle(left, false).await;
                }
            }
        }
        Obstacle::Failed
    }
}
