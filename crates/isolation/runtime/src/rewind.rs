//! Passes an instance's sandbox or tender on to the next instance, for an app with `rewind`.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use snapshot::Obstacle;
use tokio::time::timeout;

use crate::Machine;
use crate::machine::RunningProgram;
use crate::spec::ProgramSpec;

/// How long the rewind itself may take, once the app is idle.
const REWIND_TIMEOUT: Duration = Duration::from_secs(5);

impl Machine {
    /// Whether an instance that has served its request is worth rewinding.
    pub fn may_rewind(&self) -> bool {
        self.spec.workload.rewinds
            && match &self.running_program {
                RunningProgram::Server(running) => {
                    let template = running.origin.as_ref().map(|(template, _)| template);
                    template.is_some_and(|template| self.spec.template_slot.holds(template))
                }
                RunningProgram::Unikernel(_) => true,
            }
    }

    /// Rewinds the instance, after giving it up to `limit` to finish its work. If that succeeds,
    /// [`Machine::run`] returns. This returns only if the instance must be ended instead.
    pub async fn rewind(&self, limit: Duration) {
        *self.rewind.lock() = Some(Ok(()));
        let rewind = async {
            match &self.running_program {
                RunningProgram::Server(running) if running.is_too_old_to_rewind() => Obstacle::Age,
                RunningProgram::Server(running) => {
                    let is_abrupt = self.spec.workload.cloning().is_some_and(|it| it.ends_abruptly);
                    let limit = (!is_abrupt).then_some(limit);
                    running.rewind(limit, |since| self.is_quiet(since)).await
                }
                RunningProgram::Unikernel(running) => {
                    running.rewind_wanted.notify_one();
                    std::future::pending().await
                }
            }
        };
        // A failed rewind kills the app, which is no crash.
        self.asked_to_end.store(true, Relaxed);
        let obstacle = timeout(limit + REWIND_TIMEOUT, rewind).await.ok();
        *self.rewind.lock() = Some(Err(obstacle.unwrap_or(Obstacle::Failed)));
        if obstacle.is_none() {
            self.kill();
        }
    }

    async fn is_quiet(&self, idle_since: Duration) -> bool {
        match &*self.helper.lock().await {
            Some(helper) => Box::pin(helper.is_quiet(idle_since)).await,
            None => self.traffic.is_quiet(idle_since),
        }
    }

    /// Whether its sandbox or tender has served another instance before.
    pub fn is_successor(&self) -> bool {
        self.is_successor
    }

    /// Once the instance has ended, how the attempt to rewind it went. `None` if there was no attempt.
    pub fn rewind_result(&self) -> Option<Result<(), Obstacle>> {
        let known = (*self.rewind.lock())?;
        Some(if self.is_rewound.load(Relaxed) { Ok(()) } else { known.and(Err(Obstacle::Exited)) })
    }

    /// Returns the next instance, if this one has been rewound. Call this at most once.
    pub fn successor(&self, private_relay: bool) -> Option<Machine> {
        let running_program = match (&self.running_program, &self.spec.program) {
            // After a timeout, the process is being killed even if the rewind has just succeeded.
            _ if !self.is_rewound.load(Relaxed) || *self.rewind.lock() != Some(Ok(())) => {
                return None;
            }
            (RunningProgram::Server(running), _) => RunningProgram::Server(running.successor()),
            (RunningProgram::Unikernel(running), ProgramSpec::Unikernel(spec)) => {
                RunningProgram::Unikernel(spec.successor(
                    &self.spec.host,
                    running,
                    private_relay,
                )?)
            }
            (RunningProgram::Unikernel(_), ProgramSpec::Server(_)) => return None,
        };
        let mut machine = Machine::new(self.spec.clone(), running_program, private_relay);
        machine.is_successor = true;
        Some(machine)
    }
}
