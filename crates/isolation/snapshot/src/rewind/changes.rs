//! Notes what each traced system call changes in a process, or that it cannot be undone.
//!
//! A call is judged by its registers alone. Its arguments in memory could change after they were read.

use std::ops::Range;

use libc::*;
use privsep::procfs::PAGE;

use super::obstacle::Obstacle;
use crate::format::{EndpointPair, OpenFileKind, Process, SharedFiles};

/// A request that changes more ranges of memory than this is cheaper to follow with a new copy.
const MAX_RANGES: usize = 4096;

/// What has changed in one process since the last rewind.
#[derive(Default)]
pub(super) struct Changes {
    /// The ranges that may have been unmapped, replaced, or given other flags.
    pub remapped: Vec<Range<u64>>,
    /// The ranges whose pages may have been discarded.
    pub discarded: Vec<Range<u64>>,
    /// The lowest program break that was asked for.
    pub lowest_break: Option<u64>,
    /// The signals whose actions may have changed, as a signal mask.
    pub actions: u64,
    /// The threads of the snapshot whose alternate signal stacks may have changed.
    pub signal_stacks: Vec<i32>,
    pub has_set_timer: bool,
    pub has_set_directory: bool,
    pub has_set_umask: bool,
    pub has_sent_signal: bool,
    pub has_moved_waiters: bool,
    has_made_unix_socket: bool,
    has_sent_message: bool,
}

/// Whether one process may have passed a descriptor to itself or to another. That would give the descriptor
/// another number, and could keep it open after it is closed.
pub(super) fn may_have_passed_descriptor(all: &[Changes]) -> bool {
    all.iter().any(|it| it.has_made_unix_socket) && all.iter().any(|it| it.has_sent_message)
}

/// A system call that seccomp has stopped.
pub(super) struct Call<'a> {
    pub number: i64,
    pub arguments: [u64; 6],
    pub thread: i32,
    pub process: &'a Process,
    pub files: &'a SharedFiles,
}

impl Call<'_> {
    /// If the argument at `position` is a descriptor of the snapshot, returns what that refers to.
    pub fn old_file(&self, position: usize) -> Option<&OpenFileKind> {
        let descriptors = &self.process.descriptors;
        let number = self.arguments[position] as i32;
        let index = descriptors.binary_search_by_key(&number, |old| old.number).ok()?;
        Some(&self.files.open_files[descriptors[index].open_file].kind)
    }

    fn is_old_socket(&self, position: usize) -> bool {
        match self.old_file(position) {
            Some(OpenFileKind::Socket(_) | OpenFileKind::Gate) => true,
            Some(OpenFileKind::End(pair, _)) => {
                matches!(self.files.pairs[*pair], EndpointPair::Sockets { .. })
            }
            _ => false,
        }
    }

    /// Whether the caller was started by the request, so that its own state ends with it.
    fn is_by_new_thread(&self) -> bool {
        self.process.threads.iter().all(|thread| thread.id != self.thread)
    }
}

impl Changes {
    #[allow(non_upper_case_globals)]
    pub fn note(&mut self, call: &Call<'_>) -> Result<(), Obstacle> {
        let [first, second, third, fourth, fifth, _] = call.arguments;
        let is_new = |position| Obstacle::Descriptor.unless(call.old_file(position).is_none());
        // Under another number, changes to a socket would not be traced.
        let is_no_alias = || Obstacle::Descriptor.unless(!call.is_old_socket(0));
        match call.number {
            SYS_munmap => self.remap(first, second)?,
            // These flags extend the call beyond the range that it names.
            SYS_mmap if fourth as i32 & MAP_HUGETLB == 0 => self.remap(first, second)?,
            SYS_mprotect | SYS_pkey_mprotect if third as i32 & PROT_GROWSDOWN == 0 => {
                self.remap(first, second)?
            }
            SYS_mmap | SYS_mprotect | SYS_pkey_mprotect => return Err(Obstacle::Mapping),
            SYS_mremap => {
                // With an old size of 0, the call maps shared memory a second time.
                self.remap(first, second.max(1))?;
                if fourth as i32 & MREMAP_FIXED != 0 {
                    self.remap(fifth, third)?;
                }
            }
            SYS_madvise if matches!(third as i32, MADV_DONTNEED | MADV_FREE) => {
                add_range(&mut self.discarded, first, second)?
            }
            SYS_madvise => self.remap(first, second)?,
            // The kernel ignores a break below the start of the heap.
            SYS_brk if first < call.process.heap_start() => {}
            SYS_brk => self.lowest_break = Some(self.lowest_break.unwrap_or(first).min(first)),

            SYS_close | SYS_connect | SYS_bind | SYS_listen | SYS_shutdown => is_new(0)?,
            SYS_close_range if third == 0 => {
                let closed = first as u32..=second as u32;
                let mut old = call.process.descriptors.iter();
                Obstacle::Descriptor
                    .unless(!old.any(|old| closed.contains(&old.number.cast_unsigned())))?
            }
            SYS_setsockopt if ends_with_socket(second as i32, third as i32) => is_new(0)?,
            SYS_dup => is_no_alias()?,
            SYS_fcntl if matches!(second as i32, F_DUPFD | F_DUPFD_CLOEXEC) => is_no_alias()?,
            SYS_dup2 | SYS_dup3 => is_no_alias().and(is_new(1))?,
            // A message on a Unix socket can carry descriptors.
            SYS_socket | SYS_socketpair => self.has_made_unix_socket = true,
            SYS_sendmsg | SYS_sendmmsg => match call.old_file(0) {
                Some(OpenFileKind::Socket(socket)) if socket.family != AF_UNIX => {
                    Obstacle::Descriptor.unless(socket.session.is_some())?
                }
                _ => is_new(0).map(|()| self.has_sent_message = true)?,
            },

            SYS_rt_sigaction => self.note_signal(first as i32),
            // A return from a signal handler sets the alternate stack too.
            SYS_sigaltstack | SYS_rt_sigreturn => {
                if !call.is_by_new_thread() && !self.signal_stacks.contains(&call.thread) {
                    self.signal_stacks.push(call.thread);
                }
            }
            SYS_kill
            | SYS_tkill
            | SYS_tgkill
            | SYS_rt_sigqueueinfo
            | SYS_rt_tgsigqueueinfo
            | SYS_pidfd_send_signal => self.has_sent_signal = true,
            SYS_futex => self.has_moved_waiters = true,
            SYS_alarm | SYS_setitimer | SYS_timer_settime => self.has_set_timer = true,
            SYS_chdir | SYS_fchdir => self.has_set_directory = true,
            SYS_umask => self.has_set_umask = true,

            SYS_set_robust_list | SYS_rseq | SYS_set_tid_address if call.is_by_new_thread() => {}
            SYS_prctl if first as i32 == PR_SET_NAME && call.is_by_new_thread() => {}
            SYS_clone | SYS_fork | SYS_vfork | SYS_execve | SYS_execveat => {
                return Err(Obstacle::ChildProcess);
            }
            _ => return Err(Obstacle::SystemCall),
        }
        Ok(())
    }

    /// Notes that the action of a signal may have changed. Its delivery alone can reset that.
    pub fn note_signal(&mut self, signal: i32) {
        if (1..=64).contains(&signal) && ![SIGKILL, SIGSTOP].contains(&signal) {
            self.actions |= 1 << (signal - 1);
        }
    }

    fn remap(&mut self, start: u64, length: u64) -> Result<(), Obstacle> {
        add_range(&mut self.remapped, start, length)
    }
}

/// Whether a socket option has no effect once its socket is closed. An IPv6 flow label does.
fn ends_with_socket(level: i32, name: i32) -> bool {
    matches!(
        (level, name),
        (SOL_SOCKET | IPPROTO_TCP, _)
            | (IPPROTO_IP, IP_TOS | IP_TTL | IP_RECVERR | IP_BIND_ADDRESS_NO_PORT)
            | (IPPROTO_IPV6, IPV6_V6ONLY | IPV6_TCLASS | IPV6_RECVERR)
    )
}

/// Adds the pages that a range touches.
fn add_range(ranges: &mut Vec<Range<u64>>, start: u64, length: u64) -> Result<(), Obstacle> {
    let end = start.saturating_add(length).saturating_add(PAGE - 1);
    let pages = start / PAGE * PAGE..end / PAGE * PAGE;
    if !ranges.iter().rev().take(8).any(|known| *known == pages) {
        ranges.push(pages);
    }
    Obstacle::Mapping.unless(ranges.len() <= MAX_RANGES)
}
