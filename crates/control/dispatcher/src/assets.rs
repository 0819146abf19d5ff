//! Serves the paths under `static`: it admits each request as usual, and fetches each path once.
//!
//! An instance serves one path and then ends. Otherwise whoever took it over with one request could
//! change the scripts that all users get.

use std::net::IpAddr;
use std::sync::Arc;

use config::App;
use identity::Credential;
use monitor::{AbortHandle, Admitted, Assignment, Dispatch, Request};
use policy::{InstanceKey, UserId};
use scheduler::Pool;
use tokio::time::{Instant, sleep_until, timeout};

use crate::app_version::AppVersion;
use crate::asset_cache::{AssetKey, CachedAsset};
use crate::denied::Denied;
use crate::dispatcher::Dispatcher;
use crate::fair_rate;
use crate::snapshot::ServedApp;
use crate::start_queue::Joined;

/// Finds the version of the app that is in force as the request is admitted.
struct Lookup<'a>(&'a Dispatcher);

struct Admission {
    app: Arc<App>,
    user: Option<UserId>,
    version: Arc<AppVersion>,
    pool: Arc<Pool<AppVersion>>,
}

/// A response from the cache holds nothing of a user's, so it need not be aborted.
struct NoAbort;

impl Dispatcher {
    /// Returns `None` if the request is to go the usual way. That is also how a refusal is reported.
    pub(crate) async fn asset(
        &self,
        credential: Option<&Credential>,
        app: &str,
        from: IpAddr,
        key: &AssetKey,
    ) -> Option<Arc<CachedAsset>> {
        let abort: Arc<dyn AbortHandle> = Arc::new(NoAbort);
        let request =
            Request { credential, app, path: &key.path, abort: &abort, is_permit_reused: false };
        let (_, admission) = self.gate.admit(request, &mut Lookup(self)).await.ok()?;
        if !admission.app.route.is_static(&key.path) {
            return None;
        }
        let sender = fair_rate::sender(admission.user, from);
        self.wait_for_rate(sender, 1).await?;
        let fetch = async { Box::pin(self.fetch(&admission, sender, key)).await.ok_or(()) };
        admission.version.assets.get_or_insert_async(key, fetch).await.ok()?
    }

    /// Returns `None` after a failure, which is not cached.
    async fn fetch(
        &self,
        Admission { app, version, pool, .. }: &Admission,
        sender: u64,
        key: &AssetKey,
    ) -> Option<Option<Arc<CachedAsset>>> {
        // The instance counts against the limits of visitors, but is never bound, so it can read no data.
        let owner = InstanceKey::Fresh(None);
        self.wait_for_rate(sender, fair_rate::cost(app, &owner, || false)).await?;
        let fetch = async {
            let _slot = match version.start_queue.join(sender) {
                Joined::Now(slot) => slot,
                Joined::Later(slot) => slot.await.ok()?,
                Joined::TooMany => return None,
            };
            let lease = pool.start_on_demand(&owner, |_| {}).ok()?;
            let machine = &lease.ready().await.ok()?.machine;
            let instance = lease.id();
            let fetched = machine.fetch_asset(&key.path, key.accepts_gzip).await;
            if let Err(error) = &fetched
                && tasks::may_log("static")
            {
                tracing::warn!(%instance, "app {:?} failed a request under `static`: {error}", app.name);
            }
            Some(fetched.ok()?.map(|asset| Arc::new(CachedAsset { asset, instance })))
        };
        timeout(app.lifetimes.start_timeout, fetch).await.ok()?
    }

    async fn wait_for_rate(&self, sender: u64, cost: u32) -> Option<()> {
        let rate = self.snapshot.read().config.fair_rate;
        if let Some(until) = self.fair_rate.take(sender, cost, rate, Instant::now()).ok()? {
            Box::pin(sleep_until(until)).await;
        }
        Some(())
    }
}

impl Dispatch for Lookup<'_> {
    type Upstream = Admission;
    type Error = Denied;

    /// A request that the policy refuses goes the usual way, where it is counted and logged once.
    fn throttle(
        &mut self,
        _: &App,
        _: Option<UserId>,
        key: Option<&InstanceKey>,
    ) -> Result<(), Denied> {
        key.map(drop).ok_or(Denied::NotAllowed)
    }

    fn assign(&mut self, admitted: &Admitted<'_>) -> Result<(Assignment, Admission), Denied> {
        let snapshot = self.0.snapshot.read();
        let served = snapshot.served(&admitted.app().name).ok_or(Denied::NoSuchApp)?;
        let (version, pool) = ServedApp::instances(served).ok_or(Denied::NoSuchApp)?;
        let admission = Admission {
            app: served.app.clone(),
            user: admitted.user().map(|user| user.id),
            version: version.clone(),
            pool: pool.clone(),
        };
        Ok((Assignment::Cache, admission))
    }
}

impl AbortHandle for NoAbort {
    fn abort(&self) {}
}
