//! Runs the jobs, and each release that has `every`. In a cluster, one node at a time does this.
//!
//! A period outlasts a restart, and ends before its run begins, so no crash makes anything run twice.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use admin::OperatorHandle;
use audit::Actor;
use dispatcher::Dispatcher;
use store::AsyncStore;
use tokio::task::JoinHandle;

use crate::certified::IsolatedRunner;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) async fn run_releases(
    dispatcher: Arc<Dispatcher>,
    store: AsyncStore,
    runner: IsolatedRunner,
) {
    let mut periods = Periods { store: &store, starts: HashMap::new() };
    let mut job = None;
    loop {
        let config = dispatcher.snapshot().config.clone();
        for (release, every) in
            config.releases.values().filter_map(|release| Some((release, release.every?)))
        {
            if !config.runs_any_level() || !dispatcher.has_job("releases", &mut job).await {
                break;
            }
            if periods.is_due(&release.name, |start| start + every.as_millis() as i64).await
                && let Err(error) =
                    release::run(store.blocking().clone(), &runner, &config, release, Actor::System)
                        .await
            {
                // The lines after the first may hold what the release's code has written.
                let error = error.to_string();
                let cause = error.lines().next().unwrap_or_default();
                tracing::error!("release {:?} did not run: {cause}", release.name);
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub(crate) async fn run_jobs(
    dispatcher: Arc<Dispatcher>,
    store: AsyncStore,
    operator: OperatorHandle,
) {
    let mut periods = Periods { store: &store, starts: HashMap::new() };
    let mut running: HashMap<String, JoinHandle<()>> = HashMap::new();
    let mut duty = None;
    loop {
        running.retain(|_, run| !run.is_finished());
        let config = dispatcher.snapshot().config.clone();
        for (name, job) in &config.jobs {
            if dispatcher.outage().is_some() || !dispatcher.has_job("jobs", &mut duty).await {
                break;
            }
            // The name of a release has no colon in it.
            if !running.contains_key(name)
                && periods.is_due(&format!("job:{name}"), |start| job.due_after(start)).await
            {
                let operator = operator.clone();
                let job = name.clone();
                running.insert(
                    name.clone(),
                    tokio::spawn(async move { operator.run_job(&job).await }),
                );
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// When the current period of each schedule began.
struct Periods<'a> {
    store: &'a AsyncStore,
    /// A cache of what the store has, in milliseconds since 1970.
    starts: HashMap<String, i64>,
}

impl Periods<'_> {
    /// If a schedule is due, its next period has begun. A store that fails is asked again the next time.
    async fn is_due(&mut self, name: &str, due_after: impl Fn(i64) -> i64) -> bool {
        let key = name.to_owned();
        match self.starts.get(name).copied() {
            Some(start) if clock::now_ms() < due_after(start) => false,
            Some(start) => {
                self.starts.remove(name);
                self.store.run(move |store| store.end_period(&key, start)).await.unwrap_or(false)
            }
            None => {
                let start = self.store.run(move |store| store.period_start(&key)).await;
                self.starts.extend(start.ok().map(|start| (name.to_owned(), start)));
                false
            }
        }
    }
}
