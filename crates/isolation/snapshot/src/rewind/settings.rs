//! Rewinds a process's signal actions, timers, working directory and umask, and checks that no signal
//! is pending.

use std::os::unix::ffi::OsStrExt;

use libc::*;
use privsep::procfs::Fields;

use super::changes::Changes;
use super::obstacle::Obstacle;
use super::script::{ANY_RESULT, Script};
use crate::format::{Process, SelfReportedState, Thread};
use crate::ptrace;

/// Adds the steps that undo `changes`.
pub(super) fn plan(process: &Process, changes: &Changes, script: &mut Script) {
    let SelfReportedState { handlers, timers, posix_timers, .. } = &process.self_reported;
    for signal in (1..=64).filter(|signal| changes.actions >> (signal - 1) & 1 == 1) {
        let action = script.store(&value_of(handlers, signal));
        script.call(SYS_rt_sigaction, &[signal as u64, action, 0, 8]);
    }
    // A running timer changes by itself.
    let is_running =
        !timers.is_empty() || posix_timers.iter().any(|timer| timer.setting[2..] != [0, 0]);
    if changes.has_set_timer || is_running {
        for which in [ITIMER_REAL, ITIMER_VIRTUAL, ITIMER_PROF] {
            let setting = script.store(&value_of(timers, which));
            script.call(SYS_setitimer, &[which as u64, setting, 0]);
        }
        for timer in posix_timers {
            let setting = script.store(&timer.setting);
            script.call(SYS_timer_settime, &[timer.id as u64, 0, setting, 0]);
        }
    }
    if changes.has_set_directory {
        let path = script.store_text(process.directory.as_bytes());
        script.call(SYS_chdir, &[path]);
    }
    if changes.has_set_umask {
        script.expect(ANY_RESULT, SYS_umask, &[process.umask.into()]);
    }
}

/// Adds the step that resets the alternate signal stack, which the thread itself must run.
pub(super) fn plan_signal_stack(thread: &Thread, script: &mut Script) {
    let [base, flags, size] = thread.signal_stack;
    let stack =
        script.store(&[base, u64::from((flags as i32 & !SS_ONSTACK).cast_unsigned()), size]);
    script.call(SYS_sigaltstack, &[stack, 0]);
}

/// Fails if a signal is pending for a stopped thread or, if that is a main thread, for its process.
///
/// Past the limit on queued signals, one that the app has sent may be pending without being queued.
/// Only /proc shows that, and reading it is slower.
pub(super) fn check_no_signal(id: i32, is_main: bool, was_any_sent: bool) -> Result<(), Obstacle> {
    let is_queued =
        ptrace::has_queued_signal(id, false)? || is_main && ptrace::has_queued_signal(id, true)?;
    Obstacle::Signal.unless(!is_queued)?;
    if was_any_sent {
        let status = Fields::read(id, "status")?;
        Obstacle::Signal
            .unless(status.number("SigPnd", 16)? | status.number("ShdPnd", 16)? == 0)?;
    }
    Ok(())
}

/// The snapshot leaves out the actions and timers that are all zeros.
fn value_of(values: &[(i32, [u64; 4])], key: i32) -> [u64; 4] {
    values.iter().find(|(own, _)| *own == key).map_or([0; 4], |(_, value)| *value)
}
