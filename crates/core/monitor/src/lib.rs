//! The reference monitor. It applies the decisions of the `policy` crate to each request and to each
//! operation of an instance, writes them to the audit log, and revokes access when rights change.
//!
//! The rest of ppce reaches it through handles, none of which leads to the store:
//!
//! - [`RequestGate`] admits requests for the proxy (`admission.rs`).
//! - [`InstanceMonitor`] holds one instance's label, and checks its reads, writes, connections and calls
//!   (`instance/`). A read is decided in `instance/reads.rs`. The runtime gets each from an
//!   [`InstanceFactory`].
//! - [`Administration`] installs configurations and applies changes of rights (`revocation.rs`).
//!
//! It knows its surroundings only as traits ([`Storage`], [`Placement`], [`Dispatch`],
//! [`InstanceControl`] and [`clock::Clock`]), so its tests run in memory.
//!
//! # Locks
//!
//! One read-write lock covers the configuration, the users and the credential cache. A request is
//! admitted and gets its instance under one hold of that lock, so no change can come between the two.
//! Take it before the lock of an instance's state, and never twice in one thread.

#![forbid(unsafe_code)]

mod abort;
mod administration;
mod admission;
mod authenticated;
mod credentials;
mod instance;
mod own_rows;
mod permit;
mod placement;
mod revocation;
mod rights;
mod rules;
mod state;
mod storage;

pub use abort::AbortHandle;
pub use administration::{Administration, CommandRequest, Environment};
pub use admission::{Assignment, Dispatch, Rejection, Request, RequestGate};
pub use authenticated::Authenticated;
pub use instance::{
    Admitted, CallPermit, CallTicket, CollectionAccess, EndReason, InstanceControl, InstanceError,
    InstanceFactory, InstanceMonitor, Location, MAX_CALL_DEPTH, Principal, ServicePermit,
    WriteIntent,
};
pub use permit::Permit;
pub use placement::{Placement, SingleMachine};
pub use revocation::Labels;
pub use rights::Emergency;
pub use storage::{Changes, Query, QueryResult, Storage};
