//! Fuzzes the hypercall handlers, without a virtual machine.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::FileExt;

use privsep::Limits;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::hypercall::Hypercalls;
use crate::guest::Guest;
use crate::layout::{LOWEST_ADDRESS, Layout, PAGE, Segment};
use crate::memory::{BOOT_INFO, Memory};
use crate::protocol::BootRequest;
use crate::{Link, Target};

const CODE_END: u64 = LOWEST_ADDRESS + PAGE;
const SIZE: u64 = LOWEST_ADDRESS + 4 * PAGE;
const DISK: u64 = 2048;
/// Boundary values. Each fuzzed word is one of these, plus a small signed offset.
const EDGES: [u64; 8] =
    [0, BOOT_INFO.start, BOOT_INFO.end, LOWEST_ADDRESS, CODE_END, SIZE, 1 << 32, 1 << 63];
/// Addresses at which the tender keeps data that a guest may neither read nor write, such as its
/// page tables.
const TENDER_ONLY: [u64; 2] = [BOOT_INFO.end, LOWEST_ADDRESS - 64];

/// Makes one hypercall from each 19 bytes: a port, the address of an argument block, and the
/// block's five words.
pub fn hypercalls(bytes: &[u8]) {
    let file = |size| {
        let file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(size).map(|()| file).unwrap()
    };
    let disk = file(DISK);
    let (peer, net) = Link::socket_pair().unwrap();
    let block = crate::Attachment::block(disk.try_clone().unwrap(), 512).unwrap();
    let start = LOWEST_ADDRESS;
    let end = CODE_END;
    let code = Segment { start, filled: end, end, read: true, write: false, execute: true };
    let layout = Layout { target: Target::Hvt, entry: start, end, segments: vec![code] };

    let guest = Guest {
        request: BootRequest {
            layout,
            memory: SIZE,
            limits: Limits::default(),
            command_line: String::new(),
            devices: Vec::new(),
            is_rewindable: false,
        },
        devices: [net, block].map(|attachment| (attachment.properties, attachment.fd)).into(),
    };
    let loaded = Memory::load(&guest.request, file(CODE_END).into()).unwrap();
    let view = || Memory { ..loaded };
    let secret = RandomState::new().hash_one(0).to_le_bytes();
    for at in TENDER_ONLY {
        view().reserved_area(at..at + 64).copy_from_slice(&secret.repeat(8));
    }
    let is_shown = |bytes: &[u8]| bytes.windows(8).any(|window| window == secret);

    let mut calls = Hypercalls::new(&guest, view(), None);
    let mut seen = vec![0; 64 << 10];
    for [port, words @ ..] in bytes.as_chunks::<19>().0 {
        let word = |&[edge, low, high]: &[u8; 3]| {
            EDGES[usize::from(edge % 8)].wrapping_add_signed(i16::from_le_bytes([low, high]).into())
        };
        let words: Vec<u64> = words.as_chunks().0.iter().map(word).collect();
        let at = u64::from(words[0] as u32);
        for (word, at) in words[1..].iter().zip((at..).step_by(8)) {
            if let Some(destination) = view().writable(at, 8) {
                destination.copy_from_slice(&word.to_le_bytes());
            }
        }
        // With a frame to read and buffer space to send, no hypercall blocks.
        let _ = send(&peer, &[1; 100], SendFlags::DONTWAIT);
        let _ = calls.handle(0x500 + u16::from(port % 10), at);
        while let Ok((length, _)) = recv(&peer, &mut seen[..], RecvFlags::DONTWAIT) {
            assert!(!is_shown(&seen[..length]));
        }
    }
    let length = disk.read_at(&mut seen, 0).unwrap();
    assert!(length as u64 == DISK && !is_shown(&seen[..length]));
    assert!(TENDER_ONLY.iter().all(|at| *view().reserved_area(*at..at + 64) == secret.repeat(8)));
    // SAFETY: this is the mapping that `load` made, and it is not used again.
    unsafe {
        rustix::mm::munmap(
            std::ptr::with_exposed_provenance_mut(loaded.base as usize),
            SIZE as usize,
        )
    }
    .unwrap();
}
