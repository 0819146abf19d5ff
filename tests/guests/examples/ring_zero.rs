//! Does in a virtual machine of 16 MiB the deed that its command line names, and exits with the result.

#![no_std]
#![no_main]

use core::arch::asm;
use core::arch::x86_64::__cpuid;

use guests::{BLOCK, NET, hypercall, hypercall_at};

const TEXT: usize = 0x10_0000;
const END: usize = 16 << 20;
const DISK: usize = 1;
const LINK: usize = 2;

/// The page tables of a guest that has mapped its first GiB with every right.
#[repr(align(4096))]
struct Tables([[usize; 512]; 3]);

fn take_over_paging() {
    let tables = &mut ppce_guest::vec![Tables([[0; 512]; 3])].leak()[0].0;
    tables[0][0] = tables[1].as_ptr() as usize | 3;
    tables[1][0] = tables[2].as_ptr() as usize | 3;
    tables[2] = core::array::from_fn(|index| index << 21 | 0x83);
    // SAFETY: none is intended, here or below.
    unsafe { asm!("mov cr3, {}", in(reg) tables.as_ptr()) };
}

fn poke(address: usize) -> usize {
    unsafe { (address as *mut u8).write_volatile(0xcc) };
    0
}

fn deed(name: &str, data: usize) -> usize {
    match name {
        "block_outside" => hypercall_at(2, END),
        "block_straddles_the_end" => hypercall_at(2, END - 8),
        "result_in_text" => hypercall_at(1, TEXT),
        "result_in_boot_info" => hypercall_at(1, 0x1_0000),
        "unknown_call" => hypercall_at(9, data),
        "narrow_call" => unsafe { asm!("out dx, al", in("dx") 0x502u16) },
        "read_port" => unsafe { asm!("in eax, dx", in("dx") 0x501u16, out("eax") _) },
        "halt" => unsafe { asm!("hlt") },
        "own_tables" => take_over_paging(),
        "own_tables_text" | "own_tables_outside" => {
            take_over_paging();
            poke(if name.ends_with("text") { TEXT } else { END });
        }
        _ => return asking(name, data),
    }
    0
}

fn asking(name: &str, data: usize) -> usize {
    match name {
        "print_past_the_end" => hypercall(2, [END - 4, 4096]),
        "print_wraps_round" => hypercall(2, [usize::MAX - 4095, 4096 + TEXT]),
        "print_page_tables" => hypercall(2, [0x2_0000, 64]),
        "send_past_the_end" => hypercall(6, [LINK, END - 4, 64, 0]),
        "receive_into_text" => hypercall(7, [LINK, TEXT, 64, 0]),
        "read_disk_into_text" => hypercall(5, [DISK, 0, TEXT, 512, 0]),
        "read_disk_past_memory" => hypercall(5, [DISK, 0, END - 256, 512, 0]),
        "write_disk_from_outside" => hypercall(4, [DISK, 0, END, 512, 0]),
        "write_boot_info" => poke(0x1_0000),
        "write_page_tables" => poke(0x2_0000),
        "write_past_disk" => hypercall(4, [DISK, 4096, data, 512, 0]),
        "write_across_its_end" => hypercall(4, [DISK, 3584, data, 1024, 0]),
        "offset_wraps_round" => hypercall(4, [DISK, usize::MAX - 511, data, 1024, 0]),
        "part_of_a_block" => hypercall(4, [DISK, 0, data, 100, 0]),
        "disk_as_net" => hypercall(6, [DISK, data, 64, 0]),
        "net_as_disk" => hypercall(4, [LINK, 0, data, 512, 0]),
        "handle_zero" => hypercall(6, [0, data, 64, 0]),
        "handle_too_high" => hypercall(7, [usize::MAX, data, 64, 0]),
        "two_blocks" => hypercall(5, [DISK, 3072, data, 1024, 0]),
        "sleep" => {
            let start = ppce_guest::monotonic();
            hypercall(3, [200_000_000, 0, 0]);
            usize::from(!(190..60_000).contains(&(ppce_guest::monotonic() - start).as_millis()))
        }
        "can_nest" => (__cpuid(1).ecx >> 5 & 1 | __cpuid(0x8000_0001).ecx >> 2 & 1) as usize,
        "sees_kvm" => usize::from(__cpuid(0x4000_0000).ebx.to_le_bytes() == *b"KVMK"),
        _ => panic!("there is no such deed"),
    }
}

ppce_guest::__image!([("disk", BLOCK), ("service", NET)], {
    ppce_guest::log!("trying");
    let mut data = [1u8; 1024];
    deed(ppce_guest::command_line(), data.as_mut_ptr() as usize) as i32
});
