//! What an instance runs if it is for a command, and not for the app itself.

use std::os::fd::OwnedFd;

use parking_lot::Mutex;
use sandbox::TerminalSize;
use serde::{Deserialize, Serialize};

/// A command to run in a new instance of an app, with a user's rights.
#[derive(Clone, Serialize, Deserialize)]
pub struct Command {
    pub app: String,
    pub user: String,
    pub words: Vec<String>,
    /// Whether the instance gets the user's persistent home.
    pub with_home: bool,
    /// The size and the `TERM` of the terminal that it gets, if it gets one.
    pub terminal: Option<(TerminalSize, String)>,
}

pub(crate) struct CommandLaunch {
    pub command: Command,
    /// Its standard input, output and error, until it has been launched.
    pub streams: Mutex<Vec<OwnedFd>>,
}
