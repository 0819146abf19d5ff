//! The first process of a sandbox. It builds the sandbox, starts the app, and then stays to reap
//! processes and to make connections inside the network namespace. When it ends, the kernel ends
//! all the others.

mod app;
mod confine;
mod namespace;
mod network;
mod root;
mod supervise;

use std::os::fd::AsFd;

use rustix::thread::{UnshareFlags, unshare_unsafe};

pub use confine::landlock_version;

use crate::channel::{self, MAX_MESSAGE};
use crate::protocol::{Prepare, Report};
use crate::{Child, Context, Error, Exit, Kind, Run, seccomp, serve};
use namespace::Network;
use root::Root;

/// Runs the launcher of sandboxes.
pub fn launcher_main() -> Result<(), Error> {
    rustix::thread::set_no_new_privs(true).context("give up new privileges")?;
    seccomp::x86_64::inherited().compile().install().context("install a seccomp filter")?;
    serve(&Kind { namespaces: true, main })
}

fn main(mut child: Child<'_>) -> i32 {
    let exit = live(&mut child).unwrap_or_else(Exit::Failed);
    let _ = channel::send(&child.channel, &Report::Exited(exit), &[]);
    0
}

fn live(child: &mut Child<'_>) -> Result<Exit, Error> {
    let mut buffer = vec![0; MAX_MESSAGE];

    // All that is the same for every app comes first, so that it can be done ahead of time.
    let network = Network::begin().context("start a process")?;
    // SAFETY: the flags leave the descriptor table alone.
    namespaces(unsafe {
        unshare_unsafe(UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWNS)
    })?;
    rustix::system::sethostname(b"ppce").context("set its host name")?;
    confine::empty_bounding_set()?;
    let filter = seccomp::x86_64::last().compile();
    let prepare: Prepare = next(child, &mut buffer)?;
    child.await_ids()?;
    let mut root = Root::assemble(&prepare, child.ids)?;
    child.join_cgroup()?;
    namespaces(network.enter())?;
    tell(child, &Report::Prepared)?;

    // The host's files are needed up to `enter`, and privileges up to `drop_privileges`.
    let run: Run = next(child, &mut buffer)?;
    confine::limit(child, run.limits)?;
    network::allow_port(run.port).context("allow a low port")?;
    root.furnish(&run)?;
    root.enter()?;
    confine::drop_privileges(child)?;

    // Landlock and the last filter come last, and only to the app: nothing can be mounted after them.
    let (output, app) = app::start(&run, &filter)?;
    channel::send(&child.channel, &Report::Started, &[output.as_fd()]).context("report")?;
    drop(output);
    supervise::run(child, &app, run.port)
}

fn namespaces(made: Result<(), impl Into<std::io::Error>>) -> Result<(), Error> {
    made.context("make its namespaces").map_err(|error| {
        error.help("the host restricts user namespaces or has run out of them; see `ppce doctor`")
    })
}

fn next<T: serde::de::DeserializeOwned>(child: &Child<'_>, buffer: &mut [u8]) -> Result<T, Error> {
    let message = channel::receive(&child.channel, buffer).context("hear from the server")?;
    message.map(|(message, _)| message).ok_or_else(|| Error::new("the server is gone"))
}

fn tell(child: &Child<'_>, report: &Report) -> Result<(), Error> {
    channel::send(&child.channel, report, &[]).context("report")
}
