//! Opens and checks the files and tap devices that back a guest's devices.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};

use privsep::syscall::check;
use privsep::{Context, Error};
use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketType};

use crate::DeviceKind;
use crate::manifest::DeviceProperties;

/// The file or socket that backs one of a guest's devices.
pub struct Attachment {
    pub(crate) fd: OwnedFd,
    pub(crate) properties: DeviceProperties,
}

impl Attachment {
    pub fn block(mut file: File, block_size: u16) -> Result<Attachment, Error> {
        let capacity = file.seek(SeekFrom::End(0)).context("measure it")?;
        Attachment::check_block(capacity, block_size)?;
        Ok(Attachment {
            fd: file.into(),
            properties: DeviceProperties::Block { capacity, block_size },
        })
    }

    pub fn check_block(capacity: u64, block_size: u16) -> Result<(), Error> {
        if block_size < 512 || !block_size.is_power_of_two() {
            Err(Error::new(format!(
                "the block size {block_size} is not a power of two from 512 up"
            )))
        } else if capacity == 0 || !capacity.is_multiple_of(block_size.into()) {
            Err(Error::new(format!(
                "its size, {capacity} bytes, is not one or more whole blocks of {block_size}"
            ))
            .help(format!("pad it: truncate -s %{block_size} FILE")))
        } else {
            Ok(())
        }
    }

    /// Attaches to an existing tap device. `index` makes the MAC address differ from those of the
    /// guest's other devices.
    pub fn tap(name: &str, index: u8) -> Result<Attachment, Error> {
        // SAFETY: all-zero is a valid `ifreq`.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        if name.len() >= request.ifr_name.len() {
            return Err(Error::new("a tap's name has at most 15 bytes"));
        }
        for (to, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
            *to = byte.cast_signed();
        }
        let ioctl_ifreq = |fd: &OwnedFd, code, request: &mut libc::ifreq| {
            // SAFETY: both ioctls that are passed here read and write one `ifreq`.
            check(unsafe { libc::ioctl(fd.as_raw_fd(), code, &raw mut *request) }).map(drop)
        };
        let socket =
            rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).context("find it")?;
        ioctl_ifreq(&socket, libc::SIOCGIFMTU, &mut request).context("find it").map_err(
            |error| {
                error.help(format!("make it first: sudo ip tuntap add {name} mode tap user $USER"))
            },
        )?;
        // SAFETY: the kernel has just filled in this member.
        let mtu = u16::try_from(unsafe { request.ifr_ifru.ifru_mtu }).unwrap_or(u16::MAX);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as i16;
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let fd =
            rustix::fs::open("/dev/net/tun", flags, Mode::empty()).context("open /dev/net/tun")?;
        ioctl_ifreq(&fd, libc::TUNSETIFF, &mut request).context("attach to it")?;
        // The MAC address is locally administered. It includes the pid, so that it differs from
        // those of other guests on the same bridge.
        let [a, b, c, d] = std::process::id().to_be_bytes();
        Ok(Attachment {
            fd,
            properties: DeviceProperties::Net { mac: [2, index, a, b, c, d], mtu },
        })
    }

    /// Returns a second descriptor for the file or socket.
    pub fn duplicate(&self) -> std::io::Result<OwnedFd> {
        self.fd.try_clone()
    }

    pub(crate) fn kind(&self) -> DeviceKind {
        match self.properties {
            DeviceProperties::Block { .. } => DeviceKind::Block,
            DeviceProperties::Net { .. } => DeviceKind::Net,
        }
    }
}
