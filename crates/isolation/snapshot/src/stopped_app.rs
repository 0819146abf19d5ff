//! Stops a running app for a moment, and changes what a process can only change about itself.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use privsep::procfs::{self, Fields};
use privsep::seccomp::Program;

use crate::freeze::trace::{Tracee, find_syscall};
use crate::ptrace;

/// The size of the memory that a process gets for the arguments of the calls that it is made to run.
const ROOM: u64 = 16 << 10;

/// All threads of the app, by process and then by id. They run again when this is dropped.
pub struct StoppedApp(BTreeMap<i32, BTreeMap<i32, Tracee>>);

/// One stopped process.
pub struct StoppedProcess<'a> {
    pub pid: i32,
    /// The thread that makes the calls.
    thread: (i32, &'a Tracee),
    syscall_address: u64,
    room: u64,
}

impl StoppedApp {
    /// Stops the processes that `pids` lists, until it lists no other.
    pub fn stop(pids: impl Fn() -> io::Result<Vec<i32>>) -> io::Result<StoppedApp> {
        let mut stopped = BTreeMap::<i32, BTreeMap<i32, Tracee>>::new();
        let mut has_found = true;
        while std::mem::take(&mut has_found) {
            for pid in pids()? {
                for id in procfs::numeric_entries(&format!("/proc/{pid}/task")).unwrap_or_default()
                {
                    if stopped.get(&pid).is_some_and(|threads| threads.contains_key(&id)) {
                        continue;
                    }
                    match Tracee::stop(id) {
                        Ok(tracee) => _ = stopped.entry(pid).or_default().insert(id, tracee),
                        // A thread that has exited has no working directory.
                        Err(_) if procfs::link(id, "cwd").is_err() => continue,
                        Err(error) => return Err(error),
                    }
                    has_found = true;
                }
            }
        }
        Ok(StoppedApp(stopped))
    }

    pub fn processes(&self) -> impl Iterator<Item = io::Result<StoppedProcess<'_>>> {
        self.0.iter().filter_map(|(pid, threads)| {
            let (id, tracee) = threads.first_key_value()?;
            Some(StoppedProcess::new(*pid, (*id, tracee)))
        })
    }
}

impl<'a> StoppedProcess<'a> {
    fn new(pid: i32, thread: (i32, &'a Tracee)) -> io::Result<StoppedProcess<'a>> {
        let vdso = procfs::mappings(thread.0)?.into_iter().find(|found| found.name == "[vdso]");
        let memory = File::open(format!("/proc/{}/mem", thread.0))?;
        let syscall_address = find_syscall(&memory, vdso.as_ref().map(|vdso| &vdso.range))?;
        let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let kind = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let arguments = [0, ROOM, access, kind, u64::MAX, 0];
        let room = thread.1.call(syscall_address, libc::SYS_mmap, &arguments)?;
        Ok(StoppedProcess { pid, thread, syscall_address, room })
    }

    pub fn change_directory(&self, path: &Path) -> io::Result<()> {
        let text = [path.as_os_str().as_bytes(), &[0; 8]].concat();
        self.store(text.as_chunks().0.iter().copied().map(u64::from_ne_bytes))?;
        self.call(libc::SYS_chdir, &[self.room])
    }

    /// Installs a seccomp filter in all threads.
    pub fn add_filter(&self, filter: &Program) -> io::Result<()> {
        let count = || Fields::read(self.thread.0, "status")?.number("Seccomp_filters", 10);
        let (before, instructions) = (count()?, filter.to_words());
        self.store([instructions.len() as u64, self.room + 16].into_iter().chain(instructions))?;
        let mode = libc::SECCOMP_SET_MODE_FILTER.into();
        self.call(libc::SYS_seccomp, &[mode, libc::SECCOMP_FILTER_FLAG_TSYNC, self.room])?;
        // A filter of the app's own could have faked the result.
        (count()? == before + 1).then_some(()).ok_or(io::ErrorKind::PermissionDenied.into())
    }

    /// Ignores a signal, unless the process handles it.
    pub fn ignore_unless_handled(&self, signal: i32) -> io::Result<()> {
        if Fields::read(self.thread.0, "status")?.number("SigCgt", 16)? >> (signal - 1) & 1 == 1 {
            return Ok(());
        }
        self.store([libc::SIG_IGN as u64, 0, 0, 0])?;
        self.call(libc::SYS_rt_sigaction, &[signal as u64, self.room, 0, 8])
    }

    fn store(&self, words: impl IntoIterator<Item = u64>) -> io::Result<()> {
        let mut places = (self.room..self.room + ROOM).step_by(8).zip(words);
        places.try_for_each(|(address, word)| ptrace::write_word(self.thread.0, address, word))
    }

    fn call(&self, number: i64, arguments: &[u64]) -> io::Result<()> {
        self.thread.1.call(self.syscall_address, number, arguments).map(drop)
    }
}

impl Drop for StoppedProcess<'_> {
    fn drop(&mut self) {
        let _ = self.call(libc::SYS_munmap, &[self.room, ROOM]);
    }
}
