//! An instance with a kept home may go on computing after its user has closed her tab. Its use of the
//! CPU keeps it alive, as a request would.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Instance, Machine, Runtime};

/// How long a sample takes: usually, and when the instance is only waiting to be replaced.
const LONGEST_SAMPLE: Duration = Duration::from_secs(5);
const SHORTEST_SAMPLE: Duration = Duration::from_millis(200);
/// Computing is more than one part in this many of a core. An idle notebook server takes far less.
const PART_OF_A_CORE: u32 = 50;
/// The kernel counts in steps of 10 ms, so less than this may be one brief wake-up.
const NOISE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// No sample has been taken since its last request, or since it was outdated.
    Unknown,
    Computing,
    Quiet,
}

impl<R: Runtime> Instance<R> {
    pub(crate) async fn watch_activity(&self, machine: &R::Machine) -> Infallible {
        loop {
            let idle = self.pool.state.lock().settings.idle;
            let length = match self.clock.lock().outdated {
                Some(_) => SHORTEST_SAMPLE,
                None => (idle / 4).clamp(SHORTEST_SAMPLE, LONGEST_SAMPLE),
            };
            let (began, before) = (Instant::now(), machine.cpu_time().await);
            tokio::select! {
                () = sleep(length) => {}
                () = self.outdated.notified() => continue,
            }
            let used = machine.cpu_time().await.saturating_sub(before);
            let mut clock = self.clock.lock();
            if used > NOISE.max(began.elapsed() / PART_OF_A_CORE) {
                (clock.activity, clock.last_used) = (Activity::Computing, Instant::now());
            } else if clock.last_used <= began {
                clock.activity = Activity::Quiet;
            }
            if clock.is_done() {
                self.changed.notify_one();
            }
        }
    }
}
