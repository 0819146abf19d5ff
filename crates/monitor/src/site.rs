use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use config::{App, Config};
use scheduler::Pool;

use crate::guarded::Guarded;

/// A configuration with its apps loaded. It never changes: a reload makes a new one.
pub struct Site {
    pub config: Config,
    apps: BTreeMap<String, Served>,
    /// Longest path first.
    by_host: HashMap<String, Vec<Arc<App>>>,
}

pub(crate) struct Served {
    pub app: Arc<App>,
    /// Or why it could not be loaded.
    pub loaded: Result<(Arc<Guarded>, Arc<Pool<Guarded>>), String>,
}

impl Site {
    pub(crate) fn new(config: Config, served: Vec<Served>) -> Site {
        let mut by_host: HashMap<String, Vec<Arc<App>>> = HashMap::new();
        for Served { app, .. } in &served {
            by_host.entry(app.route.host.clone()).or_default().push(app.clone());
        }
        for apps in by_host.values_mut() {
            apps.sort_by_key(|app| std::cmp::Reverse(app.route.path.len()));
        }
        let apps = served.into_iter().map(|served| (served.app.name.clone(), served)).collect();
        Site { config, apps, by_host }
    }

    /// The apps on a host, longest path first.
    pub fn on_host(&self, host: &str) -> &[Arc<App>] {
        self.by_host.get(host).map_or(&[], Vec::as_slice)
    }

    /// Each app, and why it cannot be started if that is so.
    pub fn apps(&self) -> impl Iterator<Item = (&App, Option<&str>)> {
        self.apps.values().map(|it| (&*it.app, it.loaded.as_ref().err().map(String::as_str)))
    }

    pub(crate) fn served(&self, app: &str) -> Option<&Served> {
        self.apps.get(app)
    }
}
