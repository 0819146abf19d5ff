//! The reasons for which instances end, as the logs and the portal show them.

/// Why an instance has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The instance was made for one request or one caller, which has finished.
    Finished,
    Idle,
    MaxAge,
    Replaced,
    Surplus,
    Stopped,
    Shutdown,
    Moved,
    Revoked,
    Erased,
    OverQuota,
    Unhealthy,
    Unreachable,
    Exited,
    OutOfMemory,
    NotStarted,
}

impl Reason {
    /// Describes the reason. The text reveals nothing of what the instance held or did, since that
    /// information carries the instance's label.
    pub fn text(self) -> &'static str {
        match self {
            Reason::Finished => "its work was finished",
            Reason::Idle => "it was idle for the app's `idle` time",
            Reason::MaxAge => "it reached the app's `max_age`",
            Reason::Replaced => "the app was changed, restarted or removed",
            Reason::Surplus => "it was no longer needed, or gave way to another at a limit",
            Reason::Stopped => "somebody stopped it",
            Reason::Shutdown => "the server stopped",
            Reason::Moved => "its node stopped serving it",
            Reason::Revoked => {
                "it lost its right to run, through a change of rights or of the policy"
            }
            Reason::Erased => "it held data of a person who was erased",
            Reason::OverQuota => "its home was over the app's `home_quota`",
            Reason::Unhealthy => "it failed its health checks",
            Reason::Unreachable => "it stopped taking connections",
            Reason::Exited => "it exited or crashed by itself",
            Reason::OutOfMemory => "it was killed for exceeding the app's `memory`",
            Reason::NotStarted => "it did not start",
        }
    }
}
