//! Asks for more heap than it has.

#![no_std]
#![no_main]

guests::attempt!(core::hint::black_box(ppce_guest::vec![1u8; 64 << 20]));
