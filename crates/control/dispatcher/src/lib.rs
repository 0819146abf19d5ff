//! Runs the apps, and takes each admitted request to an instance, a backend or another node.
//!
//! This crate decides where a request goes and when, but not whether it may: it asks the `monitor` crate,
//! which also checks the instance that was chosen. It has three handles:
//!
//! - [`ProxyHandle`] opens a stream to an instance for a request (`open.rs`).
//! - [`InstanceHandle`] is what the instance API has of one instance.
//! - [`Dispatcher`] loads and reloads apps, and lists, starts and stops instances, backends and nodes.

#![forbid(unsafe_code)]

mod app_version;
mod applied;
mod apps;
mod asset_cache;
mod assets;
mod backends;
mod callees;
mod capacity;
mod command;
mod connections;
mod databases;
mod denied;
mod dispatcher;
mod exec;
mod fair_rate;
mod held_output;
mod home_quota;
mod info;
mod instance_handle;
mod instances;
mod lifecycle;
mod locks;
mod logs;
mod maintenance;
mod meter;
mod node;
mod open;
mod outputs;
mod pending_starts;
mod port;
mod proxy_handle;
mod refusals;
mod reload;
mod restart;
mod running;
mod sampler;
mod sampling;
mod service_slots;
mod services;
mod single_sign_on;
mod snapshot;
mod start_queue;
mod sync;
mod turns;
mod upstream;
mod usage;

pub use app_version::PausedStops;
pub use apps::{add_app_to_store, remove_app_from_store};
pub use asset_cache::{AssetKey, CachedAsset};
pub use backends::BackendInfo;
pub use callees::{CallCounts, CallTotals};
pub use capacity::max_connections;
pub use command::Command;
pub use connections::ConnectionLimit;
pub use denied::{Cause, Caused, Denied};
pub use dispatcher::Dispatcher;
pub use exec::RunningCommand;
pub use held_output::OutputWithheld;
pub use info::{HeldLabel, InstanceInfo};
pub use instance_handle::{Callee, InstanceHandle};
pub use lifecycle::{ConnectionHandler, Parts};
pub use locks::Locks;
pub use logs::{LogChunk, LogPage};
pub use meter::Resources;
pub use node::{Drained, NodeInfo, NodeState, placement};
pub use node::{LogQuery, RestartOptions};
pub use port::Port;
pub use proxy_handle::ProxyHandle;
pub use refusals::RefusalInfo;
pub use reload::{Reloaded, load_upstreams};
pub use restart::Restarted;
pub use sampler::{Activity, SAMPLE_INTERVAL, Sample};
pub use scheduler::{FailureKind, State as InstanceState};
pub use services::ServiceConnection;
pub use single_sign_on::SignOnError;
pub use snapshot::{ConfigSnapshot, GatewayConfig, RouteInfo, Routes, VirtualHost};
pub use upstream::{ReuseKey, Target, UpstreamConn, UpstreamPermit};
