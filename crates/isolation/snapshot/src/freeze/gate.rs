//! The gate: a barrier at which each process's hook waits while the snapshot is taken.
//!
//! On SIGURG, a hook opens the gate, which is a FIFO, and blocks reading from it. In the original
//! app the read returns a byte, and the process goes back to work. In a copy the same descriptor is
//! a socket at end-of-file. The hook then reseeds, writes a byte to report that, and closes the
//! socket. A hook in the original app can reject the snapshot, by writing `R` before it closes the gate.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use privsep::procfs::{self, Fields};
use privsep::{Context, Error};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::{Pid, Signal, kill_process};

use super::target::FreezeTarget;
use crate::hooks::GATE;

/// How long a required hook has to reach the gate. It may first have to scan a large heap.
const HOOK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long any other process has. Some runtimes, such as Go's, catch SIGURG but have no hook.
const OPTIONAL_HOOK_TIMEOUT: Duration = Duration::from_millis(500);

/// How the names of programs with a hook begin.
const RUNTIMES: [&str; 5] = ["python", "node", "ruby", "php", "java"];

pub(super) struct Gate {
    fifo: File,
    /// The FIFO's device and inode.
    pub file: (u64, u64),
}

impl Gate {
    /// Sends SIGURG to each process that catches it, and waits for their hooks to reach the gate.
    /// The signal is safe to send, because its default action is to do nothing.
    pub fn call_hooks(target: &FreezeTarget) -> Result<Gate, Error> {
        let make = || {
            mknodat(CWD, GATE, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
            let fifo = File::options().read(true).write(true).open(GATE)?;
            rustix::io::ioctl_fionbio(&fifo, true)?;
            fifo.metadata().map(|metadata| Gate { fifo, file: (metadata.dev(), metadata.ino()) })
        };
        let gate = make().context(format_args!("make {GATE}"))?;
        let mut awaited: Vec<i32> =
            target.pids()?.into_iter().filter(|pid| catches_sigurg(*pid)).collect();
        for pid in awaited.iter().filter_map(|pid| Pid::from_raw(*pid)) {
            let _ = kill_process(pid, Signal::URG);
        }
        let began = Instant::now();
        while !awaited.is_empty() {
            std::thread::sleep(Duration::from_millis(2));
            let wait = |pid| {
                if needs_hook(pid, target.needs_hooks) {
                    HOOK_TIMEOUT
                } else {
                    OPTIONAL_HOOK_TIMEOUT
                }
            };
            awaited.retain(|pid| {
                catches_sigurg(*pid) && !gate.is_held_by(*pid) && began.elapsed() < wait(*pid)
            });
        }
        let _ = std::fs::remove_file(GATE);
        Ok(gate)
    }

    /// Returns how many of these stopped processes wait at the gate. Fails if a process that needs
    /// a hook is not among them.
    pub fn count(&self, pids: &[i32], all_needed: bool) -> Result<usize, Error> {
        let absent: Vec<i32> = pids.iter().copied().filter(|pid| !self.is_held_by(*pid)).collect();
        match absent.iter().find(|pid| needs_hook(**pid, all_needed)) {
            None => Ok(pids.len() - absent.len()),
            Some(pid) => Err(Error::new(format!(
                "no hook answers in {}, so each copy would draw the same random numbers",
                procfs::describe_process(*pid)
            ))
            .help(
                "ppce has hooks for Python (without -S, -E or -I), Node, R, Ruby, PHP and Java, which need \
                 SIGURG and a main thread that is not stuck; for others, set `accept_repeated_random = true`",
            )),
        }
    }

    /// Lets the hooks of these processes go on, and fails if any rejects the snapshot. The threads must run.
    pub fn open(mut self, pids: &[i32]) -> Result<(), Error> {
        self.fifo.write_all(&vec![1; pids.len()]).context("open the gate")?;
        let deadline = Instant::now() + HOOK_TIMEOUT;
        let is_held = || pids.iter().any(|pid| self.is_held_by(*pid));
        while is_held() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        let is_late = is_held();
        let mut left = Vec::new();
        // The read ends with an error, because the FIFO does not block.
        let _ = self.fifo.read_to_end(&mut left);
        if is_late || left.contains(&b'R') {
            return Err(Error::new("it keeps making pools of random values")
                .help("have the app create its ID generators as it starts"));
        }
        Ok(())
    }

    fn is_held_by(&self, pid: i32) -> bool {
        let numbers = procfs::numeric_entries(&format!("/proc/{pid}/fd")).unwrap_or_default();
        let is_gate =
            |path: std::ffi::OsString| path.as_encoded_bytes().starts_with(GATE.as_bytes());
        numbers
            .iter()
            .any(|number| procfs::link(pid, format_args!("fd/{number}")).is_ok_and(is_gate))
    }
}

fn catches_sigurg(pid: i32) -> bool {
    let caught = Fields::read(pid, "status").and_then(|status| status.number("SigCgt", 16));
    caught.is_ok_and(|set| set >> (libc::SIGURG - 1) & 1 == 1)
}

/// Whether a process must have a hook that reaches the gate.
///
/// A shell that has only started the server is exempt, because it draws no random numbers for the
/// server. A runtime that has loaded its hook must always use it, even if the app's other processes
/// are allowed to have none.
fn needs_hook(pid: i32, all_needed: bool) -> bool {
    let program = PathBuf::from(procfs::link(pid, "exe").unwrap_or_default());
    match program.file_name().and_then(|name| name.to_str()).unwrap_or_default() {
        "sh" | "dash" | "bash" => {
            let children = procfs::text(pid, format_args!("task/{pid}/children"));
            all_needed && children.unwrap_or_default().is_empty()
        }
        name if name == "R" || RUNTIMES.iter().any(|runtime| name.starts_with(runtime)) => {
            all_needed || catches_sigurg(pid)
        }
        _ => all_needed,
    }
}

impl Drop for Gate {
    /// Opens the gate in the original app. It writes enough bytes for every process, including any
    /// that arrives late.
    fn drop(&mut self) {
        let _ = self.fifo.write(&[1; 4096]);
    }
}
