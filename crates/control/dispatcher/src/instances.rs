//! Lists, starts and stops instances for an operator or an admin, on whichever node they run.

use std::sync::Arc;

use audit::{Actor, Event};
use config::App;
use errors::{Error, Kind};
use monitor::Admitted;
use policy::{InstanceKey, Per, UserId};
use scheduler::{ClaimError, Instance, Pool, Reason, State};
use telemetry::InstanceId;

use crate::app_version::{AppVersion, PausedStops};
use crate::dispatcher::Dispatcher;
use crate::info::{HeldLabel, InstanceInfo};
use crate::node::{Call, Choice, Locality, Located};

use crate::snapshot::UpstreamSource;

impl Dispatcher {
    /// The instances on all nodes that have not been told to end. With `user`, only those that serve that
    /// user and nobody else.
    pub async fn instances(&self, user: Option<UserId>) -> Vec<InstanceInfo> {
        let mut all = self.local_instances(user);
        all.extend(self.gather(&Call::Instances(user.map(|id| id.0))).await);
        all.sort_by(|a, b| (&a.app, &a.node).cmp(&(&b.app, &b.node)));
        all
    }

    /// The part of [`Dispatcher::instances`] that runs on this node.
    pub fn local_instances(&self, user: Option<UserId>) -> Vec<InstanceInfo> {
        let mut instances = self.scheduler.instances();
        if user.is_some() {
            // An instance that has been revoked may hold a tag that the user has just lost.
            instances.retain(|instance| {
                instance.owner().and_then(InstanceKey::user) == user
                    && !instance.context().monitor.has_ended()
            });
        }
        let mut all = self.describe(&instances);
        all.retain(|info| info.state != State::Ending);
        all
    }

    /// How an app's rewinds have gone in this process.
    pub fn rewinds(&self, app: &str) -> telemetry::RewindCounts {
        telemetry::metrics::METRICS.rewinds(app, &runtime::Obstacle::REASONS)
    }

    /// This node's instances, including those that are ending.
    pub fn all_local_instances(&self) -> Vec<InstanceInfo> {
        self.describe(&self.scheduler.instances())
    }

    pub async fn instance(&self, id: &str) -> Result<InstanceInfo, Error> {
        let wanted = id.parse().ok();
        self.instances(None)
            .await
            .into_iter()
            .find(|info| Some(info.id) == wanted)
            .ok_or_else(|| no_instance(id))
    }

    /// The labels of a user's instances on all nodes.
    pub async fn held_labels(&self, user: UserId) -> Vec<HeldLabel> {
        let mut all = self.local_held_labels(user);
        all.extend(self.gather(&Call::Labels(user.0)).await);
        all
    }

    pub(crate) fn local_held_labels(&self, user: UserId) -> Vec<HeldLabel> {
        self.scheduler
            .instances()
            .iter()
            .filter_map(|instance| HeldLabel::of(instance, user))
            .collect()
    }

    /// Keeps instances from being ended, so that a leak test can search those that are out of service.
    pub async fn pause_stops(&self) -> PausedStops {
        self.services.stops.clone().write_owned().await
    }

    /// Starts the instance that `user` would get, or else a spare on this node, and waits until it is ready.
    pub async fn start_instance(
        &self,
        app: &str,
        user: Option<&str>,
        by: &Actor,
    ) -> Result<InstanceInfo, Error> {
        self.start_as_chosen(app, user, by, Choice::Open).await
    }

    pub(crate) async fn start_as_chosen(
        &self,
        name: &str,
        user: Option<&str>,
        by: &Actor,
        choice: Choice,
    ) -> Result<InstanceInfo, Error> {
        self.monitor.refresh().await?;
        let find =
            |user| self.monitor.view(|_, people| people.find(user).map(|user| user.name.clone()));
        let user = user.map(find).transpose()?;
        let snapshot = self.snapshot();
        let served = snapshot.served(name).ok_or_else(|| snapshot.config.no_such_app(name))?;
        let UpstreamSource::Instances(_, pool) =
            served.source.as_ref().map_err(|error| error.clone().with_kind(Kind::Unavailable))?
        else {
            return Err(Error::invalid(format!(
                "app {name:?} has `backends`, which ppce does not start"
            )));
        };
        let Some(user) = user else {
            if !served.app.may_have_spares() {
                return Err(Error::invalid(format!("app {name:?} keeps homes, and has no spares"))
                    .with_help("name a user"));
            }
            let spare = pool.start_spare().map_err(|why| at_limit(name, why))?;
            return self.until_started(&spare, None, by).await;
        };
        if served.app.policy.per == Per::Request {
            let message = format!("app {name:?} has an instance per request");
            return Err(Error::invalid(message).with_help("name no user, to start a spare"));
        }
        let key_and_level = |admitted: &Admitted<'_>| {
            (admitted.admission().key().clone(), admitted.level().to_owned())
        };
        let (key, level) = self.monitor.admit_user(name, &user, key_and_level)?;
        let located = self.locate(&served.app, &key, &level, choice, &[]).await?;
        if let Located::At(member, _) = &located {
            return self
                .call_peer(member, &Call::Start { app: name.to_owned(), user, by: by.into() })
                .await;
        }
        // The user or the policy may have changed during the wait, so the monitor decides again.
        let lease = self
            .monitor
            .admit_user(name, &user, |admitted| self.claim_ahead(&served.app, pool, admitted))??;
        self.until_started(&lease, Some(user), by).await
    }

    /// Sends SIGTERM, and waits until the instance is gone. With `drain`, the instance gets no further
    /// request, and first finishes those that it has.
    pub async fn stop_instance(&self, id: &str, drain: bool, by: &Actor) -> Result<(), Error> {
        let call = Call::Stop { id: id.to_owned(), drain, by: by.into() };
        self.or_on_other_nodes(self.stop_local_instance(id, drain, by).await, &call).await
    }

    pub(crate) async fn stop_local_instance(
        &self,
        id: &str,
        drain: bool,
        by: &Actor,
    ) -> Result<(), Error> {
        let instance = self.find_instance(id)?;
        self.note_managed(by, if drain { "drain" } else { "stop" }, &instance, None);
        let max_age =
            self.snapshot().config.apps.get(instance.app()).map(|app| app.lifetimes.max_age);
        instance.stop(Reason::Stopped, max_age.filter(|_| drain).unwrap_or_default(), None);
        instance.gone().await;
        Ok(())
    }

    pub(crate) fn running_instance(
        &self,
        app: &str,
        id: InstanceId,
    ) -> Option<Arc<Instance<AppVersion>>> {
        self.snapshot().served(app)?.instances()?.1.instance(id)
    }

    fn claim_ahead(
        &self,
        app: &App,
        pool: &Arc<Pool<AppVersion>>,
        admitted: &Admitted<'_>,
    ) -> Result<scheduler::Lease<AppVersion>, Error> {
        let admission = admitted.admission();
        match self.locality(&self.snapshot(), &app.name, admission.key(), admitted.level()) {
            Locality::Here(ownership) if self.is_serving() => {
                let sender = admitted.user().map_or(0, |user| user.id.0.cast_unsigned());
                let lease =
                    pool.claim(admission, sender, |context| context.bind(admitted, &ownership));
                lease.map_err(|why| at_limit(&app.name, why))
            }
            _ => Err(Error::unavailable("no node can take that instance just now")),
        }
    }

    async fn until_started(
        &self,
        instance: &Arc<Instance<AppVersion>>,
        user: Option<String>,
        by: &Actor,
    ) -> Result<InstanceInfo, Error> {
        self.note_managed(by, "start", instance, user);
        instance.ready().await?;
        let node = self.node_name();
        Ok(self.monitor.view(|_, people| InstanceInfo::new(instance, people, &node)))
    }

    fn describe(&self, instances: &[Arc<Instance<AppVersion>>]) -> Vec<InstanceInfo> {
        let node = self.node_name();
        self.monitor.view(|_, people| {
            instances.iter().map(|instance| InstanceInfo::new(instance, people, &node)).collect()
        })
    }

    /// This does not wait for the audit log, so that an instance can be stopped when the disk is full.
    fn note_managed(
        &self,
        by: &Actor,
        action: &str,
        instance: &Instance<AppVersion>,
        user: Option<String>,
    ) {
        let mut entry = by.entry(Event::Manage, action);
        entry.app = Some(instance.app().to_owned());
        entry.instance = Some(instance.id().to_string());
        entry.target = user;
        self.store.recorder().note(entry);
    }

    pub(crate) fn find_instance(&self, id: &str) -> Result<Arc<Instance<AppVersion>>, Error> {
        let wanted = id.parse().ok();
        self.scheduler
            .instances()
            .into_iter()
            .find(|instance| Some(instance.id()) == wanted)
            .ok_or_else(|| no_instance(id))
    }
}

fn no_instance(id: &str) -> Error {
    Error::not_found(format!("there is no instance {id:?}"))
        .with_code("no_such_instance")
        .with_help("`ppce ps` shows the ids")
}

pub(crate) fn at_limit(app: &str, why: ClaimError) -> Error {
    Error::unavailable(match why {
        ClaimError::AppFull => format!("app {app:?} is at its `max_instances`"),
        ClaimError::UserFull => format!("the user is at the `max_per_user` of app {app:?}"),
        ClaimError::BackingOff(wait) => {
            format!("app {app:?} keeps failing; try again in {wait:.1?}")
        }
        ClaimError::HomeInUse => {
            format!("the user's instance of app {app:?} has the home; `ppce stop` ends that one")
        }
        ClaimError::Closed => "ppce is stopping".to_owned(),
    })
}
