//! The server's side of a tender.

use std::os::fd::{AsFd, OwnedFd};

use privsep::{Context, Error, Launcher, Limits, Process, channel};
use rustix::net::SocketType;

use crate::layout::PAGE;
use crate::protocol::BootRequest;
use crate::{Attachment, Image, ImageError, Target, hvt};

/// The longest command line that Solo5 guests accept.
const MAX_COMMAND_LINE: usize = 8191;

/// The server's handle to a tender: a process that waits for an image, or runs one.
pub struct Tender {
    pub process: Process,
    /// Carries the boot request to the tender, and then the guest's console output back.
    pub console: OwnedFd,
}

/// How to boot an image.
pub struct Boot<'a> {
    pub image: &'a Image,
    pub memory: u64,
    pub millicores: Option<u32>,
    /// Whether the guest can be booted again through a [`RewindHandle`](crate::RewindHandle).
    pub is_rewindable: bool,
    pub arguments: &'a [String],
    /// One attachment for each of the image's devices, in the same order.
    pub attachments: Vec<Attachment>,
}

impl Tender {
    /// Starts a tender. It needs a `cgroup` only for a CPU limit, because its other limits follow
    /// from seccomp.
    pub fn spawn(launcher: &Launcher, cgroup: bool) -> Result<Tender, Error> {
        let (console, theirs) = channel::pair(SocketType::STREAM).context("make a console")?;
        Ok(Tender {
            process: launcher.spawn(theirs, privsep::SpawnOptions { cgroup, user: None })?,
            console,
        })
    }

    pub fn boot(&self, boot: Boot<'_>) -> Result<(), Error> {
        Boot::check(boot.image, boot.memory, boot.arguments)?;
        let devices = boot.image.devices();
        if !devices
            .iter()
            .map(|device| device.kind)
            .eq(boot.attachments.iter().map(Attachment::kind))
        {
            return Err(Error::new("the attachments do not match the image's devices"));
        }
        let attached = devices.iter().zip(&boot.attachments);
        let request = BootRequest {
            layout: boot.image.layout.clone(),
            memory: boot.memory / PAGE * PAGE,
            is_rewindable: boot.is_rewindable,
            limits: Limits { millicores: boot.millicores, ..Limits::default() },
            command_line: boot.arguments.join(" "),
            devices: attached
                .map(|(device, attached)| (device.name.clone(), attached.properties))
                .collect(),
        };
        let kvm = (boot.image.target() == Target::Hvt).then(hvt::open_kvm).transpose()?;
        let mut fds = vec![boot.image.memory.as_fd()];
        fds.extend(kvm.as_ref().map(AsFd::as_fd));
        fds.extend(boot.attachments.iter().map(|attachment| attachment.fd.as_fd()));
        match channel::send(&self.console, &request, &fds) {
            // The tender has died, and its exit status will show why.
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            result => result.context("send the image"),
        }
    }
}

impl Boot<'_> {
    /// Fails if no tender could boot the image with this memory and these arguments.
    pub fn check(image: &Image, memory: u64, arguments: &[String]) -> Result<(), Error> {
        image.check_memory(memory).map_err(|error| {
            let excess = matches!(error, ImageError::TooMuchMemory);
            Error::new(error.to_string()).help(if excess { "give it less" } else { "give it more" })
        })?;
        let length = arguments.iter().map(|argument| argument.len() + 1).sum::<usize>();
        if length > MAX_COMMAND_LINE + 1 || arguments.iter().any(|argument| argument.contains('\0'))
        {
            return Err(Error::new(
                "its arguments are over 8,191 bytes long or hold a NUL character",
            )
            .help("put larger input on a block device"));
        }
        Ok(())
    }
}
