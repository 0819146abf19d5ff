//! Turns `ppce.toml` into valid types. An error points at its line and suggests a remedy.

#![forbid(unsafe_code)]

mod about;
mod access;
mod app;
mod cloning;
mod dns;
mod error;
mod file;
mod names;
mod policy;
mod release;
mod route;
mod service;
mod spec;
mod tcp;
mod units;

pub use about::{About, Ambiguous};
pub use app::{App, Lifetimes, Limit, Program, Server, Unikernel, Workload};
pub use cloning::Cloning;
pub use dns::Dns;
pub use error::{Error, Invalid, nearest};
pub use file::Config;
pub use release::{Aggregate, Certified, Method, Release, Statistic};
pub use route::Route;
pub use service::{API_PORT, Service};
pub use spec::AppSpec;
pub use units::{format_duration, format_size};
