//! The reasons for which an instance is not rewound.

use std::io;

use serde::{Deserialize, Serialize};

/// Why an instance is replaced instead of being rewound. It says nothing of the request's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    Age,
    Busy,
    ChildProcess,
    Exited,
    Descriptor,
    Mapping,
    ScratchFile,
    Signal,
    Connection,
    SystemCall,
    Failed,
}

impl Obstacle {
    /// For each variant in order, its value of the label `reason` in the metrics, and what that means.
    pub const REASONS: [(&str, &str); 11] = [
        ("age", "the copy had reached the age at which it is replaced"),
        ("busy", "the app was still working long after its response"),
        ("child_process", "the app started a process or executed a program"),
        ("exited", "a thread or process of the template exited, or the instance crashed"),
        ("descriptor", "the app closed, locked or reconfigured a descriptor of the template"),
        ("mapping", "the app changed the template's mapping of a file or of shared memory"),
        ("scratch_file", "the app removed or renamed a file of the template, or made too many"),
        ("signal", "a signal was pending, or had stopped the app"),
        ("connection", "a connection would have outlasted the rewind"),
        ("system_call", "the app made a system call whose effects ppce does not undo"),
        ("failed", "a step of the rewind failed or took too long"),
    ];

    pub fn name(self) -> &'static str {
        Obstacle::REASONS[self as usize].0
    }

    /// Fails with this obstacle unless `holds`.
    pub fn unless(self, holds: bool) -> Result<(), Obstacle> {
        if holds { Ok(()) } else { Err(self) }
    }
}

impl From<io::Error> for Obstacle {
    fn from(_: io::Error) -> Obstacle {
        Obstacle::Failed
    }
}

impl From<rustix::io::Errno> for Obstacle {
    fn from(_: rustix::io::Errno) -> Obstacle {
        Obstacle::Failed
    }
}
