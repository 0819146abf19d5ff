//! Describes the watches of an inotify instance.

use std::fs::File;
use std::io;

use privsep::procfs::{self, Fields};
use privsep::{Context, Error};

use super::scratch::WritableFiles;
use crate::format::Watch;

/// Returns the watches in the order of their numbers. `info` is the instance's fdinfo.
///
/// The kernel gives only the inode of a watched file. Of the files that can change in a sandbox, `scratch` knows
/// all but those under /data. A change to a host file causes no event, because the sandbox sees it through an overlay.
pub(super) fn watches(
    instance: &File,
    info: &Fields,
    scratch: &WritableFiles,
) -> Result<Vec<Watch>, Error> {
    if rustix::io::ioctl_fionread(instance).context("look at it")? > 0 {
        return Err(Error::new("it is an inotify instance with events that the app has not read"));
    }
    let mounts = procfs::text("self", "mountinfo").context("list its mounts")?;
    let fuse_devices: Vec<&str> = mounts
        .lines()
        .filter(|mount| mount.contains(" - fuse "))
        .filter_map(|mount| mount.split(' ').nth(2))
        .collect();
    let mut watches = Vec::new();
    // A line looks like "inotify wd:1 ino:2a sdev:31 mask:100 ignored_mask:0".
    for line in info.0.lines().filter(|line| line.starts_with("inotify ")) {
        let field =
            |name| procfs::number(line.split(' ').find_map(|word| word.strip_prefix(name)), 16);
        let read =
            || io::Result::Ok([field("wd:")?, field("ino:")?, field("sdev:")?, field("mask:")?]);
        let [number, inode, device, mask] = read().context("read its watches")?;
        // This is the kernel's own form of a device number.
        let (major, minor) = ((device >> 20) as u32, device as u32 & 0xf_ffff);
        if fuse_devices.contains(&&*format!("{major}:{minor}")) {
            return Err(Error::new("it watches a file under /data")
                .help("leave /data alone until a request comes"));
        }
        let path = scratch.paths.get(&(rustix::fs::makedev(major, minor), inode));
        watches.push(Watch {
            number: number as i32,
            mask: mask as u32,
            path: path.map(Into::into),
        });
    }
    watches.sort_by_key(|watch| watch.number);
    Ok(watches)
}
