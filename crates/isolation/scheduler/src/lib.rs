//! Decides which instance serves a key, keeps spares and replicas, and ends instances when their
//! time is up.
//!
//! The scheduler knows sandboxes and tenders only through the [`Runtime`] trait.

#![forbid(unsafe_code)]

mod activity;
mod backoff;
mod balancer;
mod instance;
mod lifecycle;
mod lifetime;
mod machine;
mod pool;
mod reason;
mod replicas;
mod rewound;
mod scheduler;
mod settings;
mod shortage;
mod spares;
mod start_failure;
mod types;

pub use balancer::{Balancer, Candidate, stable_hash};
pub use instance::{Lease, State};
pub use machine::{Ending, Machine};
pub use pool::ClaimError;
pub use reason::Reason;
pub use scheduler::Scheduler;
pub use settings::Settings;
pub use shortage::Shortage;
pub use start_failure::{Diagnosis, FailureKind, StartFailure};
pub use types::{Instance, Pool, Runtime};
