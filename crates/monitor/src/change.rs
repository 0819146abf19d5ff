//! Applies changes to the file and to the registered apps.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use audit::Actor;
use config::{App, Config};
use scheduler::Settings;
use serde_json::Value;

use crate::guarded::Guarded;
use crate::site::Served;
use crate::{Error, Monitor, Port, Site, WRITERS, log};

/// What the site in force was made from.
pub(crate) struct Applied {
    file: Config,
    /// As it was when the server started.
    dns_listen: Option<SocketAddr>,
    /// None before the first time.
    registered: Option<Vec<(String, Value)>>,
    pub closing: bool,
}

/// A version of an app, and its socket if it has `tcp`.
type Loaded = (Arc<Guarded>, Option<Arc<Port>>);

#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    /// Everything is read from the disk again, and a fault that is new refuses the whole.
    Reload,
    /// Only new apps are loaded, and a fault is reported and affects its app alone.
    Registration,
}

impl Applied {
    pub fn new(file: Config) -> Applied {
        Applied {
            dns_listen: file.dns.as_ref().map(|dns| dns.listen),
            file,
            registered: None,
            closing: false,
        }
    }
}

impl Monitor {
    /// Serves the apps that are registered now.
    pub(crate) async fn follow_registrations(self: &Arc<Self>) -> Result<(), Error> {
        self.install_registered(&mut *self.changes.lock().await).await
    }

    pub(crate) async fn install_registered(
        self: &Arc<Self>,
        applied: &mut Applied,
    ) -> Result<(), Error> {
        let registered = self.ask(store::Store::apps).await?;
        if applied.registered.as_ref() != Some(&registered) {
            self.install(&applied.file, &registered, Occasion::Registration, applied.closing)
                .await?;
            applied.registered = Some(registered);
        }
        Ok(())
    }

    /// Reads the file again. If it is wrong, nothing changes. It returns any warnings, once the
    /// cloned apps have their new templates.
    pub async fn reload(self: &Arc<Self>, by: &Actor) -> Result<Vec<String>, Error> {
        let mut applied = self.changes.lock().await;
        let path = applied.file.file.clone();
        let mut file = identity::blocking(move || Ok(Config::load(&path))).await??;
        let old = &applied.file;
        if file.state != old.state {
            let invalid = config::Invalid::new("state", "it cannot change while ppce runs");
            return Err(file.blame(invalid.help("restart ppce")).into());
        }
        let mut warnings = Vec::new();
        if std::mem::replace(&mut file.listen, old.listen) != old.listen {
            warnings.push("`listen` has changed, which takes a restart".to_owned());
        }
        if file.dns.as_ref().is_some_and(|dns| Some(dns.listen) != applied.dns_listen) {
            warnings.push("`dns.listen` has changed, which takes a restart".to_owned());
        }
        if file.dns.is_none() && applied.dns_listen.is_some() {
            warnings.push("`[dns]` is gone: each query is refused until a restart".to_owned());
        }
        let registered = applied.registered.as_deref().unwrap_or_default();
        self.install(&file, registered, Occasion::Reload, applied.closing).await?;
        self.recorder.note(by.manages("reload", file.file.to_string_lossy()));
        applied.file = file;
        drop(applied);

        let site = self.site();
        for (guarded, _) in
            site.config.apps.keys().filter_map(|app| site.served(app)?.loaded.as_ref().ok())
        {
            warnings.extend(guarded.version.template_made().await.err());
        }
        Ok(warnings)
    }

    async fn install(
        self: &Arc<Self>,
        file: &Config,
        registered: &[(String, Value)],
        occasion: Occasion,
        closing: bool,
    ) -> Result<(), Error> {
        let (old, mut config) = (self.site(), file.clone());
        for (name, why) in config.register_stored(registered) {
            if occasion == Occasion::Reload && old.served(name).is_some_and(|it| it.app.registered)
            {
                return Err(Error::Invalid(why));
            }
            log(format_args!("error: {why}"));
        }
        let mut versions = Vec::new();
        for app in config.apps.values() {
            versions.push(self.version(app, &config, &old, occasion).await?);
        }
        if closing {
            return Ok(());
        }

        {
            // No look at the store may straddle the change, and no write may go in under an old label.
            let _following = self.revision.lock().await;
            let mut writers = None;
            if occasion == Occasion::Reload {
                writers = self.writing.acquire_many(WRITERS).await.ok();
                let policy = config.policy.clone();
                self.ask(move |store| Ok(store.adopt_policy(&policy))).await??;
            }
            let mut current = self.current.write();
            if writers.is_some() {
                current.unadopted.clear();
            }
            let served = config.apps.values().zip(versions).map(|(app, loaded)| {
                let port = loaded.as_ref().ok().and_then(|(_, port)| port.clone());
                let version = loaded.map(|(version, _)| version);
                let serve = |it: Arc<Guarded>| {
                    // Whatever the app reads as it starts may have changed, so a reload starts it anew.
                    it.keep_template(occasion == Occasion::Reload, app.lifetimes);
                    (it.clone(), self.scheduler.serve(&app.name, it, settings(app)))
                };
                Served { app: Arc::new(app.clone()), loaded: version.map(serve), port }
            });
            let served: Vec<Served> = served.collect();
            let usable = || served.iter().filter(|it| it.loaded.is_ok()).map(|it| &*it.app);
            self.host.keep_prepared(config.prepared as usize, usable());
            let names: BTreeSet<&str> = usable().map(|app| &*app.name).collect();
            self.scheduler.retain(|app| names.contains(app));
            current.site = Arc::new(Site::new(config, served));
            current.known.recheck(&current);
            for (_, port) in old.ports() {
                if !current.site.ports().any(|(_, kept)| Arc::ptr_eq(port, kept)) {
                    port.close();
                }
            }
        }
        self.installed.send_replace(());
        self.recheck_instances().await
    }

    /// The version of `app` to serve, or why there is none.
    async fn version(
        self: &Arc<Self>,
        app: &App,
        config: &Config,
        old: &Site,
        occasion: Occasion,
    ) -> Result<Result<Loaded, String>, Error> {
        let before = old.served(&app.name);
        let running =
            before.map(|it| it.loaded.clone().map(|(version, _)| (version, it.port.clone())));
        let unchanged = before.is_some_and(|before| *before.app == *app);
        if let Some(running) =
            running.clone().filter(|_| unchanged && occasion == Occasion::Registration)
        {
            return Ok(running);
        }
        let was_broken = unchanged && matches!(running, Some(Err(_)));
        let loaded = self.host.load(app).await.and_then(|new| Ok((new, port(app, old)?)));
        match loaded.map_err(|invalid| config.blame(invalid)) {
            Ok((new, port)) => {
                let running = running.and_then(Result::ok).map(|(version, _)| version);
                let same = running.filter(|running| running.version.same_as(&new));
                let (monitor, keeps_home) = (self.clone(), app.keeps_home());
                let version = same.unwrap_or_else(|| {
                    Arc::new(Guarded {
                        monitor,
                        app: app.name.as_str().into(),
                        version: new,
                        keeps_home,
                    })
                });
                Ok(Ok((version, port)))
            }
            // What is not in the file must not hold back a change to it.
            Err(error) if occasion == Occasion::Reload && !was_broken && !app.registered => {
                Err(error.into())
            }
            Err(error) => {
                log(format_args!("error: app {:?} cannot be started: {error}", app.name));
                Ok(Err(error.to_string()))
            }
        }
    }
}

/// The socket that `old` has at the app's address, or else a new one.
pub(crate) fn port(app: &App, old: &Site) -> Result<Option<Arc<Port>>, config::Invalid> {
    let Some(address) = app.route.tcp else { return Ok(None) };
    let kept = old.ports().find(|(holder, _)| {
        holder.route.tcp == Some(address) && (address.port() != 0 || holder.name == app.name)
    });
    match kept {
        Some((_, port)) => Ok(Some(port.clone())),
        None => Port::open(&app.name, address).map(|port| Some(Arc::new(port))).map_err(|error| {
            match old.ports().find(|(_, port)| port.address.port() == address.port()) {
                Some((holder, _)) => error.help(format!(
                    "app {:?} has that port at another address; restart ppce to move it",
                    holder.name
                )),
                None => error,
            }
        }),
    }
}

fn settings(app: &App) -> Settings {
    let lifetimes = app.lifetimes;
    Settings {
        spares: lifetimes.spares as usize,
        max_spares: lifetimes.max_spares as usize,
        idle: lifetimes.idle,
        max_age: lifetimes.max_age,
        start_timeout: lifetimes.start_timeout,
        stop_timeout: lifetimes.stop_timeout,
        max_instances: lifetimes.max_instances as usize,
        max_per_user: lifetimes.max_per_user as usize,
        exclusive: app.keeps_home(),
    }
}
