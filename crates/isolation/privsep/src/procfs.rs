//! Parsers for files in /proc. The app chooses many of the names in these files, so they may
//! contain any bytes.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub const PAGE: u64 = 4096;
/// How many pagemap entries are read at once.
const BATCH: u64 = 8192;

/// A file of `name: value` lines.
pub struct Fields(pub String);

/// A file that is kept open, because it is read often.
pub struct OpenText {
    file: File,
    buffer: Vec<u8>,
}

/// An entry of /proc/PID/smaps.
#[derive(Default)]
pub struct Mapping {
    pub range: Range<u64>,
    pub access: u32,
    pub shared: bool,
    pub offset: u64,
    /// The device and inode of the mapped file.
    pub file: (u64, u64),
    pub name: String,
    /// Whether the mapping has any anonymous pages, in memory or in swap. In a private file
    /// mapping, those are the pages that the process has written to.
    pub has_anonymous_pages: bool,
    /// The memory protection key.
    pub key: i32,
    flags: String,
}

/// An entry of /proc/PID/pagemap.
#[derive(Clone, Copy)]
pub struct Page(u64);

pub fn text(process: impl Display, name: impl Display) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(format!("/proc/{process}/{name}"))?).into_owned())
}

pub fn link(process: impl Display, name: impl Display) -> io::Result<OsString> {
    Ok(fs::read_link(format!("/proc/{process}/{name}"))?.into())
}

/// Returns the entries of a directory whose names are numbers, in ascending order.
pub fn numeric_entries(directory: &str) -> io::Result<Vec<i32>> {
    let names = fs::read_dir(directory)?.flatten().map(|entry| entry.file_name());
    let mut numbers: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// Returns the fields of /proc/PID/stat, indexed as in proc(5). A field that is not a number is 0.
pub fn stat(process: i32) -> io::Result<[u64; 52]> {
    text(process, "stat").map(|text| parse_stat(&text))
}

/// Like [`stat`], for the file's text.
pub fn parse_stat(text: &str) -> [u64; 52] {
    let mut fields = [0; 52];
    let rest = text.rsplit(')').next().unwrap_or_default().split_whitespace();
    for (field, word) in fields[3..].iter_mut().zip(rest) {
        *field = word.parse().unwrap_or(0);
    }
    fields
}

/// Splits a list of (pid, parent) pairs in two: `first` and its descendants, with parents before
/// their children, and all the other processes.
pub fn order_parents_first(first: i32, mut rest: Vec<(i32, i32)>) -> (Vec<i32>, Vec<i32>) {
    rest.retain(|(pid, _)| *pid != first);
    let mut order = vec![first];
    while let Some(next) = rest.iter().position(|(_, parent)| order.contains(parent)) {
        order.push(rest.remove(next).0);
    }
    (order, rest.into_iter().map(|(pid, _)| pid).collect())
}

/// Names a process for an error message, such as "gunicorn (pid 2)".
pub fn describe_process(process: i32) -> String {
    let name = text(process, "comm").unwrap_or_default();
    format!("{} (pid {process})", name.trim_end().escape_debug())
}

impl Fields {
    pub fn read(process: impl Display, name: impl Display) -> io::Result<Fields> {
        text(process, name).map(Fields)
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .lines()
            .filter_map(move |line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
    }

    pub fn number(&self, name: &str, radix: u32) -> io::Result<u64> {
        number(self.all(name).next(), radix)
    }
}

impl OpenText {
    pub fn open(process: impl Display, name: impl Display) -> io::Result<OpenText> {
        Ok(OpenText { file: File::open(format!("/proc/{process}/{name}"))?, buffer: vec![0; 256] })
    }

    /// Returns the present text. The kernel must generate the file as one record, which it returns
    /// whole if the buffer is large enough.
    pub fn read(&mut self) -> io::Result<&str> {
        loop {
            let length = self.file.read_at(&mut self.buffer, 0)?;
            if length < self.buffer.len() {
                let text = &mut self.buffer[..length];
                // A name in it may have any bytes.
                if !text.is_ascii() {
                    text.iter_mut().filter(|byte| !byte.is_ascii()).for_each(|byte| *byte = b'?');
                }
                return str::from_utf8(text).map_err(io::Error::other);
            }
            self.buffer.resize(2 * length, 0);
        }
    }
}

pub fn number(text: Option<&str>, radix: u32) -> io::Result<u64> {
    text.and_then(|text| u64::from_str_radix(text, radix).ok())
        .ok_or_else(|| io::Error::other("/proc is not as expected"))
}

pub fn mappings(process: impl Display) -> io::Result<Vec<Mapping>> {
    let mut all: Vec<Mapping> = Vec::new();
    for line in text(process, "smaps")?.lines() {
        let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
        let value = rest.split_whitespace().next();
        match (first.strip_suffix(':'), all.last_mut()) {
            (Some("Anonymous" | "Swap"), Some(last)) => {
                last.has_anonymous_pages |= value != Some("0")
            }
            (Some("ProtectionKey"), Some(last)) => last.key = number(value, 10)? as i32,
            (Some("VmFlags"), Some(last)) => rest.clone_into(&mut last.flags),
            (Some(_), _) => {}
            (None, _) => all.push(Mapping::parse(line)?),
        }
    }
    Ok(all)
}

/// Returns the range of each mapping, in ascending order. This is much faster than [`mappings`].
pub fn mapped_ranges(process: impl Display) -> io::Result<Vec<Range<u64>>> {
    text(process, "maps")?.lines().map(|line| Ok(Mapping::parse(line)?.range)).collect()
}

impl Mapping {
    /// Whether `flag` is among the mapping's `VmFlags`.
    pub fn has(&self, flag: &str) -> bool {
        self.flags.split_whitespace().any(|name| name == flag)
    }

    /// Whether this mapping is the vDSO or its data.
    pub fn is_vdso(&self) -> bool {
        self.name == "[vdso]" || self.name.starts_with("[vvar")
    }

    fn parse(line: &str) -> io::Result<Mapping> {
        let mut words = line.splitn(6, ' ');
        let mut next = || words.next().unwrap_or_default();
        let pair = |word: &str, separator| {
            let (first, second) = word.split_once(separator).unzip();
            io::Result::Ok((number(first, 16)?, number(second, 16)?))
        };
        let (start, end) = pair(next(), '-')?;
        let letters = next();
        let offset = number(Some(next()), 16)?;
        let (major, minor) = pair(next(), ':')?;
        let rights = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
        let granted = rights.into_iter().filter(|(letter, _)| letters.contains(*letter));
        Ok(Mapping {
            range: start..end,
            access: granted.map(|(_, bit)| bit.cast_unsigned()).sum(),
            shared: letters.ends_with('s'),
            offset,
            file: (rustix::fs::makedev(major as u32, minor as u32), number(Some(next()), 10)?),
            name: next().trim_start().to_owned(),
            ..Mapping::default()
        })
    }
}

impl Page {
    #[inline]
    fn bit(self, bit: u8) -> bool {
        self.0 >> bit & 1 == 1
    }

    /// Whether the page is in memory or in swap.
    #[inline]
    pub fn is_present(self) -> bool {
        self.bit(63) || self.bit(62)
    }

    /// Whether the page is present, and is neither file-backed nor a guard page.
    #[inline]
    pub fn is_anonymous(self) -> bool {
        self.is_present() && !self.bit(61) && !self.bit(58)
    }

    /// Whether the page is anonymous and no other process maps it. In a copy, that means that the
    /// copy has written to the page.
    #[inline]
    pub fn is_written(self) -> bool {
        self.is_anonymous() && self.bit(56)
    }

    /// Like [`Page::is_written`], but also true for a page in swap, of which that is not known.
    #[inline]
    pub fn may_be_written(self) -> bool {
        self.bit(62) || self.is_written()
    }

    pub fn is_file_backed(self) -> bool {
        self.bit(63) && self.bit(61)
    }
}

/// Returns the ranges of consecutive pages in `range` for which `wanted` is true.
pub fn page_runs(
    page_map: &File,
    range: &Range<u64>,
    wanted: impl Fn(Page) -> bool,
) -> io::Result<Vec<Range<u64>>> {
    let mut runs = Vec::<Range<u64>>::new();
    let mut buffer = Vec::new();
    for first in (range.start / PAGE..range.end / PAGE).step_by(BATCH as usize) {
        buffer.resize(8 * BATCH.min(range.end / PAGE - first) as usize, 0);
        page_map.read_exact_at(&mut buffer, 8 * first)?;
        let pages = (first..).zip(buffer.as_chunks().0);
        for (page, _) in pages.filter(|(_, entry)| wanted(Page(u64::from_ne_bytes(**entry)))) {
            match runs.last_mut() {
                Some(last) if last.end == page * PAGE => last.end += PAGE,
                _ => runs.push(page * PAGE..(page + 1) * PAGE),
            }
        }
    }
    Ok(runs)
}
