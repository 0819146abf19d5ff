//! What a new copy gives the init process of its sandbox, so that it can be rewound.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use privsep::procfs::PAGE;
use privsep::{Error, channel};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use serde::{Deserialize, Serialize};

use super::script;
use crate::memfd::memory_file;

/// What a template keeps of its snapshot for copies that are rewound.
pub(crate) struct SnapshotFiles {
    description: OwnedFd,
    /// Where the snapshot's pages are mapped. Each copy inherits that mapping.
    pages: Range<u64>,
}

/// The first message on the status socket of such a copy. It carries the snapshot's description and
/// the file for scripts. Each of the next `blobs` messages carries a file without a name, or a
/// mapped one.
#[derive(Serialize, Deserialize)]
pub(crate) struct Handover {
    pub(super) pages: Range<u64>,
    pub(super) script: u64,
    pub blobs: usize,
}

impl SnapshotFiles {
    pub fn new(description: OwnedFd, pages: &File) -> io::Result<SnapshotFiles> {
        // With huge pages, the page map would not show reliably which pages a copy has written.
        rustix::thread::disable_transparent_huge_pages(true)?;
        let size = pages.metadata()?.len().next_multiple_of(PAGE);
        // The mapping is private, so that no copy can change what the others are rewound to.
        let start = map(pages, size, ProtFlags::READ, MapFlags::PRIVATE)?;
        Ok(SnapshotFiles { description, pages: start..start + size })
    }

    /// Runs in the first process of a new copy, before it forks the others.
    pub fn hand_over(&self, status: &OwnedFd, blobs: &[Option<OwnedFd>]) -> io::Result<()> {
        let mut file = memory_file()?;
        file.set_len(script::SIZE)?;
        file.write_all(script::code())?;
        // A mapping of a descriptor that is open for writing could be made writable.
        let read_only = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let access = ProtFlags::READ | ProtFlags::EXEC;
        let script = map(&read_only, script::SIZE, access, MapFlags::SHARED)?;
        let blobs = || blobs.iter().flatten();
        let handover = Handover { pages: self.pages.clone(), script, blobs: blobs().count() };
        let files = [self.description.as_fd(), file.as_fd()];
        channel::send(status, &Ok::<_, Error>(Some(handover)), &files)?;
        let nothing = Ok::<_, Error>(None::<Handover>);
        blobs().try_for_each(|blob| channel::send(status, &nothing, &[blob.as_fd()]))
    }
}

fn map(file: &File, size: u64, access: ProtFlags, kind: MapFlags) -> io::Result<u64> {
    // SAFETY: the kernel picks a free address range, which this process never uses.
    Ok(unsafe { mmap(std::ptr::null_mut(), size as usize, access, kind, file, 0) }?.addr() as u64)
}
