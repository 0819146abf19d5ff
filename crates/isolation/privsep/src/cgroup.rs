//! Memory, CPU and process limits through cgroups. ppce only creates cgroups below the one in which
//! it was started.

use std::ffi::CString;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Access, Mode, OFlags, access};
use serde::{Deserialize, Serialize};

use crate::mount_table::mount_table;
use crate::{Context, Error};

const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
const PERIOD_MICROS: u64 = 100_000;
/// The cgroup that the server moves into. Under cgroup v2, a cgroup that enables controllers for
/// its children may hold no process itself.
const SERVER_LEAF: &str = "ppce-server";

/// One cgroup, as a directory in each hierarchy. It has no directories if cgroups are unavailable,
/// and its operations then do nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cgroups {
    /// Whether this is cgroup v2, which has a single hierarchy.
    unified: bool,
    /// The name and directory of each controller.
    directories: Vec<(String, PathBuf)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub memory: Option<u64>,
    pub millicores: Option<u32>,
    pub processes: Option<u32>,
}

/// The files through which one cgroup's limits are set.
pub struct LimitFiles {
    unified: bool,
    memory: Option<File>,
    swap: Option<File>,
    /// Few apps have a CPU limit, so this file is not opened ahead of time.
    cpu: Option<PathBuf>,
    processes: Option<File>,
}

/// Counts the processes of one cgroup that the kernel has killed for lack of memory.
pub struct OomCounter(File);

/// Lets a new child join its cgroup under cgroup v1. Under cgroup v2 the child is cloned directly
/// into the cgroup, so joining does nothing.
pub struct CgroupJoiner {
    created: Option<OwnedFd>,
    files: Vec<CString>,
}

impl Cgroups {
    pub const HELP: &str = "give ppce a cgroup of its own: `systemd-run --user --scope -p \
        Delegate=yes ppce …`, without --user as root; cgroup v1 takes root";

    /// Finds the cgroup below which this process may create others. Under cgroup v2 the process
    /// moves into a leaf of that cgroup, so call this before starting any child.
    pub fn claim() -> Cgroups {
        let own_cgroup = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let mounts = mount_table().unwrap_or_default();
        let directory = |fs_type: &str, controller: &str| {
            let has = |list: &str| list.split(',').any(|name| name == controller);
            let group = own_cgroup.lines().find_map(|line| {
                let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
                has(controllers).then_some(Path::new(group))
            })?;
            let mut mounts = mounts.iter().filter(|mount| mount.fs_type == fs_type);
            let mount = mounts.find(|mount| controller.is_empty() || has(&mount.options))?;
            let directory = mount.point.join(group.strip_prefix(&mount.root).ok()?);
            access(&directory, Access::WRITE_OK).is_ok().then_some(directory)
        };
        let legacy = |name: &str| Some((name.to_owned(), directory("cgroup", name)?));
        let directories: Vec<_> = CONTROLLERS.into_iter().filter_map(legacy).collect();
        if !directories.is_empty() {
            return Cgroups { unified: false, directories };
        }
        directory("cgroup2", "")
            .and_then(|directory| claim_unified(&directory).ok())
            .unwrap_or_default()
    }

    pub fn has(&self, controller: &str) -> bool {
        self.directory(controller).is_some()
    }

    /// The cgroup version (1 or 2), or `None` if cgroups are unavailable.
    pub fn version(&self) -> Option<u8> {
        (!self.directories.is_empty()).then_some(if self.unified { 2 } else { 1 })
    }

    pub(crate) fn child(&self, name: &str) -> Cgroups {
        let directories = self
            .directories
            .iter()
            .map(|(controller, directory)| (controller.clone(), directory.join(name)));
        Cgroups { unified: self.unified, directories: directories.collect() }
    }

    pub(crate) fn create(&self) -> io::Result<()> {
        self.distinct_directories().try_for_each(|directory| match fs::create_dir(directory) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        })
    }

    /// Enables the controllers for child cgroups, so that they can have limits.
    pub(crate) fn delegate(&self) -> io::Result<()> {
        let Some(directory) = self.unified_directory() else { return Ok(()) };
        let names: Vec<String> =
            self.directories.iter().map(|(name, _)| format!("+{name}")).collect();
        write(&directory.join("cgroup.subtree_control"), names.join(" "))
    }

    /// Removes the cgroup. Returns false while a process is still in it.
    pub(crate) fn remove(&self) -> bool {
        let try_remove =
            |directory: &Path| fs::remove_dir(directory).is_ok() || !directory.exists();
        self.distinct_directories().filter(|directory| !try_remove(directory)).count() == 0
    }

    /// Removes the empty cgroups that killed launchers have left behind.
    pub(crate) fn remove_stale(&self) {
        let entries = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
        for entry in self.distinct_directories().flat_map(entries) {
            let name = entry.file_name();
            let pid =
                name.to_str().and_then(|name| name.strip_prefix("ppce-")?.parse::<u32>().ok());
            if pid.is_some_and(|pid| !is_running(pid)) {
                for child in entries(&entry.path()) {
                    let _ = fs::remove_dir(child.path());
                }
                let _ = fs::remove_dir(entry.path());
            }
        }
    }

    /// The directory that a new process can be cloned into. It is `None` except under cgroup v2.
    pub(crate) fn unified_directory(&self) -> Option<&Path> {
        self.distinct_directories().next().filter(|_| self.unified)
    }

    /// Prepares to join this cgroup. If the cgroup does not exist yet, `created` is an eventfd that
    /// becomes readable when it does.
    pub(crate) fn joiner(&self, created: Option<OwnedFd>) -> io::Result<CgroupJoiner> {
        let legacy = self.distinct_directories().filter(|_| !self.unified);
        let files = legacy
            .map(|directory| CString::new(directory.join("tasks").into_os_string().into_vec()));
        Ok(CgroupJoiner { created, files: files.collect::<Result<_, _>>()? })
    }

    /// Opens the descriptors with which another process can put a task in this cgroup: the
    /// directory under cgroup v2, or each hierarchy's `tasks` file under v1.
    pub fn open_join_fds(&self) -> io::Result<Vec<OwnedFd>> {
        let open = |directory: &Path| {
            if self.unified {
                File::open(directory)
            } else {
                OpenOptions::new().write(true).open(directory.join("tasks"))
            }
        };
        self.distinct_directories().map(|directory| open(directory).map(OwnedFd::from)).collect()
    }

    /// Opens the file that counts the processes that were killed for lack of memory, if there is one.
    pub fn open_oom_counter(&self) -> Option<OomCounter> {
        let name = if self.unified { "memory.events" } else { "memory.oom_control" };
        File::open(self.directory("memory")?.join(name)).ok().map(OomCounter)
    }

    /// Opens the files that hold the limits. Opening takes longer than writing, so a prepared
    /// sandbox does it ahead of time.
    pub(crate) fn open_limit_files(&self) -> io::Result<LimitFiles> {
        let open = |controller, v1, v2| {
            let file =
                self.directory(controller).map(|dir| dir.join(if self.unified { v2 } else { v1 }));
            file.map(|file| OpenOptions::new().write(true).open(file)).transpose()
        };
        let optional = |opened: io::Result<Option<File>>| match opened {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => result,
        };
        Ok(LimitFiles {
            unified: self.unified,
            memory: open("memory", "memory.limit_in_bytes", "memory.max")?,
            swap: optional(open("memory", "memory.memsw.limit_in_bytes", "memory.swap.max"))?,
            cpu: self
                .directory("cpu")
                .map(|dir| dir.join(if self.unified { "cpu.max" } else { "cpu.cfs_quota_us" })),
            processes: open("pids", "pids.max", "pids.max")?,
        })
    }

    fn directory(&self, controller: &str) -> Option<&Path> {
        self.directories
            .iter()
            .find(|(name, _)| name == controller)
            .map(|(_, directory)| &**directory)
    }

    fn distinct_directories(&self) -> impl Iterator<Item = &Path> {
        let count = if self.unified { 1 } else { CONTROLLERS.len() };
        self.directories.iter().take(count).map(|(_, directory)| &**directory)
    }
}

impl OomCounter {
    pub fn read(&self) -> u64 {
        let mut text = [0; 256];
        let length = rustix::io::pread(&self.0, &mut text, 0).unwrap_or(0);
        oom_kills(&String::from_utf8_lossy(&text[..length]))
    }

    /// The same count for the whole machine.
    pub fn of_host() -> u64 {
        oom_kills(&fs::read_to_string("/proc/vmstat").unwrap_or_default())
    }
}

fn oom_kills(text: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

impl LimitFiles {
    pub fn has_memory(&self) -> bool {
        self.memory.is_some()
    }

    /// Sets each limit whose controller is available.
    pub fn set(self, limits: Limits) -> Result<(), Error> {
        let write_limit = |limit_file: Option<File>, value: Option<u64>| match limit_file.zip(value)
        {
            Some((mut file, value)) => file.write_all(value.to_string().as_bytes()),
            None => Ok(()),
        };
        write_limit(self.memory, limits.memory).context("limit memory")?;
        // cgroup v1 has one limit for memory and swap together, whereas v2 limits swap alone.
        write_limit(self.swap, limits.memory.map(|bytes| if self.unified { 0 } else { bytes }))
            .context("limit swap")?;
        if let Some((file, millicores)) = self.cpu.zip(limits.millicores) {
            write(&file, u64::from(millicores) * PERIOD_MICROS / 1000).context("limit CPU")?;
        }
        write_limit(self.processes, limits.processes.map(u64::from)).context("limit processes")
    }
}

impl CgroupJoiner {
    /// The eventfd that signals the cgroup's creation, or `None` if the cgroup already existed.
    pub fn created(&self) -> Option<&OwnedFd> {
        self.created.as_ref()
    }

    /// Moves this single-threaded process into the cgroup, without allocating. It moves itself as a
    /// thread (through `tasks`), which avoids a global kernel lock that costs milliseconds.
    pub fn join(&self) -> rustix::io::Result<()> {
        if let Some(created) = &self.created {
            rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(created, PollFlags::IN)], None))?;
        }
        self.files.iter().try_for_each(|file| {
            let tasks = rustix::fs::open(&**file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(tasks, b"0").map(drop)
        })
    }
}

fn claim_unified(own_cgroup: &Path) -> io::Result<Cgroups> {
    let moved = own_cgroup.parent().filter(|_| own_cgroup.ends_with(SERVER_LEAF));
    let directory = moved.unwrap_or(own_cgroup);
    let offered = fs::read_to_string(directory.join("cgroup.controllers"))?;
    let usable =
        CONTROLLERS.into_iter().filter(|name| offered.split_whitespace().any(|o| o == *name));
    let directories = usable.map(|name| (name.to_owned(), directory.to_owned())).collect();
    let cgroups = Cgroups { unified: true, directories };
    // Only the root cgroup lacks `cgroup.type`, and only the root may hold processes beside its
    // children.
    if moved.is_none() && cgroups.version().is_some() && directory.join("cgroup.type").exists() {
        let members = fs::read_to_string(directory.join("cgroup.procs"))?;
        if members.trim() != std::process::id().to_string() {
            return Err(io::Error::other("the cgroup is shared with other processes"));
        }
        cgroups.child(SERVER_LEAF).create()?;
        write(&directory.join(SERVER_LEAF).join("cgroup.procs"), 0)?;
    }
    cgroups.delegate()?;
    Ok(cgroups)
}

fn is_running(pid: u32) -> bool {
    // A zombie still has a directory in /proc, but its command line is empty.
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|words| !words.is_empty())
}

fn write(file: &Path, value: impl ToString) -> io::Result<()> {
    OpenOptions::new().write(true).open(file)?.write_all(value.to_string().as_bytes())
}
