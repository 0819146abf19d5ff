//! Turns `ppce.toml` into valid types. An error points at its line and suggests a remedy.

#![forbid(unsafe_code)]

mod about;
mod access;
mod app;
mod balance;
mod cloning;
mod cluster;
mod config;
mod conflicts;
mod context;
mod database;
mod database_url;
mod decode;
mod dns;
mod error;
mod http_service;
mod image;
mod job;
mod lifetimes;
mod listen;
mod names;
mod oidc;
mod policy_tables;
mod proxies;
mod release;
mod route;
mod service;
mod service_endpoints;
mod spec;
mod tcp;
mod tls;
mod units;
mod value;
mod values;
mod workload;

pub use about::AboutPattern;
pub use app::App;
pub use balance::{Backend, Balance, Balancing, Health, MAX_BACKENDS};
pub use cloning::Cloning;
pub use cluster::Cluster;
pub use config::Config;
pub use database::Database;
pub use database_url::DatabaseUrl;
pub use dns::Dns;
pub use error::{Error, Invalid, did_you_mean};
pub use http_service::HttpService;
pub use image::{DOCKER_HUB, Image, ImageSource, Registry, is_digest};
pub use job::Job;
pub use lifetimes::Lifetimes;
pub use listen::parse_listen;
pub use names::{is_loopback, is_safe_url};
pub use oidc::Oidc;
pub use proxies::Proxies;
pub use release::{Aggregate, Certified, Method, Release, Statistic};
pub use route::Route;
pub use service::Service;
pub use service_endpoints::{
    API_PORT, DatabaseTarget, GUEST_API_PORT, ServiceEndpoint, ServiceEndpoints, ServiceTarget,
};
pub use spec::{AppSpec, Text};
pub use tls::{Acme, Certificates, Tls};
pub use units::{format_duration, format_size, parse_duration, parse_size};
pub use value::Value;
pub use workload::{Limit, Program, Server, Unikernel, Workload};
