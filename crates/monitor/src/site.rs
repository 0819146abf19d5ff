use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;

use config::{App, Config};
use scheduler::Pool;

use crate::Port;
use crate::guarded::Guarded;

/// A configuration with its apps loaded. It never changes: a reload makes a new one.
pub struct Site {
    pub config: Config,
    apps: BTreeMap<String, Served>,
    /// The hosts of apps, and with `[dns]` those of name servers and each name above any of them.
    hosts: HashMap<String, Host>,
}

/// The apps that have one name.
#[derive(Default)]
pub struct Host {
    /// Those that speak HTTP, longest path first.
    web: Vec<Arc<App>>,
    all: Vec<Pooled>,
}

/// An app and its pool, unless it could not be loaded.
type Pooled = (Arc<App>, Option<Arc<Pool<Guarded>>>);

pub(crate) struct Served {
    pub app: Arc<App>,
    /// Or why it could not be loaded.
    pub loaded: Result<(Arc<Guarded>, Arc<Pool<Guarded>>), String>,
    pub port: Option<Arc<Port>>,
}

impl Site {
    pub(crate) fn new(config: Config, served: Vec<Served>) -> Site {
        let mut hosts: HashMap<String, Host> = HashMap::new();
        for Served { app, loaded, .. } in &served {
            let host = hosts.entry(app.route.host.clone()).or_default();
            host.web.extend(app.route.tcp.is_none().then(|| app.clone()));
            host.web.sort_by_key(|app| std::cmp::Reverse(app.route.path.len()));
            host.all.push((app.clone(), loaded.as_ref().ok().map(|(_, pool)| pool.clone())));
        }
        if let Some(dns) = &config.dns {
            for name in served.iter().map(|it| &it.app.route.host).chain(dns.nameservers.keys()) {
                let above = std::iter::successors(Some(&**name), |it| Some(it.split_once('.')?.1));
                above.for_each(|name| _ = hosts.entry(name.to_owned()).or_default());
            }
        }
        let apps = served.into_iter().map(|served| (served.app.name.clone(), served)).collect();
        Site { config, apps, hosts }
    }

    /// The apps that speak HTTP on a host, longest path first.
    pub fn on_host(&self, host: &str) -> &[Arc<App>] {
        self.host(host).map_or(&[], |host| &host.web)
    }

    pub fn host(&self, name: &str) -> Option<&Host> {
        self.hosts.get(name)
    }

    /// Each app, and why it cannot be started if that is so.
    pub fn apps(&self) -> impl Iterator<Item = (&App, Option<&str>)> {
        self.apps.values().map(|it| (&*it.app, it.loaded.as_ref().err().map(String::as_str)))
    }

    /// Each app that is served over `tcp`, with its socket.
    pub fn ports(&self) -> impl Iterator<Item = (&Arc<App>, &Arc<Port>)> {
        self.apps.values().filter_map(|it| Some((&it.app, it.port.as_ref()?)))
    }

    /// Where an app with `tcp` is served.
    pub fn address_of(&self, app: &str) -> Option<SocketAddr> {
        self.served(app)?.port.as_ref().map(|port| port.address)
    }

    pub(crate) fn served(&self, app: &str) -> Option<&Served> {
        self.apps.get(app)
    }
}

impl Host {
    pub fn has_apps(&self) -> bool {
        !self.all.is_empty()
    }

    /// Those of its apps that could be loaded.
    pub(crate) fn pools(&self) -> impl Iterator<Item = (&App, &Arc<Pool<Guarded>>)> {
        self.all.iter().filter_map(|(app, pool)| Some((&**app, pool.as_ref()?)))
    }

    /// Starts a spare for each of its apps that has scaled to zero. A home needs a user.
    pub fn wake(&self) {
        self.pools().filter(|(app, _)| !app.keeps_home()).for_each(|(_, pool)| pool.wake());
    }
}
