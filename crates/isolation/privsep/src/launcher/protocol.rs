//! The messages between the server and a launcher.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Exit;
use crate::{Cgroups, Ids};

/// The help text for a failure to create or set up a namespace.
pub const NAMESPACE_HELP: &str =
    "the host restricts user namespaces, or has run out of them; see `ppce doctor`";

/// The settings that differ between the children of one launcher.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SpawnOptions {
    /// Whether the child gets a cgroup of its own.
    pub cgroup: bool,
    /// The uid and gid that the child has in its user namespace. See [`Ids::with_inner_user`].
    pub user: Option<(u32, u32)>,
}

/// The first message to a launcher.
#[derive(Serialize, Deserialize)]
pub(crate) struct Setup {
    pub ids: Ids,
    pub cgroups: Cgroups,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    /// Forks a child. The message carries the child's end of its channel.
    Spawn {
        id: u64,
        options: SpawnOptions,
    },
    Kill {
        id: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    Spawned {
        id: u64,
        pid: u32,
    },
    /// `cpu_time` is that of the child and of all processes that it has reaped.
    Exited {
        id: u64,
        exit: Exit,
        cpu_time: Duration,
    },
}
