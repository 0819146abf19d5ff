//! The rate limit that keeps one user from taking a machine that others are using. A user who is alone
//! may have all of it.

use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use config::{App, Program};
use parking_lot::Mutex;
use policy::{InstanceKey, UserId};
use tasks::{Limited, Rate, RateLimiter};
use tokio::time::Instant;

/// For this long after a user's request, the limit applies to the other users.
const CONTENTION_WINDOW: Duration = Duration::from_secs(10);
/// How precisely the time of the last request is kept.
const TIME_PRECISION: Duration = Duration::from_millis(100);
/// A sender may use this much of the rate at once.
const BURST: Duration = Duration::from_secs(1);
/// A request that would wait for longer is refused.
const MAX_DELAY: Duration = Duration::from_secs(10);

pub(crate) struct FairRate {
    /// The two times below are in milliseconds since this instant.
    epoch: Instant,
    last_sender: AtomicU64,
    last_request: AtomicU64,
    contended_until: AtomicU64,
    limiter: Mutex<RateLimiter<u64>>,
}

/// The sender has more requests waiting than the rate allows.
#[derive(Debug, PartialEq)]
pub(crate) struct TooMany;

/// The key under which a user is limited, or all visitors from one address or IPv6 network.
pub(crate) fn sender(user: Option<UserId>, from: IpAddr) -> u64 {
    user.map_or_else(|| scheduler::stable_hash(identity::network(from)), |id| id.0.cast_unsigned())
}

/// The number of requests that one counts as. A new instance takes about that much more of the machine.
pub(crate) fn cost(app: &App, key: &InstanceKey, has_rewound: impl FnOnce() -> bool) -> u32 {
    if !matches!(key, InstanceKey::Fresh(_)) {
        return 1;
    }
    let is_unikernel = matches!(app.workload.program, Program::Unikernel(_));
    match (is_unikernel, app.workload.rewinds && has_rewound()) {
        (true, true) => 3,
        (true, false) | (false, true) => 10,
        (false, false) => 50,
    }
}

impl FairRate {
    pub fn new() -> FairRate {
        FairRate {
            epoch: Instant::now(),
            last_sender: AtomicU64::new(0),
            last_request: AtomicU64::new(0),
            contended_until: AtomicU64::new(0),
            limiter: Mutex::default(),
        }
    }

    /// Counts a request against `rate`, in requests a second, and returns until when it has to wait.
    pub fn take(
        &self,
        sender: u64,
        cost: u32,
        rate: u32,
        now: Instant,
    ) -> Result<Option<Instant>, TooMany> {
        if !self.is_contended(sender, now) || rate == 0 {
            return Ok(None);
        }
        let cost = Duration::from_secs(cost.into()) / rate;
        // A request waits for the debt of those before it, and not for its own cost.
        let rate = Rate { cost, burst: BURST + cost, max_delay: MAX_DELAY };
        match self.limiter.lock().take(sender, rate, now) {
            Ok(delay) => Ok((!delay.is_zero()).then(|| now + delay)),
            Err(Limited::Wait(_)) => Err(TooMany),
            // A crowd of senders must not lock a newcomer out.
            Err(Limited::TooManyKeys) => Ok(None),
        }
    }

    /// Notes a request, and says whether another sender has made one lately. A lone sender seldom writes
    /// to the memory that the cores share.
    fn is_contended(&self, sender: u64, now: Instant) -> bool {
        let millis = |time: Instant| (time - self.epoch).as_millis() as u64;
        let last_request = self.epoch + Duration::from_millis(self.last_request.load(Relaxed));
        if self.last_sender.load(Relaxed) != sender && self.last_sender.swap(sender, Relaxed) != 0 {
            self.contended_until.fetch_max(millis(last_request + CONTENTION_WINDOW), Relaxed);
        }
        if now >= last_request + TIME_PRECISION {
            self.last_request.store(millis(now), Relaxed);
        }
        millis(now) < self.contended_until.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_user_is_limited_only_while_another_is_served() {
        let limit = FairRate::new();
        let now = Instant::now();
        let flood = |now| Vec::from_iter((0..14).map(|_| limit.take(1, 10, 10, now)));
        assert!(flood(now).iter().all(|result| *result == Ok(None)));
        assert_eq!(limit.take(2, 1, 10, now), Ok(None));
        let delayed = (1..=10).map(|seconds| Ok(Some(now + seconds * SECOND)));
        let expected =
            [Ok(None), Ok(None)].into_iter().chain(delayed).chain([Err(TooMany), Err(TooMany)]);
        assert_eq!(flood(now), Vec::from_iter(expected));
        assert_eq!(limit.take(2, 1, 10, now), Ok(None));
        assert_eq!(limit.take(1, 1, 0, now), Ok(None));
        assert!(flood(now + CONTENTION_WINDOW).iter().all(|result| *result == Ok(None)));
    }

    #[test]
    fn contention_counts_from_the_request_of_the_other_user() {
        let limit = FairRate::new();
        let is_limited = |sender, seconds: u32| {
            let now = limit.epoch + seconds * SECOND;
            [(); 2].map(|()| limit.take(sender, 2, 1, now))[1] != Ok(None)
        };
        assert!(!is_limited(1, 0) && !is_limited(1, 100));
        assert!(is_limited(2, 109) && !is_limited(2, 110));
        assert!(!is_limited(3, 120));
    }

    #[test]
    fn a_crowd_neither_clears_a_debt_nor_locks_a_newcomer_out() {
        let limit = FairRate::new();
        let now = Instant::now();
        (1..=100_010).for_each(|sender| assert_eq!(limit.take(sender, 5, 1, now), Ok(None)));
        let results = [(); 2].map(|()| limit.take(2, 5, 1, now));
        assert_eq!(results, [Ok(Some(now + 4 * SECOND)), Ok(Some(now + 9 * SECOND))]);
        // Once the crowd has paid, there is room for a newcomer's debt.
        let newcomer = u64::MAX;
        let later = now + 6 * SECOND;
        let results = [newcomer, newcomer, 2].map(|sender| limit.take(sender, 5, 1, later));
        assert_eq!(results, [Ok(None), Ok(Some(later + 4 * SECOND)), Ok(Some(now + 14 * SECOND))]);
    }

    #[test]
    fn senders_are_told_apart() {
        let [here, there] = [1, 2].map(|last| IpAddr::from([192, 0, 2, last]));
        assert_ne!(sender(None, here), sender(None, there));
        assert_eq!(sender(Some(UserId(7)), here), sender(Some(UserId(7)), there));
        let visitor = |address: &str| sender(None, address.parse().unwrap());
        assert_eq!(visitor("2001:db8::1"), visitor("2001:db8::2"));
        assert_ne!(visitor("2001:db8::1"), visitor("2001:db8:0:1::1"));
    }
}
