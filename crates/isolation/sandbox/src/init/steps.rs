//! The ordered steps that build a sandbox. Start reading at [`build_and_run`].

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{LazyLock, OnceLock};

use privsep::launcher::{NAMESPACE_HELP, watch_children};
use privsep::seccomp::{Program, profiles};
use privsep::{Child, ChildKind, Context, Error, Exit, Ids, affinity, confine, run_launcher};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::thread::{CapabilitySet, UnshareFlags, set_keep_capabilities, unshare_unsafe};
use snapshot::RestoreTarget;

use super::app::AppProcess;
use super::files::{DataMount, FileServer};
use super::landlock_rules::LandlockRules;
use super::late_home::LateHome;
use super::report::send_report;
use super::root::{self, Root};
use super::supervise::{self, StartKind, WatchedFds};
use super::{inotify, limits, network, sys, terminal};
use crate::protocol::{AppSpec, Report, StartRequest};
use crate::view::RootSpec;

/// The seccomp filter for the app's process. It is compiled once, in the launcher.
static APP_FILTER: LazyLock<Program> = LazyLock::new(|| profiles::started_app().compile());

static FILE_SERVER: OnceLock<FileServer> = OnceLock::new();

/// Runs the launcher of sandboxes.
pub fn launcher_main(file_server: FileServer) -> Result<(), Error> {
    FILE_SERVER.get_or_init(|| file_server);
    rustix::thread::set_no_new_privs(true).context("give up new privileges")?;
    profiles::sandbox_allow_list().compile().install().context("install a seccomp filter")?;
    LazyLock::force(&APP_FILTER);
    LazyLock::force(&inotify::HOST_LIMITS);
    LazyLock::force(&sys::IS_UNIFIED);
    run_launcher(&ChildKind { namespaces: true, main })
}

fn main(mut child: Child<'_>) -> i32 {
    let exit = build_and_run(&mut child).unwrap_or_else(Exit::Failed);
    let _ = send_report(&child, &Report::Exited(exit), None);
    0
}

/// Builds the sandbox step by step, starts the app, and supervises it until it exits.
fn build_and_run(child: &mut Child<'_>) -> Result<Exit, Error> {
    // Stage 1: prepare. These steps are the same for every app, so they can run ahead of time.
    unshare_namespaces()?;
    let app = AppProcess::spawn(child, &APP_FILTER).context("start the app's process")?;
    rustix::system::sethostname(b"ppce").context("set its host name")?;
    let exits = watch_children().context("watch its processes")?;
    let root_spec: RootSpec = child.receive()?.0;
    child.wait_for_id_maps()?;
    affinity::reset(app.pid);
    let mut root = Root::assemble(&root_spec, child.ids)?;
    sys::make(root_spec.image.is_some()).context("make /sys")?;
    inotify::limit().context("limit inotify")?;
    let mut rules = LandlockRules::new(root.writable)?;
    let output = set_standard_streams(child.ids).context("set up its output")?;
    app.wait_for_cgroup(child)?;
    let limit_files = child.open_limit_files()?;
    let oom_counter = child.cgroup.open_oom_counter();
    // If the start request has already arrived, the network is joined later, so that the app's
    // process can go on creating it in parallel with the next steps.
    let listen_notifier =
        if has_pending_message(child) { None } else { Some(app.join_network(&exits)?) };
    send_report(child, &Report::Prepared, Some(output))?;

    // Stage 2: specialise the sandbox for one app. These steps still need the host's files.
    let (StartRequest { spec, connect_early, copy, terminal }, mut fds) =
        child.receive::<StartRequest>()?;
    if copy.is_none() {
        redirect_streams(std::mem::take(&mut fds), child.ids)?;
    }
    let files = mount_data(&spec, child.ids)?;
    if files.is_some() {
        app.join_app_cgroup()?;
    }
    root.add_app_view(&spec, child.ids)?;
    rules = rules.with_own_directories(&spec)?;
    // The init process and the file server must not count against the app's process limit.
    let ppce_processes = 1 + u32::from(spec.plan.has_data);
    limits::apply(limit_files, app.pid, spec.limits, ppce_processes)?;
    let listen_notifier = match listen_notifier {
        Some(listen_notifier) => listen_notifier,
        None => app.join_network(&exits)?,
    };
    network::allow_port(spec.port).context("allow a low port")?;
    if copy.is_some_and(|info| info.is_rewindable) {
        network::forget_closed_connections().context("turn TIME-WAIT off")?;
    }
    let forwarded_ports = open_forwarded_ports(&spec.forwarded)?;
    let rules = rules.finish(spec.plan.has_data)?;
    let restore_target = copy.map(|info| RestoreTarget::new(info, &child.cgroup)).transpose()?;

    // Stage 3: leave the host's files behind, and execute the app or restore a copy of it.
    root.enter()?;
    let late_home = LateHome::new(&spec)?;
    if let Some(size) = terminal {
        let controller = terminal::open(size, child.ids).context("make its terminal")?;
        send_report(child, &Report::Terminal, Some(controller))?;
    }
    let start = match restore_target {
        None => {
            // The app's process drops its privileges and applies Landlock before it executes the app.
            app.launch(&spec, rules, terminal.is_some())?;
            StartKind::Cold(listen_notifier)
        }
        Some(restore_target) => {
            app.kill_and_reap()?;
            // The kernel drops a passed descriptor if this process is at its limit.
            let template =
                fds.pop().ok_or(rustix::io::Errno::MFILE).context("reach its template")?;
            StartKind::Copy(restore_target.restore(template, rules)?)
        }
    };
    // The app may already be running. That is safe, because it cannot reach this process, and this
    // process reads nothing from the app until it has dropped its privileges.
    drop_privileges(child)?;

    // Stage 4: supervise the app.
    let watched =
        WatchedFds { start, exits: &exits, forwarded_ports, files, oom_counter, late_home };
    supervise::run(child, &app, watched, spec.port, connect_early)
}

/// Creates the IPC, UTS and mount namespaces. The launcher has created the user and pid namespaces,
/// and the app's process creates the network namespace.
fn unshare_namespaces() -> Result<(), Error> {
    let flags = UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWNS;
    // SAFETY: the flags leave the descriptor table alone.
    let unshared = unsafe { unshare_unsafe(flags) };
    unshared.context("make its namespaces").map_err(|error| error.help(NAMESPACE_HELP))
}

/// Replaces the app's standard input, output and error with those that the start request came with.
fn redirect_streams(fds: Vec<OwnedFd>, ids: &Ids) -> Result<(), Error> {
    let redirects = [
        rustix::stdio::dup2_stdin::<&OwnedFd>,
        rustix::stdio::dup2_stdout,
        rustix::stdio::dup2_stderr,
    ];
    for (fd, redirect) in fds.iter().zip(redirects) {
        // The app must own a pipe, or it could not open /dev/stdout.
        if rustix::fs::fstat(fd)
            .is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_fifo())
        {
            std::os::unix::fs::fchown(fd, Some(ids.uid), Some(ids.gid))
                .context("set up its streams")?;
        }
        redirect(fd).context("set up its streams")?;
    }
    Ok(())
}

/// Mounts /data, if the app has it.
fn mount_data(spec: &AppSpec, ids: &Ids) -> Result<Option<DataMount>, Error> {
    match FILE_SERVER.get() {
        Some(file_server) if spec.plan.has_data => DataMount::mount(file_server, ids).map(Some),
        _ => Ok(None),
    }
}

fn open_forwarded_ports(addresses: &[SocketAddr]) -> Result<Vec<(SocketAddr, OwnedFd)>, Error> {
    let listen = |(alias, address): (usize, &SocketAddr)| {
        network::listen_for_server(*address, alias).map(|socket| (*address, socket))
    };
    addresses.iter().enumerate().map(listen).collect::<Result<_, _>>().context("open its ports")
}

/// Sets the streams that the app inherits, and returns the pipe that its output goes to.
fn set_standard_streams(ids: &Ids) -> std::io::Result<OwnedFd> {
    let (output, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    // The app must own the pipe, or it could not open /dev/stdout.
    std::os::unix::fs::fchown(&writer, Some(ids.uid), Some(ids.gid))?;
    rustix::stdio::dup2_stdin(std::fs::File::open(root::staged_path("/dev/null"))?)?;
    rustix::stdio::dup2_stdout(&writer)?;
    rustix::stdio::dup2_stderr(writer)?;
    Ok(output)
}

fn has_pending_message(child: &Child<'_>) -> bool {
    poll(&mut [PollFd::new(&child.channel, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// Drops the init process's privileges. It keeps `CAP_SYS_PTRACE` within the sandbox, which it
/// needs to duplicate the app's listening socket.
fn drop_privileges(child: &Child<'_>) -> Result<(), Error> {
    set_keep_capabilities(true).context("keep a capability")?;
    child.drop_root()?;
    confine::keep_capabilities(CapabilitySet::SYS_PTRACE).context("drop capabilities")
}
