//! A tender that runs a guest. With `rewind`, it serves one instance after another.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use privsep::Process;
use solo5::RewindHandle;
use tokio::io::unix::AsyncFd;

use crate::output::{Output, OutputSource};

pub(crate) struct RunningTender {
    pub process: Process,
    pub console: Option<OutputSource>,
    /// With `rewind`, the server's end of the link.
    pub link: Option<OwnedFd>,
    /// With `rewind`, the file of each block device, and the guest's copy of it.
    pub blocks: Vec<(PathBuf, File)>,
    pub handle: OnceLock<RewindHandle>,
}

impl RunningTender {
    /// Resets the guest and its devices, and adds the rest of its output to `output`. The guest boots again
    /// when it gets a frame.
    pub async fn rewind(
        self: &Arc<Self>,
        link: &AsyncFd<OwnedFd>,
        output: &Output,
    ) -> io::Result<()> {
        let handle = match self.handle.get() {
            Some(handle) => handle,
            None => {
                let pid = self.process.pid().ok_or(io::ErrorKind::NotFound)?;
                let handle = RewindHandle::open(pid, link.get_ref())?;
                self.handle.get_or_init(|| handle)
            }
        };
        handle.rewind(link).await?;
        output.drain(self.console.as_ref().ok_or(io::ErrorKind::NotFound)?)?;
        if self.blocks.is_empty() {
            return Ok(());
        }
        let tender = self.clone();
        let refill = move || tender.blocks.iter().try_for_each(|(path, copy)| refill(path, copy));
        Box::pin(tasks::blocking(refill)).await
    }
}

/// Copies a block device again. The tender knows its size, which must not have changed.
fn refill(path: &Path, mut copy: &File) -> io::Result<()> {
    let size = copy.metadata()?.len();
    copy.rewind()?;
    let copied = io::copy(&mut io::Read::take(File::open(path)?, size + 1), &mut copy)?;
    if copied == size { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}
