//! Turns `ppce.toml` into valid types. An error points at its line and suggests a remedy.

#![forbid(unsafe_code)]

mod app;
mod error;
mod file;
mod names;
mod policy;
mod route;
mod spec;
mod units;

pub use app::{App, Lifetimes, Limit, Program, Server, Unikernel, Workload};
pub use error::{Error, Invalid, nearest};
pub use file::Config;
pub use route::Route;
pub use spec::AppSpec;
pub use units::{format_duration, format_size};
