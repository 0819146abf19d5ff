//! Makes a virtual machine whose one processor is about to enter the guest, in 64-bit mode.

use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

use kvm_bindings::{
    CpuId, KVM_CAP_ENFORCE_PV_FEATURE_CPUID, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_debugregs,
    kvm_enable_cap, kvm_msr_entry, kvm_regs, kvm_segment, kvm_sregs, kvm_userspace_memory_region,
    kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Kvm, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VcpuFd, VmFd};
use privsep::{Context, Error};

use super::paging;
use crate::memory::{BOOT_INFO, Memory};

/// Protection, native errors of the FPU, write protection in ring 0, and paging.
const CR0: u64 = 1 | 1 << 5 | WRITE_PROTECT | 1 << 31;
const WRITE_PROTECT: u64 = 1 << 16;
/// 64-bit page tables, and SSE with its exceptions.
const CR4: u64 = 1 << 5 | 1 << 9 | 1 << 10;
/// Long mode enabled and active, and pages that cannot be executed.
const EFER: u64 = 1 << 8 | 1 << 10 | 1 << 11;
/// Only the bit that is always set.
const RFLAGS: u64 = 2;
// Model-specific registers. The base of GS comes between those of FS and of the kernel's GS.
const MSR_EFER: u32 = 0xc000_0080;
const MSR_FS_BASE: u32 = 0xc000_0100;
const MSR_KERNEL_GS_BASE: u32 = MSR_FS_BASE + 2;

/// The state of a processor that has not run yet.
pub(super) struct FirstState {
    registers: kvm_regs,
    special: kvm_sregs,
    extended: Box<kvm_xsave>,
    extended_control: kvm_xcrs,
    debug: kvm_debugregs,
    events: kvm_vcpu_events,
    /// The only one of the guest's model-specific registers that `special` lacks.
    kernel_gs_base: Msrs,
}

impl FirstState {
    /// The requests of [`FirstState::restore`]: `KVM_SET_` with `SREGS`, `REGS`, `XCRS`, `XSAVE`,
    /// `DEBUGREGS`, `VCPU_EVENTS` and `MSRS`.
    pub const REQUESTS: [u32; 7] =
        [0x4138_ae84, 0x4090_ae82, 0x4188_aea7, 0x5000_aea5, 0x4080_aea2, 0x4040_aea0, 0x4008_ae89];

    pub fn of(processor: &VcpuFd) -> Result<FirstState, kvm_ioctls::Error> {
        const PRESENT_PARTS: usize = 512 / 4;
        let mut extended = Box::new(processor.get_xsave()?);
        // Unless the parts for x87 and SSE are marked as present, KVM may leave MXCSR as it is.
        extended.region[PRESENT_PARTS] |= 0b11;
        let zero = kvm_msr_entry { index: MSR_KERNEL_GS_BASE, ..Default::default() };
        Ok(FirstState {
            registers: processor.get_regs()?,
            special: processor.get_sregs()?,
            extended,
            extended_control: processor.get_xcrs()?,
            debug: processor.get_debug_regs()?,
            events: processor.get_vcpu_events()?,
            kernel_gs_base: Msrs::from_entries(&[zero])
                .or(Err(kvm_ioctls::Error::new(libc::ENOMEM)))?,
        })
    }

    /// It does not allocate.
    pub fn restore(&self, processor: &mut VcpuFd) -> Result<(), kvm_ioctls::Error> {
        // A change to CR0 makes KVM drop the address translations that it has cached.
        processor.set_sregs(&kvm_sregs { cr0: CR0 & !WRITE_PROTECT, ..self.special })?;
        processor.set_sregs(&self.special)?;
        // Without an interrupt controller, each run loads CR8 from here.
        processor.get_kvm_run().cr8 = self.special.cr8;
        processor.set_regs(&self.registers)?;
        processor.set_xcrs(&self.extended_control)?;
        // SAFETY: this process has enabled no part whose state would not fit in a `kvm_xsave`.
        unsafe { processor.set_xsave(&self.extended) }?;
        processor.set_debug_regs(&self.debug)?;
        processor.set_vcpu_events(&self.events)?;
        let is_set = processor.set_msrs(&self.kernel_gs_base)? == 1;
        is_set.then_some(()).ok_or(kvm_ioctls::Error::new(libc::EINVAL))
    }
}

/// Creates the virtual machine, and returns its processor and that processor's clock rate in hertz.
///
/// The processor's descriptor keeps the machine alive, so all others are closed. No descriptor is
/// left with which the machine could be changed, or another created.
pub(super) fn make_machine(
    kvm: OwnedFd,
    memory: &mut Memory<'_>,
    is_rewindable: bool,
) -> Result<(VcpuFd, u64), Error> {
    // SAFETY: ownership of the descriptor passes to `Kvm`.
    let kvm = unsafe { Kvm::from_raw_fd(kvm.into_raw_fd()) };
    let machine = kvm.create_vm().context("make a virtual machine")?;
    let region = kvm_userspace_memory_region {
        memory_size: memory.size,
        userspace_addr: memory.base,
        ..Default::default()
    };
    // SAFETY: the range stays mapped, and holds nothing but the guest.
    unsafe { machine.set_user_memory_region(region) }.context("give the machine its memory")?;
    paging::write(memory);
    if is_rewindable {
        limit_model_registers(&machine).context("limit the model-specific registers")?;
    }

    let processor = machine.create_vcpu(0).context("make a processor")?;
    let features =
        kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("ask KVM its features")?;
    let enforce = kvm_enable_cap {
        cap: KVM_CAP_ENFORCE_PV_FEATURE_CPUID,
        args: [1, 0, 0, 0],
        ..Default::default()
    };
    (processor
        .set_cpuid2(&without_unneeded_features(features))
        .and_then(|()| processor.enable_cap(&enforce)))
    .context("set the processor's features")?;
    let registers = kvm_regs {
        rip: memory.layout.entry,
        // The stack looks as if the entry point had been called.
        rsp: memory.size - 8,
        rdi: BOOT_INFO.start,
        rflags: RFLAGS,
        ..Default::default()
    };
    (processor.set_sregs(&long_mode()).and_then(|()| processor.set_regs(&registers)))
        .context("set the processor's registers")?;
    let kilohertz = processor.get_tsc_khz().context("ask the processor's clock rate")?;
    if kilohertz == 0 {
        return Err(Error::new("KVM does not know the processor's clock rate"));
    }
    Ok((processor, 1000 * u64::from(kilohertz)))
}

/// Has each use of a model-specific register fault, unless [`FirstState`] covers that register.
fn limit_model_registers(machine: &VmFd) -> Result<(), kvm_ioctls::Error> {
    let flags = MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE;
    // The kernel reads whole words of the bitmap.
    let range = |base, msr_count| MsrFilterRange { flags, base, msr_count, bitmap: &[0xff; 8] };
    machine
        .set_msr_filter(MsrFilterDefaultAction::DENY, &[range(MSR_EFER, 1), range(MSR_FS_BASE, 3)])
}

/// Hides nested virtualisation, protection keys and KVM's paravirtual features. No guest needs them,
/// and each adds to KVM's attack surface.
fn without_unneeded_features(mut features: CpuId) -> CpuId {
    const VMX: u32 = 1 << 5;
    const SVM: u32 = 1 << 2;
    const PROTECTION_KEYS: u32 = 1 << 3;
    features.retain(|entry| !(0x4000_0000..0x5000_0000).contains(&entry.function));
    for entry in features.as_mut_slice() {
        match entry.function {
            1 => entry.ecx &= !VMX,
            7 if entry.index == 0 => entry.ecx &= !PROTECTION_KEYS,
            0x8000_0001 => entry.ecx &= !SVM,
            _ => {}
        }
    }
    features
}

/// Returns the special registers for 64-bit mode. There are no descriptor tables, so a guest that
/// loads a segment or handles a fault must set up its own.
fn long_mode() -> kvm_sregs {
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    // Types 11 and 3 are code and writable data. For the task register, 11 is a busy task.
    let data = kvm_segment { selector: 16, type_: 3, db: 1, ..flat };
    kvm_sregs {
        cs: kvm_segment { selector: 8, type_: 11, l: 1, ..flat },
        ds: data,
        es: data,
        fs: data,
        gs: data,
        ss: data,
        tr: kvm_segment { type_: 11, present: 1, ..Default::default() },
        ldt: kvm_segment { unusable: 1, ..Default::default() },
        cr0: CR0,
        cr3: paging::TABLES.start,
        cr4: CR4,
        efer: EFER,
        ..Default::default()
    }
}
