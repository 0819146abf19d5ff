//! The backends of one app, with their health checks and load balancing.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use audit::Actor;
use config::{App, Backend, Config, MAX_BACKENDS};
use errors::Error;
use monitor::Assignment;
use parking_lot::{Mutex, MutexGuard};
use policy::UserId;
use runtime::Stream;
use scheduler::{Balancer, Candidate, stable_hash};
use store::Recorder;
use telemetry::InstanceId;
use tokio::time::{Instant, sleep, timeout};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The backends of one app. It outlasts a reload, and so do the registrations in it.
pub(crate) struct BackendPool {
    recorder: Recorder,
    state: Mutex<State>,
}

struct State {
    app: Arc<App>,
    members: Vec<Member>,
    /// The servers that have been removed, and may still have requests in progress.
    draining: Vec<Arc<Server>>,
    /// Each level has a balancer of its own.
    balancers: HashMap<String, Balancer>,
}

struct Member {
    server: Arc<Server>,
    /// When its registration expires. None for a backend that is in the app's settings.
    expires: Option<Instant>,
}

struct Server {
    id: InstanceId,
    app: String,
    backend: Arc<Backend>,
    /// The number of requests in progress.
    load: AtomicUsize,
    has_been_checked: AtomicBool,
    is_down: AtomicBool,
    /// The users whose first request to this server is in the audit log.
    users: Mutex<HashSet<UserId>>,
}

/// Counts one request against a server's load.
pub(crate) struct BackendLease(Arc<Server>);

pub struct BackendInfo {
    pub id: InstanceId,
    pub backend: Backend,
    pub is_healthy: bool,
    pub load: usize,
    /// What is left of its lease. None for a backend that is in the app's settings.
    pub lease: Option<Duration>,
}

impl BackendPool {
    pub fn new(app: &App, recorder: Recorder) -> Arc<BackendPool> {
        let state = State {
            app: Arc::new(app.clone()),
            members: Vec::new(),
            draining: Vec::new(),
            balancers: HashMap::new(),
        };
        Arc::new(BackendPool { recorder, state: Mutex::new(state) })
    }

    /// Applies new settings. Where they disagree with a registration, they win.
    pub fn configure(self: &Arc<Self>, app: &App, config: &Config) {
        let listed = app.backends().unwrap_or_default();
        let mut state = self.state.lock();
        state.app = Arc::new(app.clone());
        let State { members, draining, .. } = &mut *state;
        let is_gone = |Member { server, expires }: &mut Member| {
            listed.contains(&server.backend) != expires.is_none()
                || server.backend.has_moved(config)
        };
        draining.extend(members.extract_if(.., is_gone).map(|member| member.server));
        for backend in listed {
            if !state.members.iter().any(|member| *member.server.backend == *backend) {
                self.add(&mut state, backend.clone(), None);
            }
        }
    }

    /// Picks a healthy server that has exactly this level.
    pub fn pick(&self, level: &str, sender: u64) -> Option<BackendLease> {
        let now = Instant::now();
        let State { app, members, balancers, .. } = &mut *self.state.lock();
        let usable = members.iter().enumerate().filter(|(_, Member { server, expires })| {
            server.backend.level == level
                && !server.is_down.load(Relaxed)
                && expires.is_none_or(|expires| expires > now)
        });
        let candidates = usable.map(|(index, Member { server, .. })| {
            let candidate = Candidate {
                name: stable_hash(&server.backend.address),
                rank: u8::from(!server.has_been_checked.load(Relaxed)),
                load: server.load.load(Relaxed),
            };
            (index, candidate)
        });
        let server = &members
            [balancers.get_mut(level)?.pick(app.balancing.rule, sender, candidates)?]
        .server;
        server.load.fetch_add(1, Relaxed);
        Some(BackendLease(server.clone()))
    }

    pub fn list(&self) -> Vec<BackendInfo> {
        let describe = |Member { server, expires }: &Member| BackendInfo {
            id: server.id,
            backend: Backend::clone(&server.backend),
            is_healthy: !server.is_down.load(Relaxed),
            load: server.load.load(Relaxed),
            lease: expires.map(|expires| expires - Instant::now()),
        };
        self.current().members.iter().map(describe).collect()
    }

    /// Whether this pool uses the same server as `backend` at another level.
    pub fn contradicts(&self, backend: &Backend) -> bool {
        let State { members, draining, .. } = &*self.current();
        members
            .iter()
            .map(|member| &member.server)
            .chain(draining)
            .any(|server| server.backend.contradicts(backend))
    }

    /// Adds a backend for the time of `lease`, or renews its lease. Returns true if it is new.
    pub fn register(
        self: &Arc<Self>,
        backend: Backend,
        lease: Duration,
        by: &Actor,
    ) -> Result<bool, Error> {
        let expires = Some(Instant::now() + lease);
        let mut state = self.current();
        let State { app, members, .. } = &mut *state;
        let is_full = members.len() >= MAX_BACKENDS;
        match members.iter_mut().find(|member| *member.server.backend == backend) {
            Some(Member { expires: None, .. }) => Err(is_listed(&backend.address, app)),
            Some(member) => {
                member.expires = expires;
                Ok(false)
            }
            None if is_full => {
                Err(Error::conflict(format!("an app has at most {MAX_BACKENDS} backends")))
            }
            None => {
                self.note(by, "backend add", &self.add(&mut state, backend, expires));
                Ok(true)
            }
        }
    }

    /// Sends a registered backend no further request, and returns when it has none in progress.
    pub async fn drain(&self, address: &str, by: &Actor) -> Result<(), Error> {
        let server = {
            let State { app, members, draining, .. } = &mut *self.current();
            let index = members.iter().position(|member| member.server.backend.address == address);
            let index = index.ok_or_else(|| {
                Error::not_found(format!("app {:?} has no backend {address}", app.name))
            })?;
            if members[index].expires.is_none() {
                return Err(is_listed(address, app));
            }
            let server = members.remove(index).server;
            draining.push(server.clone());
            server
        };
        self.note(by, "backend remove", &server);
        while server.load.load(Relaxed) > 0 {
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    pub fn forget_registrations(&self) {
        self.state.lock().members.retain(|member| member.expires.is_none());
    }

    /// Locks the state, after removing the members whose leases have expired.
    fn current(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let now = Instant::now();
        let State { members, draining, .. } = &mut *state;
        for expired in
            members.extract_if(.., |member| member.expires.is_some_and(|expires| expires <= now))
        {
            self.note(&Actor::System, "backend lapse", &expired.server);
            draining.push(expired.server);
        }
        draining.retain(|server| server.load.load(Relaxed) > 0);
        state
    }

    fn add(
        self: &Arc<Self>,
        state: &mut State,
        backend: Backend,
        expires: Option<Instant>,
    ) -> Arc<Server> {
        state.balancers.entry(backend.level.clone()).or_default();
        let server = Arc::new(Server {
            id: InstanceId::random(),
            app: state.app.name.clone(),
            backend: Arc::new(backend),
            load: AtomicUsize::new(0),
            has_been_checked: AtomicBool::new(false),
            is_down: AtomicBool::new(false),
            users: Mutex::default(),
        });
        tokio::spawn(check_health(Arc::downgrade(self), Arc::downgrade(&server)));
        state.members.push(Member { server: server.clone(), expires });
        server
    }

    fn note(&self, by: &Actor, action: &str, Server { id, app, backend, .. }: &Server) {
        let mut entry =
            by.manages(action, format!("{} at level {}", backend.address, backend.level));
        entry.app = Some(app.clone());
        entry.instance = Some(id.to_string());
        self.recorder.note(entry);
    }
}

impl Server {
    /// An `Err` says why the server counts as down.
    fn set_health(&self, health: Result<(), &str>) {
        self.has_been_checked.store(true, Relaxed);
        let was_down = self.is_down.swap(health.is_err(), Relaxed);
        let Server { app, backend, .. } = self;
        match health {
            Ok(()) if was_down => {
                tracing::info!("backend {} of app {app:?} is healthy again", backend.address);
            }
            Err(why) if !was_down => {
                tracing::warn!("backend {} of app {app:?} is down: {why}", backend.address);
            }
            _ => {}
        }
    }
}

impl BackendLease {
    pub fn id(&self) -> InstanceId {
        self.0.id
    }

    pub fn address(&self) -> &str {
        &self.0.backend.address
    }

    /// What the monitor is told of this choice. It counts as the user's request to this server.
    pub fn assignment(&self, user: Option<UserId>) -> Assignment {
        let is_new_user = user.is_some_and(|user| self.0.users.lock().insert(user));
        Assignment::Backend { id: self.0.id, backend: self.0.backend.clone(), is_new_user }
    }

    /// A server that takes no connection counts as down until a health check succeeds.
    pub async fn connect(&self) -> Option<Stream> {
        let connected = timeout(CONNECT_TIMEOUT, Stream::dial(&self.0.backend.address)).await;
        let error = match connected {
            Ok(Ok(stream)) => return Some(stream),
            Ok(Err(error)) => error,
            Err(elapsed) => elapsed.into(),
        };
        self.0.set_health(Err(&format!("cannot connect to it: {error}")));
        None
    }
}

impl Drop for BackendLease {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Relaxed);
    }
}

async fn check_health(pool: Weak<BackendPool>, server: Weak<Server>) {
    while let Some(app) = pool.upgrade().map(|pool| pool.current().app.clone()) {
        let Some(server) = server.upgrade() else { return };
        let health = &app.workload.health;
        let mut why = "it has failed its health check".to_owned();
        let connect = async {
            let connected = Stream::dial(&server.backend.address).await;
            connected.inspect_err(|error| why = format!("cannot connect to it: {error}"))
        };
        let is_healthy =
            runtime::is_healthy(connect, app.route.inner_host(), health.path.as_deref()).await;
        server.set_health(if is_healthy { Ok(()) } else { Err(&why) });
        drop(server);
        sleep(health.interval).await;
    }
}

fn is_listed(address: &str, app: &App) -> Error {
    Error::conflict(format!("{address} is in the settings of app {:?}", app.name))
        .with_help("change it there")
}
