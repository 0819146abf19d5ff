//! Encodes and decodes the structs of `<linux/fuse.h>`, as of protocol 7.36, which Linux 6.1
//! speaks.

use rustix::io::Errno;

use crate::protocol::{Attributes, Lock, LockFamily, LockMode, Stat};

pub(crate) const ROOT: u64 = 1;
pub(crate) const IN_HEADER: usize = 40;
pub(crate) const OUT_HEADER: usize = 16;
/// The most bytes that one request writes. A read may be one page more, and still fits in the
/// largest pipe.
pub(crate) const MAX_TRANSFER: usize = 512 << 10;
pub(crate) const PAGE: usize = 4096;
pub(crate) const FOPEN_DIRECT_IO: u32 = 1;
pub(crate) const FOPEN_KEEP_CACHE: u32 = 2;
const FATTR_MODE: u32 = 1;
const FATTR_SIZE: u32 = 1 << 3;
const FATTR_MTIME: u32 = 1 << 5;
const FATTR_FH: u32 = 1 << 6;
const FATTR_MTIME_NOW: u32 = 1 << 8;
const NANOS_PER_SECOND: i64 = 1_000_000_000;
const LK_FLOCK: u32 = 1;
const NOTIFY_INVAL_INODE: u32 = 2;
const NOTIFY_INVAL_ENTRY: u32 = 3;
const NOTIFY_STORE: u32 = 4;
const ASYNC_READ: u64 = 1;
const POSIX_LOCKS: u64 = 1 << 1;
const ATOMIC_O_TRUNC: u64 = 1 << 3;
const BIG_WRITES: u64 = 1 << 5;
const FLOCK_LOCKS: u64 = 1 << 10;
const AUTO_INVAL_DATA: u64 = 1 << 12;
const MAX_PAGES: u64 = 1 << 22;
const INIT_EXT: u64 = 1 << 30;
const DIRECT_IO_ALLOW_MMAP: u64 = 1 << 36;
const UNKNOWN_INODE: u64 = 0xffff_ffff;

pub(crate) mod op {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const FLUSH: u32 = 25;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const GETLK: u32 = 31;
    pub const SETLK: u32 = 32;
    pub const SETLKW: u32 = 33;
    pub const ACCESS: u32 = 34;
    pub const CREATE: u32 = 35;
    pub const INTERRUPT: u32 = 36;
    pub const BATCH_FORGET: u32 = 42;
    pub const RENAME2: u32 = 45;
}

pub(crate) struct FuseRequest<'a> {
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    /// The caller's user and group, which are shown as the owner of each file.
    pub owner: [u32; 2],
    pub fields: Reader<'a>,
}

/// What a `SETATTR` request changes. Owners, access times and the rest of the mode are not stored.
pub(crate) struct AttributeChange {
    pub size: Option<u64>,
    pub has_handle: bool,
    pub attributes: Attributes,
}

pub(crate) fn is_executable(mode: u32) -> bool {
    mode & libc::S_IXUSR != 0
}

/// The time in nanoseconds since 1970.
pub(crate) fn now() -> i64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as i64)
}

/// Takes fields off the front of a message.
pub(crate) struct Reader<'a>(pub &'a [u8]);

/// Builds a message.
#[derive(Default)]
pub(crate) struct Writer(pub Vec<u8>);

impl<'a> FuseRequest<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<FuseRequest<'a>, Errno> {
        let mut fields = Reader(bytes);
        let opcode = fields.skip(4)?.u32()?;
        let unique = fields.u64()?;
        let node = fields.u64()?;
        let owner = [fields.u32()?, fields.u32()?];
        fields.skip(8)?;
        Ok(FuseRequest { opcode, unique, node, owner, fields })
    }
}

impl<'a> Reader<'a> {
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Errno> {
        let (first, rest) = self.0.split_first_chunk().ok_or(Errno::INVAL)?;
        self.0 = rest;
        Ok(*first)
    }

    pub fn u32(&mut self) -> Result<u32, Errno> {
        self.array().map(u32::from_ne_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Errno> {
        self.array().map(u64::from_ne_bytes)
    }

    pub fn skip(&mut self, length: usize) -> Result<&mut Self, Errno> {
        self.0 = self.0.get(length..).ok_or(Errno::INVAL)?;
        Ok(self)
    }

    /// `fuse_setattr_in`.
    pub fn attribute_change(&mut self) -> Result<AttributeChange, Errno> {
        let valid = self.u32()?;
        let has = |flag| valid & flag != 0;
        let size = self.skip(12)?.u64()?;
        let seconds = self.skip(16)?.u64()?.cast_signed();
        let nanos = self.skip(12)?.u32()?;
        let mode = self.skip(4)?.u32()?;
        let given = seconds.saturating_mul(NANOS_PER_SECOND).saturating_add(nanos.into());
        // A truncation comes with a time too, but gets one when it is saved.
        let sets_time = has(FATTR_MTIME) && !has(FATTR_SIZE);
        let attributes = Attributes {
            is_executable: has(FATTR_MODE).then_some(is_executable(mode)),
            modified: sets_time.then(|| if has(FATTR_MTIME_NOW) { now() } else { given }),
        };
        Ok(AttributeChange {
            size: has(FATTR_SIZE).then_some(size),
            has_handle: has(FATTR_FH),
            attributes,
        })
    }

    /// `fuse_lk_in`.
    pub fn lock(&mut self, node: u64) -> Result<Lock, Errno> {
        let handle = self.u64()?;
        let owner = self.u64()?;
        let start = self.u64()?;
        let end = self.u64()?;
        let mode = match self.u32()?.cast_signed() {
            libc::F_RDLCK => LockMode::Shared,
            libc::F_WRLCK => LockMode::Exclusive,
            _ => LockMode::Unlocked,
        };
        let family = if self.skip(4)?.u32()? & LK_FLOCK == 0 {
            LockFamily::Fcntl
        } else {
            LockFamily::Flock
        };
        Ok(Lock { family, mode, start, end, owner, node, handle })
    }

    /// Reads a NUL-terminated name.
    pub fn name(&mut self) -> Result<&'a str, Errno> {
        let name = std::ffi::CStr::from_bytes_until_nul(self.0).map_err(|_| Errno::INVAL)?;
        self.skip(name.count_bytes() + 1)?;
        name.to_str().map_err(|_| Errno::ILSEQ)
    }
}

impl Writer {
    pub fn bytes(mut self, bytes: &[u8]) -> Writer {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u32s<const N: usize>(self, numbers: [u32; N]) -> Writer {
        self.bytes(numbers.map(u32::to_ne_bytes).as_flattened())
    }

    pub fn u64s<const N: usize>(self, numbers: [u64; N]) -> Writer {
        self.bytes(numbers.map(u64::to_ne_bytes).as_flattened())
    }

    /// `fuse_out_header`.
    pub fn header(unique: u64, result: Result<usize, Errno>) -> Writer {
        let error = result.err().map_or(0, |errno| -errno.raw_os_error());
        Writer::default()
            .u32s([(OUT_HEADER + result.unwrap_or(0)) as u32, error.cast_unsigned()])
            .u64s([unique])
    }

    /// `fuse_entry_out`. The kernel may cache the entry for `seconds`.
    pub fn entry(node: u64, generation: u64, stat: &Stat, owner: [u32; 2], seconds: u64) -> Writer {
        // The attributes are refreshed with each lookup, so this saves only the `fstat` after an `open`.
        Writer::default().u64s([node, generation, seconds, 1]).u32s([0, 0]).attr(node, stat, owner)
    }

    /// `fuse_attr_out`. The kernel may cache the attributes for `seconds`.
    pub fn attributes(node: u64, stat: &Stat, owner: [u32; 2], seconds: u64) -> Writer {
        Writer::default().u64s([seconds, 0]).attr(node, stat, owner)
    }

    /// `fuse_lk_out`.
    pub fn conflict(lock: Option<Lock>) -> Writer {
        let (range, kind) = match lock {
            None => ([0, 0], libc::F_UNLCK),
            Some(lock) if lock.mode == LockMode::Shared => ([lock.start, lock.end], libc::F_RDLCK),
            Some(lock) => ([lock.start, lock.end], libc::F_WRLCK),
        };
        Writer::default().u64s(range).u32s([kind.cast_unsigned(), 0])
    }

    /// `fuse_notify_inval_inode_out` with its header. A negative offset leaves the cached pages
    /// alone.
    pub fn invalidation(node: u64) -> Writer {
        Writer::default().u32s([OUT_HEADER as u32 + 24, NOTIFY_INVAL_INODE]).u64s([
            0,
            node,
            u64::MAX,
            0,
        ])
    }

    /// `fuse_notify_inval_entry_out` with its header.
    pub fn entry_invalidation(parent: u64, name: &str) -> Writer {
        let length = name.len() as u32;
        let header = Writer::default().u32s([OUT_HEADER as u32 + 17 + length, NOTIFY_INVAL_ENTRY]);
        header.u64s([0, parent]).u32s([length, 0]).bytes(name.as_bytes()).bytes(&[0])
    }

    /// `fuse_notify_store_out` with its header, for `length` bytes from the start of a file.
    pub fn store(node: u64, length: usize) -> Writer {
        let header = Writer::default().u32s([(OUT_HEADER + 24 + length) as u32, NOTIFY_STORE]);
        header.u64s([0, node, 0]).u32s([length as u32, 0])
    }

    /// `fuse_open_out`.
    pub fn opened(self, handle: u64, flags: u32) -> Writer {
        self.u64s([handle]).u32s([flags, 0])
    }

    /// `fuse_dirent`. `next` is the offset of the following entry.
    pub fn dirent(name: &str, is_directory: bool, next: u64) -> Writer {
        let kind = if is_directory { libc::DT_DIR } else { libc::DT_REG };
        let head =
            Writer::default().u64s([UNKNOWN_INODE, next]).u32s([name.len() as u32, kind.into()]);
        head.bytes(name.as_bytes()).bytes(&[0; 8][..name.len().next_multiple_of(8) - name.len()])
    }

    /// `fuse_statfs_out`, with fixed figures. The true ones would reveal how much others have
    /// stored.
    pub fn statfs() -> Writer {
        Writer::default().u64s([1 << 28; 5]).u32s([4096, 255, 4096, 0]).u32s([0; 6])
    }

    /// Returns the `fuse_init_out` for a `fuse_init_in`, and whether a file that bypasses the page
    /// cache can still be memory-mapped, as it can from Linux 6.6 on.
    pub fn init(mut offer: Reader<'_>) -> Result<(Writer, bool), Errno> {
        let read_ahead = offer.skip(8)?.u32()?;
        let low = offer.u32()?;
        let offered = u64::from(low) | u64::from(offer.u32()?) << 32;
        let flags = offered
            & (ASYNC_READ
                | ATOMIC_O_TRUNC
                | POSIX_LOCKS
                | FLOCK_LOCKS
                | AUTO_INVAL_DATA
                | BIG_WRITES
                | MAX_PAGES
                | INIT_EXT
                | DIRECT_IO_ALLOW_MMAP);
        // One extra page is allowed, because a reader's buffer is seldom page-aligned, and its last
        // bytes would otherwise need a request of their own.
        let max_write = MAX_TRANSFER as u32;
        let pages = (MAX_TRANSFER / PAGE + 1) as u16;
        let reply = Writer::default().u32s([7, 36, read_ahead, flags as u32, 0, max_write, 1]);
        let reply = reply
            .bytes(&pages.to_ne_bytes())
            .bytes(&[0; 2])
            .u32s([(flags >> 32) as u32])
            .u32s([0; 7]);
        Ok((reply, flags & DIRECT_IO_ALLOW_MMAP != 0))
    }

    /// `fuse_attr`.
    fn attr(self, node: u64, stat: &Stat, [uid, gid]: [u32; 2]) -> Writer {
        let kind = if stat.is_directory { libc::S_IFDIR | 0o555 } else { libc::S_IFREG | 0o444 };
        let mode = kind
            | if stat.writable { 0o200 } else { 0 }
            | if stat.is_executable { 0o111 } else { 0 };
        let seconds = stat.modified.div_euclid(NANOS_PER_SECOND).cast_unsigned();
        let nanos = stat.modified.rem_euclid(NANOS_PER_SECOND) as u32;
        let sized =
            self.u64s([node, stat.size, stat.size.div_ceil(512), seconds, seconds, seconds]);
        // Programs take the block size as the amount to read at a time.
        sized.u32s([nanos, nanos, nanos, mode, 1, uid, gid, 0, MAX_TRANSFER as u32, 0])
    }
}
