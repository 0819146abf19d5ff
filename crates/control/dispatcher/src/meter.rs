//! The latest figures for one instance's use of resources.

use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use telemetry::metrics::METRICS;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Resources {
    /// In bytes. A page that processes share is divided among them.
    pub memory: u64,
    pub cpu_time: Duration,
    /// The bytes in its scratch directories and in its persistent home.
    pub disk: u64,
    /// Whether the instance ends after one request.
    pub is_single_use: bool,
}

#[derive(Default)]
pub(crate) struct Meter(Mutex<Readings>);

#[derive(Default)]
struct Readings {
    latest: Option<(Resources, Instant)>,
    /// How much has been added to the app's metrics.
    counted_cpu_time: Duration,
    counted_oom_kills: u64,
}

impl Meter {
    pub fn resources(&self) -> Option<Resources> {
        self.0.lock().latest.map(|(resources, _)| resources)
    }

    pub fn measured(&self) -> Option<Instant> {
        self.0.lock().latest.map(|(_, time)| time)
    }

    pub fn record(&self, app: &str, resources: Resources, now: Instant) {
        self.0.lock().latest = Some((resources, now));
        self.count_cpu_time(app, resources.cpu_time);
    }

    /// Leaves out what has been counted for the earlier instances in the same process.
    pub fn continue_from(&self, earlier: &Meter) {
        let readings = Readings { latest: None, ..*earlier.0.lock() };
        *self.0.lock() = readings;
    }

    /// `total` is all CPU time so far.
    pub fn count_cpu_time(&self, app: &str, total: Duration) {
        let counted = &mut self.0.lock().counted_cpu_time;
        METRICS.count_cpu_time(app, total.saturating_sub(*counted).as_secs_f64());
        *counted = total.max(*counted);
    }

    /// `total` is the number of kills so far. Returns whether any is new.
    pub fn count_oom_kills(&self, app: &str, total: u64) -> bool {
        let new =
            total.saturating_sub(std::mem::replace(&mut self.0.lock().counted_oom_kills, total));
        if new > 0 {
            METRICS.count_oom_kills(app, new);
        }
        new > 0
    }
}
