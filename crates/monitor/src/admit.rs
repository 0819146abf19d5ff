//! The gateway's way in: a credential and an app go in, and an identity and a stream come out.

use std::sync::Arc;
use std::time::Duration;

use audit::{Entry, Event};
use config::App;
use identity::{Credential, Identity};
use labels::Refusal;
use runtime::Stream;
use scheduler::{FailureKind, Id, Lease, Pool, Refused};
use tokio::time::{Instant, timeout, timeout_at};

use crate::guard::{Presence, Step};
use crate::guarded::Guarded;
use crate::known::{Known, Open};
use crate::{Cut, Fault, Monitor, log};

/// How long a request at a cap waits for instances that are ending to make room.
const ROOM_WAIT: Duration = Duration::from_secs(1);
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Instances that one request may find dead before it is refused.
const MAX_DEAD: usize = 64;

/// A look-up of a credential is repeated if a change comes in its midst.
const MAX_LOOK_UPS: usize = 100;

/// Why a request gets no instance. It says nothing that its sender may not know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Denied {
    /// The credential is unknown, revoked or expired.
    BadCredential,
    SignInNeeded,
    NotAllowed,
    /// Apps could differ on whom the path is about.
    Ambiguous,
    /// It needs an entry in the audit log, which cannot be written.
    Unrecorded,
    NoSuchApp,
    UserFull,
    /// At a limit, or failing. It may be worth trying again after this long.
    Unavailable(Duration),
    Start(FailureKind),
}

/// The right of one request to one instance. Only the monitor makes it, and cuts the client's
/// connection if the right is lost while the permit is held.
pub struct Permit {
    lease: Lease<Guarded>,
    _presence: Option<Presence>,
    identity: Option<Arc<Identity>>,
    app: Arc<App>,
    level: String,
    known: Arc<Known>,
    slot: usize,
}

/// How a request gets to its instance.
pub enum Way {
    /// By the stream that the caller has.
    Own,
    New(Stream),
    /// By a stream that was made ahead of time, whose instance may have died this instant.
    Waiting(Stream),
}

enum Attempt {
    /// With what must be on record before the request goes on.
    Granted(Permit, Option<Step>),
    Unknown,
    Full(Arc<Pool<Guarded>>, Denied),
    Refused(Vec<Entry>),
}

impl Monitor {
    /// Admits a request that `app` will receive as `path`, and connects to the instance that is to serve it, unless
    /// `has_stream` says that the caller has done so before. A request is `repeatable` if the caller
    /// can send it again, and only then may it get a [`Way::Waiting`].
    pub async fn open(
        &self,
        credential: Option<&Credential>,
        (app, path): (&str, &str),
        cut: Arc<dyn Cut>,
        repeatable: bool,
        has_stream: impl Fn(&Permit) -> bool,
    ) -> Result<(Permit, Way), Denied> {
        let mut retried = false;
        for _ in 0..MAX_DEAD {
            let permit = self.admit(credential, (app, path), &cut).await?;
            if has_stream(&permit) {
                return Ok((permit, Way::Own));
            }
            let lease = &permit.lease;
            let machine = match lease.ready().await {
                Ok(running) => &running.machine,
                Err(failure) if failure.kind == FailureKind::Failed && lease.is_untried() => {
                    continue;
                }
                Err(failure) => return Err(Denied::Start(failure.kind)),
            };
            if let Some(stream) = repeatable.then(|| machine.take_waiting()).flatten() {
                return Ok((permit, Way::Waiting(stream)));
            }
            match timeout(CONNECT_TIMEOUT, machine.connect()).await {
                Ok(Ok(stream)) => {
                    lease.mark_reached();
                    return Ok((permit, Way::New(stream)));
                }
                // It is dead or has stopped listening. Nothing was sent, so another can be tried.
                Ok(Err(error)) if is_gone(&error) => {
                    lease.stop(permit.app.lifetimes.stop_timeout, None);
                    if !lease.is_untried() && std::mem::replace(&mut retried, true) {
                        break;
                    }
                }
                Ok(Err(_)) => return Err(Denied::Start(FailureKind::Exhausted)),
                Err(_) => return Err(Denied::Start(FailureKind::TimedOut)),
            }
        }
        Err(Denied::Start(FailureKind::Failed))
    }

    /// Whom a credential stands for.
    pub async fn identify(&self, credential: &Credential) -> Result<Arc<Identity>, Denied> {
        let busy = Denied::Unavailable(Duration::from_secs(1));
        for _ in 0..MAX_LOOK_UPS {
            let (known, epoch) = {
                let table = &self.current.read().known;
                (
                    table.get(Some(credential)).and_then(|it| it.0.lock().identity.clone()),
                    table.epoch,
                )
            };
            if let Some(identity) = known {
                return if identity.has_expired() {
                    Err(Denied::BadCredential)
                } else {
                    Ok(identity)
                };
            }
            let copy = credential.clone();
            let found = self.ask(move |store| copy.identify(store)).await.map_err(|error| {
                log(format_args!("error: {error}"));
                busy.clone()
            })?;
            let identity = Arc::new(found.ok_or(Denied::BadCredential)?);
            // She may have been added, or changed, since the store was last looked at.
            if self.current.read().people.user(identity.user.id) != Some(&identity.user) {
                Box::pin(self.revoke()).await.map_err(|_| busy.clone())?;
                continue;
            }
            let table = &mut self.current.write().known;
            if table.epoch == epoch {
                table.insert(credential.clone(), identity.clone());
                return Ok(identity);
            }
        }
        Err(busy)
    }

    async fn admit(
        &self,
        credential: Option<&Credential>,
        target: (&str, &str),
        cut: &Arc<dyn Cut>,
    ) -> Result<Permit, Denied> {
        let mut deadline = None;
        loop {
            match self.try_admit(credential, target, cut)? {
                Attempt::Granted(permit, None) => return Ok(permit),
                Attempt::Granted(permit, Some(step)) => {
                    let settled = Box::pin(permit.lease.guard().settle(step)).await;
                    return settled.map(|()| permit).map_err(|_| Denied::Unrecorded);
                }
                Attempt::Refused(entries) => {
                    let _ = self.recorder.record(entries).await;
                    return Err(Denied::NotAllowed);
                }
                Attempt::Unknown => {
                    _ = self.identify(credential.ok_or(Denied::BadCredential)?).await?
                }
                Attempt::Full(pool, denied) => {
                    if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                        return Err(denied);
                    }
                    let until = *deadline.get_or_insert_with(|| Instant::now() + ROOM_WAIT);
                    // One may have gone just now, so there is always one more try.
                    if timeout_at(until, pool.room()).await != Ok(true) {
                        deadline = Some(Instant::now());
                    }
                }
            }
        }
    }

    fn try_admit(
        &self,
        credential: Option<&Credential>,
        (app, path): (&str, &str),
        cut: &Arc<dyn Cut>,
    ) -> Result<Attempt, Denied> {
        let current = self.current.read();
        let served = current.site.served(app).ok_or(Denied::NoSuchApp)?;
        let Some(known) = current.known.get(credential) else { return Ok(Attempt::Unknown) };
        let identity = known.0.lock().identity.clone();
        if identity.as_ref().is_some_and(|identity| identity.has_expired()) {
            return Err(Denied::BadCredential);
        }
        let user = identity.as_ref().map(|identity| &identity.user);
        let person = current.person_in(&served.app, path).map_err(|_| Denied::Ambiguous)?;
        let admission = match current.world().admit(&served.app.policy, user, person) {
            Ok(admission) => admission,
            Err(Refusal::SignInNeeded) => return Err(Denied::SignInNeeded),
            // A stranger could otherwise fill the log.
            Err(_) if user.is_none() => return Err(Denied::NotAllowed),
            Err(refusal) => {
                let mut entry = Entry::new(Event::Refused, "request").by(user).because(refusal);
                (entry.app, entry.purpose) =
                    (Some(app.to_owned()), served.app.policy.purpose.clone());
                let label = served.app.policy.label_about(person);
                return Ok(Attempt::Refused(entry.tagged(&label, |id| current.people.name_of(id))));
            }
        };
        if self.recorder.is_backed_up() {
            return Err(Denied::Unrecorded);
        }
        let (_, pool) = served.loaded.as_ref().map_err(|_| Denied::Start(FailureKind::Failed))?;
        let soon = Denied::Unavailable(Duration::from_secs(1));
        let lease = match pool.claim(&admission, |guard| guard.adopt(&admission)) {
            Ok(lease) => lease,
            Err(Refused::AppFull) => return Ok(Attempt::Full(pool.clone(), soon)),
            Err(Refused::UserFull) => return Ok(Attempt::Full(pool.clone(), Denied::UserFull)),
            Err(Refused::BackingOff(wait)) => return Err(Denied::Unavailable(wait)),
            Err(Refused::Closed) => return Err(soon),
        };
        let (step, _presence) =
            lease.guard().receive(&current, &admission, user).map_err(|fault| match fault {
                Fault::Refused(_) => Denied::NotAllowed,
                _ => Denied::Unavailable(Duration::from_secs(1)),
            })?;
        let level = user.and_then(|user| user.level.as_deref());
        let level = current.site.config.policy.effective_level(level).to_owned();
        let app = served.app.clone();
        let slot = known.0.lock().streams.insert(Open {
            app: app.clone(),
            admission,
            person,
            cut: cut.clone(),
        });
        Ok(Attempt::Granted(
            Permit { lease, _presence, identity, app, level, known: known.clone(), slot },
            step,
        ))
    }
}

impl Permit {
    /// None for a visitor.
    pub fn identity(&self) -> Option<&Identity> {
        self.identity.as_deref()
    }

    pub fn level(&self) -> &str {
        &self.level
    }

    /// The app as it was configured when the request was admitted.
    pub fn app(&self) -> &App {
        &self.app
    }

    pub fn instance(&self) -> Id {
        self.lease.id()
    }

    /// Whether the app has died, or is dying, otherwise than by its own choice with success.
    pub async fn has_crashed(&self) -> bool {
        match self.lease.machine() {
            Some(running) => running.machine.has_crashed().await,
            None => true,
        }
    }

    /// Waits until nothing is left of the instance.
    pub async fn gone(&self) {
        self.lease.gone().await;
    }

    /// Notes that the instance has answered, so that a crash from now on is its user's doing.
    pub fn answered(&self) {
        self.lease.mark_reached();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.known.0.lock().streams.remove(self.slot);
    }
}

fn is_gone(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotConnected};
    matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | NotConnected)
}
