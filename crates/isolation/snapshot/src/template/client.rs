//! The server's side of a template.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Child;

use privsep::channel::{self, Channel};
use privsep::{Context, Error, Ids, launcher};
use rustix::net::{Shutdown, SocketType};

use crate::format::SnapshotInfo;

/// A snapshot on its way from the original app's sandbox to a template.
pub struct SnapshotHandle {
    pub info: SnapshotInfo,
    pub files_socket: OwnedFd,
}

/// The server's handle to a template. Dropping it kills the template, but not its copies.
pub struct Template {
    pub info: SnapshotInfo,
    /// How many bytes of the app's memory the template holds.
    pub bytes: u64,
    channel: Channel,
    /// A one-way socket on which the init processes of sandboxes ask the template for a copy.
    restore_socket: OwnedFd,
    process: Option<Child>,
}

impl Template {
    /// Starts a template and loads the snapshot into it. This program must call
    /// [`template_main`](super::template_main) when it is executed with `argument` as its only
    /// argument.
    pub async fn load(
        argument: &str,
        ids: &Ids,
        handle: SnapshotHandle,
    ) -> Result<Template, Error> {
        let start = || {
            let (ours, theirs) = channel::pair(SocketType::SEQPACKET)?;
            let (restore_socket, inbox) = channel::pair(SocketType::SEQPACKET)?;
            rustix::net::shutdown(&inbox, Shutdown::Write)?;
            let channel = Channel::new(ours)?;
            let fds = [handle.files_socket.as_fd(), inbox.as_fd()];
            channel.try_send(&(ids, handle.info.is_rewindable), &fds)?;
            let process = Some(launcher::execute(argument, theirs)?);
            std::io::Result::Ok(Template {
                info: handle.info,
                bytes: 0,
                channel,
                restore_socket,
                process,
            })
        };
        let mut template = start().context("start its template")?;
        let response = template
            .channel
            .receive::<Result<u64, Error>>()
            .await
            .context("hear from its template")?;
        template.bytes = response.ok_or_else(|| Error::new("its template died as it started"))?.0?;
        Ok(template)
    }

    /// Makes later copies fault in a working set ahead of time. The descriptor comes from
    /// [`measure_working_set`](crate::measure_working_set).
    pub async fn set_working_set(&self, working_set: OwnedFd) -> Result<(), Error> {
        self.channel.send(&true, &[working_set.as_fd()]).await.context("reach its template")
    }

    pub async fn died(&self) {
        // The template sends nothing after its first response, so this returns only when it has
        // died.
        let _ = self.channel.receive::<bool>().await;
    }

    pub fn restore_socket(&self) -> BorrowedFd<'_> {
        self.restore_socket.as_fd()
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            // The process is reaped in another thread, because freeing a large heap takes a while.
            let _ = std::thread::Builder::new().spawn(move || process.wait());
        }
    }
}
