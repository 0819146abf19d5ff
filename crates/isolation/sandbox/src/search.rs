//! Searches the memory and files of a running instance for given words, from outside the instance.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use memchr::memmem::Finder;
use privsep::procfs::{self, Page};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

const CHUNK: u64 = 1 << 20;
/// The size limit for one file or shared mapping, which may be sparse.
const MAX_BYTES: u64 = 4 << 30;
/// The largest shared mapping that is read whole. Reading an untouched page of shared memory
/// allocates it at the instance's cost, so in a larger mapping only the pages that a process has
/// touched are read.
const MAX_WHOLE: u64 = 8 << 20;
const MAX_FILES: usize = 1_000_000;

/// What a search has found, and how much it has read.
#[derive(Debug, Default)]
pub struct Findings {
    /// The indices of the words that are in the instance's memory.
    pub in_memory: BTreeSet<usize>,
    /// The index of each word that is in a file or its name, with that file's path.
    pub in_files: BTreeSet<(usize, String)>,
    pub memory_bytes: u64,
    pub files: usize,
}

struct Search {
    /// A finder for each word with characters of one, two and four bytes, as language runtimes
    /// store text.
    finders: Vec<(usize, Finder<'static>)>,
    longest: u64,
    findings: Findings,
}

/// Searches everything that the process `root_pid` and its descendants have written, for ASCII
/// words. A process that exits meanwhile is skipped. Anything else that cannot be read is an error.
/// `directories` are those that it can write to, as it sees them.
pub fn search(root_pid: u32, directories: &[&Path], words: &[&str]) -> io::Result<Findings> {
    let encode = |word: &str, width: usize| -> Vec<u8> {
        word.bytes().flat_map(|byte| [byte, 0, 0, 0].into_iter().take(width)).collect()
    };
    let finders = words.iter().enumerate().flat_map(|(index, word)| {
        [1, 2, 4].map(|width| (index, Finder::new(&encode(word, width)).into_owned()))
    });
    let longest = 4 * words.iter().map(|word| word.len() as u64).max().unwrap_or(0);
    let mut search = Search { finders: finders.collect(), longest, findings: Findings::default() };
    let root_pid = root_pid.cast_signed();
    for pid in process_tree(root_pid)? {
        match search.search_memory(pid).and_then(|()| search.search_deleted_files(pid)) {
            Err(error) if pid == root_pid || !is_gone(&error) => return Err(error),
            _ => {}
        }
    }
    for directory in directories {
        search.search_directory(Path::new(&format!("/proc/{root_pid}/root")), directory)?;
    }
    Ok(search.findings)
}

impl Search {
    fn search_memory(&mut self, pid: i32) -> io::Result<()> {
        let open = |name| File::open(format!("/proc/{pid}/{name}"));
        let memory = open("mem")?;
        let page_map = open("pagemap")?;
        for mapping in procfs::mappings(pid)? {
            let is_shared = mapping.shared && mapping.has("mw");
            let runs = if is_shared && mapping.range.end - mapping.range.start <= MAX_WHOLE {
                vec![mapping.range]
            } else if is_shared {
                procfs::page_runs(&page_map, &mapping.range, Page::is_present)?
            } else if mapping.has_anonymous_pages {
                procfs::page_runs(&page_map, &mapping.range, Page::is_anonymous)?
            } else {
                continue;
            };
            for run in runs {
                let (found, bytes) = self.scan(&memory, run)?;
                self.findings.in_memory.extend(found);
                self.findings.memory_bytes += bytes;
            }
        }
        Ok(())
    }

    fn search_deleted_files(&mut self, pid: i32) -> io::Result<()> {
        for number in procfs::numeric_entries(&format!("/proc/{pid}/fd"))? {
            let name = procfs::link(pid, format_args!("fd/{number}")).unwrap_or_default();
            if let Some(name) = name.to_string_lossy().strip_suffix(" (deleted)") {
                self.search_file(Path::new(&format!("/proc/{pid}/fd/{number}")), name)?;
            }
        }
        Ok(())
    }

    fn search_directory(&mut self, root: &Path, top: &Path) -> io::Result<()> {
        let outside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        let mount_of = |path: &Path| {
            statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MNT_ID)
                .map(|stat| stat.stx_mnt_id)
        };
        let mount = mount_of(&outside(top))?;
        let mut paths = vec![PathBuf::from(top)];
        while let Some(path) = paths.pop() {
            let name = path.to_string_lossy();
            let at = outside(&path);
            // Host files that are mounted in the sandbox are skipped.
            let Some(found) = at.symlink_metadata().ok().filter(|_| mount_of(&at) == Ok(mount))
            else {
                continue;
            };
            let own_name = path.file_name().unwrap_or_default().as_encoded_bytes();
            let named: Vec<usize> = self.words_in(own_name).collect();
            self.findings.in_files.extend(named.into_iter().map(|word| (word, name.to_string())));
            if found.is_dir() {
                paths.extend(fs::read_dir(at)?.flatten().map(|entry| path.join(entry.file_name())));
            } else if found.is_file() {
                self.search_file(&at, &name)?;
            }
            if self.findings.files + paths.len() > MAX_FILES {
                return Err(io::Error::other("it has more than a million files"));
            }
        }
        Ok(())
    }

    fn search_file(&mut self, at: &Path, name: &str) -> io::Result<()> {
        let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(at) {
            Err(error) if is_gone(&error) => return Ok(()),
            result => result.map_err(|error| io::Error::other(format!("{name:?}: {error}")))?,
        };
        let (found, _) = self.scan(&file, 0..file.metadata()?.len())?;
        self.findings.in_files.extend(found.into_iter().map(|word| (word, name.to_owned())));
        self.findings.files += 1;
        Ok(())
    }

    /// Returns the words that occur in a range of `source`, and how many bytes could be read.
    fn scan(
        &self,
        source: &File,
        Range { start, end }: Range<u64>,
    ) -> io::Result<(BTreeSet<usize>, u64)> {
        if end - start > MAX_BYTES {
            return Err(io::Error::other("it has a file or a mapping of more than 4 GiB"));
        }
        let mut found = BTreeSet::new();
        let mut bytes = 0;
        let mut buffer = Vec::new();
        for at in (start..end).step_by(CHUNK as usize) {
            // The chunks overlap, because a word may span two of them.
            buffer.resize((CHUNK + self.longest).min(end - at) as usize, 0);
            let len = match source.read_at(&mut buffer, at) {
                // The range has been unmapped meanwhile, or lies past the end of its file.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => 0,
                result => result?,
            };
            found.extend(self.words_in(&buffer[..len]));
            bytes += CHUNK.min(len as u64);
        }
        Ok((found, bytes))
    }

    fn words_in<'a>(&'a self, bytes: &'a [u8]) -> impl Iterator<Item = usize> {
        self.finders
            .iter()
            .filter(|(_, finder)| finder.find(bytes).is_some())
            .map(|(word, _)| *word)
    }
}

fn process_tree(root_pid: i32) -> io::Result<Vec<i32>> {
    let parent = |pid| Some((pid, procfs::stat(pid).ok()?[4] as i32));
    let all = procfs::numeric_entries("/proc")?.into_iter().filter_map(parent).collect();
    Ok(procfs::order_parents_first(root_pid, all).0)
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof)
        || error.raw_os_error() == Some(libc::ESRCH)
}
