//! Tests the scheduler with a fake runtime and a paused clock.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use config::{Balance, Balancing};
use errors::Error;
use policy::{App, Evaluator, NoFacts, Per, Policy, User, UserId};
use ppce_scheduler::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use telemetry::InstanceId;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);
const SETTINGS: Settings = Settings {
    spares: 0,
    max_spares: 0,
    idle: Duration::from_secs(60),
    max_age: Duration::from_secs(3600),
    start_timeout: Duration::from_secs(30),
    stop_timeout: Duration::from_secs(10),
    max_instances: 100,
    max_per_user: 100,
    exclusive: false,
    is_max_age_soft: false,
    balancing: ONE,
};
const ONE: Balancing =
    Balancing { rule: Balance::LeastConnections, replicas: 1, max_replicas: 1, replica_load: 2 };

#[derive(Default)]
struct Fake {
    start: Duration,
    ignores_sigterm: bool,
    broken: AtomicBool,
    exhausted: bool,
    computes: Duration,
    launched: AtomicUsize,
    /// How long a rewind takes, if there are any.
    rewind: Option<Duration>,
}

struct FakeMachine {
    /// Stays the same through rewinds.
    number: usize,
    rewind: Option<Duration>,
    start: Duration,
    ignores_sigterm: bool,
    born: Instant,
    computes: Duration,
    warmed: AtomicBool,
    terminated: SetOnce<Instant>,
    exit: SetOnce<Option<FailureKind>>,
}

impl Fake {
    fn machine(&self, number: usize) -> FakeMachine {
        FakeMachine {
            number,
            rewind: self.rewind,
            start: self.start,
            ignores_sigterm: self.ignores_sigterm,
            born: Instant::now(),
            computes: self.computes,
            warmed: AtomicBool::new(false),
            terminated: SetOnce::new(),
            exit: SetOnce::new_with(self.broken.load(SeqCst).then_some(Some(FailureKind::Failed))),
        }
    }
}

impl Runtime for Fake {
    type Machine = FakeMachine;

    type Context = ();

    fn new_context(&self, _: InstanceId, _: std::sync::Weak<ppce_scheduler::Instance<Self>>) {}

    fn report_spare_miss(&self) {}

    async fn launch(&self, (): &(), _: bool) -> Result<FakeMachine, Ending> {
        let number = self.launched.fetch_add(1, SeqCst);
        if self.exhausted {
            return Err(Ending {
                cause: Error::internal(""),
                failure: Some(FailureKind::Exhausted),
            });
        }
        Ok(self.machine(number))
    }

    fn take_over(&self, (): &(), rewound: &FakeMachine) -> Option<FakeMachine> {
        (!rewound.terminated.initialized()).then(|| self.machine(rewound.number))
    }

    fn ended(&self, (): &(), _: Option<&FakeMachine>) {}

    fn report(&self, _: &str) {}

    fn report_end(&self, (): &(), _: &policy::InstanceKey, _: Reason) {}

    fn report_failed_start(&self, _: telemetry::InstanceId, _: &ppce_scheduler::StartFailure) {}
}

impl Machine for FakeMachine {
    async fn run(&self) -> Ending {
        Ending { failure: *self.exit.wait().await, cause: Error::internal("it ended") }
    }

    async fn ready(&self, spare: bool) -> Result<(), Error> {
        sleep(self.start).await;
        self.warmed.store(spare, SeqCst);
        Ok(())
    }

    async fn attach_home(&self) -> Result<(), Ending> {
        Ok(())
    }

    fn may_rewind(&self) -> bool {
        self.rewind.is_some()
    }

    async fn rewind(&self, limit: Duration) {
        if tokio::time::timeout(limit, sleep(self.rewind.unwrap())).await.is_ok() {
            let _ = self.exit.set(None);
            std::future::pending().await
        }
    }

    async fn terminate(&self) {
        self.terminated.set(Instant::now()).unwrap();
        if !self.ignores_sigterm {
            let _ = self.exit.set(None);
        }
    }

    fn kill(&self) {
        let _ = self.exit.set(Some(FailureKind::Failed));
    }

    async fn cpu_time(&self) -> Duration {
        self.born.elapsed().min(self.computes)
    }

    fn health_interval(&self) -> Option<Duration> {
        None
    }

    async fn is_healthy(&self) -> bool {
        true
    }

    fn diagnosis(&self) -> Diagnosis {
        Diagnosis::default()
    }
}

struct Fixture {
    scheduler: Scheduler<Fake>,
    fake: Arc<Fake>,
    pool: Arc<Pool<Fake>>,
}

impl Fixture {
    fn new(fake: Fake, settings: Settings) -> Fixture {
        let scheduler = Scheduler::default();
        let fake = Arc::new(fake);
        let pool = scheduler.serve("app", fake.clone(), settings);
        Fixture { scheduler, fake, pool }
    }

    fn claim(&self, per: Per, user: i64) -> Result<Lease<Fake>, ClaimError> {
        let user = User {
            id: UserId(user),
            name: user.to_string(),
            level: None,
            roles: [].into(),
            disabled: false,
        };
        let evaluator = Evaluator { policy: &Policy::default(), facts: &NoFacts };
        self.pool.claim(
            &evaluator.admit(&App { per, ..App::default() }, Some(&user), None).unwrap(),
            user.id.0.cast_unsigned(),
            |()| {},
        )
    }

    async fn get(&self, per: Per, user: i64) -> Lease<Fake> {
        let lease = self.claim(per, user).unwrap();
        lease.ready().await.unwrap();
        lease
    }

    fn count(&self, state: State) -> usize {
        self.scheduler.instances().iter().filter(|instance| instance.state() == state).count()
    }
}

/// Drops a lease, and returns how many seconds its instance lives on.
async fn time_to_end(lease: Lease<Fake>) -> u64 {
    let instance = Arc::clone(&lease);
    let start = Instant::now();
    drop(lease);
    instance.gone().await;
    start.elapsed().as_secs()
}

/// Makes one request as each of the users in turn, and returns the machines that have served them.
async fn machines_of(fixture: &Fixture, users: &[i64]) -> Vec<usize> {
    let mut machines = Vec::new();
    for user in users {
        machines.push(fixture.get(Per::Request, *user).await.ready().await.unwrap().number);
        sleep(SECOND / 1000).await;
    }
    machines
}

#[tokio::test(start_paused = true)]
async fn a_rewound_machine_serves_only_its_user_and_ends_when_idle() {
    let fixture = Fixture::new(Fake { rewind: Some(SECOND / 100), ..Fake::default() }, SETTINGS);
    assert_eq!(machines_of(&fixture, &[1, 1, 2, 1, 2, 3]).await, [0, 0, 1, 0, 1, 2]);
    sleep(11 * SECOND).await;
    assert!(fixture.scheduler.instances().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_request_does_not_wait_for_a_slow_rewind() {
    let fixture = Fixture::new(Fake { rewind: Some(SECOND / 2), ..Fake::default() }, SETTINGS);
    let start = Instant::now();
    assert_eq!(machines_of(&fixture, &[1, 1]).await, [0, 1]);
    assert!(start.elapsed() < SECOND / 10);
}

#[tokio::test(start_paused = true)]
async fn a_spare_is_taken_only_once_a_rewind_is_slow() {
    let fake = Fake { rewind: Some(SECOND / 40), ..Fake::default() };
    let fixture = Fixture::new(fake, Settings { spares: 1, ..SETTINGS });
    sleep(SECOND).await;
    assert_eq!(machines_of(&fixture, &[1, 1]).await, [0, 0]);
    sleep(SECOND / 50).await;
    assert_eq!(machines_of(&fixture, &[1]).await, [1]);
}

#[tokio::test(start_paused = true)]
async fn first_requests_at_once_share_one_start() {
    let fixture = Fixture::new(Fake { start: SECOND, ..Fake::default() }, SETTINGS);
    let leases: Vec<_> = (0..100).map(|_| fixture.claim(Per::User, 1).unwrap()).collect();
    assert_eq!(leases.iter().map(|lease| lease.id()).collect::<HashSet<_>>().len(), 1);
    assert_ne!(fixture.get(Per::User, 2).await.id(), leases[0].id());
    assert_eq!(fixture.fake.launched.load(SeqCst), 2);
}

#[tokio::test(start_paused = true)]
async fn replicas_follow_load_up_and_down_and_cut_no_request() {
    let balancing = Balancing { max_replicas: 3, ..ONE };
    let fixture =
        Fixture::new(Fake { start: SECOND, ..Fake::default() }, Settings { balancing, ..SETTINGS });
    let mut leases = Vec::new();
    let mut counts = Vec::new();
    for user in 0..8 {
        leases.push(fixture.get(Per::Class, user).await);
        sleep(SECOND + SECOND / 10).await;
        counts.push(fixture.scheduler.instances().len());
    }
    assert_eq!(counts, [1, 1, 2, 2, 3, 3, 3, 3]);
    let first = leases[0].id();
    let last = leases.into_iter().find(|lease| lease.id() != first).unwrap();
    sleep(30 * SECOND).await;
    assert_eq!((fixture.scheduler.instances().len(), last.state()), (2, State::Serving));
    assert_eq!(fixture.get(Per::Class, 0).await.id(), first);
    assert_eq!(time_to_end(last).await, 0);
}

#[tokio::test(start_paused = true)]
async fn requests_that_wait_for_a_start_add_no_replica() {
    let balancing = Balancing { max_replicas: 9, ..ONE };
    let fixture =
        Fixture::new(Fake { start: SECOND, ..Fake::default() }, Settings { balancing, ..SETTINGS });
    let _waiting: Vec<_> = (0..100).map(|user| fixture.claim(Per::Class, user).unwrap()).collect();
    assert_eq!(fixture.scheduler.instances().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_instance_for_one_request_is_never_used_again() {
    let fixture = Fixture::new(Fake::default(), Settings { spares: 2, ..SETTINGS });
    let mut seen = HashSet::new();
    for _ in 0..50 {
        let lease = fixture.get(Per::Request, 1).await;
        assert!(seen.insert(lease.id()));
        assert_eq!(time_to_end(lease).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn idle_time_counts_from_the_end_of_the_last_request() {
    let fixture = Fixture::new(Fake::default(), Settings { spares: 1, ..SETTINGS });
    sleep(SECOND).await;
    let lease = fixture.get(Per::User, 1).await;
    sleep(605 * SECOND).await;
    assert_eq!(lease.state(), State::Serving);
    assert_eq!(time_to_end(lease).await, 60);
}

#[tokio::test(start_paused = true)]
async fn nothing_outlives_max_age() {
    let fixture = Fixture::new(Fake { ignores_sigterm: true, ..Fake::default() }, SETTINGS);
    let start = Instant::now();
    let lease = fixture.get(Per::User, 1).await;
    sleep(3585 * SECOND).await;
    assert_ne!(fixture.get(Per::User, 1).await.id(), lease.id());
    lease.gone().await;
    let terminated = *lease.machine().unwrap().terminated.get().unwrap();
    assert_eq!(((terminated - start).as_secs(), start.elapsed().as_secs()), (3590, 3600));
}

#[tokio::test(start_paused = true)]
async fn a_soft_max_age_waits_for_a_computation() {
    let settings = Settings { exclusive: true, is_max_age_soft: true, ..SETTINGS };
    let fixture = Fixture::new(Fake { computes: 9000 * SECOND, ..Fake::default() }, settings);
    assert!((9055..9070).contains(&time_to_end(fixture.get(Per::User, 1).await).await));
}

#[tokio::test(start_paused = true)]
async fn an_app_that_ignores_sigterm_is_killed_after_stop_timeout() {
    let fixture = Fixture::new(Fake { ignores_sigterm: true, ..Fake::default() }, SETTINGS);
    assert_eq!(time_to_end(fixture.get(Per::Request, 1).await).await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_start_that_takes_too_long_is_given_up() {
    let fixture = Fixture::new(Fake { start: 31 * SECOND, ..Fake::default() }, SETTINGS);
    let lease = fixture.claim(Per::User, 1).unwrap();
    assert_eq!(lease.ready().await.err().unwrap().kind, FailureKind::TimedOut);
    assert_eq!(time_to_end(lease).await, 0);
}

#[tokio::test(start_paused = true)]
async fn waking_starts_one_spare_which_ends_when_it_has_not_been_woken_for_its_idle_time() {
    let settings = Settings { max_instances: 2, ..SETTINGS };
    let fixture = Fixture::new(Fake { start: SECOND, ..Fake::default() }, settings);
    for _ in 0..90 {
        fixture.pool.wake();
        sleep(SECOND).await;
    }
    sleep(58 * SECOND).await;
    assert_eq!((fixture.fake.launched.load(SeqCst), fixture.count(State::Spare)), (1, 1));
    sleep(2 * SECOND).await;
    assert!(fixture.scheduler.instances().is_empty());

    // An instance for one request is of no use to the next client.
    let _first = fixture.get(Per::Request, 1).await;
    fixture.pool.wake();
    assert!(fixture.pool.has_capacity(false) && fixture.count(State::Starting) == 1);
    let _second = fixture.get(Per::Request, 1).await;
    assert!(!fixture.pool.has_capacity(false));
}

#[tokio::test(start_paused = true)]
async fn an_exhausted_host_has_no_capacity_until_it_is_tried_again() {
    let fixture = Fixture::new(Fake { exhausted: true, ..Fake::default() }, SETTINGS);
    for _ in 0..100 {
        fixture.pool.wake();
        sleep(SECOND / 1000).await;
    }
    assert!(!fixture.pool.has_capacity(false) && fixture.fake.launched.load(SeqCst) == 3);
    let other = fixture.scheduler.serve("other", Arc::new(Fake::default()), SETTINGS);
    assert!(!other.has_capacity(false));
    sleep(5 * SECOND).await;
    assert!(fixture.pool.has_capacity(false) && other.has_capacity(false));
}

#[tokio::test(start_paused = true)]
async fn spares_follow_demand_up_to_their_cap_and_back() {
    let settings = Settings { spares: 1, max_spares: 8, ..SETTINGS };
    let fixture = Fixture::new(Fake { start: SECOND / 10, ..Fake::default() }, settings);
    let mut spares = Vec::new();
    for burst in [1, 4, 4, 30] {
        sleep(SECOND).await;
        let leases: Vec<_> = (0..burst).map(|_| fixture.claim(Per::Request, 1).unwrap()).collect();
        drop(leases);
        sleep(SECOND).await;
        spares.push(fixture.count(State::Spare));
    }
    assert_eq!(spares, [1, 4, 4, 8]);
    sleep(60 * SECOND).await;
    assert_eq!(fixture.count(State::Spare), 1);
}

#[tokio::test(start_paused = true)]
async fn spares_are_warmed_refilled_and_trimmed() {
    let fixture = Fixture::new(
        Fake { start: SECOND, ..Fake::default() },
        Settings { spares: 20, ..SETTINGS },
    );
    sleep(600 * SECOND).await;
    assert_eq!(fixture.count(State::Spare), 20);
    let lease = fixture.claim(Per::User, 1).unwrap();
    assert!(lease.state() == State::Serving && lease.machine().unwrap().warmed.load(SeqCst));
    sleep(2 * SECOND).await;
    assert_eq!((fixture.count(State::Spare), fixture.fake.launched.load(SeqCst)), (20, 21));
    fixture.scheduler.serve("app", fixture.fake.clone(), Settings { spares: 3, ..SETTINGS });
    fixture.pool.start_spare().unwrap();
    sleep(2 * SECOND).await;
    assert_eq!((fixture.count(State::Spare), lease.state()), (4, State::Serving));
    sleep(61 * SECOND).await;
    assert_eq!(fixture.count(State::Spare), 3);
}

#[tokio::test(start_paused = true)]
async fn failing_spares_are_retried_ever_more_slowly() {
    let fixture = Fixture::new(
        Fake { broken: true.into(), ..Fake::default() },
        Settings { spares: 2, ..SETTINGS },
    );
    sleep(300 * SECOND).await;
    assert!((10..50).contains(&fixture.fake.launched.load(SeqCst)));
    fixture.fake.broken.store(false, SeqCst);
    sleep(31 * SECOND).await;
    assert_eq!(fixture.count(State::Spare), 2);
}

#[tokio::test(start_paused = true)]
async fn one_users_crashes_delay_no_other_user() {
    let fixture = Fixture::new(Fake::default(), SETTINGS);
    for _ in 0..3 {
        let lease = fixture.get(Per::User, 1).await;
        lease.machine().unwrap().kill();
        lease.gone().await;
    }
    assert!(matches!(fixture.claim(Per::User, 1), Err(ClaimError::BackingOff(_))));
    assert!(fixture.claim(Per::User, 2).is_ok());
    sleep(SECOND).await;
    assert!(fixture.claim(Per::User, 1).is_ok());
}

#[tokio::test(start_paused = true)]
async fn only_consecutive_failed_starts_cause_a_delay() {
    let fixture = Fixture::new(Fake { start: SECOND, ..Fake::default() }, SETTINGS);
    let start = async |is_broken: bool| {
        fixture.fake.broken.store(is_broken, SeqCst);
        let lease = fixture.claim(Per::Request, 1)?;
        assert_eq!(lease.ready().await.is_err(), is_broken);
        Ok(())
    };
    for is_broken in [true, true, false, true, true, false, true, true, true] {
        assert_eq!(start(is_broken).await, Ok(()));
    }
    assert!(matches!(start(false).await, Err(ClaimError::BackingOff(_))));
}

#[tokio::test(start_paused = true)]
async fn caps_refuse_and_recover() {
    let fixture =
        Fixture::new(Fake::default(), Settings { max_instances: 3, max_per_user: 2, ..SETTINGS });
    let mut held = vec![fixture.get(Per::Request, 1).await, fixture.get(Per::Request, 1).await];
    assert_eq!(fixture.claim(Per::Request, 1).err(), Some(ClaimError::UserFull));
    held.push(fixture.get(Per::Request, 2).await);
    assert_eq!(fixture.claim(Per::Request, 3).err(), Some(ClaimError::AppFull));
    assert!(!fixture.pool.wait_for_capacity().await);
    held.remove(0);
    assert!(fixture.pool.wait_for_capacity().await && fixture.claim(Per::Request, 1).is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_new_version_lets_requests_on_the_old_one_finish() {
    let fixture = Fixture::new(Fake { start: SECOND, ..Fake::default() }, SETTINGS);
    let serving = fixture.get(Per::User, 1).await;
    let starting = fixture.claim(Per::User, 2).unwrap();
    fixture.scheduler.serve("app", Arc::default(), SETTINGS);
    assert_ne!(fixture.get(Per::User, 1).await.id(), serving.id());
    sleep(600 * SECOND).await;
    assert!(serving.state() == State::Serving && starting.ready().await.is_ok());
    assert_eq!(time_to_end(serving).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_home_is_held_by_one_instance_at_a_time() {
    let settings = Settings { exclusive: true, ..SETTINGS };
    let fixture = Fixture::new(Fake { ignores_sigterm: true, ..Fake::default() }, settings);
    let first = fixture.get(Per::User, 1).await;
    fixture.scheduler.retain(|_| false);
    fixture.scheduler.serve("app", Arc::default(), settings);
    let _second = fixture.get(Per::User, 1).await;
    assert!(first.machine().unwrap().exit.initialized());
}

/// Runs `steps`, each of which is the id of a user who sends a request and the event that follows
/// it.
async fn play(per: Per, spares: usize, steps: &[(i64, u8)]) {
    let fixture =
        Fixture::new(Fake { start: SECOND, ..Fake::default() }, Settings { spares, ..SETTINGS });
    let mut served = HashMap::new();
    let mut held = Vec::new();
    for (user, then) in steps {
        let Ok(lease) = fixture.claim(per, *user) else { continue };
        let first = served.insert(lease.id(), *user);
        assert!(first.is_none_or(|first| per != Per::Request && first == *user), "it served two");
        match then {
            0 => lease.stop(Reason::Stopped, Duration::ZERO, None),
            1 => {
                if let Some(machine) = lease.machine() {
                    machine.kill();
                }
            }
            2 => drop(fixture.scheduler.serve(
                "app",
                Arc::default(),
                Settings { spares, ..SETTINGS },
            )),
            3 => held.push(lease),
            _ => sleep(SECOND * u32::from(*then).pow(2)).await,
        }
        let mut unowned =
            fixture.scheduler.instances().into_iter().filter(|instance| instance.owner().is_none());
        assert!(unowned.all(|spare| !served.contains_key(&spare.id())), "a spare has seen a user");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn no_instance_serves_two_users_and_no_spare_has_seen_one(
        per in proptest::sample::select(&[Per::Request, Per::User, Per::Person][..]),
        spares in 0..3usize,
        steps in proptest::collection::vec((0..3i64, 0..10u8), 1..40),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(play(per, spares, &steps));
    }
}
