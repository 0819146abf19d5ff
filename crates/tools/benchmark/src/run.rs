//! The state that lasts from one step of a benchmark to the next.

use std::pin::Pin;

use config::{AppSpec, Config};
use errors::Error;
use test_server::{
    AppUnderTest, DemoServer, Launch, TestServer, interrupted_error, watch_interrupts,
};

use crate::driver::{LoadDriver, Options};
use crate::progress::{Progress, StepLog};

/// One run of `bench` or `plan`. From its creation on, a termination signal ends the run with an error
/// instead of ending the process.
pub struct BenchRun {
    pub(crate) driver: LoadDriver,
    pub(crate) servers: ServerFactory,
}

/// Starts a test server for each step. All share one state directory, so an image is pulled only once.
pub(crate) struct ServerFactory {
    demo: DemoServer,
    /// Completes when a termination signal arrives. It is `None` once that has happened.
    interrupt: Option<Pin<Box<dyn Future<Output = Error>>>>,
}

impl BenchRun {
    /// `on_step` is called as each step begins.
    pub fn new(
        tested: AppUnderTest,
        options: Options,
        launch: Launch,
        on_step: impl FnMut(Progress<'_>) + 'static,
    ) -> Result<BenchRun, Error> {
        let driver = LoadDriver::new(tested, options, StepLog::new(Box::new(on_step)))?;
        let interrupt = Box::pin(watch_interrupts()?);
        let servers =
            ServerFactory { demo: DemoServer::new("", launch)?, interrupt: Some(interrupt) };
        Ok(BenchRun { driver, servers })
    }
}

impl ServerFactory {
    pub fn is_interrupted(&self) -> bool {
        self.interrupt.is_none()
    }

    /// Starts a server with the app settings `spec` and with `prepared` empty sandboxes or tenders, runs
    /// `work` against it, and shuts it down.
    pub async fn with_server<T>(
        &mut self,
        tested: &AppUnderTest,
        spec: AppSpec,
        prepared: u32,
        work: impl AsyncFnOnce(&TestServer) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let interrupt = self.interrupt.as_mut().ok_or_else(interrupted_error)?;
        let adjust = |config: &mut Config| {
            config.prepared = prepared;
            config.fair_rate = 0;
        };
        let server = TestServer::start(tested, &mut self.demo, spec, adjust).await?;
        let result = tokio::select! {
            biased;
            error = interrupt => {
                self.interrupt = None;
                Err(error)
            }
            result = work(&server) => result,
        };
        server.close().await?;
        result
    }
}
