//! Shares a limited number of server connections among all sessions of one database.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use policy::UserId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use crate::error::SqlError;
use crate::server::ServerConnection;

const MAX_WAIT: Duration = Duration::from_secs(30);
/// A connection is taken from its last session after this long, rather than a new one opened.
const KEPT_FOR_SESSION: Duration = Duration::from_secs(1);
const MAX_IDLE: Duration = Duration::from_secs(60);

/// Identifies a session for as long as it lasts.
pub(crate) type SessionId = Arc<()>;

pub(crate) struct Pool {
    size: usize,
    /// Has a permit for each connection that is not in use, whether it is open or not.
    free: Arc<Semaphore>,
    /// The least recently used comes first.
    idle: Mutex<Vec<Idle>>,
    /// No user's instances can take all connections.
    shares: Mutex<HashMap<Option<UserId>, Weak<Semaphore>>>,
    waiting: AtomicUsize,
}

struct Idle {
    connection: Box<ServerConnection>,
    /// The session whose settings and statements it has.
    session: Weak<()>,
    since: Instant,
}

/// The right to one connection. Dropping it closes the connection, whatever that is doing.
pub(crate) struct Lease {
    pool: Arc<Pool>,
    /// None if a connection has yet to be opened.
    pub connection: Option<Box<ServerConnection>>,
    /// Whether the connection has the state of the session that has leased it, or of none.
    pub is_own: bool,
    permits: Option<[OwnedSemaphorePermit; 2]>,
}

struct Waiting<'a>(&'a AtomicUsize);

impl Pool {
    pub fn new(size: usize) -> Arc<Pool> {
        let free = Arc::new(Semaphore::new(size));
        Arc::new(Pool {
            size,
            free,
            idle: Mutex::default(),
            shares: Mutex::default(),
            waiting: AtomicUsize::new(0),
        })
    }

    pub fn share_of(&self, user: Option<UserId>) -> Arc<Semaphore> {
        let mut shares = self.shares.lock();
        if shares.len() == shares.capacity() {
            shares.retain(|_, share| share.strong_count() > 0);
        }
        shares.get(&user).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(self.size - self.size / 6));
            shares.insert(user, Arc::downgrade(&share));
            share
        })
    }

    pub async fn lease(
        self: &Arc<Self>,
        session: &SessionId,
        share: &Arc<Semaphore>,
    ) -> Result<Lease, SqlError> {
        let permits = [self.acquire(share).await?, self.acquire(&self.free).await?];
        let mut lease =
            Lease { pool: self.clone(), connection: None, is_own: true, permits: Some(permits) };
        let Some(Idle { mut connection, session: last, .. }) = self.take_idle(session) else {
            return Ok(lease);
        };
        let is_own = last.as_ptr() == Arc::as_ptr(session);
        if connection.is_alive() && (is_own || !connection.has_custom_settings) {
            (lease.connection, lease.is_own) = (Some(connection), is_own);
        } else {
            Box::pin(connection.close(false)).await;
        }
        Ok(lease)
    }

    /// Whether a session is waiting for a connection.
    pub fn is_contended(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    pub fn is_unused(&self) -> bool {
        self.free.available_permits() == self.size && self.idle.lock().is_empty()
    }

    /// Closes the connections that have been idle for long, or else all idle ones.
    pub fn close_idle(&self, all: bool) {
        let is_due = |idle: &mut Idle| all || idle.since.elapsed() >= MAX_IDLE;
        for idle in self.idle.lock().extract_if(.., is_due) {
            let permit = self.free.clone().try_acquire_owned();
            tokio::spawn(async move { (idle.connection.close(false).await, permit) });
        }
    }

    async fn acquire(&self, semaphore: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, SqlError> {
        if let Ok(permit) = semaphore.clone().try_acquire_owned() {
            return Ok(permit);
        }
        self.waiting.fetch_add(1, Relaxed);
        let _waiting = Waiting(&self.waiting);
        timeout(MAX_WAIT, semaphore.clone().acquire_owned()).await.ok().and_then(Result::ok).ok_or_else(|| {
            SqlError::new("53300", "all of ppce's connections to the database have been busy for 30 seconds")
                .with_hint("Raise the database's `max_connections` in ppce.toml, or shorten the app's transactions.")
        })
    }

    /// The caller has a permit. Returns None if it may open another connection.
    fn take_idle(&self, session: &SessionId) -> Option<Idle> {
        let mut idle = self.idle.lock();
        let is_full = idle.len() > self.free.available_permits();
        let position =
            (idle.iter().rposition(|idle| idle.session.as_ptr() == Arc::as_ptr(session)))
                .or_else(|| idle.iter().rposition(|idle| idle.session.strong_count() == 0))
                .or_else(|| idle.iter().rposition(|idle| idle.since.elapsed() >= KEPT_FOR_SESSION))
                .or(is_full.then_some(0))?;
        Some(idle.remove(position))
    }
}

impl Lease {
    /// Returns the connection, which must be between two transactions.
    pub fn release(mut self, session: &SessionId) {
        let usable =
            self.connection.take_if(|connection| !connection.canceller.was_used.load(Relaxed));
        if let Some(connection) = usable {
            self.pool.idle.lock().push(Idle {
                connection,
                session: Arc::downgrade(session),
                since: Instant::now(),
            });
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let (Some(connection), Ok(runtime)) =
            (self.connection.take(), tokio::runtime::Handle::try_current())
        {
            let permits = self.permits.take();
            runtime.spawn(async move { (connection.close(true).await, permits) });
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
