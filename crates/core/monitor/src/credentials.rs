//! The cache of recently used credentials, with the streams that were admitted under each.

use std::collections::HashMap;
use std::sync::Arc;

use clock::Clock;
use config::{App, Backend};
use identity::{Credential, Identity};
use parking_lot::Mutex;
use policy::{InstanceKey, Subject};
use slab::Slab;

use crate::abort::AbortHandle;
use crate::rules::Rules;

/// Beyond this many entries, those without a stream are dropped, and are looked up again when needed.
const MAX_ENTRIES: usize = 100_000;

#[derive(Default)]
pub(crate) struct CredentialCache {
    entries: HashMap<Credential, Arc<Mutex<CacheEntry>>>,
    /// The entry for all requests without a credential.
    visitors: Arc<Mutex<CacheEntry>>,
    /// Rises with each change in the store. A look-up that began before a change may be out of date.
    pub epoch: u64,
}

#[derive(Default)]
pub(crate) struct CacheEntry {
    /// None for visitors.
    pub identity: Option<Arc<Identity>>,
    pub streams: Slab<ActiveStream>,
    /// When a use of the credential was last noted, in seconds since 1970.
    pub last_noted: i64,
}

/// An admitted request whose response, WebSocket or TCP connection has not ended yet.
pub(crate) struct ActiveStream {
    pub app: Arc<App>,
    pub key: InstanceKey,
    /// The person whom the request's path names.
    pub subject: Option<Subject>,
    /// The identity and the level that the app was told in the request's headers.
    pub identity: Option<Arc<Identity>>,
    pub level: String,
    pub backend: Option<Arc<Backend>>,
    pub abort: Arc<dyn AbortHandle>,
}

impl CredentialCache {
    /// An entry that has expired is left out, because its session may have been extended.
    pub fn get(
        &self,
        credential: Option<&Credential>,
        clock: &dyn Clock,
    ) -> Option<&Arc<Mutex<CacheEntry>>> {
        let entry = credential.map_or(Some(&self.visitors), |it| self.entries.get(it));
        entry.filter(|entry| !entry.lock().has_expired(clock))
    }

    pub fn insert(&mut self, credential: Credential, identity: Identity) {
        if self.entries.len() >= MAX_ENTRIES {
            self.drop_unused();
        }
        self.entries.entry(credential).or_default().lock().identity = Some(Arc::new(identity));
    }

    /// Drops the entries without a stream, and returns the other credentials, to be looked up again.
    pub fn invalidate(&mut self) -> Vec<Credential> {
        self.epoch += 1;
        self.drop_unused();
        self.entries.keys().cloned().collect()
    }

    /// Stores a credential's current identity. If it has none, its streams are aborted.
    pub fn update(&mut self, credential: &Credential, identity: Option<Identity>) {
        let Some(entry) = self.entries.get(credential) else { return };
        match identity {
            Some(identity) => entry.lock().identity = Some(Arc::new(identity)),
            None => {
                entry.lock().abort_streams();
                self.entries.remove(credential);
            }
        }
    }

    /// Lists the credentials that have expired, and under which a stream is open.
    pub fn expired(&self, clock: &dyn Clock) -> Vec<Credential> {
        let is_due = |entry: &CacheEntry| !entry.streams.is_empty() && entry.has_expired(clock);
        let expired = self.entries.iter().filter(|(_, entry)| is_due(&entry.lock()));
        expired.map(|(credential, _)| credential.clone()).collect()
    }

    /// Aborts each stream that would not be admitted in the same way under `rules`.
    pub fn recheck_streams(&self, rules: &Rules) {
        for entry in self.entries.values().chain([&self.visitors]) {
            let entry = entry.lock();
            for (_, stream) in &entry.streams {
                if !stream.is_still_allowed(rules, entry.identity.as_deref()) {
                    stream.abort.abort();
                }
            }
        }
    }

    pub fn abort_all_streams(&self) {
        for entry in self.entries.values().chain([&self.visitors]) {
            entry.lock().abort_streams();
        }
    }

    fn drop_unused(&mut self) {
        self.entries.retain(|_, entry| !entry.lock().streams.is_empty());
    }
}

impl CacheEntry {
    fn has_expired(&self, clock: &dyn Clock) -> bool {
        self.identity.as_ref().is_some_and(|identity| identity.has_expired(clock))
    }

    fn abort_streams(&self) {
        for (_, stream) in &self.streams {
            stream.abort.abort();
        }
    }
}

impl ActiveStream {
    /// Whether the request would be admitted to the same instance or backend, with the same headers.
    fn is_still_allowed(&self, rules: &Rules, identity: Option<&Identity>) -> bool {
        let user = identity.map(|identity| &identity.user);
        let told_roles = self.identity.as_ref().map(|identity| &identity.user.roles);
        if self.level != rules.level_of(user)
            || told_roles != user.map(|user| &user.roles)
            || self.backend.as_ref().is_some_and(|backend| backend.has_moved(&rules.config))
        {
            return false;
        }
        let Some(app) = rules.app(&self.app.name) else { return false };
        // The instance was started under the old `per`, and may finish under it.
        let policy = policy::App { per: self.app.policy.per, ..app.policy.clone() };
        let admission = rules.evaluator().admit(&policy, user, self.subject.as_ref());
        admission.is_ok_and(|admission| *admission.key() == self.key)
    }
}
