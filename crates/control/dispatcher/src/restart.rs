//! Rolls an app over to the code that is on the disk now.

use std::sync::Arc;

use audit::Actor;
use errors::Error;
use futures_util::future::join_all;
use scheduler::{Reason, State};
use serde::{Deserialize, Serialize};
use telemetry::InstanceId;
use tokio::time::timeout;

use crate::app_version::AppVersion;
use crate::dispatcher::Dispatcher;
use crate::node::{Call, RestartOptions};
use crate::snapshot::ServedApp;

#[derive(Default, Serialize, Deserialize)]
pub struct Restarted {
    /// The number of old instances that have ended.
    pub replaced: usize,
    /// The old instances that are still busy. Each ends when it no longer is.
    pub remaining: Vec<InstanceId>,
    /// False if the new code could not be tried, because it needs a user in order to start.
    pub was_tried: bool,
}

impl Dispatcher {
    /// Replaces an app's instances, spares and template on all nodes, one node after the other. A node
    /// on which the new code does not start keeps the old, and so do the nodes after it.
    pub async fn restart(
        self: &Arc<Self>,
        app: &str,
        options: RestartOptions,
        by: &Actor,
    ) -> Result<Restarted, Error> {
        let mut all = self.restart_here(app, options).await?;
        let mut entry = by.manages("restart", app);
        entry.app = Some(app.to_owned());
        self.store.recorder().note(entry);
        for peer in self.active_peers() {
            let restarted = self
                .call_peer::<Restarted>(&peer, &Call::Restart { app: app.to_owned(), options })
                .await;
            let Restarted { replaced, remaining, .. } =
                restarted.map_err(|error| error.prefixed(format_args!("node {:?}", peer.name)))?;
            all.replaced += replaced;
            all.remaining.extend(remaining);
        }
        Ok(all)
    }

    pub(crate) async fn restart_here(
        self: &Arc<Self>,
        name: &str,
        RestartOptions { wait, force }: RestartOptions,
    ) -> Result<Restarted, Error> {
        let snapshot = self.snapshot();
        let app =
            snapshot.served(name).ok_or_else(|| snapshot.config.no_such_app(name))?.app.clone();
        if app.backends().is_some() {
            return Err(Error::invalid(format!(
                "app {name:?} has `backends`, which ppce does not start"
            )));
        }
        let unchanged = |error: Error| error.prefixed("nothing was replaced");
        let loaded = self
            .services
            .host
            .load(&app)
            .await
            .map_err(|invalid| unchanged(snapshot.config.locate(invalid).into()))?;
        let needs_trial = true;
        let version = Arc::new(AppVersion::new(self.services.clone(), &app, loaded, needs_trial));
        version.keep_template(false, &app);
        let was_tried = version.try_start().await;
        version.failure().map_or(Ok(()), |failure| Err(unchanged(failure)))?;

        let mut old = self.replace_version(&app, version).await?;
        // A command has its own end, and is not the app.
        old.retain(|instance| instance.context().command.get().is_none());
        let all_gone = || join_all(old.iter().map(|instance| instance.gone()));
        if timeout(wait, all_gone()).await.is_err() && force {
            old.iter().for_each(|instance| {
                instance.stop(Reason::Replaced, app.lifetimes.stop_timeout, None)
            });
            all_gone().await;
        }
        let snapshot = self.snapshot();
        let pool = snapshot.served(name).and_then(ServedApp::instances).map(|(_, pool)| pool);
        let is_left = |id: &InstanceId| {
            pool.and_then(|pool| pool.instance(*id))
                .is_some_and(|instance| instance.state() != State::Ending)
        };
        let remaining: Vec<InstanceId> =
            old.iter().map(|instance| instance.id()).filter(is_left).collect();
        Ok(Restarted { replaced: old.len() - remaining.len(), remaining, was_tried })
    }
}
