//! Load balancing for one class of users, over replicas that ppce starts or backends that it does
//! not.

use std::time::Duration;

use policy::{Per, Policy};

use crate::error::Invalid;
use crate::spec::AppSpec;
use crate::values::{number, paths};
use crate::{names, units};

pub const MAX_BACKENDS: usize = 1000;
const MAX_REPLICAS: u32 = 1000;
/// The keys that an app with `backends` may set. Any other would promise what ppce cannot enforce
/// there.
const FOR_BACKENDS: [&str; 17] = [
    "backends",
    "about",
    "origins",
    "local_host",
    "balance",
    "health",
    "health_interval",
    "per",
    "allow",
    "label",
    "purpose",
    "host",
    "path",
    "strip_path",
    "share_origin",
    "user_header",
    "browser",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balance {
    RoundRobin,
    LeastConnections,
    ClientHash,
}

/// How the requests of a class are spread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Balancing {
    pub rule: Balance,
    pub replicas: usize,
    /// Load raises the number of replicas up to this.
    pub max_replicas: usize,
    /// The number of requests in flight at each replica above which another replica is started.
    pub replica_load: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Health {
    /// The path of the health check. Without one, a backend is healthy if it accepts a connection,
    /// and an instance is not checked.
    pub path: Option<String>,
    pub interval: Duration,
}

/// A server that ppce did not start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    pub address: String,
    /// The backend serves only the users who have exactly this level.
    pub level: String,
}

impl Balance {
    const ALL: [Balance; 3] = [Balance::LeastConnections, Balance::RoundRobin, Balance::ClientHash];

    pub fn as_str(self) -> &'static str {
        match self {
            Balance::RoundRobin => "round-robin",
            Balance::LeastConnections => "least-connections",
            Balance::ClientHash => "client-hash",
        }
    }
}

impl Balancing {
    pub(crate) fn new(spec: &AppSpec, per: Per, max_instances: u32) -> Result<Balancing, Invalid> {
        let for_classes = [
            ("replicas", spec.replicas.is_some_and(|count| count != 1)),
            ("max_replicas", spec.max_replicas.is_some()),
            ("replica_load", spec.replica_load.is_some()),
            ("balance", spec.balance.is_some()),
        ];
        if let Some((key, _)) = for_classes.into_iter().find(|(_, set)| *set && per != Per::Class) {
            return Err(Invalid::new(key, "only a class has replicas to balance")
                .help(format!("set `per = \"class\"`, or remove `{key}`")));
        }
        let most = max_instances.min(MAX_REPLICAS);
        let replicas = number("replicas", spec.replicas, 1, 1..=most)?;
        let rule = spec.balance.as_deref();
        Ok(Balancing {
            rule: names::one_of("balance", rule, Balance::ALL, Balance::as_str)?,
            replicas: replicas as usize,
            max_replicas: number("max_replicas", spec.max_replicas, replicas, replicas..=most)?
                as usize,
            replica_load: number("replica_load", spec.replica_load, 8, 1..=1_000_000)? as usize,
        })
    }
}

impl Health {
    pub(crate) fn new(spec: &AppSpec) -> Result<Health, Invalid> {
        if spec.health_interval.is_some() && spec.health.is_none() && spec.backends.is_none() {
            return Err(Invalid::new("health_interval", "there is nothing to ask for")
                .help("add a path, such as health = \"/healthz\""));
        }
        Ok(Health {
            path: paths("health", spec.health.iter().cloned().collect())?.pop(),
            interval: units::duration("health_interval", spec.health_interval.as_ref(), 2)?,
        })
    }
}

impl Backend {
    /// Validates a backend, and normalizes its address so that addresses can be compared.
    pub fn new(address: &str, level: &str, policy: &Policy) -> Result<Backend, Invalid> {
        let known: Vec<&str> = policy.levels.iter().map(String::as_str).collect();
        policy.rank(level).ok_or_else(|| Invalid::unknown("backends", "level", level, &known))?;
        Ok(Backend { address: Backend::address(address)?, level: level.to_owned() })
    }

    pub fn address(text: &str) -> Result<String, Invalid> {
        names::endpoint("backends", text).map(|(address, _)| address)
    }

    /// Whether the two backends are the same server under different levels.
    pub fn contradicts(&self, other: &Backend) -> bool {
        self.address == other.address && self.level != other.level
    }
}

pub(crate) fn backends(spec: &AppSpec, policy: &Policy) -> Result<Vec<Backend>, Invalid> {
    let set = spec.to_json();
    let mut keys = set.as_object().into_iter().flat_map(|object| object.keys());
    if let Some(key) = keys.find(|key| !FOR_BACKENDS.contains(&key.as_str())) {
        return Err(Invalid::new(
            key,
            "ppce only routes to `backends`, and cannot apply this there",
        )
        .help("remove it, or have ppce run the app in place of `backends`"));
    }
    if spec.per.as_deref().is_some_and(|per| !per.eq_ignore_ascii_case("class")) {
        return Err(
            Invalid::new("per", "a backend serves all users of its level").help("remove `per`")
        );
    }
    let mut all: Vec<Backend> = Vec::new();
    for listed in spec.backends.iter().flatten() {
        let backend = Backend::new(&listed.address, &listed.level, policy)?;
        if all.iter().any(|other| other.address == backend.address) {
            return Err(Invalid::new("backends", format!("{} is listed twice", backend.address))
                .help("a server has one level; list it once"));
        } else if all.len() == MAX_BACKENDS {
            return Err(Invalid::new("backends", format!("an app has at most {MAX_BACKENDS}")));
        }
        all.push(backend);
    }
    Ok(all)
}
