//! The server's log, request ids and Prometheus metrics.
//!
//! Neither the log nor the metrics may name a user or hold anything that an instance has had from one.
//! The access log is the only exception, and it is off by default.

#![forbid(unsafe_code)]

mod ids;
pub mod log;
pub mod metrics;
mod requests;
mod rewinds;

pub use ids::{InstanceId, RequestId};
pub use requests::{BUCKETS, RequestCounts, RequestMetrics};
pub use rewinds::{Fallback, RewindCounts};
