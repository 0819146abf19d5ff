//! Tests of the monitor through its public handles, with a fake clock, store and runtime.
//!
//! They run on tokio's paused clock, so each wait is exact and each run is the same.

mod about;
mod admission;
mod calls;
mod commands;
mod deferral;
mod fake_runtime;
mod fake_store;
mod homes;
mod model;
mod real_store;
mod records;
mod revocation;
mod rewinding;
mod rig;
mod rights;
mod rows;
mod services;
