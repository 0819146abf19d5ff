use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use audit::{Entry, Event};
use labels::{User, UserId};
use parking_lot::Mutex;
use store::{Account, Digest, Session, Store};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::names::fold;
use crate::secret::digest;
use crate::throttle::Throttle;
use crate::{Error, Secret, blocking, password};

/// Sign-ins that may wait for their turn to be hashed.
const MAX_WAITING: usize = 256;
const PASS_LIFE: Duration = Duration::from_secs(60);
const MAX_PASSES: usize = 100_000;
const PASSES_PER_USER: u32 = 200;

/// What a request shows to prove who sent it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Credential {
    Token(Digest),
    /// A cookie counts only on the host that it was made for.
    Cookie {
        digest: Digest,
        host: String,
    },
}

/// Whom a credential stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub user: User,
    /// None for a token.
    pub session: Option<Session>,
}

/// A new cookie, and whose it is.
pub struct SignedIn {
    pub cookie: Secret,
    pub user: UserId,
    pub session: i64,
}

/// Carries a session from the portal to an app's host, once.
#[derive(Clone)]
pub struct Pass {
    pub user: UserId,
    pub session: i64,
    pub host: String,
    /// The fingerprint of a cookie in the browser that asked. Without it, a user could sign
    /// somebody else's browser in as herself by sending a link.
    pub browser: String,
    /// The path and query to go on to.
    pub next: String,
}

pub struct Sessions {
    store: Arc<Store>,
    waiting: Semaphore,
    hashing: Arc<Semaphore>,
    by_name: Mutex<Throttle<Digest>>,
    by_address: Mutex<Throttle<IpAddr>>,
    passes: Mutex<HashMap<Digest, (Pass, Instant)>>,
    passes_by_user: Mutex<Throttle<UserId>>,
    links: Mutex<HashMap<Digest, String>>,
}

impl Credential {
    pub fn token(text: &[u8]) -> Credential {
        Credential::Token(digest(text))
    }

    pub fn cookie(text: &[u8], host: &str) -> Credential {
        Credential::Cookie { digest: digest(text), host: host.to_owned() }
    }

    /// Asks the store, and blocks.
    pub fn identify(&self, store: &Store) -> Result<Option<Identity>, store::Error> {
        Ok(match self {
            Credential::Token(digest) => {
                store.user_by_token(digest)?.map(|user| Identity { user, session: None })
            }
            Credential::Cookie { digest, host } => (store.user_by_cookie(digest, host)?)
                .map(|(user, session)| Identity { user, session: Some(session) }),
        })
    }
}

impl Identity {
    pub fn has_expired(&self) -> bool {
        self.session.is_some_and(|session| session.expires <= store::now())
    }
}

impl Sessions {
    pub fn new(store: Arc<Store>) -> Sessions {
        // Half the cores at most, so that a flood of sign-ins leaves the rest to requests.
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get());
        Sessions {
            store,
            waiting: Semaphore::new(MAX_WAITING),
            hashing: Arc::new(Semaphore::new((cores / 2).clamp(1, 8))),
            by_name: Mutex::new(Throttle::new(5, Duration::from_secs(30))),
            by_address: Mutex::new(Throttle::new(100, Duration::from_secs(1))),
            passes: Mutex::default(),
            passes_by_user: Mutex::new(Throttle::new(PASSES_PER_USER, Duration::from_secs(1))),
            links: Mutex::default(),
        }
    }

    /// Checks a password, and opens a session of length `life` with a cookie for `host`.
    pub async fn sign_in(
        &self,
        (name, password): (&str, &str),
        from: IpAddr,
        host: &str,
        life: Duration,
    ) -> Result<SignedIn, Error> {
        let _waiting = self.waiting.try_acquire().map_err(|_| Error::Busy)?;
        let (folded, from) = (fold(name), network(from));
        let name_key = digest(folded.as_bytes());
        self.by_address.lock().take(from).map_err(Error::Throttled)?;
        // Attempts are counted in turn, so that many right ones at once are not taken for guesses.
        let turn = self.hashing.clone().acquire_owned().await.map_err(|_| Error::Busy)?;
        self.by_name.lock().take(name_key).map_err(Error::Throttled)?;
        let (store, password, host) = (self.store.clone(), password.to_owned(), host.to_owned());
        let signed_in = blocking(move || {
            let account = store.account(&folded)?;
            let stored = account.as_ref().and_then(|account| account.password.as_deref());
            let right = password::verify(&password, stored);
            drop(turn);
            match account {
                Some(account) if right => open(&store, &account, "password", &host, life),
                // A name that nobody has is left out: it may be a password in the wrong field.
                account => {
                    let entry = Entry::new(Event::Refused, "sign in").because(Error::Wrong);
                    let _ = store.log().append(&[entry.by(account.as_ref().map(|it| &it.user))]);
                    Err(Error::Wrong)
                }
            }
        })
        .await?;
        self.by_address.lock().refund(&from);
        self.by_name.lock().refund(&name_key);
        Ok(signed_in)
    }

    /// Makes a secret that signs `user` in for as long as this process runs. It is for trials.
    pub fn make_link(&self, user: &User) -> Result<Secret, Error> {
        let link = Secret::new()?;
        self.links.lock().insert(link.digest(), fold(&user.name));
        Ok(link)
    }

    pub async fn follow_link(
        &self,
        link: &str,
        host: &str,
        life: Duration,
    ) -> Result<SignedIn, Error> {
        let folded =
            self.links.lock().get(&digest(link.as_bytes())).cloned().ok_or(Error::Wrong)?;
        let (store, host) = (self.store.clone(), host.to_owned());
        blocking(move || {
            open(&store, &store.account(&folded)?.ok_or(Error::Wrong)?, "link", &host, life)
        })
        .await
    }

    pub async fn sign_out(&self, user: UserId, session: i64) -> Result<(), Error> {
        let store = self.store.clone();
        blocking(move || {
            store.remove_session(session)?;
            // She is signed out even if that cannot be put on record.
            let _ = store
                .log()
                .append(&[Entry::new(Event::SignOut, "sign out").by(store.user(user)?.as_ref())]);
            Ok(())
        })
        .await
    }

    /// The code that redeems `pass`.
    pub fn issue(&self, pass: Pass) -> Result<Secret, Error> {
        self.passes_by_user.lock().take(pass.user).map_err(Error::Throttled)?;
        let (code, now) = (Secret::new()?, Instant::now());
        let mut passes = self.passes.lock();
        if passes.len() >= passes.capacity().min(MAX_PASSES) {
            passes.retain(|_, (_, expires)| *expires > now);
        }
        if passes.len() >= MAX_PASSES {
            return Err(Error::Busy);
        }
        passes.insert(code.digest(), (pass, now + PASS_LIFE));
        Ok(code)
    }

    /// Uses up a code. The caller still has to compare [`Pass::browser`].
    pub fn redeem(&self, code: &str, host: &str) -> Option<Pass> {
        let (pass, expires) = self.passes.lock().remove(&digest(code.as_bytes()))?;
        (expires > Instant::now() && pass.host == host).then_some(pass)
    }

    /// Makes the cookie that a redeemed pass is worth.
    pub async fn enter(&self, pass: &Pass) -> Result<SignedIn, Error> {
        let (store, pass) = (self.store.clone(), pass.clone());
        blocking(move || cookie(&store, pass.user, pass.session, &pass.host)).await
    }
}

fn open(
    store: &Store,
    account: &Account,
    how: &str,
    host: &str,
    life: Duration,
) -> Result<SignedIn, Error> {
    store.log().append(&[Entry::new(Event::SignIn, how).by(Some(&account.user))])?;
    let expires = store::now() + life.as_secs().max(1).cast_signed();
    let session = store.add_session(account.user.id, account.password.as_deref(), expires)?;
    cookie(store, account.user.id, session.ok_or(Error::Wrong)?, host)
}

fn cookie(store: &Store, user: UserId, session: i64, host: &str) -> Result<SignedIn, Error> {
    let cookie = Secret::new()?;
    let added = store.add_cookie(&cookie.digest(), session, host)?;
    added.then_some(SignedIn { cookie, user, session }).ok_or(Error::Wrong)
}

/// One IPv6 client commonly has a whole /64.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}
