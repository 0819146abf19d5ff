//! The file server's blocking client for requests to the monitor.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use privsep::channel;
use rustix::io::Errno;

use crate::protocol::{Attributes, Replaces, Reply, Request, Response, Stat};

pub(crate) struct MonitorClient {
    channel: OwnedFd,
    buffer: Vec<u8>,
    /// Whether the channel has failed. The file server then exits, and its successor gets a new
    /// channel.
    pub lost: bool,
}

impl MonitorClient {
    pub fn new(channel: OwnedFd) -> MonitorClient {
        MonitorClient { channel, buffer: vec![0; channel::MAX_MESSAGE], lost: false }
    }

    pub fn request(&mut self, request: &Request) -> Result<Reply, Errno> {
        self.exchange(request, None).map(|(reply, _)| reply)
    }

    /// Stores a copy of `file` as a record.
    pub fn save(
        &mut self,
        path: &str,
        replaces: Replaces,
        attributes: Attributes,
        file: &File,
    ) -> Result<Option<Stat>, Errno> {
        match self
            .exchange(&Request::Save { path: path.to_owned(), replaces, attributes }, Some(file))?
        {
            (Reply::Found(stat), _) => Ok(Some(stat)),
            _ => Err(Errno::IO),
        }
    }

    /// Sends a request and waits for its reply. Either message may carry a file.
    pub fn exchange(
        &mut self,
        request: &Request,
        file: Option<&File>,
    ) -> Result<(Reply, Option<File>), Errno> {
        let sent = channel::send(&self.channel, request, file.map(AsFd::as_fd).as_slice());
        let received =
            sent.and_then(|()| channel::receive::<Response>(&self.channel, &mut self.buffer));
        let Ok(Some((response, mut files))) = received else {
            self.lost = true;
            return Err(Errno::IO);
        };
        Ok((response.map_err(Errno::from_raw_os_error)?, files.pop().map(File::from)))
    }
}
