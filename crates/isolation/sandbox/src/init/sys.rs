//! Makes the part of /sys in which runtimes look for their limits. It leads to the app's generated files,
//! and shows nothing of the host.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Component, Path};
use std::sync::LazyLock;

use super::root::staged_path;
use crate::paths::APP_FILES;

/// Whether the host has only cgroup v2. It is read once, in the launcher.
pub(super) static IS_UNIFIED: LazyLock<bool> = LazyLock::new(|| own_cgroup().is_some());

pub(super) fn make(has_image: bool) -> io::Result<()> {
    let sys = staged_path("/sys");
    if has_image {
        // Neither call follows a symlink in the image.
        let _ = fs::remove_dir_all(&sys).or_else(|_| fs::remove_file(&sys));
    }
    let cgroups = sys.join("fs/cgroup");
    let files = Path::new(APP_FILES).join("cgroup");
    [&sys, &sys.join("fs"), &cgroups].into_iter().try_for_each(fs::create_dir)?;
    symlink(Path::new(APP_FILES).join("devices"), sys.join("devices"))?;
    if !*IS_UNIFIED {
        return ["cpu", "memory"].iter().try_for_each(|name| symlink(&files, cgroups.join(name)));
    }
    for name in ["cgroup.controllers", "cpu.max", "memory.high", "memory.max"] {
        symlink(files.join(name), cgroups.join(name))?;
    }
    // Some runtimes look at the top, and others under the path in /proc/self/cgroup.
    let own = own_cgroup().unwrap_or_default();
    let own = Path::new(&own);
    match own.parent() {
        Some(parent) if own.components().all(|part| matches!(part, Component::Normal(_))) => {
            fs::create_dir_all(cgroups.join(parent))?;
            symlink(files, cgroups.join(own))
        }
        _ => Ok(()),
    }
}

fn own_cgroup() -> Option<String> {
    Some(fs::read_to_string("/proc/self/cgroup").ok()?.strip_prefix("0::/")?.trim_end().to_owned())
}
