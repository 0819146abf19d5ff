//! Starts, runs and stops a server.

use std::fs::{self, File, TryLockError};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use admin::{OperatorHandle, PortalHandle};
use clock::SystemClock;
use cluster::Node;
use config::Config;
use dispatcher::{Dispatcher, Parts, Reloaded};
use errors::{Context, Error, Kind};
use http_body_util::BodyExt;
use identity::Sessions;
use monitor::{Administration, Environment};
use portal::Tour;
use proxy::{BoxError, Gateway};
use runtime::{Builtins, Host};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use store::{AsyncStore, Store};
use tls::CertificateManager;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tower_service::Service;

use crate::certified::IsolatedRunner;
use crate::control_socket::{self, run_directory};
use crate::sockets::InheritedSockets;
use crate::{exec_socket, metrics, schedule, storage};

/// What a server is started with.
pub struct Setup<'a> {
    pub config: Config,
    pub listener: TcpListener,
    pub inherited: InheritedSockets,
    /// Sandboxes never see any of these paths, nor any of ppce's own.
    pub hidden: &'a [PathBuf],
    pub tour: Option<Arc<Tour>>,
    pub builtins: Builtins,
}

pub struct Server {
    pub dispatcher: Arc<Dispatcher>,
    pub portal: PortalHandle,
    pub host: Arc<Host>,
    /// Where a client on this machine can reach the server.
    pub address: SocketAddr,
    pub has_tour: bool,
    gateway: JoinHandle<()>,
    certificates: Option<Arc<CertificateManager>>,
    schedule: JoinHandle<()>,
    stop: oneshot::Sender<()>,
    /// Dropping it stops the name server.
    dns: Option<oneshot::Sender<()>>,
    signals: Signals,
    _lock: File,
}

/// What SIGHUP does. A throwaway server must not outlive its terminal.
pub enum Hangup {
    Reload,
    Stop,
}

/// While these are held, the three signals do not end the process.
pub struct Signals {
    pub terminate: Signal,
    pub interrupt: Signal,
    pub hangup: Signal,
}

/// The sockets beside the main one, each of which is there only if it is configured.
struct OtherSockets {
    dns: Option<dns::NameServer>,
    redirect: Option<TcpListener>,
    metrics: Option<TcpListener>,
    peers: Option<TcpListener>,
}

/// The parts that must be running before the server takes a connection.
struct Core {
    portal: PortalHandle,
    operator: OperatorHandle,
    store: AsyncStore,
    certificates: Option<Arc<CertificateManager>>,
}

impl Server {
    pub async fn start(
        Setup { config, listener, inherited, hidden, tour, builtins }: Setup<'_>,
    ) -> Result<Server, Error> {
        exit_on_panic();
        let signals = signals()?;
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

        // From here on, nothing in the server can read a record without a proof from the policy.
        let store = storage::open_for_server(&config)?.restricted();
        let lock = lock(&config)?;
        let sockets = OtherSockets::open(&config, inherited)?;
        let run = run_directory(&config);
        let control =
            control_socket::bind(&run).context(format_args!("cannot make {}", run.display()))?;
        let exec =
            exec_socket::bind(&run).context(format_args!("cannot listen in {}", run.display()))?;
        let host = Host::new(&config, &run, hidden, builtins)?;
        let node = match config.cluster.clone().zip(sockets.peers.as_ref()) {
            Some((settings, peers)) => {
                Some(join(settings, &config, &store, peers.local_addr()?).await?)
            }
            None => None,
        };
        let Core { portal, operator, store, certificates } =
            match start_core(config, store, &host, &node).await {
                Ok(started) => started,
                Err(error) => {
                    if let Some(node) = node {
                        node.leave().await;
                    }
                    return Err(error);
                }
            };
        let dispatcher = portal.dispatcher().clone();
        let releases =
            schedule::run_releases(dispatcher.clone(), store.clone(), IsolatedRunner(host.clone()));
        let jobs = schedule::run_jobs(dispatcher.clone(), store.clone(), operator.clone());
        let schedule = tokio::spawn(async { _ = tokio::join!(releases, jobs) });
        tokio::spawn(exec_socket::serve(exec, operator.clone()));
        // This removes the files that a crash has left. A failure shows again where it matters.
        let sweeper = store.clone();
        tokio::spawn(async move { sweeper.run(Store::sweep).await });
        tokio::spawn(control_socket::serve(control, portal::control(portal.clone(), operator)));

        let address = reachable_address(&dispatcher.snapshot().config, listener.local_addr()?);
        let dns = sockets
            .dns
            .map(|dns| dns.start(dispatcher.proxy_handle(), certificates.clone()))
            .transpose()?;
        let has_tour = tour.is_some();
        let gateway = Gateway::new(
            dispatcher.proxy_handle(),
            &host,
            portal_service(&portal, tour),
            certificates.clone(),
        )?;
        if let Some(listener) = sockets.metrics {
            let sources = metrics::Sources {
                dispatcher: dispatcher.clone(),
                gateway: gateway.clone(),
                recorder: store.recorder().clone(),
                certificates: certificates.clone(),
            };
            tokio::spawn(metrics::serve(sources, listener));
        }
        if let Some(listener) = sockets.peers {
            tokio::spawn(gateway.clone().serve_peers(listener));
        }
        dispatcher.join_cluster().await;
        let (stop, stopped) = oneshot::channel();
        let gateway = tokio::spawn(
            gateway.serve(listener, sockets.redirect, async { stopped.await.unwrap_or(()) }),
        );
        Ok(Server {
            dispatcher,
            portal,
            host,
            address,
            has_tour,
            gateway,
            certificates,
            schedule,
            stop,
            dns,
            signals,
            _lock: lock,
        })
    }

    /// The URL at which a client on this machine reaches the server.
    pub fn url(&self) -> String {
        let scheme = if self.certificates.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address)
    }

    /// Tells systemd that the server is ready, and serves until a signal says to stop.
    pub async fn run(mut self, on_hangup: Hangup) {
        // These notifications do nothing unless systemd is listening.
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        loop {
            let Signals { terminate, interrupt, hangup } = &mut self.signals;
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                _ = hangup.recv() => match on_hangup {
                    Hangup::Reload => drop(tokio::spawn(reload(self.dispatcher.clone()))),
                    Hangup::Stop => break,
                },
            }
        }
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        self.close().await;
    }

    /// Finishes the requests in progress, and ends all instances.
    pub async fn close(self) {
        let Server {
            dispatcher,
            gateway,
            certificates,
            schedule,
            stop,
            dns,
            mut signals,
            _lock,
            ..
        } = self;
        let drain = async {
            drop(dns);
            schedule.abort();
            let _ = stop.send(());
            let _ = tokio::join!(gateway, dispatcher.hand_over());
            if let Some(certificates) = certificates {
                certificates.close();
            }
            dispatcher.close().await;
        };
        // A second Ctrl-C does not wait. The launchers then kill what is left.
        tokio::select! {
            () = drain => {}
            _ = signals.interrupt.recv() => {}
        }
        let _ = fs::remove_dir_all(run_directory(&dispatcher.snapshot().config));
    }
}

impl OtherSockets {
    fn open(config: &Config, mut inherited: InheritedSockets) -> Result<OtherSockets, Error> {
        let dns =
            config.dns.as_ref().map(|dns| inherited.listen_for_dns(dns.listen)).transpose()?;
        let mut listen_for_http = |what, address| {
            let listener = inherited.listen(what, address)?;
            tracing::info!("{what} are at http://{}", listener.local_addr()?);
            Ok::<_, Error>(listener)
        };
        let redirect = config.tls.as_ref().and_then(|tls| tls.redirect);
        let redirect = redirect.map(|address| listen_for_http("redirects", address)).transpose()?;
        let metrics =
            config.metrics.map(|address| listen_for_http("metrics", address)).transpose()?;
        let peers = config
            .cluster
            .as_ref()
            .map(|cluster| inherited.listen("`cluster.peer_listen`", cluster.peer_listen))
            .transpose()?;
        inherited.check_all_claimed()?;
        Ok(OtherSockets { dns, redirect, metrics, peers })
    }
}

/// Starts the monitor, the dispatcher with the apps, and the manager of the TLS certificate.
async fn start_core(
    config: Config,
    store: Arc<Store>,
    host: &Arc<Host>,
    node: &Option<Arc<Node>>,
) -> Result<Core, Error> {
    let config = Arc::new(config);
    let sessions = Arc::new(Sessions::new(store.clone()));
    let store = AsyncStore::start(store)?;
    let environment = Environment {
        storage: Arc::new(store.clone()),
        placement: dispatcher::placement(node.clone()),
        clock: Arc::new(SystemClock),
    };
    let monitor = Administration::new(config.clone(), environment);
    let dispatcher = Dispatcher::start(Parts {
        config,
        monitor: monitor.clone(),
        store: store.clone(),
        sessions: sessions.clone(),
        host: host.clone(),
        node: node.clone(),
        handler: instance_api::serve,
    });
    let dispatcher = dispatcher.await?;
    let config = &dispatcher.snapshot().config;
    let certificates = match &config.tls {
        Some(tls) => {
            let started = CertificateManager::start(
                config,
                tls,
                host,
                watch_host_names(&dispatcher),
                node.clone(),
            )
            .await;
            Some(started.map_err(|error| error.with_kind(Kind::Invalid))?)
        }
        None => None,
    };
    let operator = OperatorHandle::new(dispatcher.clone(), monitor.clone());
    let portal = PortalHandle::new(dispatcher, monitor, store.clone(), sessions);
    Ok(Core { portal, operator, store, certificates })
}

async fn join(
    settings: config::Cluster,
    config: &Config,
    store: &Arc<Store>,
    peer: SocketAddr,
) -> Result<Arc<Node>, Error> {
    if settings.etcd.iter().any(|(is_secure, address)| !is_secure && !config::is_loopback(address))
    {
        tracing::warn!(
            "etcd is reached without TLS: whoever can reach it can stop the cluster, or have a key served twice"
        );
    }
    let node = Node::join(settings, store.clone(), peer, config.policy_version()).await?;
    oidc::share_key(node.shared_key("sign-in"));
    Ok(node)
}

/// Warns of an address that others can reach without TLS, and turns a wildcard address into loopback.
fn reachable_address(config: &Config, mut address: SocketAddr) -> SocketAddr {
    if !address.ip().is_loopback() && config.tls.is_none() && config.trusted_proxies.is_empty() {
        tracing::warn!(
            "this address is not loopback, and there is no [tls]: \
             nobody can sign in from elsewhere, and tokens and data travel in the clear"
        );
    }
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}

/// A task that has panicked no longer does its job, which may be to abort streams or to write the audit
/// log. The launchers end all instances when the server has gone.
fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}

pub fn signals() -> io::Result<Signals> {
    Ok(Signals {
        terminate: signal(SignalKind::terminate())?,
        interrupt: signal(SignalKind::interrupt())?,
        hangup: signal(SignalKind::hangup())?,
    })
}

async fn reload(dispatcher: Arc<Dispatcher>) {
    match dispatcher.reload(&audit::Actor::Operator("SIGHUP".to_owned())).await {
        Ok(Reloaded { warnings, errors }) => {
            errors.iter().for_each(|error| tracing::error!("{error}"));
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            tracing::info!("reloaded");
        }
        Err(error) => tracing::error!("the old configuration stays in force: {error}"),
    }
}

/// The hosts that the certificate must cover, as apps come and go.
fn watch_host_names(dispatcher: &Arc<Dispatcher>) -> tls::Names {
    let mut changes = dispatcher.watch_snapshot();
    let dispatcher = dispatcher.clone();
    let names =
        move || dispatcher.snapshot().config.web_hosts().into_iter().map(str::to_owned).collect();
    let (sender, receiver) = watch::channel(names());
    tokio::spawn(async move {
        while changes.changed().await.is_ok() {
            let new = names();
            sender.send_if_modified(|old| std::mem::replace(old, new) != *old);
        }
    });
    receiver
}

fn portal_service(portal: &PortalHandle, tour: Option<Arc<Tour>>) -> proxy::PortalService {
    let router = portal::public(portal.clone(), tour);
    Box::new(move |request| {
        let response = router.clone().call(request);
        Box::pin(async {
            let Ok(response) = response.await;
            response.map(|body| body.map_err(BoxError::from).boxed_unsync())
        })
    })
}

/// Keeps any server from starting on this state directory, or fails if one has.
pub fn lock(config: &Config) -> Result<File, Error> {
    let state = config.state.display();
    let file = File::create(config.state.join(store::SERVER_LOCK))
        .context(format_args!("cannot lock {state}"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(error).context(format_args!("cannot lock {state}")),
        Err(TryLockError::WouldBlock) => {
            let error = Error::conflict(format!("another ppce is already serving from {state}"));
            Err(error.with_help("stop it, or give this one another `state`"))
        }
    }
}
