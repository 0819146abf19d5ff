//! The monitor of one instance.
//!
//! Whatever an instance asks for goes through its [`InstanceMonitor`], in three steps:
//!
//! 1. Under the instance's lock, the policy decides, the label rises, and the connections to services
//!    that may not have the new label are closed (`outcome.rs`).
//! 2. The audit entries, and the label of the instance's home, are made durable (`decide.rs`).
//! 3. Only then does the result reach the instance.

mod audience;
mod backlog;
mod calls;
mod context;
mod decide;
mod deferral;
mod error;
mod home;
mod location;
mod logged_rows;
mod monitor;
mod outcome;
mod reads;
mod requests;
mod rows;
mod service_permit;
mod services;
mod spare;
mod state;
mod writes;

pub use calls::{CallPermit, CallTicket, MAX_CALL_DEPTH};
pub use context::Principal;
pub use error::InstanceError;
pub(crate) use error::NotDurable;
pub use location::Location;
pub(crate) use monitor::Registry;
pub use monitor::{Admitted, EndReason, InstanceControl, InstanceFactory, InstanceMonitor};
pub(crate) use outcome::PendingAudit;
pub use reads::CollectionAccess;
pub(crate) use requests::OpenRequest;
pub use service_permit::ServicePermit;
pub use writes::WriteIntent;
