//! What the scheduler needs from a running sandbox or tender.

use std::time::Duration;

use errors::Error;

use crate::{Diagnosis, FailureKind};

/// What one instance runs on.
pub trait Machine: Send + Sync + 'static {
    /// Does the instance's background work, and returns when the instance is gone.
    fn run(&self) -> impl Future<Output = Ending> + Send;

    /// Returns when the instance accepts connections and, if it is a spare, has been warmed.
    fn ready(&self, spare: bool) -> impl Future<Output = Result<(), Error>> + Send;

    /// Returns the time between health checks, or `None` if the app has none.
    fn health_interval(&self) -> Option<Duration>;

    fn is_healthy(&self) -> impl Future<Output = bool> + Send;

    /// Returns the CPU time that all the instance's processes have used so far.
    fn cpu_time(&self) -> impl Future<Output = Duration> + Send;

    /// Gives the machine its owner's home, unless it was launched with that. No other machine has the home.
    fn attach_home(&self) -> impl Future<Output = Result<(), Ending>> + Send;

    /// Whether to try [`Machine::rewind`] once the instance has served its one request.
    fn may_rewind(&self) -> bool;

    /// Returns the machine to the state in which it started, after giving the app up to `limit` to finish its
    /// work. If that succeeds, [`Machine::run`] returns. This returns only if it fails.
    fn rewind(&self, limit: Duration) -> impl Future<Output = ()> + Send;

    /// Asks the instance to shut down.
    fn terminate(&self) -> impl Future<Output = ()> + Send;

    fn kill(&self);

    /// Returns what to add to the error about a failed start.
    fn diagnosis(&self) -> Diagnosis;
}

/// How an instance ended, or why it could not be launched.
#[derive(Clone, Debug)]
pub struct Ending {
    /// For example, "gunicorn exited with status 3".
    pub cause: Error,
    /// `None` if the instance exited successfully by its own choice.
    pub failure: Option<FailureKind>,
}
