//! Measures the latency of a user's first request, and the memory of the instance that serves it.

use std::time::Instant;

use config::{App, AppSpec, Text};
use errors::Error;
use measure::{Latency, LatencyHistogram, StartKind, StartMeasurement};
use policy::Per;
use test_server::TestServer;

use crate::driver::LoadDriver;
use crate::instances::{mean, memory_of_each};
use crate::run::ServerFactory;

/// Memory is measured with this many instances running, because instances share pages. This is also the
/// minimum number of samples.
const CONCURRENT_INSTANCES: usize = 4;
const MAX_SAMPLES: usize = 200;
/// Warm requests are sent at a tenth of the rate that one connection could sustain, and at no more than
/// this many per second.
const MAX_WARM_RATE: f64 = 500.0;

pub(crate) struct StartResult {
    pub measurement: StartMeasurement,
    /// The memory that ppce uses apart from the instances.
    pub base_bytes: u64,
}

/// Returns the reason why an app cannot start in this way, if there is one.
pub(crate) fn why_unsupported(app: &App, kind: StartKind) -> Option<&'static str> {
    match kind {
        StartKind::Spare | StartKind::Cloned if !app.may_have_spares() => {
            Some("the app keeps homes, and has neither `spares` nor `clone`")
        }
        StartKind::Prepared if app.workload.image().is_some() => {
            Some("a sandbox for an image is made as it is needed")
        }
        StartKind::Cloned if app.spec.writable == Some(true) => Some("the app has `writable`"),
        StartKind::Cloned if app.spec.unikernel.is_some() => Some("a unikernel is not cloned"),
        _ => None,
    }
}

/// Measures one kind of start, as one step of the run.
pub(crate) async fn measure(
    servers: &mut ServerFactory,
    driver: &LoadDriver,
    kind: StartKind,
) -> Result<StartResult, Error> {
    driver.log.begin_step(format_args!("{} requests", kind.name()));
    let spec = driver.tested.spec_with_per(Per::User);
    let spares = Some(u32::from(kind == StartKind::Spare));
    let spec = AppSpec {
        clone: if kind == StartKind::Warm { spec.clone } else { Some(kind == StartKind::Cloned) },
        spares,
        max_spares: spares,
        // Only the measurement stops instances, and it does not wait long for them to exit.
        idle: Some(Text("12h".to_owned())),
        stop_timeout: Some(Text("100ms".to_owned())),
        ..spec
    };
    let prepared = if kind == StartKind::Cold { 0 } else { driver.tested.config.prepared.max(1) };
    let step = async |server: &TestServer| {
        let latency = match kind {
            StartKind::Warm => time_warm_requests(driver, server).await?,
            _ => time_first_requests(driver, server).await?,
        };
        let instance_bytes = memory_of_each(server);
        let base_bytes =
            sandbox::memory(std::process::id()).saturating_sub(instance_bytes.iter().sum());
        let measurement = StartMeasurement { kind, latency, memory_bytes: mean(&instance_bytes) };
        Ok(StartResult { measurement, base_bytes })
    };
    servers.with_server(&driver.tested, spec, prepared, step).await
}

async fn time_warm_requests(driver: &LoadDriver, server: &TestServer) -> Result<Latency, Error> {
    let requests = driver.add_warm_users(server, CONCURRENT_INSTANCES).await?;
    let rate = (0.1 / driver.time_request(&requests[0]).await?.as_secs_f64()).min(MAX_WARM_RATE);
    let min_rate = 2.0 * CONCURRENT_INSTANCES as f64 / driver.options.step_duration.as_secs_f64();
    Ok(driver.run_at_rate(&requests, rate.max(min_rate)).await?.latency)
}

async fn time_first_requests(driver: &LoadDriver, server: &TestServer) -> Result<Latency, Error> {
    // The very first start is not timed, because it also reads the app from disk and makes its template.
    driver.add_warm_users(server, 1).await?;
    let dispatcher = &server.server.dispatcher;
    let mut latencies = LatencyHistogram::default();
    let start = Instant::now();
    for sample in 0..MAX_SAMPLES {
        if sample >= CONCURRENT_INSTANCES && start.elapsed() > driver.options.step_duration {
            break;
        }
        let assigned = dispatcher
            .local_instances(None)
            .into_iter()
            .filter(|instance| instance.user.is_some() && instance.app == server.app.name);
        for oldest in assigned.rev().skip(CONCURRENT_INSTANCES - 1) {
            let drain = false;
            // This fails if the instance has already ended.
            let _ = dispatcher.stop_instance(&oldest.id.to_string(), drain, &server.operator).await;
        }
        let request = driver.add_user(server).await?;
        server.wait_for_starts().await;
        latencies.add(driver.time_request(&request).await?);
    }
    Ok(latencies.summary())
}
