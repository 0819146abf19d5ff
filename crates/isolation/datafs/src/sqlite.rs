//! What SQLite needs beyond locks, so that it loses no commit whatever its journal mode and its
//! `synchronous` setting. The formats are those of <https://www.sqlite.org/fileformat2.html>.

use crate::nodes::Node;

const MAGIC: &[u8; 16] = b"SQLite format 3\0";
/// The offset of the write version in a database's header, and the value that means WAL mode.
const WRITE_VERSION: usize = 18;
const WAL_MODE: u8 = 2;
const WAL_MAGIC: u32 = 0x377f_0682;
const WAL_HEADER: u64 = 32;
const FRAME_HEADER: u64 = 24;

/// Whether the file is a database in WAL mode. Such a database keeps an index in shared memory,
/// which instances do not share, so only one instance at a time may use it.
pub(crate) fn is_in_wal_mode(node: &Node) -> bool {
    node.open
        .contents()
        .and_then(|contents| contents.read_array::<20>(0))
        .is_some_and(|header| header.starts_with(MAGIC) && header[WRITE_VERSION] == WAL_MODE)
}

/// Whether a write that ends at `end` completes a commit in a write-ahead log. SQLite might not
/// sync the commit, and ignores the result of the unlock that follows, so this write is the last
/// chance to report a failure.
pub(crate) fn ends_commit(node: &Node, end: u64) -> bool {
    let number = |at| node.open.contents()?.read_array(at).map(u32::from_be_bytes);
    let frame = || {
        // The lowest bit gives the byte order of the checksums.
        number(0).filter(|magic| magic & !1 == WAL_MAGIC)?;
        let length = FRAME_HEADER + u64::from(number(8)?);
        let start = end.checked_sub(length)?;
        start.checked_sub(WAL_HEADER).filter(|offset| offset % length == 0).map(|_| start)
    };
    // A frame's second field is the size of the database if it is a commit, and otherwise 0.
    node.name.ends_with("-wal")
        && frame().and_then(|start| number(start + 4)).is_some_and(|size| size != 0)
}

/// Returns the files to save, in order, before a lock on `name` is released. The `-shm` index is
/// left out, because its next user rebuilds it.
pub(crate) fn files_under_lock(name: &str) -> [String; 3] {
    let database = name.strip_suffix("-shm").unwrap_or(name);
    ["-journal", "-wal", ""].map(|suffix| format!("{database}{suffix}"))
}
