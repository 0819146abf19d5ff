//! Applies the decisions of `labels`: it admits requests, hands out the permits that lead to
//! instances, guards what those reach, puts it on record, and takes it back when users, credentials
//! or the policy change.

#![forbid(unsafe_code)]

mod admit;
mod change;
mod guard;
mod guarded;
mod known;
mod manage;
mod outputs;
mod port;
mod recorder;
mod revoke;
mod rights;
mod room;
mod site;

use std::collections::BTreeSet;
use std::sync::Arc;

use audit::Actor;
use config::{Ambiguous, App, Config};
use identity::{Accounts, Directory, Sessions};
use labels::{Label, User, UserId, World};
use parking_lot::RwLock;
use runtime::Host;
use scheduler::Scheduler;
use store::Store;
use tokio::sync::{Semaphore, watch};

pub use admit::{Denied, Permit, Way};
pub use guard::{Callee, Counts, Edit, Fault, Guard, Line, Place, Shelf, Traffic, Whom};
pub use known::Cut;
pub use manage::{Error, Hold, InstanceInfo};
pub use port::{Port, listen, remedy};
pub use room::max_connections;
pub use runtime::{Knock, Stream, log};
pub use scheduler::{FailureKind, Id, State};
pub use site::Site;

use guarded::Guarded;
use recorder::Recorder;

/// Writes by instances that may be at the database at once. The rest wait without a thread.
const WRITERS: u32 = 2;

/// Serves a connection that an instance has made, with the instance's guard as its only authority.
pub type Doorman = fn(Arc<Guard>, Knock);

pub struct Monitor {
    store: Arc<Store>,
    sessions: Sessions,
    host: Arc<Host>,
    scheduler: Scheduler<Guarded>,
    doorman: Doorman,
    recorder: Recorder,
    outputs: outputs::Outputs,
    writing: Arc<Semaphore>,
    /// A place for each connection to an app with `tcp`.
    over_tcp: Arc<Semaphore>,
    /// Each instance passes it before it is asked to end.
    ending: Arc<tokio::sync::RwLock<()>>,
    /// A request is admitted and claims its instance under one hold of this lock, so no change can
    /// come between the two.
    current: RwLock<Current>,
    /// Tells of each new site.
    installed: watch::Sender<()>,
    /// Lets one change be applied at a time.
    changes: tokio::sync::Mutex<change::Applied>,
    /// The store's revision that open streams and instances were last checked against.
    revision: tokio::sync::Mutex<Option<i64>>,
}

struct Current {
    site: Arc<Site>,
    known: known::Table,
    people: Directory,
    /// Collections that a command has since stored under another label. They are out of use.
    unadopted: BTreeSet<String>,
}

impl Current {
    fn world(&self) -> World<'_> {
        World { policy: &self.site.config.policy, facts: &self.people }
    }

    fn names(&self, label: &Label) -> Vec<String> {
        label.names(|id| self.people.name_of(id))
    }

    /// Whom a path, as the app will receive it, is about.
    fn person_in(&self, app: &App, path: &str) -> Result<Option<UserId>, Ambiguous> {
        let name = app.about.as_ref().map(|about| about.person(path)).transpose()?;
        Ok(name.flatten().map(|name| self.people.id_of(&name)))
    }
}

impl Monitor {
    /// Starts serving the apps of `config` and those that are registered. One that cannot be
    /// started is reported and answers with an error, and the others are served.
    pub async fn start(
        config: Config,
        store: Arc<Store>,
        host: Arc<Host>,
        doorman: Doorman,
    ) -> Result<Arc<Monitor>, Error> {
        store.adopt_policy(&config.policy)?;
        let recorder = Recorder::start(store.clone())
            .map_err(|error| Error::Unavailable(error.to_string()))?;
        recorder.note(Actor::System.manages("serve", config.file.to_string_lossy()));
        let (known, people, unadopted) = Default::default();
        let site = Arc::new(Site::new(config.clone(), Vec::new()));
        let monitor = Arc::new(Monitor {
            sessions: Sessions::new(store.clone()),
            store,
            host,
            scheduler: Scheduler::default(),
            over_tcp: Arc::new(Semaphore::new(room::max_over_tcp())),
            doorman,
            recorder,
            outputs: outputs::Outputs::default(),
            writing: Arc::new(Semaphore::new(WRITERS as usize)),
            ending: Arc::default(),
            current: RwLock::new(Current { site, known, people, unadopted }),
            installed: watch::Sender::default(),
            changes: tokio::sync::Mutex::new(change::Applied::new(config)),
            revision: tokio::sync::Mutex::new(None),
        });
        monitor.sync().await?;
        tokio::spawn(monitor.clone().watch());
        Ok(monitor)
    }

    /// The configuration in force.
    pub fn site(&self) -> Arc<Site> {
        self.current.read().site.clone()
    }

    /// Changes whenever [`Monitor::site`] does.
    pub fn watch_site(&self) -> watch::Receiver<()> {
        self.installed.subscribe()
    }

    pub fn sessions(&self) -> &Sessions {
        &self.sessions
    }

    pub fn accounts(&self, by: Actor) -> Accounts {
        Accounts { store: self.store.clone(), by }
    }

    /// Whether a user may use an app, on a path that names nobody or herself.
    pub fn admits(&self, app: &App, user: &User) -> bool {
        let current = self.current.read();
        [None, Some(user.id)]
            .into_iter()
            .any(|person| current.world().admit(&app.policy, Some(user), person).is_ok())
    }

    /// Uses the store off the request threads.
    async fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, store::Error> + Send + 'static,
    ) -> Result<T, identity::Error> {
        let store = self.store.clone();
        identity::blocking(move || Ok(work(&store)?)).await
    }
}
