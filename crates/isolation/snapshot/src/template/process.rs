//! The template process: it loads a snapshot, and then forks a copy for each sandbox that asks.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use privsep::seccomp::profiles;
use privsep::{Context, Error, Ids, channel, launcher};
use rustix::event::{PollFd, PollFlags, poll};

use super::fork;
use crate::format::{Process, Snapshot};
use crate::layout::Layout;
use crate::loaded::LoadedSnapshot;
use crate::rewind::SnapshotFiles;
use crate::sandbox_fds::SandboxFds;
use crate::working_set::{TouchedPages, WorkingSet};
use crate::{memfd, task};

/// Runs a template that talks to the server on standard input, until the server closes that
/// channel.
pub fn template_main() -> Result<(), Error> {
    let server = rustix::stdio::stdin();
    let first = channel::receive::<(Ids, bool)>(server, &mut vec![0; 16 << 10])
        .context("hear from the server")?;
    let Some(((ids, is_rewindable), Ok([files_socket, restore_socket]))) =
        first.map(|(settings, fds)| (settings, <[_; 2]>::try_from(fds)))
    else {
        return Ok(());
    };
    let loaded = LoadedSnapshot::load(ids, is_rewindable, &files_socket);
    drop(files_socket);
    let response = loaded.as_ref().map(|loaded| loaded.layout.bytes).map_err(Clone::clone);
    channel::send(server, &response, &[]).context("report")?;
    loaded.map_or(Ok(()), |mut loaded| loaded.serve(&restore_socket).context("serve copies"))
}

impl LoadedSnapshot {
    fn load(
        ids: Ids,
        is_rewindable: bool,
        files_socket: &OwnedFd,
    ) -> Result<LoadedSnapshot, Error> {
        // The template sets itself up like the launcher of sandboxes, so that a copy inherits the
        // same state as an executed app.
        launcher::prepare_parent(c"ppce-template").context("prepare the template")?;
        profiles::sandbox_allow_list().compile().install().context("install a seccomp filter")?;
        fork::block_signals();
        let open = || {
            let mut files = Vec::new();
            while let Some((count, fds)) = channel::receive::<usize>(files_socket, &mut [0; 16])? {
                if fds.len() != count {
                    return Err(rustix::io::Errno::MFILE.into());
                }
                files.extend(fds);
            }
            let mut files = files.into_iter();
            let mut next = || files.next().ok_or(io::ErrorKind::UnexpectedEof);
            let description = next()?;
            let snapshot = memfd::unpack::<Snapshot>(&description)?;
            let pages = File::from(next()?);
            let contents = File::from(next()?);
            let for_rewind = is_rewindable.then(|| SnapshotFiles::new(description, &pages));
            io::Result::Ok((
                snapshot,
                pages,
                contents,
                for_rewind.transpose()?,
                Vec::from_iter(files),
            ))
        };
        let (snapshot, pages, contents, for_rewind, files) = open().context("open its image")?;
        let layout = Layout::load(&snapshot, &pages, &files)?;
        let xsave = |process: &Process| {
            process.threads.iter().map(|thread| task::aligned(&thread.xsave)).collect()
        };
        Ok(LoadedSnapshot {
            xsave: snapshot.processes.iter().map(xsave).collect(),
            touched: snapshot.processes.iter().map(|_| TouchedPages::default()).collect(),
            filter: profiles::copied_app().compile(),
            snapshot,
            contents,
            layout,
            for_rewind,
            ids,
        })
    }

    fn serve(&mut self, restore_socket: &OwnedFd) -> io::Result<()> {
        let server = rustix::stdio::stdin();
        let mut stacks = fork::Stacks::new();
        loop {
            let mut fds = [server, restore_socket.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
            if !fds[0].revents().is_empty() {
                let Some((_, fds)) = channel::receive::<bool>(server, &mut [0; 16])? else {
                    return Ok(());
                };
                self.set_working_set(
                    &fds.first().map(memfd::unpack).transpose()?.unwrap_or_default(),
                );
                continue;
            }
            let Some(((unified, count), fds)) =
                channel::receive::<(bool, usize)>(restore_socket, &mut [0; 16])?
            else {
                return Ok(());
            };
            // If a descriptor is missing, the status socket is closed with the rest, and only that
            // copy fails.
            if fds.len() == count
                && let Some(sandbox_fds) = SandboxFds::new(unified, fds)
            {
                fork::fork_into(self, &sandbox_fds, &mut stacks);
            }
        }
    }

    fn set_working_set(&mut self, working_set: &WorkingSet) {
        for (process, touched) in self.snapshot.processes.iter().zip(&mut self.touched) {
            if let Some((_, seen)) = working_set.iter().find(|(pid, _)| *pid == process.pid) {
                *touched = seen.within(process);
            }
        }
    }
}
