//! `ppce check --start`: starts an app on a throwaway server, and finds out whether it can be cloned.

use std::time::{Duration, Instant};

use config::{App, AppSpec, Config};
use errors::Error;
use policy::Per;
use test_server::{AppUnderTest, DemoServer, TestServer};

use crate::operator;

const TRIAL_USER: &str = "trial";

/// Prints what the trial found, and returns whether the app starts as it is configured.
pub async fn try_app(config: &Config, app: &App) -> Result<bool, Error> {
    let mut config = config.clone();
    // Each failure is printed below, so the throwaway server's own log would only repeat it.
    telemetry::log::silence();
    // The app's own port may be in use, and the trial makes no request.
    config.replace(&app.name, AppSpec { tcp: None, ..app.spec.clone() })?;
    let tested = AppUnderTest::new(config, &app.name, Vec::new())?;
    let is_cloned = app.workload.cloning().is_some();
    let started = time_start(&tested, false).await;
    match &started {
        Ok(took) => outln!("  it starts  in {took:.1?}")?,
        Err(error) => errln!("error: {error}"),
    }
    if started.is_err() || app.spec.unikernel.is_some() {
        return Ok(started.is_ok());
    }
    let cloned = time_start(&tested, true).await;
    match &cloned {
        Ok(took) if is_cloned => outln!("  it clones  in {took:.1?}")?,
        Ok(took) => outln!("  it clones  in {took:.1?}, if you set `clone = true`")?,
        Err(error) if is_cloned => errln!("error: {error}"),
        Err(error) => outln!("  it does not clone: {}", error.message().replace('\n', "\n    "))?,
    }
    Ok(cloned.is_ok() || !is_cloned)
}

/// Returns how long a made-up user waits for an instance. A template is made before that time begins.
async fn time_start(tested: &AppUnderTest, clone: bool) -> Result<Duration, Error> {
    let spec = tested.spec_with_per(Per::User);
    // An app that would fail its health check is then not ready.
    let ready = tested.app.spec.health.clone().or(spec.ready.clone());
    let spec = AppSpec { clone: Some(clone), ready, spares: Some(0), max_spares: Some(0), ..spec };
    let mut demo = DemoServer::new("", operator::launch())?;
    let trial = TestServer::start(tested, &mut demo, spec, |_| ()).await?;
    let dispatcher = &trial.server.dispatcher;
    let timed = async {
        trial.add_user(TRIAL_USER).await?;
        if clone && let Some(failure) = dispatcher.start_failures().await.pop() {
            return Err(Error::invalid(failure));
        }
        let start = Instant::now();
        dispatcher.start_instance(&tested.app.name, Some(TRIAL_USER), &trial.operator).await?;
        Ok(start.elapsed())
    }
    .await;
    trial.close().await?;
    timed
}
