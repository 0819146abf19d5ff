//! The init process's part in giving a persistent home to an app that is already running.
//!
//! The app starts with a temporary directory at the home's path. Another process later mounts the user's
//! home over that, because this one can neither mount nor see the host's files: see `home_mount`.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use privsep::procfs::{self, Fields};
use privsep::seccomp::profiles::home_quota;
use privsep::{Context, Error};
use snapshot::StoppedApp;

use crate::AppSpec;

/// A file that the app has open is looked for this often, because the app may be about to close it.
const CHECKS: usize = 5;
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
const MAX_DEPTH: usize = 64;

pub(super) struct LateHome {
    /// Each path at which the home will be, with the directory that is there until then.
    temporary: Vec<(PathBuf, File)>,
    /// Older files are those of the app's image.
    since: SystemTime,
}

impl LateHome {
    /// Call this inside the root.
    pub fn new(spec: &AppSpec) -> Result<Option<LateHome>, Error> {
        let Some(since) = spec.late_home else { return Ok(None) };
        let open = |path: &Path| File::open(path).map(|directory| (path.to_owned(), directory));
        let temporary = spec.plan.home_paths().map(open).collect::<io::Result<_>>();
        Ok(Some(LateHome { temporary: temporary.context("open its home")?, since }))
    }

    /// Checks that the app could be given a home. Returns the sandbox's mount namespace.
    pub fn check(&self, file_server: Option<i32>) -> Result<OwnedFd, Error> {
        let check = || {
            app_pids(file_server)
                .context("list its processes")?
                .into_iter()
                .try_for_each(|pid| self.refuse_open_files(pid))
        };
        for _ in 1..CHECKS {
            if check().is_ok() {
                break;
            }
            std::thread::sleep(CHECK_INTERVAL);
        }
        check()?;
        File::open("/proc/self/ns/mnt").map(OwnedFd::from).context("open its mount namespace")
    }

    /// Moves the app into the home that has just been mounted, and puts it under the home's quota.
    pub fn enter(&self, file_server: Option<i32>) -> Result<OwnedFd, Error> {
        let namespace = self.check(file_server)?;
        let app = StoppedApp::stop(|| app_pids(file_server)).context("stop it")?;
        for (path, directory) in &self.temporary {
            let from = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
            // A full disk must not keep the user from her files.
            let _ = self.copy_missing(&from, path, 0);
        }
        let filter = home_quota().compile();
        for process in app.processes() {
            let process = process.context("reach its processes")?;
            self.refuse_open_files(process.pid)?;
            let directory = PathBuf::from(procfs::link(process.pid, "cwd").unwrap_or_default());
            if let Some(home) = self.home_of(&directory) {
                let entered = process.change_directory(&directory);
                entered.or_else(|_| process.change_directory(home)).context("enter its home")?;
            }
            let limit = process.add_filter(&filter);
            limit
                .and_then(|()| process.ignore_unless_handled(libc::SIGXFSZ))
                .context("apply its quota")?;
        }
        Ok(namespace)
    }

    fn home_of(&self, path: &Path) -> Option<&Path> {
        self.temporary.iter().map(|(home, _)| &**home).find(|home| path.starts_with(home))
    }

    /// Fails if a process could write to the temporary directory after the home has hidden it.
    fn refuse_open_files(&self, pid: i32) -> Result<(), Error> {
        let is_writable = |fd: &i32| {
            let flags = Fields::read(pid, format_args!("fdinfo/{fd}"));
            let flags = flags.and_then(|info| info.number("flags", 8)).unwrap_or(0) as i32;
            flags & libc::O_ACCMODE != libc::O_RDONLY
        };
        let fds = procfs::numeric_entries(&format!("/proc/{pid}/fd")).unwrap_or_default();
        let opened = fds.iter().filter_map(|fd| {
            let path = PathBuf::from(procfs::link(pid, format_args!("fd/{fd}")).ok()?);
            // A look at a file under /data would wait for a file server.
            self.home_of(&path)?;
            (is_writable(fd) || Path::new(&format!("/proc/{pid}/fd/{fd}")).is_dir()).then_some(path)
        });
        let mappings = procfs::mappings(pid).unwrap_or_default().into_iter();
        let mapped = mappings.filter(|mapping| mapping.shared).map(|mapping| mapping.name.into());
        let sockets = procfs::text(pid, "net/unix").unwrap_or_default();
        let bound = sockets.lines().filter_map(|line| Some(line[line.find(" /")? + 1..].into()));
        match opened.chain(mapped).chain(bound).find(|path| self.home_of(path).is_some()) {
            None => Ok(()),
            Some(path) => Err(Error::new(format!(
                "it keeps {path:?} open from its start, when it has no user's home yet"
            ))
            .help(
                "have the app keep that in /tmp or open it later, or remove `clone` and `spares`",
            )),
        }
    }

    /// Copies what the app has made as it started, and what the home lacks. The app is stopped, so a
    /// directory that has been checked cannot turn into a symbolic link.
    fn copy_missing(&self, from: &Path, to: &Path, depth: usize) -> io::Result<()> {
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            let (from, to, own) = (entry.path(), to.join(entry.file_name()), entry.metadata()?);
            if own.modified()? >= self.since && to.symlink_metadata().is_err() {
                if own.is_dir() {
                    DirBuilder::new().mode(own.mode() | 0o700).create(&to)?;
                } else if own.is_symlink() {
                    symlink(fs::read_link(&from)?, &to)?;
                } else if own.is_file() {
                    fs::copy(&from, &to).inspect_err(|_| _ = fs::remove_file(&to))?;
                }
            }
            let is_directory = to.symlink_metadata().is_ok_and(|found| found.is_dir());
            if own.is_dir() && is_directory && depth < MAX_DEPTH {
                let _ = self.copy_missing(&from, &to, depth + 1);
            }
        }
        Ok(())
    }
}

fn app_pids(file_server: Option<i32>) -> io::Result<Vec<i32>> {
    let mut pids = procfs::numeric_entries("/proc")?;
    pids.retain(|pid| *pid != 1 && Some(*pid) != file_server);
    Ok(pids)
}
