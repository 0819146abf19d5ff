//! Watches a launched instance for the scheduler: its readiness, its quota, its memory and its end.

use std::time::Duration;

use errors::{Error, Kind};
use scheduler::{Diagnosis, Ending, FailureKind, Reason};
use telemetry::metrics::METRICS;

use crate::app_version::Running;
use crate::home_quota::QuotaWatch;
use crate::refusals;

impl Running {
    async fn enforce_quota(&self) -> std::convert::Infallible {
        let home = self.home.wait().await;
        // The launcher reports the pid a moment after the launch.
        let pid = loop {
            match self.machine.pid() {
                Some(pid) => break pid,
                None => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        };
        let watch = QuotaWatch {
            monitor: &self.services.monitor,
            instance: &self.context.monitor,
            file_limit: &self.context.file_limit,
            full_homes: &self.services.full_homes,
            home,
            pid,
        };
        Box::pin(watch.run()).await;
        if let Some(instance) = self.context.instance.upgrade() {
            instance.stop(Reason::OverQuota, Duration::ZERO, Some(Duration::ZERO));
        }
        std::future::pending().await
    }

    fn is_command(&self) -> bool {
        self.context.command.get().is_some()
    }

    async fn watch_memory(&self) -> std::convert::Infallible {
        let mut kills = self.machine.watch_out_of_memory();
        while kills.changed().await.is_ok() {
            self.report_oom_kills();
        }
        std::future::pending().await
    }

    fn report_oom_kills(&self) {
        let monitor = &self.context.monitor;
        if self.context.meter.count_oom_kills(monitor.app(), self.machine.oom_kills())
            && tasks::may_log("out_of_memory")
        {
            let text = self.machine.out_of_memory_text();
            tracing::warn!(
                "a process was killed, as instance {} of app {:?} {text}",
                monitor.id(),
                monitor.app()
            );
        }
    }
}

impl scheduler::Machine for Running {
    async fn run(&self) -> Ending {
        let serve = |connection| (self.services.on_connection)(self.context.clone(), connection);
        let ending = tokio::select! {
            biased;
            ending = self.machine.run(serve) => ending,
            never = self.enforce_quota() => match never {},
            never = self.watch_memory() => match never {},
        };
        self.report_oom_kills();
        if ending.failure == Some(FailureKind::OutOfMemory) {
            return ending;
        }
        // A command's failure says nothing about whether the app starts.
        let ending = Ending { failure: ending.failure.filter(|_| !self.is_command()), ..ending };
        // An exit status can carry data too.
        if self.context.monitor.has_had_data() {
            Ending { cause: Error::new(Kind::Upstream, "it ended"), ..ending }
        } else {
            ending
        }
    }

    async fn ready(&self, is_spare: bool) -> Result<(), Error> {
        if self.is_command() {
            return Ok(());
        }
        let monitor = &self.context.monitor;
        let hide = |why| {
            if monitor.has_had_data() {
                Error::new(Kind::Upstream, "a request of ppce's own failed")
            } else {
                why
            }
        };
        self.machine.ready(is_spare).await.map_err(hide)?;
        self.failure.lock().take();
        if self.machine.is_successor() {
            return Ok(());
        }
        let took = self.launched.elapsed();
        self.services.sampler.count_start(monitor.app(), took);
        METRICS.count_start(monitor.app(), took.as_secs_f64());
        Ok(())
    }

    fn health_interval(&self) -> Option<Duration> {
        let health = self.machine.health();
        health.path.as_ref().filter(|_| !self.is_command()).map(|_| health.interval)
    }

    async fn is_healthy(&self) -> bool {
        self.machine.is_healthy().await
    }

    async fn cpu_time(&self) -> Duration {
        let Some(pid) = self.machine.pid() else { return Duration::ZERO };
        tasks::blocking(move || sandbox::cpu_time(pid)).await
    }

    async fn attach_home(&self) -> Result<(), Ending> {
        if !self.machine.awaits_home() {
            return Ok(());
        }
        let home = self.context.open_home().await?;
        // The error may name a file that the app has chosen after reading the home.
        self.machine.attach_home(home.clone()).await.map_err(|error| {
            self.machine.output().note(&error);
            Ending {
                cause: Error::new(Kind::Upstream, "it could not be given its home"),
                failure: None,
            }
        })?;
        let _ = self.home.set(home);
        Ok(())
    }

    fn may_rewind(&self) -> bool {
        self.machine.may_rewind()
    }

    async fn rewind(&self, limit: Duration) {
        drop(self.services.stops.read().await);
        self.machine.rewind(limit).await;
    }

    async fn terminate(&self) {
        drop(self.services.stops.read().await);
        self.machine.terminate().await;
    }

    fn kill(&self) {
        self.machine.kill();
    }

    fn diagnosis(&self) -> Diagnosis {
        let monitor = &self.context.monitor;
        // The output is taken before the check, because data may reach the instance at any moment.
        let diagnosis = self.machine.diagnosis(monitor.is_bound());
        let cause = refusals::by_label(monitor).map(|(what, refusal)| {
            format!(
                "{what} was refused as it started: {}; `ppce audit list` has the whole entry",
                refusals::describe_for_log(&refusal)
            )
        });
        if !monitor.has_had_data() {
            return Diagnosis { help: cause.or(diagnosis.help), ..diagnosis };
        }
        let detail = format!("its output may hold a user's data: see `ppce logs {}`", monitor.id());
        Diagnosis { detail: Some(detail), help: cause }
    }
}
