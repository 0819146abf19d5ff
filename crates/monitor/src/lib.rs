//! Applies the decisions of `labels`: it admits requests, hands out the permits that lead to
//! instances, and takes them back when users, credentials or the policy change.

#![forbid(unsafe_code)]

mod admit;
mod change;
mod known;
mod manage;
mod revoke;
mod site;

use std::sync::Arc;

use config::Config;
use identity::{Accounts, Sessions};
use parking_lot::RwLock;
use runtime::{Host, Version};
use scheduler::Scheduler;
use store::Store;

pub use admit::{Denied, Permit, Way};
pub use known::Cut;
pub use manage::{Error, InstanceInfo};
pub use runtime::{Stream, log};
pub use scheduler::{FailureKind, Id, State};
pub use site::Site;

pub struct Monitor {
    store: Arc<Store>,
    sessions: Sessions,
    host: Arc<Host>,
    scheduler: Scheduler<Version>,
    /// A request is admitted and claims its instance under one hold of this lock, so no change can
    /// come between the two.
    current: RwLock<Current>,
    /// Lets one change be applied at a time.
    changes: tokio::sync::Mutex<change::Applied>,
    /// The store's revision that open streams and instances were last checked against.
    revision: tokio::sync::Mutex<Option<i64>>,
}

struct Current {
    site: Arc<Site>,
    known: known::Table,
}

impl Monitor {
    /// Starts serving the apps of `config` and those that are registered. One that cannot be
    /// started is reported and answers with an error, and the others are served.
    pub async fn start(
        config: Config,
        store: Arc<Store>,
        host: Arc<Host>,
    ) -> Result<Arc<Monitor>, Error> {
        let site = Arc::new(Site::new(config.clone(), Vec::new()));
        let monitor = Arc::new(Monitor {
            sessions: Sessions::new(store.clone()),
            store,
            host,
            scheduler: Scheduler::default(),
            current: RwLock::new(Current { site, known: known::Table::default() }),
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

    pub fn sessions(&self) -> &Sessions {
        &self.sessions
    }

    pub fn accounts(&self) -> Accounts {
        Accounts(self.store.clone())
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
