//! Builds the Landlock ruleset for an app.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, Scope, make_bitflags,
};
use privsep::syscall::check;
use privsep::{Context, Error};
use rustix::fs::{Mode, OFlags};
use std::path::Path;

use super::root::staged_path;
use crate::AppSpec;
use crate::paths::{DATA, HOME};

const LANDLOCK: ABI = ABI::V6;

/// The kernel's Landlock ABI version, or `None` if Landlock is unavailable.
pub fn landlock_version() -> Option<i64> {
    // SAFETY: with this flag the call only reports the version.
    check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1u32) }).ok()
}

/// The Landlock rules, which are a second line of defence behind the mounts. The app may read its
/// root, and write only to its own directories. The rules also keep it from tracing or signalling
/// any process outside the app.
pub(super) struct LandlockRules(RulesetCreated);

impl LandlockRules {
    /// Creates the base rules. Call this after the root is assembled and before it is entered.
    pub fn new(writable: bool) -> Result<LandlockRules, Error> {
        let handled = Ruleset::default().handle_access(AccessFs::from_all(LANDLOCK));
        let created =
            handled.and_then(|ruleset| ruleset.scope(Scope::from_all(LANDLOCK))?.create());
        LandlockRules(created.map_err(landlock_failed)?)
            .allow("/", if writable { full_access() } else { AccessFs::from_read(LANDLOCK) })?
            .allow("/dev", make_bitflags!(AccessFs::{WriteFile | Truncate | IoctlDev}))?
            .allow("/dev/shm", full_access())?
            .allow("/tmp", full_access())?
            .allow(HOME, full_access())
    }

    /// Allows writes to the directories that were mounted for one app. A rule applies to the directory that
    /// was at its path when it was made, so a persistent home needs another.
    pub fn with_own_directories(self, spec: &AppSpec) -> Result<LandlockRules, Error> {
        let kept = spec.plan.kept.iter().map(|kept| &*kept.target).chain([Path::new(HOME)]);
        // No rule can be added once the app runs, so a home that comes later needs one on its parent.
        let parents = spec.plan.home_paths().filter_map(Path::parent);
        let all = spec
            .plan
            .writable_directories()
            .map(|path| &**path)
            .chain(kept.filter(|_| spec.home.is_some()))
            .chain(parents.filter(|_| spec.late_home.is_some()));
        all.into_iter().try_fold(self, |rules, path| rules.allow(path, full_access()))
    }

    pub fn finish(self, with_data: bool) -> Result<OwnedFd, Error> {
        let off = || Error::new("this kernel has Landlock switched off").help("see `ppce doctor`");
        let rules = Option::from(self.0).ok_or_else(off)?;
        if with_data {
            allow_data(&rules).context("let it write to /data")?;
        }
        Ok(rules)
    }

    fn allow(
        self,
        path: impl AsRef<Path>,
        access: BitFlags<AccessFs>,
    ) -> Result<LandlockRules, Error> {
        let rule =
            PathBeneath::new(PathFd::new(staged_path(path)).map_err(landlock_failed)?, access);
        self.0.add_rule(rule).map(LandlockRules).map_err(landlock_failed)
    }
}

/// Allows writes to /data, with a raw system call. The landlock crate would `stat` the directory,
/// and so block on a file server that has not started yet.
fn allow_data(rules: &OwnedFd) -> io::Result<()> {
    const PATH_BENEATH: u32 = 1;
    #[repr(C, packed)]
    struct Beneath(u64, i32);

    let known = AccessFs::from_all(ABI::from(landlock_version().unwrap_or(0) as i32));
    let directory =
        rustix::fs::open(staged_path(DATA), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let rule = Beneath((full_access() & known).bits(), directory.as_raw_fd());
    // SAFETY: the kernel only reads the rule, which has the layout of `landlock_path_beneath_attr`.
    check(unsafe {
        libc::syscall(
            libc::SYS_landlock_add_rule,
            rules.as_raw_fd(),
            PATH_BENEATH,
            &raw const rule,
            0,
        )
    })
    .map(drop)
}

fn full_access() -> BitFlags<AccessFs> {
    AccessFs::from_all(LANDLOCK) & !(AccessFs::MakeChar | AccessFs::MakeBlock)
}

fn landlock_failed(error: impl std::fmt::Display) -> Error {
    Error::new(format!("cannot set up Landlock: {error}"))
}
