//! The options for starting one instance.

use std::path::PathBuf;
use std::time::Duration;

use sandbox::Streams;

/// What differs between the instances of a version.
#[derive(Default)]
pub struct Launch<'a> {
    /// Whether a request is waiting for the instance.
    pub awaited: bool,
    /// Whether the instance's traffic goes through an instance helper instead of this process.
    pub private_relay: bool,
    /// The directory on the host that holds a persistent `$HOME`.
    pub home: Option<PathBuf>,
    /// Whether the app starts before it has a user, and is to be given that user's persistent home later.
    /// This holds for every copy of an app that keeps homes.
    pub awaits_home: bool,
    pub streams: Streams<'a>,
    /// What a sandbox runs in place of the app's own command.
    pub command: Option<&'a [String]>,
    /// The kind of terminal that the command has, as its `TERM`.
    pub term: Option<&'a str>,
}

/// The options for a start that only checks whether an app works.
pub struct TrialStart {
    pub timeout: Duration,
    /// Whether the instance must work as a spare would: without a user, and with its `warm`
    /// requests.
    pub as_spare: bool,
    pub private_relay: bool,
}
