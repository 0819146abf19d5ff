//! A configuration with its apps loaded, and its routing tables.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use config::{App, Config, Invalid, Route};
use errors::Error;
use oidc::{Audience, Provider};
use scheduler::Pool;
use serde::{Deserialize, Serialize};

use crate::app_version::AppVersion;
use crate::backends::BackendPool;
use crate::port::Port;

/// A configuration with its apps loaded. It never changes: a reload makes a new one.
pub struct ConfigSnapshot {
    pub config: Arc<Config>,
    /// The version of its policy in a cluster, and empty on a single machine.
    pub(crate) policy_version: String,
    pub gateway: Arc<GatewayConfig>,
    pub provider: Option<Arc<Provider>>,
    pub(crate) upstreams: Upstreams,
    apps: BTreeMap<String, ServedApp>,
    /// The hosts of apps. With `[dns]`, also those of the name servers, and each name above any of them.
    hosts: HashMap<String, VirtualHost>,
}

/// The services that have a `url`, with their credentials.
pub(crate) type Upstreams = Arc<BTreeMap<String, egress::Upstream>>;

/// The settings that apply to all requests. A private relay has no more of the configuration.
#[derive(Serialize, Deserialize)]
pub struct GatewayConfig {
    pub domain: String,
    pub client_timeout: Duration,
    pub hsts: bool,
    pub audience: Option<Audience>,
    pub access_log: bool,
}

/// What the proxy needs to know of an app.
#[derive(Serialize, Deserialize)]
pub struct RouteInfo {
    pub name: String,
    pub route: Route,
    pub admits_visitors: bool,
    /// Whether the monitor decides each request by its path.
    pub has_about: bool,
    /// Whether one user's requests may go to several servers.
    pub is_balanced: bool,
    /// The port on which the app listens inside an instance.
    pub inner_port: Option<u16>,
}

/// The apps that speak HTTP on one host, with the longest path first.
pub type Routes = Arc<Vec<Arc<RouteInfo>>>;

/// The apps that have one host name.
#[derive(Default)]
pub struct VirtualHost {
    routes: Routes,
    apps: Vec<ServedApp>,
}

#[derive(Clone)]
pub(crate) struct ServedApp {
    pub app: Arc<App>,
    /// An error says why the app could not be loaded.
    pub source: Result<UpstreamSource, Error>,
    pub port: Option<Arc<Port>>,
}

/// What serves an app's requests.
#[derive(Clone)]
pub(crate) enum UpstreamSource {
    Instances(Arc<AppVersion>, Arc<Pool<AppVersion>>),
    Backends(Arc<BackendPool>),
}

impl ServedApp {
    /// The app's version and pool, if ppce runs the app and could load it.
    pub fn instances(&self) -> Option<(&Arc<AppVersion>, &Arc<Pool<AppVersion>>)> {
        if let Ok(UpstreamSource::Instances(version, pool)) = &self.source {
            Some((version, pool))
        } else {
            None
        }
    }

    pub fn backends(&self) -> Option<&Arc<BackendPool>> {
        if let Ok(UpstreamSource::Backends(backends)) = &self.source {
            Some(backends)
        } else {
            None
        }
    }

    fn failure(&self) -> Option<String> {
        match &self.source {
            Ok(_) => self.instances()?.0.failure().map(|error| error.to_string()),
            Err(error) => Some(error.to_string()),
        }
    }
}

impl ConfigSnapshot {
    pub(crate) fn new(
        config: Arc<Config>,
        apps: Vec<ServedApp>,
        provider: Option<Arc<Provider>>,
        upstreams: Upstreams,
    ) -> ConfigSnapshot {
        let mut hosts: HashMap<String, VirtualHost> = HashMap::new();
        for served in &apps {
            hosts.entry(served.app.route.host.clone()).or_default().add(served);
        }
        if let Some(dns) = &config.dns {
            for name in
                apps.iter().map(|served| &served.app.route.host).chain(dns.nameservers.keys())
            {
                for name in
                    std::iter::successors(Some(&**name), |name| Some(name.split_once('.')?.1))
                {
                    hosts.entry(name.to_owned()).or_default();
                }
            }
        }
        let gateway = Arc::new(GatewayConfig {
            domain: config.domain.clone(),
            client_timeout: config.client_timeout,
            hsts: config.tls.as_ref().is_some_and(|tls| tls.hsts),
            audience: config.oidc.as_ref().and_then(Audience::of),
            access_log: config.access_log,
        });
        ConfigSnapshot {
            policy_version: config
                .cluster
                .as_ref()
                .map(|_| config.policy_version())
                .unwrap_or_default(),
            apps: apps.into_iter().map(|served| (served.app.name.clone(), served)).collect(),
            config,
            gateway,
            provider,
            upstreams,
            hosts,
        }
    }

    /// None if no app speaks HTTP on this host.
    pub fn routes(&self, host: &str) -> Option<&Routes> {
        self.host(host).map(|host| &host.routes).filter(|routes| !routes.is_empty())
    }

    pub fn host(&self, name: &str) -> Option<&VirtualHost> {
        self.hosts.get(name)
    }

    /// Each app, with the reason if it cannot be started.
    pub fn apps(&self) -> impl Iterator<Item = (&App, Option<String>)> {
        self.served_apps().map(|served| (&*served.app, served.failure()))
    }

    /// Each app with `tcp`, and its socket.
    pub fn ports(&self) -> impl Iterator<Item = (&Arc<App>, &Arc<Port>)> {
        self.served_apps().filter_map(|served| Some((&served.app, served.port.as_ref()?)))
    }

    /// Where an app with `tcp` is served.
    pub fn address_of(&self, app: &str) -> Option<SocketAddr> {
        self.served(app)?.port.as_ref().map(|port| port.address)
    }

    /// Whether each of an app's instances is a virtual machine.
    pub fn is_vm(&self, app: &str) -> bool {
        self.served(app)
            .and_then(ServedApp::instances)
            .is_some_and(|(version, _)| version.version.is_vm())
    }

    pub(crate) fn served(&self, app: &str) -> Option<&ServedApp> {
        self.apps.get(app)
    }

    pub(crate) fn served_apps(&self) -> impl Iterator<Item = &ServedApp> {
        self.apps.values()
    }

    /// The socket that this snapshot has at an app's `tcp` address, or else a new one.
    pub(crate) fn port_for(&self, app: &App) -> Result<Option<Arc<Port>>, Invalid> {
        let Some(address) = app.route.tcp else { return Ok(None) };
        let existing = self.ports().find(|(holder, _)| {
            holder.route.tcp == Some(address) && (address.port() != 0 || holder.name == app.name)
        });
        if let Some((_, port)) = existing {
            return Ok(Some(port.clone()));
        }
        let port = Port::open(&app.name, address).map_err(|error| {
            let Some((holder, _)) =
                self.ports().find(|(_, port)| port.address.port() == address.port())
            else {
                return error;
            };
            error.help(format!(
                "app {:?} has that port at another address; restart ppce to move it",
                holder.name
            ))
        })?;
        Ok(Some(Arc::new(port)))
    }
}

impl RouteInfo {
    fn of(served: &ServedApp) -> RouteInfo {
        let app = &served.app;
        RouteInfo {
            inner_port: served.instances().map(|(version, _)| version.version.port()),
            name: app.name.clone(),
            route: app.route.clone(),
            admits_visitors: app.policy.allow == policy::Allow::Anyone,
            has_about: app.has_about(),
            is_balanced: app.backends().is_some() || app.balancing.max_replicas > 1,
        }
    }
}

impl VirtualHost {
    pub fn has_apps(&self) -> bool {
        !self.apps.is_empty()
    }

    /// Starts a spare for each of its apps that has scaled to zero.
    pub fn wake(&self) {
        let with_spares = self.apps.iter().filter(|served| served.app.may_have_spares());
        for (_, pool) in with_spares.filter_map(ServedApp::instances) {
            pool.wake();
        }
    }

    pub(crate) fn app_names(&self) -> impl Iterator<Item = &str> {
        self.apps.iter().map(|served| &*served.app.name)
    }

    fn add(&mut self, served: &ServedApp) {
        let route = &served.app.route;
        if route.tcp.is_none() {
            let position =
                self.routes.partition_point(|other| other.route.path.len() >= route.path.len());
            Arc::make_mut(&mut self.routes).insert(position, Arc::new(RouteInfo::of(served)));
        }
        self.apps.push(served.clone());
    }
}
