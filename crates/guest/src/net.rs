//! The net device, for smoltcp.

use alloc::vec::Vec;

use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::time::Instant;
use smoltcp::wire::EthernetAddress;

use crate::{heap, solo5};

const ETHERNET_HEADER: usize = 14;

pub(crate) struct Net {
    pub mac: EthernetAddress,
    arrived: &'static mut [u8],
    sender: Sender,
}

pub(crate) struct Sender {
    frame: Vec<u8>,
    /// The link had no room for `frame`, which waits to be sent again.
    stuck: bool,
}

pub(crate) struct Frame<'a>(&'a [u8]);

impl Net {
    pub fn new() -> Net {
        let (_, properties) = solo5::device(solo5::SERVICE);
        let mtu = usize::from(u16::from_le_bytes([properties[6], properties[7]]));
        Net {
            mac: EthernetAddress::from_bytes(&properties[..6]),
            arrived: heap::take_untouched(ETHERNET_HEADER + mtu)
                .expect("there is too little memory"),
            sender: Sender { frame: Vec::new(), stuck: false },
        }
    }

    /// Sends a frame that was left waiting. True if it still is.
    pub fn is_stuck(&mut self) -> bool {
        if self.sender.stuck {
            self.sender.send();
        }
        self.sender.stuck
    }
}

impl Sender {
    fn send(&mut self) {
        self.stuck = !solo5::send(&self.frame);
    }
}

impl phy::Device for Net {
    type RxToken<'a> = Frame<'a>;
    type TxToken<'a> = &'a mut Sender;

    fn receive(&mut self, _: Instant) -> Option<(Frame<'_>, &mut Sender)> {
        if self.is_stuck() {
            return None;
        }
        let len = solo5::receive(self.arrived)?;
        Some((Frame(&self.arrived[..len]), &mut self.sender))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Sender> {
        (!self.is_stuck()).then_some(&mut self.sender)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = phy::Medium::Ethernet;
        capabilities.max_transmission_unit = self.arrived.len();
        capabilities
    }
}

impl phy::RxToken for Frame<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &mut Sender {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.frame.resize(len, 0);
        let result = fill(&mut self.frame);
        self.send();
        result
    }
}
