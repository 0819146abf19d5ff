//! `ppce bench`: measures each kind of start, the throughput, and the latency under load.

use config::Balance;
use errors::Error;
use measure::{BenchReport, LoadResult, StartKind};
use test_server::TestServer;

use crate::driver::LoadDriver;
use crate::run::BenchRun;
use crate::starts;

const START_KINDS: [StartKind; 5] =
    [StartKind::Cold, StartKind::Prepared, StartKind::Spare, StartKind::Cloned, StartKind::Warm];
/// The loads that are offered, as fractions of the measured throughput.
const LOAD_FRACTIONS: [f64; 6] = [0.1, 0.3, 0.5, 0.7, 0.9, 1.1];

pub async fn bench(run: BenchRun) -> Result<BenchReport, Error> {
    let BenchRun { driver, mut servers } = run;
    let tested = &driver.tested;
    let supported =
        START_KINDS.iter().filter(|kind| starts::why_unsupported(&tested.app, **kind).is_none());
    driver.log.set_total(supported.count() + 1 + LOAD_FRACTIONS.len());
    let mut measured = Vec::new();
    for kind in START_KINDS {
        let note_skipped =
            |why: &str| driver.log.add_note(format!("There is no {} start: {why}.", kind.name()));
        if let Some(why) = starts::why_unsupported(&tested.app, kind) {
            note_skipped(why);
            continue;
        }
        // Cloning is also tried for an app that is not configured for it, and may then fail.
        let may_fail = kind == StartKind::Cloned && tested.app.workload.cloning().is_none();
        match starts::measure(&mut servers, &driver, kind).await {
            Ok(result) => measured.push(result.measurement),
            Err(error) if may_fail && !servers.is_interrupted() => note_skipped(&error.to_string()),
            Err(error) => return Err(error),
        }
    }
    let step = async |server: &TestServer| {
        let (throughput, load) = measure_under_load(&driver, server).await?;
        Ok((throughput, load, server.server.dispatcher.rewinds(&tested.app.name)))
    };
    let (throughput, load, rewinds) = servers
        .with_server(tested, tested.unrestricted_spec(), tested.config.prepared, step)
        .await?;
    Ok(BenchReport {
        conditions: driver.conditions(),
        starts: measured,
        throughput,
        load,
        rewinds: tested.app.workload.rewinds.then_some(rewinds),
        notes: driver.log.take_notes(),
    })
}

/// Returns the throughput, and the result of offering each fraction of it.
async fn measure_under_load(
    driver: &LoadDriver,
    server: &TestServer,
) -> Result<(f64, Vec<LoadResult>), Error> {
    driver.log.begin_step("throughput");
    let connections = driver.options.connections;
    // If replicas are chosen by a hash of the client, a single user would reach only one of them.
    let users = if server.app.balancing.rule == Balance::ClientHash { connections } else { 1 };
    let requests = driver.add_warm_users(server, users).await?;
    let throughput = driver.saturate(server, &requests, connections).await?.rate;
    let mut results = Vec::new();
    for fraction in LOAD_FRACTIONS {
        driver.log.begin_step(format_args!("{:.0} % of that", fraction * 100.0));
        results.push(driver.run_at_rate(&requests, fraction * throughput).await?);
    }
    results.retain(|result| result.latency.samples > 0);
    Ok((throughput, results))
}
