//! The app that is to be frozen, and how to list its processes and threads.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use privsep::procfs::{self, Fields};
use privsep::{Context, Error};

/// How long to wait for the app to go idle. A busy app can be frozen too, but each copy then
/// repeats its work.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// The app, as the sandbox's init process knows it.
pub struct FreezeTarget {
    pub pid: i32,
    pub address: SocketAddr,
    /// Where the file server is mounted, if the app has one.
    pub data_dir: Option<&'static str>,
    /// The directories that the app can write to. Each copy gets its own copy of their contents.
    pub scratch_dirs: &'static [&'static str],
    /// The pid of the file server, which belongs to ppce and is left out of the snapshot.
    pub file_server: Option<i32>,
    /// Whether the app's processes must have hooks that reseed their random number generators.
    pub needs_hooks: bool,
    /// Whether copies are to be rewound.
    pub is_rewindable: bool,
    /// The addresses of the PostgreSQL endpoint. Each copy gets a connection of its own for each to those.
    pub databases: Vec<SocketAddr>,
}

impl FreezeTarget {
    pub(super) fn pids(&self) -> Result<Vec<i32>, Error> {
        let mut pids = procfs::numeric_entries("/proc").context("list its processes")?;
        pids.retain(|pid| *pid != 1 && Some(*pid) != self.file_server);
        Ok(pids)
    }

    pub(super) fn threads(&self) -> Result<Vec<i32>, Error> {
        let of = |pid| procfs::numeric_entries(&format!("/proc/{pid}/task")).unwrap_or_default();
        Ok(self.pids()?.into_iter().flat_map(of).collect())
    }

    pub(super) fn wait_until_idle(&self) {
        let sleeps = |thread: i32| {
            Fields::read(thread, "status")
                .is_ok_and(|status| status.all("State").any(|state| state.starts_with('S')))
        };
        let deadline = Instant::now() + IDLE_TIMEOUT;
        let mut quiet = 0;
        while quiet < 3 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
            let idle = self.threads().is_ok_and(|threads| threads.into_iter().all(sleeps));
            quiet = if idle { quiet + 1 } else { 0 };
        }
    }

    pub(super) fn order_parents_first(&self) -> Result<Vec<i32>, Error> {
        let parent =
            |pid: i32| Ok((pid, procfs::stat(pid).context("find a process's parent")?[4] as i32));
        let all = self.pids()?.into_iter().map(parent).collect::<Result<_, Error>>()?;
        let (order, others) = procfs::order_parents_first(self.pid, all);
        match others.first() {
            Some(pid) => {
                Err(Error::new(format!("{} has left its parent", procfs::describe_process(*pid)))
                    .help("keep each of the app's processes in the foreground"))
            }
            None => Ok(order),
        }
    }

    /// Fails if `path` is under /data. Inspecting such a file would block on the file server, and a
    /// template has no data anyway.
    pub(super) fn refuse_data(&self, path: &std::ffi::OsStr) -> Result<(), Error> {
        if self.data_dir.is_some_and(|dir| std::path::Path::new(path).starts_with(dir)) {
            return Err(Error::new(format!("it is using {path:?}"))
                .help("leave /data alone until a request comes"));
        }
        Ok(())
    }
}
