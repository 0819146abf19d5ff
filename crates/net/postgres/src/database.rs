//! One database in the server: its pool, and whether instances may use it now.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use databases::{Owner, Signature, Verified};
use errors::Error;
use futures_util::future::BoxFuture;
use identity::Accounts;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::connector::Connector;
use crate::error::{CANNOT_CONNECT_NOW, SqlError};
use crate::pool::Pool;
use crate::server::ServerConnection;

/// How often a database that is in use is checked for drift, and for people to link.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// No statement starts on the strength of a check that began longer ago than this.
const MAX_AGE: Duration = Duration::from_secs(1);
/// After a refusal, the next check waits this long, so that an app's retries do not load the database.
const RETRY_AFTER: Duration = Duration::from_millis(100);
const CHECK_TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

type Outcome = Result<Arc<Verified>, SqlError>;

/// What all databases of a server share.
pub(crate) struct Environment {
    pub accounts: Accounts,
    /// Has the monitor load the users that have just been added.
    pub refresh_users: Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>,
    /// Signals that some database has been closed to instances.
    pub closings: watch::Sender<()>,
}

pub(crate) struct Database {
    pub settings: Arc<config::Database>,
    pub pool: Arc<Pool>,
    pub environment: Arc<Environment>,
    connector: OnceLock<Arc<Connector>>,
    /// The outcome of the last check, and when that began.
    status: Mutex<Option<(Outcome, Instant)>>,
    /// Whoever checks holds this lock throughout.
    checker: tokio::sync::Mutex<Option<Checker>>,
    is_polled: AtomicBool,
    /// Whether a reload has changed its settings.
    is_retired: AtomicBool,
}

struct Checker {
    owner: Owner,
    signature: Signature,
    verified: Arc<Verified>,
}

impl Database {
    pub fn new(settings: Arc<config::Database>, environment: Arc<Environment>) -> Database {
        Database {
            // The owner's connection counts too.
            pool: Pool::new(settings.max_connections as usize - 1),
            settings,
            environment,
            connector: OnceLock::new(),
            status: Mutex::default(),
            checker: tokio::sync::Mutex::default(),
            is_polled: AtomicBool::new(false),
            is_retired: AtomicBool::new(false),
        }
    }

    /// Fails unless the database has very recently been found as ppce applied it.
    pub async fn verified(self: &Arc<Self>) -> Outcome {
        let refused = match &*self.status.lock() {
            Some((Ok(verified), began)) if began.elapsed() < MAX_AGE => return Ok(verified.clone()),
            Some((Err(_), began)) => Some(*began),
            _ => None,
        };
        let asked = Instant::now();
        Box::pin(async move {
            if let Some(began) = refused {
                sleep_until(began + RETRY_AFTER).await;
            }
            self.verify_since(asked).await
        })
        .await
    }

    /// Waits for a check that has begun at `asked` or later. It runs in a task of its own, so that no session
    /// breaks it off halfway.
    pub async fn verify_since(self: &Arc<Self>, asked: Instant) -> Outcome {
        if !self.is_polled.swap(true, Relaxed) {
            tokio::spawn(self.clone().poll());
        }
        let database = self.clone();
        let checked =
            timeout(CHECK_TIMEOUT, tokio::spawn(async move { database.check(asked).await })).await;
        checked.ok().and_then(Result::ok).unwrap_or_else(|| Err(self.is_slow().into()))
    }

    /// Why open transactions must end, if they must.
    pub fn refusal(&self) -> Option<SqlError> {
        if self.is_retired() {
            return Some(SqlError::new(CANNOT_CONNECT_NOW, "the database's settings have changed"));
        }
        self.status.lock().as_ref()?.0.clone().err()
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
        self.environment.closings.send_replace(());
    }

    pub async fn connect(&self, verified: &Verified) -> Result<ServerConnection, SqlError> {
        let connector = match (self.connector.get(), &self.settings.url) {
            (Some(connector), _) => connector,
            (None, Ok(url)) => {
                let tls = Arc::new(databases::tls_config(&self.settings)?);
                self.connector.get_or_init(|| Arc::new(Connector { url: url.clone(), tls }))
            }
            (None, Err(invalid)) => {
                return Err(SqlError::new(CANNOT_CONNECT_NOW, &invalid.message));
            }
        };
        // The policies make a plan look costly enough to compile. A merge join examines the rows next to those
        // that it needs, which would count as reads of other people.
        let own = [
            ("client_encoding", "UTF8"),
            ("standard_conforming_strings", "on"),
            ("jit", "off"),
            ("enable_mergejoin", "off"),
            ("application_name", "ppce"),
        ];
        let own = own.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let settings = [&verified.inherited_settings[..], &own].concat();
        let started = timeout(
            CONNECT_TIMEOUT,
            connector.start(&verified.roles.login, &verified.password, &settings),
        )
        .await;
        let started = started.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
            let message = format!(
                "cannot connect to database {:?} as {}: {error}",
                self.settings.name, verified.roles.login
            );
            if tasks::may_log("database_failed") {
                tracing::error!("{message}");
            }
            SqlError::new(CANNOT_CONNECT_NOW, message)
                .with_hint("pg_hba.conf must let that role in with a password.")
        })?;
        let mut connection =
            ServerConnection::new(started, connector.clone(), self.settings.timeout);
        // All exist from the start, so that none tells which tables an earlier session has read.
        let sql = "SELECT pg_catalog.set_config('ppce.orphans', '', false),
                pg_catalog.count(pg_catalog.set_config(pg_catalog.concat('ppce.seen_', n), '', false))
            FROM pg_catalog.generate_series(0, $1::integer) AS n";
        connection.run(&[(sql, &[&self.settings.rules.tables.len().to_string()])]).await?;
        Ok(connection)
    }

    /// Checks the database for as long as it has connections, and then closes the owner's too.
    async fn poll(self: Arc<Self>) {
        loop {
            sleep(POLL_INTERVAL).await;
            self.pool.close_idle(self.refusal().is_some());
            if self.pool.is_unused()
                && self.checker.try_lock().is_ok_and(|mut checker| self.stop_polling(&mut checker))
            {
                return;
            }
            let _ = self.check(Instant::now()).await;
        }
    }

    /// The next statement finds no status, and so starts the polling again.
    fn stop_polling(&self, checker: &mut Option<Checker>) -> bool {
        *checker = None;
        self.is_polled.store(false, Relaxed);
        self.status.lock().take_if(|(outcome, _)| outcome.is_ok());
        self.pool.is_unused() || self.is_polled.swap(true, Relaxed)
    }

    async fn check(&self, asked: Instant) -> Outcome {
        let mut checker = self.checker.lock().await;
        if let Some((outcome, _)) = self.status.lock().as_ref().filter(|(_, began)| *began >= asked)
        {
            return outcome.clone();
        }
        let began = Instant::now();
        let checked = self.check_with(checker.take()).await;
        let old = self.status.lock().take();
        // A scratch copy is dropped while its server still runs.
        if let Err(error) = &checked
            && self.settings.scratch.is_none()
            && !matches!(&old, Some((Err(old), _)) if old.message == error.message())
        {
            tracing::error!("{}", error.clone().prefixed("instances are refused"));
        }
        let outcome =
            checked.map(|checked| checker.insert(checked).verified.clone()).map_err(SqlError::from);
        *self.status.lock() = Some((outcome.clone(), began));
        if outcome.is_err() {
            self.environment.closings.send_replace(());
        }
        outcome
    }

    async fn check_with(&self, old: Option<Checker>) -> Result<Checker, Error> {
        let accounts = &self.environment.accounts;
        let verify = async {
            let owner = match old {
                Some(old) => match old.owner.is_unchanged(&old.signature).await {
                    Some(has_waiting_links) => return Ok((old, has_waiting_links)),
                    None if old.owner.client.is_closed() => Owner::connect(&self.settings).await?,
                    None => old.owner,
                },
                None => Owner::connect(&self.settings).await?,
            };
            let (verified, signature) = owner.verify_and_sign().await?;
            owner.check_links(accounts).await?;
            let has_waiting_links = owner.is_unchanged(&signature).await.unwrap_or(false);
            Ok::<_, Error>((
                Checker { owner, signature, verified: Arc::new(verified) },
                has_waiting_links,
            ))
        };
        let (checker, has_waiting_links) =
            timeout(CHECK_TIMEOUT, verify).await.map_err(|_| self.is_slow())??;
        if has_waiting_links {
            // People without a link are hidden, so the database can be used in the meantime.
            match timeout(self.settings.timeout, checker.owner.link_waiting(accounts))
                .await
                .map_err(|_| self.is_slow())?
            {
                Ok(_) => (self.environment.refresh_users)().await,
                Err(error) if tasks::may_log("database_links") => {
                    tracing::error!("cannot link people: {error}")
                }
                Err(_) => {}
            }
        }
        Ok(checker)
    }

    fn is_slow(&self) -> Error {
        Error::unavailable(format!("database {:?} does not answer", self.settings.name))
    }
}
