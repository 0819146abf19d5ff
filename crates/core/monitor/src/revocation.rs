//! Applies changes of the store and of the configuration, and revokes what they no longer allow.
//!
//! After each change, every open stream (a response, a WebSocket or a TCP connection) is admitted again
//! by `recheck_streams` in `credentials.rs`, and is aborted if that fails. Every instance is checked
//! again too.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use config::Config;
use errors::Error;
use policy::UserId;
use tokio::time::timeout;

use crate::administration::Administration;
use crate::instance::EndReason;

/// What [`Administration::install`] does about the labels that the store has for its collections.
#[derive(Clone, Copy, PartialEq)]
pub enum Labels {
    /// The configuration file has been read again, so the store takes the labels from it.
    Adopt,
    /// Only the apps have changed.
    Keep,
}

impl Administration {
    /// Applies what has changed in the store, by any process. Returns false if nothing has.
    ///
    /// When it returns, the change is in force. If the store fails or hangs, all users' streams are
    /// aborted, because their credentials may have been revoked.
    pub async fn refresh(&self) -> Result<bool, Error> {
        let mut revision = self.monitor.revision.lock().await;
        let result = {
            let mut applying = pin!(self.apply_store(*revision));
            match timeout(self.monitor.placement.database_timeout(), &mut applying).await {
                Ok(result) => result,
                // The attempt goes on, because it may only be reading a large change.
                Err(_) => {
                    self.distrust_credentials();
                    applying.await
                }
            }
        };
        match result {
            Ok(applied) => {
                self.monitor.is_store_down.store(false, Relaxed);
                *revision = applied.or(*revision);
                Ok(applied.is_some())
            }
            Err(error) => {
                self.distrust_credentials();
                *revision = None;
                Err(error)
            }
        }
    }

    /// Puts a configuration in force. `switch` is called at the same instant, as far as any request can
    /// tell, so that the caller can change its routes and pools too.
    pub async fn install(
        &self,
        config: Arc<Config>,
        labels: Labels,
        switch: impl FnOnce(),
    ) -> Result<(), Error> {
        // No refresh may straddle the change, and no write may be stored under an old label.
        let _revision = self.monitor.revision.lock().await;
        let paused_writes = match labels {
            Labels::Adopt => Some(self.monitor.storage.adopt_labels(config.clone()).await?),
            Labels::Keep => None,
        };
        {
            let mut current = self.monitor.current.write();
            if labels == Labels::Adopt {
                current.rules.relabelled.clear();
            }
            current.rules.set_config(config);
            switch();
            current.credentials.recheck_streams(&current.rules);
        }
        drop(paused_writes);
        self.recheck_instances(&[]);
        Ok(())
    }

    /// Aborts the stream of every request that has been admitted.
    pub fn abort_all_streams(&self) {
        // The write lock waits for the requests that are being admitted.
        self.monitor.current.write().credentials.abort_all_streams();
    }

    /// Ends each instance that holds data about a person, and waits until they are gone.
    pub async fn end_instances_holding(&self, person: UserId) {
        let mut holders = self.instances.all();
        holders.retain(|instance| instance.label().people().contains(&person));
        for instance in &holders {
            instance.revoke(EndReason::Erased);
        }
        for instance in holders {
            instance.until_gone().await;
        }
    }

    /// Waits until the instances that have lost their right to run are gone.
    pub async fn until_revoked_are_gone(&self) {
        for instance in self.instances.all().iter().filter(|instance| instance.has_ended()) {
            instance.until_gone().await;
        }
    }

    /// Returns the revision that it has applied, or None if there was nothing to do since `seen`.
    async fn apply_store(&self, seen: Option<i64>) -> Result<Option<i64>, Error> {
        let monitor = &self.monitor;
        let expired = monitor.current.read().credentials.expired(&*monitor.clock);
        for credential in expired {
            let renewed = monitor.storage.identify(credential.clone()).await?;
            let renewed = renewed.filter(|identity| !identity.has_expired(&*monitor.clock));
            monitor.current.write().credentials.update(&credential, renewed);
        }
        let revision =
            timeout(monitor.placement.database_timeout(), monitor.storage.revision()).await;
        let revision =
            revision.map_err(|_| Error::unavailable("the database does not answer"))??;
        if Some(revision) == seen && !monitor.current.read().rules.people.has_ended() {
            return Ok(None);
        }
        let keeps_credentials = match seen {
            Some(seen) => monitor.storage.has_only_new_facts(seen, revision).await?,
            None => false,
        };
        let (since, in_use, config) = {
            let mut current = monitor.current.write();
            let in_use =
                if keeps_credentials { Vec::new() } else { current.credentials.invalidate() };
            (current.rules.people.revision, in_use, current.rules.config.clone())
        };
        let changes = monitor.storage.changes(since, in_use, config).await?;
        {
            let mut current = monitor.current.write();
            for (credential, identity) in changes.identities {
                current.credentials.update(&credential, identity);
            }
            if !changes.people.1.is_empty() || current.rules.people.has_ended() {
                current.rules.note_change();
            }
            current.rules.people.update(changes.people);
            current.rules.people.forget_ended();
            for name in changes.relabelled.difference(&current.rules.relabelled) {
                tracing::error!(
                    "the label of collection {name:?} has changed, so it is out of use until `ppce reload`"
                );
            }
            current.rules.relabelled = changes.relabelled;
            current.credentials.recheck_streams(&current.rules);
        }
        self.recheck_instances(&changes.homes_set_aside);
        Ok(Some(revision))
    }

    /// Ends each instance whose label now exceeds its ceiling, or whose user may no longer use it.
    fn recheck_instances(&self, homes_set_aside: &[i64]) {
        for instance in self.instances.all() {
            let may_run = instance.recheck(&self.monitor.current.read().rules, homes_set_aside);
            if !may_run {
                instance.revoke(EndReason::Revoked);
            }
        }
    }

    /// Empties the credential cache and aborts its streams, because the store cannot confirm any of them.
    fn distrust_credentials(&self) {
        self.monitor.is_store_down.store(true, Relaxed);
        let cache = &mut self.monitor.current.write().credentials;
        for credential in cache.invalidate() {
            cache.update(&credential, None);
        }
    }
}
