//! Follows the store, and takes back what users may no longer have.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use labels::Ceiling;

use crate::site::Served;
use crate::{Error, Monitor, log};

/// How often the store is asked whether another process has changed it.
const POLL: Duration = Duration::from_millis(200);
/// An instance that has lost its right to run gets this long between SIGTERM and SIGKILL.
const REVOKED_GRACE: Duration = Duration::from_millis(500);

impl Monitor {
    /// Takes up what has changed in the store. When this returns, the change is in force.
    pub async fn sync(&self) -> Result<(), Error> {
        self.revoke().await?;
        self.follow_registrations().await
    }

    /// The part of [`Monitor::sync`] that concerns users. It does not wait for any app to load.
    /// False if nothing has changed.
    pub async fn revoke(&self) -> Result<bool, Error> {
        let mut seen = self.revision.lock().await;
        let result = self.follow_store(&mut seen).await;
        if result.is_err() {
            // Without the store nobody can be vouched for.
            let table = &mut self.current.write().known;
            table.invalidate().iter().for_each(|credential| table.update(credential, None));
            *seen = None;
        }
        result
    }

    pub(crate) async fn watch(self: Arc<Self>) {
        let report = |error| log(format_args!("error: {error}"));
        let mut failing = false;
        loop {
            tokio::time::sleep(POLL).await;
            let result = self.revoke().await;
            let was_failing = std::mem::replace(&mut failing, result.is_err());
            match result {
                Ok(true) => {
                    let monitor = self.clone();
                    tokio::spawn(
                        async move { monitor.follow_registrations().await.map_err(report) },
                    );
                }
                Err(error) if !was_failing => report(error),
                Ok(false) | Err(_) => {}
            }
        }
    }

    /// False if the store is as it was at the revision `seen`.
    async fn follow_store(&self, seen: &mut Option<i64>) -> Result<bool, Error> {
        let expired = self.current.read().known.expired();
        for credential in expired {
            self.current.write().known.update(&credential, None);
        }
        let revision = Some(self.ask(store::Store::revision).await?);
        if revision == *seen {
            return Ok(false);
        }
        let in_use = self.current.write().known.invalidate();
        let identify = move |store: &store::Store| -> Result<Vec<_>, _> {
            in_use.into_iter().map(|it| it.identify(store).map(|identity| (it, identity))).collect()
        };
        let identities = self.ask(identify).await?;
        {
            let mut current = self.current.write();
            identities.into_iter().for_each(|(it, identity)| current.known.update(&it, identity));
            current.known.recheck(&current.site);
        }
        self.recheck_instances().await?;
        *seen = revision;
        Ok(true)
    }

    /// Ends each instance whose label is now past its ceiling, or whose user may no longer use it.
    pub(crate) async fn recheck_instances(&self) -> Result<(), Error> {
        let instances = self.scheduler.instances();
        // An owner is set once, so those who are looked up are those who are judged.
        let owned: Vec<_> = instances.iter().filter_map(|it| Some((it, it.owner()?))).collect();
        let ids: BTreeSet<_> = owned.iter().filter_map(|(_, owner)| owner.key.user()).collect();
        let look_up = move |store: &store::Store| -> Result<HashMap<_, _>, _> {
            ids.into_iter().map(|id| store.user(id).map(|user| (id, user))).collect()
        };
        let (users, site) = (self.ask(look_up).await?, self.site());
        for (instance, owner) in owned {
            let user = owner.key.user().and_then(|id| users.get(&id)?.as_ref());
            let judged = site.served(instance.app()).zip(owner.key.scope(user));
            let allowed = judged.is_some_and(|(Served { app, .. }, scope)| {
                let purpose = app.policy.purpose.as_deref();
                owner
                    .flow
                    .recheck(&Ceiling { world: site.world(), scope, purpose }, &app.policy)
                    .is_ok()
            });
            if !allowed {
                instance.stop(Duration::ZERO, Some(REVOKED_GRACE));
            }
        }
        Ok(())
    }
}
