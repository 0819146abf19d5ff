//! Helper processes, which each do one job for one connection, instance, private key or SQL
//! statement. A helper can open nothing, so it has only the descriptors that it is given.

use std::convert::Infallible;
use std::ffi::CStr;
use std::pin::Pin;
use std::sync::{LazyLock, OnceLock};

use rustix::net::SocketType;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use crate::channel::{self, Channel};
use crate::seccomp::{Program, profiles};
use crate::{
    Child, ChildKind, Context, Error, Launcher, Process, SpawnOptions, confine, run_launcher,
};

/// A helper's memory limit, which is far more than the buffers of all the streams that it may have.
const MAX_MEMORY: u64 = 512 << 20;

/// The helpers' seccomp filter. It is compiled once, in the launcher.
static FILTER: LazyLock<Program> = LazyLock::new(|| profiles::helper().compile());
static HELPER_FN: OnceLock<HelperFn> = OnceLock::new();

/// The function that a helper runs once it is confined.
pub type HelperFn = fn(HelperRole, Channel) -> Pin<Box<dyn Future<Output = ()>>>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum HelperRole {
    /// Serves one client's connection.
    Relay,
    /// Runs one instance's TCP stack and API.
    InstanceHelper,
    /// Holds one certificate's private key.
    Signer,
    /// Parses one SQL statement.
    SqlParser,
}

/// The server's handle to a helper. Dropping `process` kills the helper.
pub struct Helper {
    pub process: Process,
    pub channel: std::os::fd::OwnedFd,
}

impl Helper {
    pub fn spawn(launcher: &Launcher, role: HelperRole) -> Result<Helper, Error> {
        let (channel, theirs) = channel::pair(SocketType::SEQPACKET).context("make a channel")?;
        channel::send(&channel, &role, &[]).context("describe a helper")?;
        Ok(Helper { process: launcher.spawn(theirs, SpawnOptions::default())?, channel })
    }
}

impl HelperRole {
    fn name(self) -> &'static CStr {
        match self {
            HelperRole::Relay => c"ppce-relay",
            HelperRole::InstanceHelper => c"ppce-aide",
            HelperRole::Signer => c"ppce-signer",
            HelperRole::SqlParser => c"ppce-sql",
        }
    }
}

/// Runs the launcher of helpers.
pub fn helper_main(helper_fn: HelperFn) -> Result<(), Error> {
    HELPER_FN.get_or_init(|| helper_fn);
    LazyLock::force(&FILTER);
    let _ = crate::launcher::move_to_huge_pages();
    rustix::thread::disable_transparent_huge_pages(true).context("turn huge pages off")?;
    run_launcher(&ChildKind { namespaces: false, main })
}

fn main(mut child: Child<'_>) -> i32 {
    let Err(_) = confine_and_run(&mut child);
    1
}

fn confine_and_run(child: &mut Child<'_>) -> Result<Infallible, Error> {
    let role: HelperRole = child.receive()?.0;
    rustix::thread::set_name(role.name()).context("name it")?;
    let limit = Some(MAX_MEMORY);
    setrlimit(Resource::Data, Rlimit { current: limit, maximum: limit }).context("set a limit")?;
    // A deeply nested statement needs more than the usual stack.
    if matches!(role, HelperRole::SqlParser) {
        let _ =
            setrlimit(Resource::Stack, Rlimit { current: Some(64 << 20), maximum: Some(64 << 20) });
    }
    child.drop_root()?;
    confine::keep_capabilities(CapabilitySet::empty()).context("drop capabilities")?;
    // SAFETY: an ignored signal runs no code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("start")?;
    let channel = child.channel.try_clone();
    FILTER.install().context("install a seccomp filter")?;
    runtime.block_on(async {
        let channel = channel.and_then(Channel::new).context("watch its channel")?;
        if let Some(helper_fn) = HELPER_FN.get() {
            helper_fn(role, channel).await;
        }
        // SAFETY: this ends the process, which has nothing to clean up.
        unsafe { libc::_exit(0) }
    })
}

#[cfg(test)]
mod tests {
    use libc::*;

    use super::*;

    #[test]
    fn a_helper_can_reach_nothing_that_it_is_not_handed() {
        let filter = &*FILTER;
        let code = i64::from(PROT_EXEC);
        // If the filter allowed one of these calls, the arguments below would make it fail with
        // another error, or do no harm.
        let calls = [
            SYS_open,
            SYS_openat,
            SYS_socket,
            SYS_socketpair,
            SYS_connect,
            SYS_accept4,
            SYS_execve,
            SYS_clone3,
            SYS_ptrace,
            SYS_process_vm_readv,
            SYS_pidfd_open,
            SYS_tgkill,
            SYS_mmap,
            SYS_mprotect,
            SYS_io_uring_setup,
        ];
        // SAFETY: the child makes only system calls, and passes no valid pointer to any of them.
        unsafe {
            let child = fork();
            if child == 0 {
                let is_refused = |call: &i64| {
                    syscall(*call, -1i64, 0i64, code, 0i64, 0i64, 0i64) == -1
                        && *__errno_location() == ENOSYS
                };
                let is_confined =
                    rustix::thread::set_no_new_privs(true).is_ok() && filter.install().is_ok();
                _exit(i32::from(!(is_confined && calls.iter().all(is_refused))));
            }
            let mut status = -1;
            assert_eq!((waitpid(child, &raw mut status, 0), status), (child, 0));
        }
    }
}
