//! Turns a fork of the template into the app, inside a sandbox that was built as for a cold start.
//!
//! None of the app's code runs until every thread of every process is confined.

mod descriptors;
mod files;
mod process;
mod threads;

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};

use privsep::{Context, Error, confine};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{
    CapabilitySet, LinkNameSpaceType, move_into_link_name_space, set_keep_capabilities,
};

use crate::loaded::LoadedSnapshot;
use crate::sandbox_fds::{SandboxFds, send_status};
use crate::task;
use files::RestoredFds;
pub(crate) use files::set_timer;
use threads::ThreadGroup;

pub(crate) fn become_copy(loaded: &LoadedSnapshot, sandbox_fds: &SandboxFds) -> ! {
    let begin = || {
        confine_self(loaded, sandbox_fds)?;
        let restored_fds = RestoredFds::rebuild(loaded, sandbox_fds)?;
        if let Some(files) = &loaded.for_rewind {
            files
                .hand_over(&sandbox_fds.status, &restored_fds.blobs)
                .context("prepare it for `rewind`")?;
        }
        Ok(restored_fds)
    };
    let restored_fds = begin().unwrap_or_else(|error| fail(&sandbox_fds.status, error));
    let Err(error) = become_process(loaded, &restored_fds, 0);
    fail(&restored_fds.status, error)
}

fn fail(status: &OwnedFd, error: Error) -> ! {
    send_status(status, Err(error));
    // SAFETY: this ends a fork that has nowhere to return to.
    unsafe { libc::_exit(1) }
}

/// Restricts this process to the files that the app can open. It keeps one capability, which it
/// needs to choose the ids of its children and threads.
fn confine_self(loaded: &LoadedSnapshot, sandbox_fds: &SandboxFds) -> Result<(), Error> {
    move_into_link_name_space(sandbox_fds.time.as_fd(), Some(LinkNameSpaceType::Time))
        .context("join its time namespace")?;
    let drop_privileges = || {
        confine::empty_bounding_set()?;
        set_keep_capabilities(true)?;
        loaded.ids.assume()?;
        set_keep_capabilities(false)?;
        confine::keep_capabilities(CapabilitySet::CHECKPOINT_RESTORE)?;
        set_dumpable_behavior(DumpableBehavior::Dumpable)
    };
    drop_privileges().context("give up its privileges")?;
    confine::apply_landlock(&sandbox_fds.landlock).context("apply Landlock")
}

/// Restores the process at `index` in the snapshot, forking its children on the way, and jumps into
/// it.
fn become_process(
    loaded: &LoadedSnapshot,
    restored_fds: &RestoredFds,
    index: usize,
) -> Result<Infallible, Error> {
    let LoadedSnapshot { snapshot, layout, .. } = loaded;
    let frozen = &loaded.snapshot.processes[index];
    layout.unstash(index).context("move its memory")?;
    process::restore_leadership(frozen).context("make its process group")?;
    for (child, other) in
        snapshot.processes.iter().enumerate().filter(|(_, other)| other.parent == frozen.pid)
    {
        layout.withhold_from(child).context("hold memory back")?;
        // SAFETY: this process has no other thread yet.
        if unsafe { task::fork_as(other.pid) }.context("fork")? {
            return become_process(loaded, restored_fds, child);
        }
        layout.stop_withholding_from(child).context("hold memory back")?;
    }
    layout.finish(frozen).context("move its vDSO")?;
    process::prefault(&loaded.touched[index]);
    process::map_shared(frozen, restored_fds).context("map its shared memory")?;
    process::restore_mm_map(frozen).context("take its program's name")?;
    descriptors::install(frozen, restored_fds).context("install its descriptors")?;
    process::restore_settings(frozen).context("take its settings")?;

    let thread_group =
        ThreadGroup::start(frozen, &loaded.xsave[index]).context("start its threads")?;
    process::restore_posix_timers(frozen).context("make its timers")?;
    loaded.filter.install_in_all_threads().context("install a seccomp filter")?;
    let thread_group = thread_group.confine().context("give up its last capability")?;
    send_status(&restored_fds.status, Ok(()));
    descriptors::close_fd(&restored_fds.status).context("close its line")?;
    // The init process shuts the gate's socket down once every process has reported success. With
    // `rewind`, it takes the threads over here instead.
    rustix::io::read(&restored_fds.gate, &mut [0]).context("wait for the others")?;
    descriptors::close_fd(&restored_fds.gate).context("close its gate")?;
    process::restore_death_signal(frozen);
    thread_group.resume()
}
