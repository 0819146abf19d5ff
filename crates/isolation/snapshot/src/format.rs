//! A snapshot of an app, as plain data. It is never written to disk, so the format has no version.

use std::ffi::OsString;
use std::io::{self};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{AtFlags, StatxFlags, statx};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// Parents come before their children.
    pub processes: Vec<Process>,
    pub files: SharedFiles,
}

/// What the init process of a copy's sandbox needs to know about the snapshot.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub processes: usize,
    /// How many of the processes have a hook that waits at the gate.
    pub hooks: usize,
    /// The monotonic clock at the time of the snapshot.
    pub clock: Duration,
    pub address: SocketAddr,
    /// Whether copies are rewound.
    pub is_rewindable: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Process {
    pub pid: i32,
    pub parent: i32,
    pub leadership: Leadership,
    /// The first thread is the main thread, whose id is the pid.
    pub threads: Vec<Thread>,
    pub memory: Memory,
    pub descriptors: Vec<Descriptor>,
    pub program: OsString,
    pub directory: OsString,
    pub umask: u32,
    /// The soft and hard limit of each resource, indexed by the resource's number.
    pub limits: Vec<[u64; 2]>,
    pub auxv: Vec<u8>,
    /// The address fields of `struct prctl_mm_map`, in the order of that struct.
    pub mm_addresses: [u64; 11],
    pub self_reported: SelfReportedState,
}

/// Whether a process leads its process group or its session.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Leadership {
    Nothing,
    Group,
    Session,
}

/// The state that the kernel reports only to the process itself.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SelfReportedState {
    /// Each signal whose action is not the default, with the kernel's `struct sigaction`.
    pub handlers: Vec<(i32, [u64; 4])>,
    /// Each running interval timer, with its `struct itimerval`.
    pub timers: Vec<(i32, [u64; 4])>,
    /// The timers from `timer_create`, in the order of their ids.
    pub posix_timers: Vec<PosixTimer>,
    pub heap_end: u64,
    pub subreaper: bool,
    pub death_signal: i32,
    /// The memory protection keys that the process has allocated.
    pub keys: Vec<i32>,
    pub may_use_amx: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PosixTimer {
    pub id: i32,
    pub clock: i32,
    /// The fields `sigev_value`, `sigev_signo`, `sigev_notify` and `sigev_notify_thread_id`.
    pub value: u64,
    pub signal: i32,
    pub notify: i32,
    pub thread: i32,
    /// `struct itimerspec`.
    pub setting: [u64; 4],
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Thread {
    pub id: i32,
    pub name: [u8; 16],
    /// `struct user_regs_struct`.
    pub registers: [u64; 27],
    /// The floating-point and vector registers, in the XSAVE layout.
    pub xsave: Vec<u8>,
    /// The signal mask.
    pub blocked: u64,
    /// The alternate signal stack, as a `stack_t`.
    pub signal_stack: [u64; 3],
    /// The address from `set_tid_address`.
    pub clear_on_exit: u64,
    /// The head and length of the robust futex list.
    pub robust_list: [u64; 2],
    /// The address, length and signature of the restartable sequences area.
    pub rseq: [u64; 3],
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Memory {
    /// The private mappings, sorted by address.
    pub private: Vec<Region>,
    pub shared: Vec<SharedMapping>,
    /// The vDSO and its data, by name.
    pub kernel: Vec<(String, Range<u64>)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Region {
    pub spec: RegionSpec,
    /// The parts of the region that differ from its file or, if it is anonymous, from zeros.
    pub extents: Vec<Extent>,
}

/// Identifies a private mapping. Two regions with equal specs have the same contents.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RegionSpec {
    pub range: Range<u64>,
    pub access: u32,
    /// `MAP_GROWSDOWN` and `MAP_NORESERVE`.
    pub flags: u32,
    pub wiped_on_fork: bool,
    pub key: i32,
    /// The index of the mapped file among the snapshot's files, and the offset in that file.
    pub file: Option<(usize, u64)>,
    /// A hash of the region's extents.
    pub digest: u64,
}

/// A shared mapping of a blob.
#[derive(Serialize, Deserialize)]
pub(crate) struct SharedMapping {
    pub range: Range<u64>,
    pub access: u32,
    pub blob: usize,
    pub offset: u64,
}

/// `len` bytes that belong at the offset `at` of a region or blob, and are stored at the offset
/// `stored_at` of a memory file.
#[derive(Serialize, Deserialize)]
pub(crate) struct Extent {
    pub at: u64,
    pub stored_at: u64,
    pub len: u64,
}

/// The files, pipes and sockets that the app's processes can share with each other.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SharedFiles {
    /// The contents of the scratch directories. A directory comes before its entries.
    pub entries: Vec<ScratchEntry>,
    pub blobs: Vec<Blob>,
    pub pairs: Vec<EndpointPair>,
    pub open_files: Vec<OpenFile>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ScratchEntry {
    pub path: OsString,
    pub kind: ScratchEntryKind,
    pub attributes: Attributes,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ScratchEntryKind {
    Directory,
    File(usize),
    Symlink(OsString),
    Fifo,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Attributes {
    pub mode: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
}

/// A writable file, or a piece of shared memory. Each copy of the app gets its own.
#[derive(Serialize, Deserialize)]
pub(crate) struct Blob {
    pub location: BlobLocation,
    pub size: u64,
    pub extents: Vec<Extent>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum BlobLocation {
    /// A file in a scratch directory. If it has several hard links, this is the first.
    Named(OsString),
    Deleted(Attributes),
    Memory {
        seals: u32,
    },
}

/// A pipe or a socket pair.
#[derive(Serialize, Deserialize)]
pub(crate) enum EndpointPair {
    Pipe {
        capacity: usize,
        content: Vec<u8>,
    },
    /// `unread` has the messages that wait at each end.
    Sockets {
        kind: i32,
        unread: [Vec<Vec<u8>>; 2],
    },
}

/// An open file description.
#[derive(Serialize, Deserialize)]
pub(crate) struct OpenFile {
    pub kind: OpenFileKind,
    pub flags: u32,
    pub position: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum OpenFileKind {
    /// A path that each copy opens in its own sandbox. For a host file, the identity must still
    /// match.
    Path(OsString, Option<FileIdentity>),
    Blob(usize),
    /// One end of a pipe or socket pair: the pair's index, and which end. End 0 of a pipe is the
    /// read end.
    End(usize, usize),
    Socket(Socket),
    Epoll,
    Event {
        count: u64,
        semaphore: bool,
    },
    /// A timerfd, with its `struct itimerspec`.
    Timer {
        clock: i32,
        setting: [i64; 4],
    },
    /// A signalfd, with its signal mask.
    Signals(u64),
    /// An inotify instance, with its watches in the order of their numbers.
    Inotify(Vec<Watch>),
    /// The pipe that the sandbox's output goes to.
    Output,
    /// The gate, at which a hook waits. `freeze::gate` describes it.
    Gate,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Watch {
    pub number: i32,
    pub mask: u32,
    /// `None` for a file that cannot change in the sandbox.
    pub path: Option<OsString>,
}

/// A socket that is not connected, or a connection to the PostgreSQL endpoint.
#[derive(Serialize, Deserialize)]
pub(crate) struct Socket {
    pub family: i32,
    pub kind: i32,
    /// The level, name and value of each socket option.
    pub options: Vec<(i32, i32, i32)>,
    pub address: Option<Address>,
    pub listens: bool,
    /// The endpoint's address, and the packet that continues the session there.
    pub session: Option<(SocketAddr, Vec<u8>)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Address {
    Internet(SocketAddr),
    Path(Vec<u8>),
    Abstract(Vec<u8>),
}

/// Distinguishes a file from another that has replaced it. It includes the creation time, because
/// inode numbers are reused.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileIdentity {
    inode: u64,
    created: (i64, u32),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Descriptor {
    pub number: i32,
    pub open_file: usize,
    pub closes_on_exec: bool,
    pub locks: Vec<Lock>,
    /// For the first descriptor of an epoll instance: each watched descriptor, with its events and
    /// data.
    pub watches: Vec<(i32, u32, u64)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Lock {
    /// `F_SETLK` or `F_OFD_SETLK`, or `None` for a `flock` lock.
    pub command: Option<i32>,
    pub exclusive: bool,
    pub start: i64,
    /// A length of 0 extends to the end of the file.
    pub len: i64,
}

impl Process {
    /// The lowest address that the program break can have.
    pub fn heap_start(&self) -> u64 {
        self.mm_addresses[4]
    }
}

impl FileIdentity {
    pub fn of(file: impl AsFd) -> io::Result<FileIdentity> {
        let stat = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::BTIME)?;
        Ok(FileIdentity {
            inode: stat.stx_ino,
            created: (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec),
        })
    }
}
