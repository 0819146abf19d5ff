//! Serves `/metrics` in Prometheus's text format, with `/healthz` and `/readyz`.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use config::Config;
use dispatcher::{Dispatcher, InstanceInfo, InstanceState, NodeState, Resources};
use http::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;
use proxy::Gateway;
use store::Recorder;
use telemetry::BUCKETS;
use telemetry::metrics::METRICS;
use tls::CertificateManager;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tower_service::Service;

const MAX_CONNECTIONS: usize = 64;
/// The time for a whole connection, which carries one request.
const TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(20);
/// With more instances than can be measured in this time, some figures are from an earlier scrape.
const MEASURING_TIME: Duration = Duration::from_millis(500);
const STATES: [(InstanceState, &str); 5] = [
    (InstanceState::Starting, "starting"),
    (InstanceState::Spare, "spare"),
    (InstanceState::Serving, "serving"),
    (InstanceState::Idle, "idle"),
    (InstanceState::Ending, "ending"),
];

/// The parts whose state is read at each scrape.
pub(crate) struct Sources {
    pub dispatcher: Arc<Dispatcher>,
    pub gateway: Arc<Gateway>,
    pub recorder: Recorder,
    pub certificates: Option<Arc<CertificateManager>>,
}

pub(crate) async fn serve(sources: Sources, listener: TcpListener) {
    let gateway = sources.gateway.clone();
    let dispatcher = sources.dispatcher.clone();
    let mut registry = Registry::with_prefix("ppce");
    METRICS.register(&mut registry);
    registry.register_collector(Box::new(sources));
    let registry = Arc::new(registry);
    let scrape = async move || {
        dispatcher.measure_local_instances(MEASURING_TIME).await;
        let mut page = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_text::encode(&mut page, &registry);
        ([(CONTENT_TYPE, "text/plain; version=0.0.4")], page)
    };
    let router: Router = Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(async move || gateway.readiness()));
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let router = router.clone();
        let service = service_fn(move |request| router.clone().call(request));
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        connections.spawn(tokio::time::timeout(TIMEOUT, connection));
    }
}

impl Collector for Sources {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        self.encode_server(&mut encoder)?;
        self.encode_instances(&mut encoder)?;
        self.encode_requests(&mut encoder)?;
        self.encode_cluster(&mut encoder)
    }
}

impl Sources {
    fn encode_server(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let mut gauge = |name, help, value: i64| {
            encoder.encode_descriptor(name, help, None, Gauge)?.encode_gauge(&value)
        };
        gauge(
            "ready",
            "1 if the server can serve requests.",
            self.gateway.outage().is_none().into(),
        )?;
        gauge("connections", "Open connections from clients.", self.gateway.connections() as i64)?;
        let queued = self.recorder.queue_length() as i64;
        gauge("audit_queue_entries", "Entries that wait to be written to the audit log.", queued)?;
        if let Some(certificate) =
            self.certificates.as_ref().and_then(|manager| manager.certificate())
        {
            gauge(
                "certificate_expiry_timestamp_seconds",
                "When the certificate expires.",
                certificate.expires(),
            )?;
        }
        Ok(())
    }

    fn encode_instances(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let snapshot = self.dispatcher.snapshot();
        let mut loaded = encoder.encode_descriptor(
            "app_loaded",
            "1 if the app's instances can be started.",
            None,
            Gauge,
        )?;
        for (app, error) in snapshot.apps() {
            loaded
                .encode_family(&[("app", &*app.name)])?
                .encode_gauge(&i64::from(error.is_none()))?;
        }
        let instances = self.dispatcher.all_local_instances();
        let mut counts: HashMap<(&str, u8), i64> = HashMap::new();
        for instance in &instances {
            *counts.entry((&instance.app, instance.state as u8)).or_default() += 1;
        }
        let mut family =
            encoder.encode_descriptor("instances", "Instances, by state.", None, Gauge)?;
        for app in snapshot.config.apps.keys() {
            for (state, name) in STATES {
                let count = counts.get(&(app, state as u8)).unwrap_or(&0);
                family.encode_family(&[("app", &**app), ("state", name)])?.encode_gauge(count)?;
            }
        }
        encode_resources(encoder, &snapshot.config, &instances)
    }

    fn encode_requests(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let snapshot = self.dispatcher.snapshot();
        let all =
            self.dispatcher.request_metrics().read(|app| snapshot.config.apps.contains_key(app));
        let help = "Requests, by status. Those for no app have an empty name.";
        let mut requests = encoder.encode_descriptor("requests", help, None, Counter)?;
        for (app, counts) in &all {
            for (count, code) in counts.statuses.iter().zip(["1xx", "2xx", "3xx", "4xx", "5xx"]) {
                let labels = [("app", &**app), ("code", code)];
                requests
                    .encode_family(&labels)?
                    .encode_counter::<NoLabelSet, _, u64>(count, None)?;
            }
        }
        let help =
            "The time from the head of a request to that of its response, including any start.";
        let mut durations =
            encoder.encode_descriptor("request_duration_seconds", help, None, Histogram)?;
        for (app, counts) in &all {
            // A private relay reports its own counts, so they may not add up.
            let mut left = counts.total();
            let mut buckets = Vec::new();
            for (bound, count) in
                BUCKETS.into_iter().zip(counts.buckets).chain([(f64::MAX, u64::MAX)])
            {
                buckets.push((bound, count.min(left)));
                left = left.saturating_sub(count);
            }
            let seconds = counts.microseconds as f64 / 1e6;
            durations.encode_family(&[("app", &**app)])?.encode_histogram::<NoLabelSet>(
                seconds,
                counts.total(),
                &buckets,
                None,
            )?;
        }
        Ok(())
    }

    fn encode_cluster(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let Some(keys) = self.dispatcher.owned_key_count() else { return Ok(()) };
        let help = "The keys of instances that this node owns.";
        encoder
            .encode_descriptor("cluster_owned_keys", help, None, Gauge)?
            .encode_gauge(&i64::from(keys))?;
        let nodes = self.dispatcher.last_seen_nodes();
        let mut family = encoder.encode_descriptor(
            "cluster_nodes",
            "The nodes that this one sees, by state.",
            None,
            Gauge,
        )?;
        for state in NodeState::ALL {
            let count = nodes.iter().filter(|node| node.state == state).count() as i64;
            family.encode_family(&[("state", state.name())])?.encode_gauge(&count)?;
        }
        Ok(())
    }
}

fn encode_resources(
    encoder: &mut DescriptorEncoder<'_>,
    config: &Config,
    instances: &[InstanceInfo],
) -> fmt::Result {
    type Figure = fn(&Resources) -> f64;
    let figures: [(&str, &str, Figure); 3] = [
        (
            "memory_bytes",
            "Memory, with each shared page divided among those who share it.",
            |used| used.memory as f64,
        ),
        (
            "disk_bytes",
            "The size of scratch directories, and of the homes that are in use.",
            |used| used.disk as f64,
        ),
        ("cpu_seconds", "The CPU time that has been used so far.", |used| {
            used.cpu_time.as_secs_f64()
        }),
    ];
    let measured = || instances.iter().filter_map(|instance| Some((instance, instance.resources?)));
    // An app's CPU time is a counter, which includes the instances that have ended.
    for (name, help, figure) in &figures[..2] {
        let mut sums: BTreeMap<&str, f64> = config.apps.keys().map(|app| (&**app, 0.0)).collect();
        measured()
            .for_each(|(instance, used)| *sums.entry(&instance.app).or_default() += figure(&used));
        let name = format!("app_{name}");
        let mut family = encoder.encode_descriptor(&name, help, None, Gauge)?;
        sums.iter()
            .try_for_each(|(app, sum)| family.encode_family(&[("app", *app)])?.encode_gauge(sum))?;
    }
    for (name, help, figure) in figures.iter().filter(|_| config.has_instance_metrics) {
        let name = format!("instance_{name}");
        let mut family = encoder.encode_descriptor(&name, help, None, Gauge)?;
        for (instance, used) in measured().filter(|(_, used)| !used.is_single_use) {
            let labels = [("app", &*instance.app), ("id", &instance.id.to_string())];
            family.encode_family(&labels)?.encode_gauge(&figure(&used))?;
        }
    }
    Ok(())
}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sources").finish_non_exhaustive()
    }
}
