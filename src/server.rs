//! Wires the parts together into a running server.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use config::Config;
use gateway::{BoxError, Gateway, NameServer};
use http_body_util::BodyExt;
use monitor::{Monitor, log};
use runtime::Host;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use store::Store;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tower_service::Service;

use crate::{BUILTINS, Error, control, schedule};

pub struct Server {
    pub monitor: Arc<Monitor>,
    pub host: Arc<Host>,
    /// Where a client on this machine can reach it.
    pub address: SocketAddr,
    gateway: JoinHandle<()>,
    schedule: JoinHandle<()>,
    stop: oneshot::Sender<()>,
    /// Dropping it stops the name server.
    dns: Option<oneshot::Sender<()>>,
    signals: [Signal; 3],
    _lock: File,
}

/// What SIGHUP does. A trial must not outlive its terminal.
pub enum Hangup {
    Reload,
    Stop,
}

/// Holds the control socket and the sandboxes' working files. It is made anew at each start.
pub fn run_folder(config: &Config) -> PathBuf {
    config.state.join("run")
}

pub fn listen(address: SocketAddr) -> Result<TcpListener, Error> {
    monitor::listen(address).map_err(|error| {
        Error::failed(format!(
            "cannot listen on {address}: {error}\n  help: choose another address with --listen"
        ))
    })
}

fn listen_for_dns(address: SocketAddr) -> Result<NameServer, Error> {
    let server = NameServer::bind(address).map_err(|error| {
        let help = monitor::remedy(&error);
        Error::failed(format!("cannot listen on {address} for DNS: {error}\n  help: {help}"))
    })?;
    log(format_args!("DNS is at {}", server.address()?));
    Ok(server)
}

impl Server {
    /// Sandboxes never see any of `hidden`, besides what is ppce's own.
    pub async fn start(
        config: Config,
        listener: TcpListener,
        hidden: &[PathBuf],
    ) -> Result<Server, Error> {
        let signals = signals()?;
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        let store = Arc::new(Store::open(&config.state)?);
        let (lock, run) = (lock(&config)?, run_folder(&config));
        let dns = config.dns.as_ref().map(|dns| listen_for_dns(dns.listen)).transpose()?;
        let renew = || {
            fs::remove_dir_all(&run)
                .or_else(|it| if it.kind() == ErrorKind::NotFound { Ok(()) } else { Err(it) })?;
            DirBuilder::new().mode(0o700).create(&run)?;
            control::bind(&run)
        };
        let control = renew()
            .map_err(|error| Error::failed(format!("cannot make {}: {error}", run.display())))?;
        let host = Host::new(&config, &run, hidden, BUILTINS)?;
        let monitor = Monitor::start(config, store.clone(), host.clone(), inside::answer).await?;
        let schedule = tokio::spawn(schedule::keep(monitor.clone(), store.clone(), host.clone()));
        // What a crash has left. A failure shows again where it matters.
        tokio::task::spawn_blocking(move || store.sweep());
        tokio::spawn(control::serve(control, portal::control(monitor.clone())));

        let mut address = listener.local_addr()?;
        if !address.ip().is_loopback() {
            log(
                "warning: this address is not loopback, and passwords, cookies and tokens reach it in the clear",
            );
        }
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let dns = dns.map(|dns| dns.start(monitor.clone())).transpose()?;
        let (stop, stopped) = oneshot::channel();
        let gateway = Gateway::new(monitor.clone(), portal(&monitor))?;
        let gateway = tokio::spawn(gateway.serve(listener, async { stopped.await.unwrap_or(()) }));
        Ok(Server { monitor, host, address, gateway, schedule, stop, dns, signals, _lock: lock })
    }

    /// Says that it is ready, and serves until it is told to stop.
    pub async fn run(mut self, on_hangup: Hangup) -> Result<(), Error> {
        say!("ppce: listening on http://{}", self.address)?;
        loop {
            let [terminate, interrupt, hangup] = &mut self.signals;
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                _ = hangup.recv() => match on_hangup {
                    Hangup::Reload => drop(tokio::spawn(reload(self.monitor.clone()))),
                    Hangup::Stop => break,
                },
            }
        }
        self.close().await;
        Ok(())
    }

    /// Finishes the requests that are under way, and ends all instances.
    pub async fn close(self) {
        let Server {
            monitor,
            gateway,
            schedule,
            stop,
            dns,
            signals: [_, mut interrupt, _],
            _lock,
            ..
        } = self;
        let drain = async {
            drop(dns);
            schedule.abort();
            let _ = stop.send(());
            let _ = gateway.await;
            monitor.close().await;
        };
        // A second Ctrl-C does not wait. The launchers then kill what is left.
        tokio::select! {
            () = drain => {}
            _ = interrupt.recv() => {}
        }
        let _ = fs::remove_dir_all(run_folder(&monitor.site().config));
    }
}

/// Those to terminate, to interrupt and to reload. From then on they do not end the process.
pub fn signals() -> io::Result<[Signal; 3]> {
    Ok([
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::hangup())?,
    ])
}

async fn reload(monitor: Arc<Monitor>) {
    match monitor.reload(&audit::Actor::Operator("SIGHUP".to_owned())).await {
        Ok(warnings) => {
            warnings.iter().for_each(|warning| log(format_args!("warning: {warning}")));
            log("reloaded");
        }
        Err(error) => log(format_args!("error: the old configuration stays in force: {error}")),
    }
}

fn portal(monitor: &Arc<Monitor>) -> gateway::Portal {
    let router = portal::public(monitor.clone());
    Box::new(move |request| {
        let answer = router.clone().call(request);
        Box::pin(async {
            let Ok(response) = answer.await;
            response.map(|body| body.map_err(BoxError::from).boxed_unsync())
        })
    })
}

/// Keeps any server from starting on this state, unless one has.
pub fn lock(config: &Config) -> Result<File, Error> {
    let state = config.state.display();
    let failed = |error: io::Error| Error::failed(format!("cannot lock {state}: {error}"));
    let file = File::create(config.state.join("server.lock")).map_err(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(failed(error)),
        Err(TryLockError::WouldBlock) => Err(Error::failed(format!(
            "another ppce is already serving from {state}\n  help: stop it, or give this one another `state`"
        ))),
    }
}
