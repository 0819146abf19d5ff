//! The reasons for which an instance is not rewound.

use std::io;

use serde::{Deserialize, Serialize};

/// Why an instance is replaced instead of being rewound. It says nothing of the request's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    /// The copy's clock has moved too far from the snapshot's.
    Age,
    /// The app was still working long after its response.
    Busy,
    /// The app started a process, or executed a program.
    ChildProcess,
    /// A thread or process of the snapshot exited, or the instance crashed.
    Exited,
    /// A descriptor of the snapshot was closed, or changed in a way that cannot be undone.
    Descriptor,
    /// A mapping of a file, of shared memory or of ppce's own was changed.
    Mapping,
    /// A scratch file of the snapshot was removed or renamed, or there are too many new ones.
    ScratchFile,
    /// A signal is pending, or the app was stopped by one.
    Signal,
    /// A connection would have outlasted the rewind.
    Connection,
    /// The app made a system call whose effects ppce does not undo.
    SystemCall,
    /// A step of the rewind failed, or took too long.
    Failed,
}

impl Obstacle {
    /// The value of the label `reason` in the metrics.
    pub fn name(self) -> &'static str {
        match self {
            Obstacle::Age => "age",
            Obstacle::Busy => "busy",
            Obstacle::ChildProcess => "child_process",
            Obstacle::Exited => "exited",
            Obstacle::Descriptor => "descriptor",
            Obstacle::Mapping => "mapping",
            Obstacle::ScratchFile => "scratch_file",
            Obstacle::Signal => "signal",
            Obstacle::Connection => "connection",
            Obstacle::SystemCall => "system_call",
            Obstacle::Failed => "failed",
        }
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
