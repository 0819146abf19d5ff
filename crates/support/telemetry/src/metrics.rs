//! The Prometheus metrics that events update as they happen. The server adds gauges when it is scraped.
//!
//! A label's value is an app's name or a fixed word, and never a user's name or a client's text.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::requests::BUCKETS;
use crate::rewinds::{Fallback, RewindCounts};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

type ByApp = [(&'static str, String); 1];
type ByAppAndReason = [(&'static str, String); 2];
type ByReason = [(&'static str, &'static str); 1];

pub struct Metrics {
    starts: Family<ByApp, Histogram, fn() -> Histogram>,
    start_failures: Family<ByAppAndReason, Counter>,
    spare_misses: Family<ByApp, Counter>,
    rewinds: Family<ByApp, Counter>,
    rewind_fallbacks: Family<ByAppAndReason, Counter>,
    refusals: Family<ByAppAndReason, Counter>,
    handshake_failures: Family<ByReason, Counter>,
    cpu_seconds: Family<ByApp, Counter<f64, AtomicU64>>,
    oom_kills: Family<ByApp, Counter>,
    job_runs: Family<[(&'static str, String); 2], Counter>,
    pub audit_sync: Histogram,
    pub audit_failures: Counter,
    pub forwarded: Counter,
}

impl Metrics {
    fn new() -> Metrics {
        Metrics {
            starts: Family::new_with_constructor(|| Histogram::new(BUCKETS)),
            start_failures: Family::default(),
            spare_misses: Family::default(),
            rewinds: Family::default(),
            rewind_fallbacks: Family::default(),
            refusals: Family::default(),
            handshake_failures: Family::default(),
            cpu_seconds: Family::default(),
            oom_kills: Family::default(),
            job_runs: Family::default(),
            audit_sync: Histogram::new(BUCKETS),
            audit_failures: Counter::default(),
            forwarded: Counter::default(),
        }
    }

    pub fn count_start(&self, app: &str, seconds: f64) {
        self.starts.get_or_create(&by_app(app)).observe(seconds);
    }

    pub fn count_start_failure(&self, app: &str, reason: &'static str) {
        self.start_failures.get_or_create(&by_app_and_reason(app, reason)).inc();
    }

    pub fn count_cpu_time(&self, app: &str, seconds: f64) {
        self.cpu_seconds.get_or_create(&by_app(app)).inc_by(seconds);
    }

    pub fn count_oom_kills(&self, app: &str, count: u64) {
        self.oom_kills.get_or_create(&by_app(app)).inc_by(count);
    }

    pub fn count_job_run(&self, job: &str, result: &'static str) {
        self.job_runs
            .get_or_create(&[("job", job.to_owned()), ("result", result.to_owned())])
            .inc();
    }

    pub fn count_spare_miss(&self, app: &str) {
        self.spare_misses.get_or_create(&by_app(app)).inc();
    }

    /// The error is the reason why the instance was ended instead.
    pub fn count_rewind(&self, app: &str, result: Result<(), &'static str>) {
        match result {
            Ok(()) => self.rewinds.get_or_create(&by_app(app)).inc(),
            Err(reason) => {
                self.rewind_fallbacks.get_or_create(&by_app_and_reason(app, reason)).inc()
            }
        };
    }

    /// Sums up an app's rewinds so far. `reasons` has each reason for a fallback, with its meaning.
    pub fn rewinds(&self, app: &str, reasons: &[(&'static str, &'static str)]) -> RewindCounts {
        let fallback = |&(reason, meaning): &(&'static str, &'static str)| {
            let count = self.rewind_fallbacks.get(&by_app_and_reason(app, reason))?.get();
            Some(Fallback { reason, meaning, count })
        };
        RewindCounts {
            rewound: self.rewinds.get(&by_app(app)).map_or(0, |counter| counter.get()),
            fallbacks: reasons.iter().filter_map(fallback).collect(),
        }
    }

    /// `app` must be empty or the name of a configured app, so that clients cannot add series.
    pub fn count_refusal(&self, app: &str, reason: &'static str) {
        self.refusals.get_or_create(&by_app_and_reason(app, reason)).inc();
    }

    pub fn count_handshake_failure(&self, reason: &'static str) {
        self.handshake_failures.get_or_create(&[("reason", reason)]).inc();
    }

    /// Adds all of these metrics to a registry whose prefix is `ppce`.
    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "instance_start_duration_seconds",
            "The time from the launch of an instance until it was ready",
            self.starts.clone(),
        );
        registry.register(
            "instance_start_failures",
            "Instances that did not start, by reason",
            self.start_failures.clone(),
        );
        registry.register(
            "app_cpu_seconds",
            "The CPU time that the app's instances have used",
            self.cpu_seconds.clone(),
        );
        registry.register(
            "oom_kills",
            "Processes that were killed for exceeding the app's memory",
            self.oom_kills.clone(),
        );
        registry.register("job_runs", "Runs of scheduled jobs, by result", self.job_runs.clone());
        registry.register(
            "spare_misses",
            "Requests that had to wait for a start, because no spare was ready",
            self.spare_misses.clone(),
        );
        registry.register("rewinds", "Instances that were rewound", self.rewinds.clone());
        registry.register(
            "rewind_fallbacks",
            "Instances that were ended instead of being rewound, by reason",
            self.rewind_fallbacks.clone(),
        );
        registry.register(
            "refusals",
            "Requests that ppce refused or could not deliver, by reason",
            self.refusals.clone(),
        );
        registry.register(
            "tls_handshake_failures",
            "TLS handshakes with clients that failed, by reason",
            self.handshake_failures.clone(),
        );
        registry.register(
            "audit_sync_duration_seconds",
            "The time to write one batch of entries to the audit log and sync it",
            self.audit_sync.clone(),
        );
        registry.register(
            "audit_write_failures",
            "Batches of entries that could not be written to the audit log",
            self.audit_failures.clone(),
        );
        registry.register(
            "cluster_forwarded_streams",
            "Streams that this node opened to an instance on another node",
            self.forwarded.clone(),
        );
    }
}

fn by_app(app: &str) -> ByApp {
    [("app", app.to_owned())]
}

fn by_app_and_reason(app: &str, reason: &str) -> ByAppAndReason {
    [("app", app.to_owned()), ("reason", reason.to_owned())]
}
