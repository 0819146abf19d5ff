//! Limits, capabilities and Landlock.

use landlock::{
    ABI, Access, AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetStatus, Scope,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_keep_capabilities};

use crate::error::check;
use crate::{Child, Context, Error, HOME, Limits};

const MAX_DESCRIPTORS: u64 = 16_384;
/// Without a memory cgroup, each process may map this many times the limit: runtimes reserve far
/// more than they touch.
const MAPPED_PER_USED: u64 = 8;

/// The version of Landlock that the kernel has on.
pub fn landlock_version() -> Option<i64> {
    // SAFETY: with this flag the call only reports the version.
    check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1u32) }).ok()
}

/// After this no program can gain a capability by being executed.
pub(super) fn empty_bounding_set() -> Result<(), Error> {
    for bit in 0..64 {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel knows.
            Err(rustix::io::Errno::INVAL) if bit > 0 => break,
            result => result.context("drop capabilities")?,
        }
    }
    Ok(())
}

pub(super) fn limit(child: &Child<'_>, limits: Limits) -> Result<(), Error> {
    // This process counts too.
    let processes = limits.processes.map(|count| count + 1);
    child.limit(Limits { processes, ..limits })?;
    let mapped =
        limits.memory.filter(|_| !child.cgroup.has("memory")).map(|it| it * MAPPED_PER_USED);
    // The count of processes is kept per user namespace, so it holds without a cgroup too.
    for (resource, value) in [
        (Resource::Nproc, processes.map(u64::from)),
        (Resource::Data, mapped),
        (Resource::Nofile, Some(MAX_DESCRIPTORS)),
    ] {
        let Some(value) = value else { continue };
        let value = Some(getrlimit(resource).maximum.map_or(value, |most| most.min(value)));
        setrlimit(resource, Rlimit { current: value, maximum: value }).context("set a limit")?;
    }
    Ok(())
}

/// Keeps one capability, within the sandbox: to take the app's listening socket.
pub(super) fn drop_privileges(child: &Child<'_>) -> Result<(), Error> {
    set_keep_capabilities(true).context("keep a capability")?;
    child.drop_root()?;
    keep_only(CapabilitySet::SYS_PTRACE)
}

pub(super) fn keep_only(kept: CapabilitySet) -> Result<(), Error> {
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    set_capabilities(None, sets).context("drop capabilities")
}

/// A second wall behind the mounts: the app may read its root, and write only its own folders.
/// It also keeps the app from tracing or signalling any process outside it.
pub(super) fn landlock() -> Result<RulesetCreated, Error> {
    let build = || -> Result<RulesetCreated, Box<dyn std::error::Error>> {
        let all = AccessFs::from_all(ABI::V6);
        let own = all & !(AccessFs::MakeChar | AccessFs::MakeBlock);
        let devices = AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev;
        let mut rules =
            Ruleset::default().handle_access(all)?.scope(Scope::from_all(ABI::V6))?.create()?;
        for (path, access) in [
            ("/", AccessFs::from_read(ABI::V6)),
            ("/dev", devices),
            ("/dev/shm", own),
            ("/tmp", own),
            (HOME, own),
        ] {
            rules = rules.add_rule(PathBeneath::new(PathFd::new(path)?, access))?;
        }
        Ok(rules)
    };
    build().map_err(|error| Error::new(format!("cannot set up Landlock: {error}")))
}

pub(super) fn restrict(rules: RulesetCreated) -> Result<(), Error> {
    match rules.restrict_self() {
        Ok(status) if status.ruleset != RulesetStatus::NotEnforced => Ok(()),
        Ok(_) => Err(Error::new("this kernel has Landlock switched off").help("see `ppce doctor`")),
        Err(error) => Err(Error::new(format!("cannot apply Landlock: {error}"))),
    }
}
