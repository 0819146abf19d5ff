//! Keeps a home within its quota while an instance has it.
//!
//! A home is a plain directory, and Linux has no quota for one that works without root. So this watches
//! the free space of the disk, and measures the home whenever so much has been used that the home could
//! be over its quota. It then limits the size of the files that the app's processes write. They can
//! still delete files, and write the small ones that an app needs in order to start.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use monitor::{Administration, InstanceMonitor};
use parking_lot::Mutex;
use store::Disk;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

/// The largest file while a home is over its quota.
const SMALL_FILE: u64 = 256 << 10;
/// The largest file once the home has grown even so. A notebook server can still start, so that its user
/// can delete files.
const TINY_FILE: u64 = 16 << 10;
/// How much more a home may take under those limits before the app may write nothing.
const MAX_EXCESS: u64 = 128 << 20;
/// The disk is checked often enough for a writer of this many bytes a millisecond.
const FASTEST_WRITER: u64 = 4 << 20;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);
/// Space that others free can hide what the app uses, so a home is also measured this often.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);
/// The same while somebody looks at the figure.
const SHOWN_INTERVAL: Duration = Duration::from_secs(5);
/// After a measurement, the next one waits this many times as long as it took.
const PAUSE_FACTOR: u32 = 4;

/// The size that each home had when it was first found to be over its quota.
#[derive(Default)]
pub(crate) struct FullHomes(Mutex<HashMap<PathBuf, u64>>);

/// What is known of an instance's home, and what follows from it.
pub(crate) struct FileLimit {
    /// The limit on the size of the instance's files, which is `u64::MAX` while there is none.
    limit: AtomicU64,
    home_size: AtomicU64,
    /// Whether somebody has looked at `home_size` since it was measured.
    is_size_wanted: AtomicBool,
}

/// One instance's home.
pub(crate) struct QuotaWatch<'a> {
    pub monitor: &'a Administration,
    pub instance: &'a InstanceMonitor,
    pub file_limit: &'a FileLimit,
    pub full_homes: &'a FullHomes,
    pub home: &'a Path,
    /// The sandbox's first process.
    pub pid: u32,
}

/// What the app may write. A limit has the home's size from the first measurement under that limit.
#[derive(Clone, Copy, PartialEq)]
enum Limit {
    None,
    SmallFiles(Option<u64>),
    TinyFiles(Option<u64>),
}

struct Usage<'a> {
    watch: QuotaWatch<'a>,
    limit: Limit,
    size: Option<u64>,
    /// What anybody has used of the disk since the last measurement began.
    disk_used: u64,
    has_changed: bool,
    measured: Instant,
    paused_until: Instant,
}

impl Default for FileLimit {
    fn default() -> FileLimit {
        FileLimit { limit: u64::MAX.into(), home_size: 0.into(), is_size_wanted: false.into() }
    }
}

impl FileLimit {
    pub fn get(&self) -> Option<u64> {
        Some(self.limit.load(Relaxed)).filter(|limit| *limit != u64::MAX)
    }

    /// The size of the home at its last measurement. Asking for it brings the next one forward.
    pub fn home_size(&self) -> u64 {
        self.is_size_wanted.store(true, Relaxed);
        self.home_size.load(Relaxed)
    }
}

impl QuotaWatch<'_> {
    /// Returns if the home goes on growing although the app may write next to nothing. The instance must
    /// then be ended.
    pub async fn run(self) {
        let QuotaWatch { home, pid, .. } = self;
        let mut usage = Usage {
            watch: self,
            limit: Limit::None,
            size: None,
            disk_used: 0,
            has_changed: true,
            measured: Instant::now(),
            paused_until: Instant::now(),
        };
        let mut last_disk = None;
        let mut measuring: Option<(JoinHandle<Option<u64>>, Limit)> = None;
        loop {
            let path = home.to_owned();
            let Ok(disk) = tasks::blocking(move || Disk::of(&path)).await else {
                sleep(LONGEST_INTERVAL).await;
                continue;
            };
            let before = last_disk.replace(disk).unwrap_or(disk);
            usage.disk_used = usage.disk_used.saturating_add(disk.used_since(before));
            usage.has_changed |= before != disk;
            let quota = usage.watch.quota(disk);
            if let Some((size, limit)) = measuring.take_if(|(size, _)| size.is_finished()) {
                usage.size = size.await.ok().flatten().or(usage.size);
                let known = usage.size.filter(|size| *size != u64::MAX);
                usage.watch.file_limit.home_size.store(known.unwrap_or(0), Relaxed);
                usage.paused_until = Instant::now() + PAUSE_FACTOR * usage.measured.elapsed();
                let may_hide_growth = usage.size == Some(u64::MAX) && disk.free_for_users() == 0;
                if may_hide_growth || limit == usage.limit && !usage.check_growth(quota).await {
                    return;
                }
            }
            let is_over = usage.size.is_some_and(|size| size > quota) || disk.free_for_users() == 0;
            if is_over && usage.limit == Limit::None {
                usage.restrict().await;
            } else if !is_over && usage.limit != Limit::None {
                usage.watch.full_homes.0.lock().remove(home);
                usage.apply(Limit::None).await;
            }
            if measuring.is_none() && usage.is_measurement_due(quota) {
                usage.disk_used = 0;
                usage.watch.file_limit.is_size_wanted.store(false, Relaxed);
                usage.has_changed = false;
                usage.measured = Instant::now();
                let path = home.to_owned();
                measuring =
                    Some((tokio::task::spawn_blocking(move || measure(&path, pid)), usage.limit));
            }
            let headroom = match usage.limit {
                Limit::None => quota
                    .saturating_sub(usage.size.unwrap_or(0))
                    .saturating_sub(usage.disk_used)
                    .min(disk.free_for_users()),
                Limit::SmallFiles(_) | Limit::TinyFiles(_) => slack(quota),
            };
            sleep(
                Duration::from_millis(headroom / FASTEST_WRITER)
                    .clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL),
            )
            .await;
        }
    }

    fn quota(&self, disk: Disk) -> u64 {
        self.monitor.view(|config, _| {
            let configured = config.apps.get(&**self.instance.app()).and_then(|app| app.home_quota);
            configured.unwrap_or_else(|| {
                // One user may have a home in each of these apps.
                let apps_with_homes = config.apps.values().filter(|app| app.keeps_home()).count();
                disk.default_quota().min(disk.size / 2 / apps_with_homes.max(1) as u64)
            })
        })
    }

    /// The size that the home had when it was first found to be over its quota.
    fn size_when_full(&self) -> Option<u64> {
        self.full_homes.0.lock().get(self.home).copied()
    }
}

impl Usage<'_> {
    fn is_measurement_due(&self, quota: u64) -> bool {
        let could_be_over =
            self.size.is_none_or(|size| size.saturating_add(self.disk_used) > quota);
        let is_shown = self.watch.file_limit.is_size_wanted.load(Relaxed)
            && self.measured.elapsed() >= SHOWN_INTERVAL;
        let is_wanted = could_be_over
            || is_shown
            || self.limit != Limit::None
            || self.measured.elapsed() >= RECHECK_INTERVAL;
        self.has_changed && is_wanted && Instant::now() >= self.paused_until
    }

    async fn restrict(&mut self) {
        // A restart of the app must not give the user the slack again.
        self.apply(Limit::SmallFiles(self.watch.size_when_full())).await;
        tracing::warn!(
            "instance {} of app {:?} may write only small files, as its home is over `home_quota` or the disk is full",
            self.watch.instance.id(),
            self.watch.instance.app()
        );
    }

    /// Acts on a measurement that was made under the present limit. Returns false if the instance must end.
    async fn check_growth(&mut self, quota: u64) -> bool {
        let Some(size) = self.size else { return true };
        let QuotaWatch { full_homes, home, .. } = self.watch;
        let has_grown = |since: u64| size > since.saturating_add(slack(quota));
        let size_when_full = self.watch.size_when_full();
        match self.limit {
            Limit::None if size <= quota => _ = full_homes.0.lock().remove(home),
            // The home is nested too deeply to be measured.
            Limit::SmallFiles(_) if size == u64::MAX => self.apply(Limit::TinyFiles(None)).await,
            Limit::SmallFiles(None) => {
                full_homes.0.lock().insert(home.to_owned(), size);
                self.limit = Limit::SmallFiles(Some(size));
            }
            Limit::SmallFiles(Some(since)) if has_grown(since) => {
                self.apply(Limit::TinyFiles(None)).await
            }
            Limit::TinyFiles(_) if size_when_full.is_some_and(|since| !has_grown(since)) => {
                self.apply(Limit::SmallFiles(size_when_full)).await
            }
            Limit::TinyFiles(None) => self.limit = Limit::TinyFiles(Some(size)),
            Limit::TinyFiles(Some(since)) if has_grown(since) => return false,
            Limit::None | Limit::SmallFiles(_) | Limit::TinyFiles(_) => {}
        }
        true
    }

    /// Each restart lets a home grow a little more, until this holds.
    fn is_far_over(&self) -> bool {
        let size_when_full = self.watch.size_when_full();
        self.size.is_some_and(|size| {
            size == u64::MAX
                || size_when_full.is_some_and(|full| size > full.saturating_add(MAX_EXCESS))
        })
    }

    async fn apply(&mut self, limit: Limit) {
        let bytes = match limit {
            Limit::None => None,
            Limit::SmallFiles(_) => Some(SMALL_FILE),
            Limit::TinyFiles(_) if self.is_far_over() => Some(0),
            Limit::TinyFiles(_) => Some(TINY_FILE),
        };
        self.watch.file_limit.limit.store(bytes.unwrap_or(u64::MAX), Relaxed);
        let pid = self.watch.pid;
        tasks::blocking(move || sandbox::limit_file_size(pid, bytes)).await;
        self.limit = limit;
        self.has_changed = true;
    }
}

/// How much a home may grow under one limit before the next applies.
fn slack(quota: u64) -> u64 {
    (quota / 16).clamp(1 << 20, 64 << 20)
}

/// The size of a home, including the deleted files that the instance still has open.
fn measure(home: &Path, pid: u32) -> Option<u64> {
    let deleted = sandbox::deleted_bytes(pid, home.metadata().ok()?.dev());
    store::directory_size(home).ok().map(|size| size.saturating_add(deleted))
}
