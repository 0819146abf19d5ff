//! What an operator or an admin can do to apps and instances.

use std::sync::Arc;
use std::time::Duration;

use audit::{Actor, Event};
use config::{AppSpec, Config};
use scheduler::{Failure, Id, Instance, Refused, State};

use crate::guarded::Guarded;
use crate::outputs::Output;
use crate::{Current, Monitor, Traffic};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
    #[error(transparent)]
    Start(#[from] Failure),
    #[error(transparent)]
    Identity(#[from] identity::Error),
}

#[derive(Debug)]
pub struct InstanceInfo {
    pub id: Id,
    pub app: String,
    pub state: State,
    pub user: Option<String>,
    pub label: Vec<String>,
    pub pid: Option<u32>,
    pub caller: Option<Id>,
    pub calls: Vec<Traffic>,
}

/// While it is held, ppce ends no instance that has started.
pub type Hold = tokio::sync::OwnedRwLockWriteGuard<()>;

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Error {
        match error {
            store::Error::Unfit(why) => Error::Invalid(why),
            other => Error::Identity(other.into()),
        }
    }
}

impl From<config::Error> for Error {
    fn from(error: config::Error) -> Error {
        Error::Invalid(error.to_string())
    }
}

impl From<config::Invalid> for Error {
    fn from(error: config::Invalid) -> Error {
        Error::Invalid(error.to_string())
    }
}

impl Error {
    pub fn taken(app: &str) -> Error {
        Error::Conflict(format!(
            "there is already an app {app:?}\n  help: remove it, or choose another name"
        ))
    }

    /// For an app that is not among the registered ones.
    pub fn not_registered(app: &str, config: &Config) -> Error {
        if config.apps.contains_key(app) {
            let file = config.file.display();
            return Error::Conflict(format!(
                "app {app:?} is in {file}\n  help: take it out there, and reload"
            ));
        }
        let help = match config::nearest(app, config.apps.keys().map(String::as_str)) {
            Some(near) => format!("did you mean {near:?}?"),
            None => "`ppce app list` shows the apps".to_owned(),
        };
        Error::NotFound(format!("there is no app {app:?}\n  help: {help}"))
    }
}

impl Monitor {
    /// Adds an app beside those in the file, if it can be started.
    pub async fn register(
        self: &Arc<Self>,
        name: &str,
        spec: AppSpec,
        by: &Actor,
    ) -> Result<(), Error> {
        // Held throughout, so that two registrations cannot both take one host.
        let mut applied = self.changes.lock().await;
        let (mut config, settings) = (self.site().config.clone(), spec.to_json());
        if config.apps.contains_key(name) {
            return Err(Error::taken(name));
        }
        config.register(name, spec)?;
        self.host.load(&config.apps[name]).await?;
        crate::change::port(&config.apps[name], &self.site())?;
        let (copy, by) = (name.to_owned(), by.clone());
        if !self.ask(move |store| store.add_app(&copy, &settings, &by)).await? {
            return Err(Error::taken(name));
        }
        self.install_registered(&mut applied).await
    }

    /// Removes a registered app, and ends its instances. Its users' homes are kept.
    pub async fn unregister(self: &Arc<Self>, name: &str, by: &Actor) -> Result<(), Error> {
        let (copy, by) = (name.to_owned(), by.clone());
        if !self.ask(move |store| store.remove_app(&copy, &by)).await? {
            return Err(Error::not_registered(name, &self.site().config));
        }
        self.sync().await
    }

    /// Those that have not been told to end.
    pub fn instances(&self) -> Vec<InstanceInfo> {
        self.all_instances().into_iter().filter(|it| it.state != State::Ending).collect()
    }

    pub fn all_instances(&self) -> Vec<InstanceInfo> {
        let (all, current) = (self.scheduler.instances(), self.current.read());
        all.iter().map(|instance| describe(instance, &current)).collect()
    }

    /// For a leak test, which searches instances that are out of service.
    pub async fn hold_instances(&self) -> Hold {
        self.ending.clone().write_owned().await
    }

    pub fn instance(&self, id: &str) -> Result<InstanceInfo, Error> {
        let info = describe(&*self.find(id)?, &self.current.read());
        if info.state == State::Ending { Err(no_instance(id)) } else { Ok(info) }
    }

    /// Starts the instance that `user` would get, or else a spare, and waits until it is ready.
    pub async fn start_instance(
        &self,
        app: &str,
        user: Option<&str>,
        by: &Actor,
    ) -> Result<InstanceInfo, Error> {
        self.revoke().await?;
        let (accounts, name) = (self.accounts(by.clone()), user.map(str::to_owned));
        let user =
            identity::blocking(move || name.map(|name| accounts.find(&name)).transpose()).await?;
        let site = self.site();
        let served = site.served(app).ok_or_else(|| Error::not_registered(app, &site.config))?;
        let (_, pool) = served.loaded.as_ref().map_err(|why| Error::Unavailable(why.clone()))?;
        let mut held = None;
        let instance = match &user {
            None if served.app.keeps_home() => {
                return Err(Error::Invalid(format!(
                    "app {app:?} keeps homes, so it has no spares\n  help: name a user"
                )));
            }
            None => pool.start_spare().map_err(|why| unavailable(app, why))?,
            Some(_) if served.app.policy.per == labels::Per::Request => {
                return Err(Error::Invalid(format!(
                    "app {app:?} has an instance per request\n  help: name no user, to start a spare"
                )));
            }
            Some(user) => {
                let refused =
                    |why| Error::Refused(format!("{:?} may not use app {app:?}: {why}", user.name));
                let admission = self
                    .current
                    .read()
                    .world()
                    .admit(&served.app.policy, Some(user), None)
                    .map_err(refused)?;
                let lease = pool
                    .claim(&admission, |guard| guard.adopt(&admission))
                    .map_err(|why| unavailable(app, why))?;
                // She or the policy may have changed since they were read.
                self.recheck_instances().await?;
                Arc::clone(held.insert(lease))
            }
        };
        self.note_managed(by, "start", &instance, user.as_ref().map(|user| &*user.name));
        instance.ready().await?;
        Ok(describe(&instance, &self.current.read()))
    }

    /// Sends SIGTERM, and waits until the instance is gone.
    pub async fn stop_instance(&self, id: &str, by: &Actor) -> Result<(), Error> {
        let instance = self.find(id)?;
        self.note_managed(by, "stop", &instance, None);
        instance.stop(Duration::ZERO, None);
        instance.gone().await;
        Ok(())
    }

    /// What an instance has written. It carries the instance's label, so it is for the operator only,
    /// and counts as a read.
    pub async fn output(&self, id: &str, by: &Actor) -> Result<Vec<u8>, Error> {
        let running = self.find(id).ok().map(|instance| {
            Output::of(
                instance.guard(),
                instance.machine().map(|it| it.machine.output()).unwrap_or_default(),
            )
        });
        let output = running
            .or_else(|| self.outputs.get(id.parse().ok()?))
            .ok_or_else(|| no_instance(id))?;
        let mut entry = by.entry(Event::Read, "logs");
        (entry.app, entry.instance) = (Some(output.app.to_string()), Some(id.to_owned()));
        let entries = {
            let current = self.current.read();
            entry.tagged(&output.label, |id| current.people.name_of(id))
        };
        self.recorder
            .record(entries)
            .await
            .map_err(|fault| Error::Unavailable(fault.to_string()))?;
        Ok(output.bytes)
    }

    /// Ends every instance, giving each its `stop_timeout`, and starts no more.
    pub async fn close(&self) {
        self.changes.lock().await.closing = true;
        self.scheduler.retain(|_| false);
        let instances = self.scheduler.instances();
        instances.iter().for_each(|instance| instance.stop(Duration::ZERO, None));
        self.host.end_templates();
        for instance in instances {
            instance.gone().await;
        }
        let _ = self.recorder.record(Vec::new()).await;
        // A launcher tidies up by itself if this process goes first.
        let _ = tokio::time::timeout(Duration::from_secs(2), self.host.close()).await;
    }

    /// It does not wait for the log, so that an instance can be stopped when the disk is full.
    fn note_managed(
        &self,
        by: &Actor,
        action: &str,
        instance: &Instance<Guarded>,
        user: Option<&str>,
    ) {
        let mut entry = by.entry(Event::Manage, action);
        (entry.app, entry.instance) =
            (Some(instance.app().to_owned()), Some(instance.id().to_string()));
        entry.target = user.map(str::to_owned);
        self.recorder.note(entry);
    }

    fn find(&self, id: &str) -> Result<Arc<Instance<Guarded>>, Error> {
        let wanted = id.parse().ok();
        let found = self.scheduler.instances().into_iter().find(|it| Some(it.id()) == wanted);
        found.ok_or_else(|| no_instance(id))
    }
}

fn describe(instance: &Instance<Guarded>, current: &Current) -> InstanceInfo {
    let guard = instance.guard();
    InstanceInfo {
        id: instance.id(),
        app: instance.app().to_owned(),
        state: instance.state(),
        user: instance.owner().and_then(labels::Key::user).map(|id| current.people.name_of(id)),
        label: current.names(&guard.label()),
        pid: instance.machine().and_then(|running| running.machine.pid()),
        caller: guard.caller(),
        calls: guard.traffic(),
    }
}

fn no_instance(id: &str) -> Error {
    Error::NotFound(format!("there is no instance {id:?}\n  help: `ppce ps` shows the ids"))
}

fn unavailable(app: &str, why: Refused) -> Error {
    Error::Unavailable(match why {
        Refused::AppFull => format!("app {app:?} is at its `max_instances`"),
        Refused::UserFull => format!("the user is at the `max_per_user` of app {app:?}"),
        Refused::BackingOff(wait) => format!("app {app:?} keeps failing; try again in {wait:.1?}"),
        Refused::Closed => "ppce is stopping".to_owned(),
    })
}
