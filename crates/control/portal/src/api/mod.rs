//! `/api/v1`: the same routes for a user over HTTP, and for the operator over the control socket.
//!
//! The pages call these handlers too, so they can do nothing that a program cannot. The doc
//! comments of the handlers and of their types become the OpenAPI document.

pub(crate) mod activity;
pub(crate) mod apps;
pub(crate) mod backends;
pub(crate) mod credentials;
mod download;
pub(crate) mod instances;
pub(crate) mod log;
pub(crate) mod me;
pub(crate) mod nodes;
mod openapi;
pub(crate) mod policy;
pub(crate) mod releases;
pub(crate) mod rights;
mod routes;
pub(crate) mod search;
pub(crate) mod trail;
mod uncancellable;
mod unknown_input;
pub(crate) mod users;

pub use apps::{AppRow, NewApp, Reloaded, Restarted};
pub use instances::{AppUsage, InstanceRow, NewInstance};
pub use nodes::{Drained, NodeRow};
pub use routes::OPERATOR;
pub(crate) use routes::{for_operator, for_users};

pub use crate::error::ErrorBody;
