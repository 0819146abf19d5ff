//! What the scheduler runs: a version of an app, with a guard on each instance.

use std::sync::Arc;
use std::time::{Duration, Instant};

use config::Lifetimes;
use runtime::{Launch, Machine, Version};
use scheduler::{Ending, FailureKind, Id, Runtime};

use crate::site::Served;
use crate::{Guard, Monitor, log};

pub(crate) struct Guarded {
    pub monitor: Arc<Monitor>,
    pub app: Arc<str>,
    pub version: Version,
    pub keeps_home: bool,
}

pub(crate) struct Running {
    pub machine: Machine,
    guard: Arc<Guard>,
    launched: Instant,
}

impl Guarded {
    /// As [`Version::keep_template`]. A template is never claimed, so its guard refuses it all data.
    pub fn keep_template(&self, anew: bool, lifetimes: Lifetimes) {
        let (guard, doorman) = (self.guard(Id::random()), self.monitor.doorman);
        let (monitor, app) = (self.monitor.clone(), self.app.clone());
        let replace_spares = move || {
            if let Some((_, pool)) = monitor.site().served(&app).and_then(Served::instances) {
                pool.replace_spares();
            }
        };
        let answer = move |knock| doorman(guard.clone(), knock);
        self.version.keep_template(anew, lifetimes, answer, replace_spares);
    }
}

impl Runtime for Guarded {
    type Machine = Running;
    type Guard = Arc<Guard>;

    fn guard(&self, id: Id) -> Arc<Guard> {
        Arc::new(Guard::new(self.monitor.clone(), id, self.app.clone()))
    }

    async fn launch(&self, guard: &Arc<Guard>, spare: bool) -> Result<Running, Ending> {
        let (apart, launched) = (self.monitor.site().config.private_relay, Instant::now());
        let mut launch = Launch { awaited: !spare, apart, ..Launch::default() };
        if self.keeps_home {
            let failed = |fault| Ending {
                text: format!("cannot open its home: {fault}"),
                failure: Some(FailureKind::Exhausted),
            };
            launch.home = Some(Box::pin(guard.open_home()).await.map_err(failed)?);
        }
        Ok(Running { machine: self.version.launch(launch).await?, guard: guard.clone(), launched })
    }

    fn ended(&self, guard: &Arc<Guard>, running: Option<&Running>) {
        guard.end();
        guard.holding.lock().take();
        let _ = guard.gone.set(());
        if let Some(running) = running {
            self.monitor.outputs.keep(guard, running.machine.output());
        }
    }

    fn report(&self, message: &str) {
        log(format_args!("error: {message}"));
    }
}

impl scheduler::Machine for Running {
    async fn run(&self) -> Ending {
        let Running { machine, guard, .. } = self;
        let ending = machine.run(|knock| (guard.monitor.doorman)(guard.clone(), knock)).await;
        // An exit status carries the label too.
        if guard.has_had_data() { Ending { text: "it ended".to_owned(), ..ending } } else { ending }
    }

    async fn ready(&self, spare: bool) -> Result<(), String> {
        let hide = |why| {
            if self.guard.has_had_data() {
                "a request of ppce's own failed".to_owned()
            } else {
                why
            }
        };
        self.machine.ready(spare).await.map_err(hide)?;
        self.guard.monitor.pulse.note_start(&self.guard.app, self.launched.elapsed());
        Ok(())
    }

    fn health_interval(&self) -> Option<Duration> {
        let health = self.machine.health();
        health.path.as_ref().map(|_| health.interval)
    }

    async fn is_well(&self) -> bool {
        self.machine.is_well().await
    }

    async fn terminate(&self) {
        drop(self.guard.monitor.ending.read().await);
        self.machine.terminate().await;
    }

    fn kill(&self) {
        self.machine.kill();
    }

    fn diagnosis(&self) -> String {
        // Taken first, as data may reach it at any moment.
        let diagnosis = self.machine.diagnosis();
        if !self.guard.has_had_data() {
            return diagnosis;
        }
        format!("\n  its output may hold a user's data: see `ppce logs {}`", self.guard.id)
    }
}
