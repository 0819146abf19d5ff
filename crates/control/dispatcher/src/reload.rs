//! Loads the apps, and applies changes to the configuration file and to the registered apps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use audit::Actor;
use config::{App, Config};
use errors::Error;
use futures_util::{StreamExt, stream};
use monitor::Labels;
use oidc::Provider;
use scheduler::{Instance, Settings};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::app_version::AppVersion;
use crate::applied::Applied;
use crate::backends::BackendPool;
use crate::dispatcher::Dispatcher;
use crate::node::Call;
use crate::port::Port;
use crate::snapshot::{ConfigSnapshot, ServedApp, UpstreamSource};

const CONCURRENT_TRIAL_STARTS: usize = 4;
/// How long a reload waits to learn whether instances with persistent homes are computing.
const ACTIVITY_TIMEOUT: Duration = Duration::from_secs(3);
/// The wait before an app that could not be loaded is tried again grows from the first to the second.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(15);

/// The outcome of a reload that has put the new file in force.
#[derive(Default)]
pub struct Reloaded {
    pub warnings: Vec<String>,
    /// The cause for each app that cannot be loaded, started or cloned.
    pub errors: Vec<String>,
}

/// An app that is ready to be served, or that has failed to load.
enum Loaded {
    /// The app has a socket of its own if it has `tcp`.
    Version(Arc<AppVersion>, Option<Arc<Port>>),
    Backends(Arc<BackendPool>),
    Failed(Error),
}

/// Why the apps are being loaded.
#[derive(Clone, Copy, PartialEq)]
enum Trigger {
    /// Everything is read from the disk again, and a new failure refuses the whole change.
    Reload,
    /// Only new apps are loaded. A failure is reported, and affects its app alone.
    Registration,
    /// The same, and the apps that could not be loaded are tried again.
    Retry,
}

impl Dispatcher {
    /// Reads the configuration file again. If it is invalid, nothing changes.
    ///
    /// It returns once the cloned apps have their new templates, and other new apps have had a trial
    /// start. In a cluster, the file's policy becomes that of all nodes.
    pub async fn reload(self: &Arc<Self>, by: &Actor) -> Result<Reloaded, Error> {
        // This node's file may be an old one, which must not displace the policy that others serve under.
        if self.is_on_standby() {
            let warnings = self.reload_cluster_policy().await?;
            return Ok(Reloaded { warnings, errors: self.start_failures().await });
        }
        let mut applied = self.applied.lock().await;
        let file = applied.read_file_again().await?;
        let mut warnings = self.apply_file(&mut applied, file, by).await?;
        let is_new = self.publish_policy().await?;
        drop(applied);
        for (node, followed) in self.call_all::<Vec<String>>(&Call::Follow { anew: !is_new }).await
        {
            let messages = followed.unwrap_or_else(|error| vec![error.to_string()]);
            warnings
                .extend(messages.into_iter().map(|message| format!("node {node:?}: {message}")));
        }
        Ok(Reloaded { warnings, errors: self.start_failures().await })
    }

    /// Puts a configuration file in force on this node, and returns the warnings.
    pub(crate) async fn apply_file(
        self: &Arc<Self>,
        applied: &mut Applied,
        mut file: Config,
        by: &Actor,
    ) -> Result<Vec<String>, Error> {
        let warnings = applied.keep_fixed_settings(&mut file)?;
        let registered = applied.registered.as_deref().unwrap_or_default();
        self.services.host.protect_secrets(&file);
        if let Err(error) = self.install(&file, registered, Trigger::Reload, applied).await {
            self.services.host.protect_secrets(&applied.file);
            return Err(error);
        }
        self.store.recorder().note(by.manages("reload", file.file.to_string_lossy()));
        telemetry::log::set_filter(&file.log_filter);
        applied.file = file;
        Ok(warnings)
    }

    /// Serves the apps that are registered now, if they have changed.
    pub(crate) async fn apply_registrations(
        self: &Arc<Self>,
        applied: &mut Applied,
    ) -> Result<(), Error> {
        let registered = self.store.run(store::Store::apps).await?;
        if applied.registered.as_ref() != Some(&registered) {
            self.install(&applied.file, &registered, Trigger::Registration, applied).await?;
            applied.registered = Some(registered);
        }
        Ok(())
    }

    /// Waits until each app is known to start, and returns the cause for each that does not.
    pub async fn start_failures(&self) -> Vec<String> {
        let snapshot = self.snapshot();
        let apps: Vec<_> = snapshot.served_apps().filter_map(ServedApp::instances).collect();
        let trials: Vec<_> = apps.iter().map(|(version, _)| version.try_start()).collect();
        stream::iter(trials).buffer_unordered(CONCURRENT_TRIAL_STARTS).count().await;
        let deadline = Instant::now() + ACTIVITY_TIMEOUT;
        while apps.iter().any(|(_, pool)| pool.is_awaiting_activity_sample())
            && Instant::now() < deadline
        {
            sleep(Duration::from_millis(10)).await;
        }
        snapshot.apps().filter_map(|(_, failure)| failure).collect()
    }

    /// Loads the apps that could not be loaded, once what they lacked is there: disk space, a file or a registry.
    pub(crate) async fn retry_apps(self: Arc<Self>) {
        let mut wait = FIRST_RETRY;
        loop {
            sleep(wait).await;
            let snapshot = self.snapshot();
            let failed: Vec<_> =
                snapshot.served_apps().filter(|served| served.source.is_err()).collect();
            wait = if failed.is_empty() { FIRST_RETRY } else { (wait * 3 / 2).min(LONGEST_RETRY) };
            // A load may take long, so it is first tried without holding up other changes.
            for ServedApp { app, .. } in failed {
                if self.services.host.load(app).await.is_ok() && snapshot.port_for(app).is_ok() {
                    let applied = self.applied.lock().await;
                    let registered = applied.registered.as_deref().unwrap_or_default();
                    if let Err(error) =
                        self.install(&applied.file, registered, Trigger::Retry, &applied).await
                    {
                        tracing::error!("{error}");
                    }
                    break;
                }
            }
        }
    }

    async fn install(
        self: &Arc<Self>,
        file: &Config,
        registered: &[(String, Value)],
        trigger: Trigger,
        applied: &Applied,
    ) -> Result<(), Error> {
        let old = self.snapshot();
        let mut config = file.clone();
        for (name, why) in config.register_stored(registered) {
            if trigger == Trigger::Reload
                && old.served(name).is_some_and(|served| served.app.registered)
            {
                return Err(Error::invalid(why));
            }
            tracing::error!("{why}");
        }
        let provider = match (&old.provider, &config.oidc) {
            (Some(same), _) if trigger != Trigger::Reload => Some(same.clone()),
            (_, Some(oidc)) => {
                Some(Arc::new(Provider::new(oidc).map_err(|invalid| config.locate(invalid))?))
            }
            (_, None) => None,
        };
        let upstreams = if trigger == Trigger::Reload || applied.registered.is_none() {
            let file = file.clone();
            Arc::new(tasks::blocking(move || load_upstreams(&file)).await?)
        } else {
            old.upstreams.clone()
        };
        let mut loaded = Vec::new();
        for app in config.apps.values() {
            loaded.push(self.load(app, &config, &old, trigger).await?);
        }
        if applied.is_closing {
            return Ok(());
        }
        let config = Arc::new(config);
        let labels = if trigger == Trigger::Reload { Labels::Adopt } else { Labels::Keep };
        let switch = || {
            let served = config
                .apps
                .values()
                .zip(loaded)
                .map(|(app, loaded)| self.serve(app, loaded, &config, trigger));
            self.switch_to(
                ConfigSnapshot::new(config.clone(), served.collect(), provider, upstreams),
                &old,
                trigger,
            );
        };
        self.monitor.install(config.clone(), labels, switch).await?;
        self.snapshot_changed.send_replace(());
        if old.config.oidc != file.oidc {
            self.adopt_provider().await?;
        }
        Ok(())
    }

    /// Serves an app with another version. Returns the instances of the earlier ones.
    pub(crate) async fn replace_version(
        &self,
        app: &App,
        version: Arc<AppVersion>,
    ) -> Result<Vec<Arc<Instance<AppVersion>>>, Error> {
        let applied = self.applied.lock().await;
        let old = self.snapshot();
        let before =
            old.served(&app.name).filter(|before| *before.app == *app && !applied.is_closing);
        let before = before.ok_or_else(|| {
            Error::conflict("the app has been changed meanwhile").with_help("try again")
        })?;
        let port = old.port_for(app).map_err(|invalid| old.config.locate(invalid))?;
        let instances = self.monitor.without_admissions(|| {
            let instances =
                before.instances().map(|(_, pool)| pool.instances()).unwrap_or_default();
            let new = self.serve(app, Loaded::Version(version, port), &old.config, Trigger::Retry);
            let served = old
                .served_apps()
                .map(|other| if other.app.name == app.name { &new } else { other });
            let snapshot = ConfigSnapshot::new(
                old.config.clone(),
                served.cloned().collect(),
                old.provider.clone(),
                old.upstreams.clone(),
            );
            self.switch_to(snapshot, &old, Trigger::Retry);
            instances
        });
        self.snapshot_changed.send_replace(());
        Ok(instances)
    }

    /// Finds the version of an app to serve. An error refuses the whole change.
    async fn load(
        &self,
        app: &App,
        config: &Config,
        old: &ConfigSnapshot,
        trigger: Trigger,
    ) -> Result<Loaded, Error> {
        let before = old.served(&app.name);
        if app.backends().is_some() {
            let same = before.and_then(ServedApp::backends).cloned();
            return Ok(Loaded::Backends(
                same.unwrap_or_else(|| BackendPool::new(app, self.store.recorder().clone())),
            ));
        }
        let running = before.and_then(ServedApp::instances).map(|(version, _)| version.clone());
        let unchanged = before.filter(|before| *before.app == *app);
        let old_failure = unchanged.and_then(|before| before.source.as_ref().err());
        match (trigger, unchanged.zip(running.clone()), old_failure) {
            (Trigger::Registration | Trigger::Retry, Some((before, version)), _) => {
                return Ok(Loaded::Version(version, before.port.clone()));
            }
            (Trigger::Registration, _, Some(error)) => return Ok(Loaded::Failed(error.clone())),
            _ => {}
        }
        let loaded =
            self.services.host.load(app).await.and_then(|new| Ok((new, old.port_for(app)?)));
        match loaded.map_err(|invalid| Error::from(config.locate(invalid))) {
            Ok((new, port)) => {
                let version =
                    running.filter(|running| running.version.same_as(&new)).unwrap_or_else(|| {
                        // The apps that the server starts with are tried by their first users.
                        let needs_trial = self.has_started.load(Relaxed);
                        Arc::new(AppVersion::new(self.services.clone(), app, new, needs_trial))
                    });
                if trigger == Trigger::Retry {
                    tracing::info!("app {:?} can be started now", app.name);
                }
                Ok(Loaded::Version(version, port))
            }
            // An app that was failing already, or that is not in the file, must not hold back a change to it.
            Err(error)
                if trigger == Trigger::Reload && old_failure.is_none() && !app.registered =>
            {
                Err(error)
            }
            Err(error) => {
                tracing::error!("app {:?} cannot be started: {error}", app.name);
                Ok(Loaded::Failed(error))
            }
        }
    }

    /// Gives a loaded app its pool. It runs under the monitor's lock.
    fn serve(&self, app: &App, loaded: Loaded, config: &Config, trigger: Trigger) -> ServedApp {
        let (source, port) = match loaded {
            Loaded::Version(version, port) => {
                // Whatever the app reads as it starts may have changed, so a reload makes a new template.
                let renew = trigger == Trigger::Reload;
                version.keep_template(renew, app);
                let pool = self.scheduler.serve(&app.name, version.clone(), settings(app));
                version.set_pool(&pool);
                (Ok(UpstreamSource::Instances(version, pool)), port)
            }
            Loaded::Backends(backends) => {
                backends.configure(app, config);
                (Ok(UpstreamSource::Backends(backends)), None)
            }
            Loaded::Failed(error) => (Err(error), None),
        };
        ServedApp { app: Arc::new(app.clone()), source, port }
    }

    /// Replaces the snapshot, and closes the pools and ports that it lacks. It runs under the monitor's lock.
    fn switch_to(&self, new: ConfigSnapshot, old: &ConfigSnapshot, trigger: Trigger) {
        let usable = || {
            new.served_apps()
                .filter(|served| served.instances().is_some())
                .map(|served| &*served.app)
        };
        self.services.host.keep_prepared(new.config.prepared as usize, usable());
        let names: BTreeSet<&str> = usable().map(|app| &*app.name).collect();
        self.scheduler.retain(|app| names.contains(app));
        for (_, port) in old.ports() {
            if !new.ports().any(|(_, kept)| Arc::ptr_eq(port, kept)) {
                port.close();
            }
        }
        let new = Arc::new(new);
        *self.snapshot.write() = new.clone();
        if trigger == Trigger::Reload {
            self.declare_policy(&new);
        }
    }
}

/// Reads the credentials and the certificate authorities of the services that have a `url`. This blocks.
pub fn load_upstreams(config: &Config) -> Result<BTreeMap<String, egress::Upstream>, Error> {
    let with_url =
        config.services.iter().filter_map(|(name, service)| Some((name, service.http.as_ref()?)));
    let load = |(name, http): (&String, _)| match egress::Upstream::load(http) {
        Ok(upstream) => Ok((name.clone(), upstream)),
        Err(invalid) => Err(config.locate(invalid.within("services", name)).into()),
    };
    with_url.map(load).collect()
}

fn settings(app: &App) -> Settings {
    let lifetimes = app.lifetimes;
    Settings {
        spares: lifetimes.spares as usize,
        max_spares: lifetimes.max_spares as usize,
        idle: lifetimes.idle,
        max_age: lifetimes.max_age,
        is_max_age_soft: lifetimes.is_max_age_soft,
        start_timeout: lifetimes.start_timeout,
        stop_timeout: lifetimes.stop_timeout,
        max_instances: lifetimes.max_instances as usize,
        max_per_user: lifetimes.max_per_user as usize,
        exclusive: app.keeps_home(),
        balancing: app.balancing,
    }
}
