//! Lists a process's timers from `timer_create`.

use privsep::procfs::{self, Fields};
use privsep::{Context, Error};

use crate::format::PosixTimer;

/// A copy has to make and delete a timer for each lower id.
const MAX_ID: i32 = 10_000;
/// The clock that the C library passes for `CLOCK_THREAD_CPUTIME_ID`.
const OWN_THREAD_CLOCK: i32 = -2;

/// Returns the timers in the order of their ids. Their settings are left at zero, because only the process can read them.
pub(super) fn list(pid: i32) -> Result<Vec<PosixTimer>, Error> {
    let fields = Fields::read(pid, "timers").context("list its timers")?;
    let rows = fields
        .all("ID")
        .zip(fields.all("signal"))
        .zip(fields.all("notify").zip(fields.all("ClockID")));
    let timers: Option<Vec<_>> =
        rows.map(|((id, signal), (notify, clock))| parse(id, signal, notify, clock)).collect();
    let refusal = |what| {
        Error::new(format!("there is a timer from timer_create {what}"))
            .help("make it after the copy")
    };
    let mut timers = timers.ok_or_else(|| refusal("of an unknown kind"))?;
    timers.sort_by_key(|timer| timer.id);
    if timers
        .iter()
        .any(|timer| matches!(timer.clock, OWN_THREAD_CLOCK | libc::CLOCK_THREAD_CPUTIME_ID))
    {
        Err(refusal("that counts a thread's CPU time"))
    } else if timers.last().is_some_and(|timer| timer.id > MAX_ID) {
        Err(refusal("after more than 10,000 others"))
    } else {
        Ok(timers)
    }
}

/// Parses the fields of one timer, such as "0", "26/0000000000000000", "signal/pid.2" and "1".
fn parse(id: &str, signal: &str, notify: &str, clock: &str) -> Option<PosixTimer> {
    let (signal, value) = signal.split_once('/')?;
    let (notify, target) = notify.split_once('.')?;
    Some(PosixTimer {
        id: id.parse().ok()?,
        clock: clock.parse().ok()?,
        value: procfs::number(Some(value), 16).ok()?,
        signal: signal.parse().ok()?,
        notify: match notify {
            "signal/pid" => libc::SIGEV_SIGNAL,
            "signal/tid" => libc::SIGEV_THREAD_ID,
            "none/pid" => libc::SIGEV_NONE,
            _ => return None,
        },
        thread: target.parse().ok()?,
        setting: [0; 4],
    })
}
