//! Starts and stops the dispatcher.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use audit::Actor;
use cluster::Node;
use config::Config;
use errors::Error;
use identity::{Accounts, Sessions};
use monitor::Administration;
use parking_lot::RwLock;
use postgres::Databases;
use privsep::HelperRole;
use runtime::{Host, InstanceConnection};
use scheduler::{Reason, Scheduler};
use sql_parser::Parser;
use store::AsyncStore;
use telemetry::RequestMetrics;
use tokio::sync::{Semaphore, watch};

use crate::app_version::{InstanceContext, InstanceServices};
use crate::applied::Applied;
use crate::capacity::max_tcp_connections;
use crate::dispatcher::Dispatcher;
use crate::fair_rate::FairRate;
use crate::held_output::hold_connection;
use crate::instance_handle::InstanceHandle;
use crate::node::Hosting;
use crate::pending_starts::PendingStarts;
use crate::snapshot::ConfigSnapshot;

/// How long the launchers get to exit. One that is late tidies up by itself when this process has gone.
const LAUNCHER_TIMEOUT: Duration = Duration::from_secs(2);

/// Serves a connection that an instance has made, with that instance's handle as its only authority.
pub type ConnectionHandler = fn(InstanceHandle, InstanceConnection);

/// What a dispatcher is made from.
pub struct Parts {
    pub config: Arc<Config>,
    pub monitor: Administration,
    pub store: AsyncStore,
    pub sessions: Arc<Sessions>,
    pub host: Arc<Host>,
    pub node: Option<Arc<Node>>,
    pub handler: ConnectionHandler,
}

impl Dispatcher {
    /// Starts serving the apps of the configuration and those that are registered. An app that cannot be
    /// started is reported and responds with an error, and the others are served.
    pub async fn start(parts: Parts) -> Result<Arc<Dispatcher>, Error> {
        let Parts { config, monitor, store, sessions, host, node, handler } = parts;
        // A node with another policy than the cluster's will stand by, and must change nothing.
        if node.as_ref().is_none_or(|node| node.view().policy == Some(config.policy_version())) {
            store.blocking().adopt_policy(&config.policy)?;
        }
        store.recorder().note(Actor::System.manages("serve", config.file.to_string_lossy()));
        let dispatcher = Arc::new_cyclic(|dispatcher: &Weak<Dispatcher>| {
            let dispatcher = dispatcher.clone();
            let on_connection = Box::new(move |context: Arc<InstanceContext>, connection| {
                if let Some(dispatcher) = dispatcher.upgrade() {
                    let connection = hold_connection(&context.monitor, connection);
                    handler(InstanceHandle::new(dispatcher, context), connection);
                }
            });
            let databases = start_databases(&host, &monitor, &store);
            let services = InstanceServices::new(
                host,
                monitor.clone(),
                store.recorder().clone(),
                on_connection,
            );
            Dispatcher {
                gate: monitor.request_gate(),
                monitor,
                store,
                sessions,
                node,
                hosting: Hosting::default(),
                scheduler: Scheduler::default(),
                services: Arc::new(services),
                locks: Arc::default(),
                pending_starts: PendingStarts::default(),
                fair_rate: FairRate::new(),
                service_slots: Default::default(),
                databases,
                logged_reads: Default::default(),
                request_metrics: RequestMetrics::default(),
                tcp_capacity: Arc::new(Semaphore::new(max_tcp_connections(&config))),
                snapshot: RwLock::new(Arc::new(ConfigSnapshot::new(
                    config.clone(),
                    Vec::new(),
                    None,
                    Arc::default(),
                ))),
                snapshot_changed: watch::Sender::default(),
                applied: tokio::sync::Mutex::new(Applied::new(Config::clone(&config))),
                has_started: AtomicBool::new(false),
            }
        });
        dispatcher.sync_this_node().await?;
        dispatcher.has_started.store(true, Ordering::Relaxed);
        // The nodes that serve have the same provider, and the restart of one must sign nobody out.
        if dispatcher.active_peers().is_empty() {
            dispatcher.adopt_provider().await?;
        }
        tokio::spawn(dispatcher.clone().poll_store());
        tokio::spawn(dispatcher.clone().take_samples());
        tokio::spawn(dispatcher.clone().run_maintenance());
        tokio::spawn(dispatcher.clone().retry_apps());
        tokio::spawn(dispatcher.clone().refresh_sessions());
        Ok(dispatcher)
    }

    /// Ends every instance, giving each its `stop_timeout`, and starts no more.
    pub async fn close(&self) {
        self.applied.lock().await.is_closing = true;
        let stop_all = || {
            let instances = self.scheduler.instances();
            for instance in &instances {
                instance.stop(Reason::Shutdown, Duration::ZERO, None);
            }
            instances
        };
        // The first round sets their reason, since closing a pool would give them another.
        stop_all();
        self.scheduler.retain(|_| false);
        let instances = stop_all();
        self.services.host.end_templates();
        for instance in instances {
            instance.gone().await;
        }
        self.store_token_uses().await;
        let _ = self.store.flush().await;
        if let Some(node) = &self.node {
            node.leave().await;
        }
        let _ = tokio::time::timeout(LAUNCHER_TIMEOUT, self.services.host.close()).await;
    }
}

fn start_databases(host: &Arc<Host>, monitor: &Administration, store: &AsyncStore) -> Databases {
    let (host, monitor) = (host.clone(), monitor.clone());
    let accounts = Accounts { store: store.blocking().clone(), by: Actor::System };
    Databases::new(Parser::new(move || host.helper(HelperRole::SqlParser)), accounts, move || {
        // A refresh must not be broken off. If it fails, the new user stays unknown, and is refused.
        let monitor = monitor.clone();
        let refreshed = tokio::spawn(async move { monitor.refresh().await });
        Box::pin(async { _ = refreshed.await })
    })
}
