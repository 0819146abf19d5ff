//! The file server's blocking client for requests to the monitor.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use bytes::Bytes;
use privsep::channel;
use rustix::io::Errno;

use crate::contents::Contents;
use crate::protocol::{Attributes, Replaces, Reply, Request, Response, Stat};
use crate::spin::Spinner;

pub(crate) struct MonitorClient {
    channel: OwnedFd,
    buffer: Vec<u8>,
    spinner: Spinner,
    /// Whether the channel has failed. The file server then exits, and its successor gets a new
    /// channel.
    pub lost: bool,
}

impl MonitorClient {
    pub fn new(channel: OwnedFd) -> MonitorClient {
        MonitorClient {
            channel,
            buffer: vec![0; channel::MAX_MESSAGE],
            spinner: Spinner::default(),
            lost: false,
        }
    }

    pub fn request(&mut self, request: &Request) -> Result<Reply, Errno> {
        self.exchange(request, None).map(|(reply, _)| reply)
    }

    /// Stores a copy of `contents` as a record.
    pub fn save(
        &mut self,
        path: &str,
        replaces: Replaces,
        attributes: Attributes,
        contents: &Contents,
    ) -> Result<Option<Stat>, Errno> {
        let (bytes, file) = match contents {
            Contents::Bytes(bytes) => (Some(Bytes::copy_from_slice(bytes)), None),
            Contents::File(file) => (None, Some(file)),
        };
        let request = Request::Save { path: path.to_owned(), bytes, replaces, attributes };
        match self.exchange(&request, file)? {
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
        let receive = || channel::receive::<Response>(&self.channel, &mut self.buffer);
        let received = sent.and_then(|()| self.spinner.receive(&self.channel, receive));
        let Ok(Some((response, mut files))) = received else {
            self.lost = true;
            return Err(Errno::IO);
        };
        Ok((response.map_err(Errno::from_raw_os_error)?, files.pop().map(File::from)))
    }
}
