//! The state that decides when an instance ends.

use tokio::time::Instant;

use crate::Reason;

pub(crate) struct Lifetime {
    /// When the instance was claimed or, for a spare, launched.
    pub since: Instant,
    pub last_used: Instant,
    pub leases: usize,
    /// The instance takes no new requests, and ends after its last one.
    pub retired: bool,
    /// Why the instance is due to be replaced. It holds its user's home, so it goes on serving that
    /// user until it is no longer busy.
    pub outdated: Option<Reason>,
    pub activity: Activity,
    /// The first reason that arose for ending the instance.
    pub reason: Option<Reason>,
    /// The instance is a spare beyond the number that the app keeps, so it ends when idle.
    pub extra: bool,
    /// The instance serves one request of a signed-in user, whose next request may get its machine.
    pub may_rewind: bool,
    pub deadlines: Option<Deadlines>,
    /// The lifecycle task has begun to shut the instance down.
    pub ending: bool,
    /// The last health check failed.
    pub is_unhealthy: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Deadlines {
    /// When the instance gets SIGTERM, even if it is busy.
    pub terminate: Instant,
    pub kill: Instant,
}

/// What the latest sample of an instance's CPU use has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// No sample has been taken since the last request, or since the instance became outdated.
    Unknown,
    Computing,
    Quiet,
}

impl Lifetime {
    /// Whether the instance is due to end and has no work left to wait for.
    pub fn is_done(&self) -> bool {
        (self.retired || self.outdated.is_some() && self.activity == Activity::Quiet)
            && self.leases == 0
    }
}
