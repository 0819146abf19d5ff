//! Mounts a persistent home in a sandbox that is already running.
//!
//! A process of its own does this, and then exits. It takes the home's path from the server alone, so no
//! process in a sandbox ever has a way to the host's files.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use privsep::channel::{self, Channel, MAX_MESSAGE};
use privsep::syscall::check;
use privsep::{Context, Error, launcher};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use rustix::net::SocketType;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::init::{NOSUID_NODEV, add_mount_flags};

/// The argument that makes the ppce binary run [`home_mount_main`].
pub const HOME_MOUNT: &str = "__home";

/// The home on the host, and its paths in the sandbox. It comes with the sandbox's mount namespace.
type MountRequest = (PathBuf, Vec<PathBuf>);

/// Runs in the server.
pub(crate) async fn mount(
    home: &Path,
    targets: Vec<&Path>,
    namespace: OwnedFd,
) -> Result<(), Error> {
    let run = async {
        let (ours, theirs) = channel::pair(SocketType::SEQPACKET)?;
        let channel = Channel::new(ours)?;
        channel.try_send(&(home, targets), &[namespace.as_fd()])?;
        let mut process = launcher::execute(HOME_MOUNT, theirs)?;
        tokio::task::spawn_blocking(move || process.wait());
        channel.receive::<Result<(), Error>>().await
    };
    run.await.context("mount its home")?.ok_or_else(|| Error::new("cannot mount its home"))?.0
}

pub fn home_mount_main() -> Result<(), Error> {
    let channel = rustix::stdio::stdin();
    let mount = || {
        let request = channel::receive::<MountRequest>(channel, &mut vec![0; MAX_MESSAGE])?;
        let ((home, targets), mut fds) = request.ok_or(rustix::io::Errno::PIPE)?;
        mount_in(&fds.pop().ok_or(rustix::io::Errno::MFILE)?, &home, &targets)
    };
    channel::send(channel, &mount().context("mount its home"), &[]).context("report to the server")
}

fn mount_in(namespace: &OwnedFd, home: &Path, targets: &[PathBuf]) -> std::io::Result<()> {
    // SAFETY: this request takes no argument, and returns a new descriptor.
    let owner = unsafe {
        OwnedFd::from_raw_fd(check(libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS))?)
    };
    // In the sandbox's user namespace, this process may take mounts from its own copy of the host's.
    move_into_link_name_space(owner.as_fd(), Some(LinkNameSpaceType::User))?;
    // SAFETY: the flag leaves the descriptor table alone.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let trees = targets.iter().map(|_| open_tree(CWD, home, flags));
    let trees = trees.collect::<Result<Vec<_>, _>>()?;
    // This also changes the root, so no symbolic link at a target can lead to the host.
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
    for (tree, target) in trees.iter().zip(targets) {
        move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        add_mount_flags(target, NOSUID_NODEV)?;
    }
    Ok(())
}
