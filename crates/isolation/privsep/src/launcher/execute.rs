//! Starts a fresh execution of ppce's own program.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

/// The running program, even if its file has been replaced since it started.
pub(crate) const EXECUTABLE: &str = "/proc/self/exe";

/// Executes this program with none of the server's environment, one argument, and `channel` as its
/// standard input.
pub fn execute(argument: &str, channel: OwnedFd) -> std::io::Result<std::process::Child> {
    std::process::Command::new(EXECUTABLE)
        .arg0("ppce")
        .arg(argument)
        .env_clear()
        // The kernel writes to the area for restartable sequences, so a tender could not make it read-only.
        .env("GLIBC_TUNABLES", "glibc.pthread.rseq=0")
        .current_dir("/")
        .stdin(channel)
        .stdout(Stdio::null())
        .spawn()
}
