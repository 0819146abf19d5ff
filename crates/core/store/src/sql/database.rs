//! One SQLite file or one schema in PostgreSQL, and the connections to it.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::connection::Connection;
use super::postgres::Postgres;
use super::schema::Schema;
use super::sqlite;
use super::timeout::DATABASE_TIMEOUT;
use crate::disk::release_reserve_if_full;
use crate::error::Error;

/// The file in the state that a server keeps locked. A later version checks it before it migrates.
pub const SERVER_LOCK: &str = "server.lock";
/// The prefix of a server's name in `pg_stat_activity`. A later version checks for it before it
/// migrates.
pub const SERVER_PREFIX: &str = "ppce node ";

/// The most idle readers that are kept. Any further concurrent reader opens a connection for one
/// use.
const KEPT_READERS: usize = 32;
/// The most connections to PostgreSQL that long reads may hold. The rest stay free for look-ups.
const LONG_READERS: usize = 3;

/// When a write reaches the disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Durability {
    /// Before it is acknowledged.
    Now,
    /// With the next write that is durable at once. Others see it meanwhile.
    Deferred,
}

pub(crate) struct Database {
    location: Location,
    pub schema: &'static Schema,
    /// PostgreSQL's OID for the schema. A restore creates a schema with another.
    identity: OnceLock<i64>,
    /// None while PostgreSQL cannot be reached.
    writer: Mutex<Option<Connection>>,
    /// Whether the writer is set to commit without a sync. Its lock guards this too.
    is_deferring: AtomicBool,
    /// Readers have their own connections, so that a look-up never waits for a write to reach the
    /// disk.
    readers: Mutex<Readers>,
    returned: Condvar,
}

enum Location {
    Sqlite(PathBuf),
    Postgres(Arc<Postgres>),
}

#[derive(Default)]
struct Readers {
    idle: Vec<Connection>,
    in_use: usize,
    in_long_use: usize,
}

/// A reader's slot in the pool, which is given back when this is dropped.
struct ReaderGuard<'a> {
    from: &'a Database,
    connection: Option<Connection>,
    is_long: bool,
}

/// Rolls back when it is dropped, unless it has been committed.
struct Transaction<'a> {
    db: &'a Connection,
    is_committed: bool,
}

/// How long a reader holds its connection.
#[derive(Clone, Copy, PartialEq)]
enum ReadLength {
    Short,
    Long,
}

impl Database {
    /// Opens an SQLite file. `settings` are pragmas for the writer.
    pub fn open(path: PathBuf, settings: &str, schema: &'static Schema) -> Result<Database, Error> {
        let writer = Connection::Sqlite(sqlite::open_writer(&path, settings)?);
        Database::new(Location::Sqlite(path), schema, writer)
    }

    pub fn connect(server: Arc<Postgres>, schema: &'static Schema) -> Result<Database, Error> {
        let writer = Connection::Postgres(server.connect(schema.name)?);
        Database::new(Location::Postgres(server), schema, writer)
    }

    fn new(
        location: Location,
        schema: &'static Schema,
        writer: Connection,
    ) -> Result<Database, Error> {
        // This check does not take the write lock, which a long import may hold.
        let is_current = schema.is_current(&writer)?;
        let db = Database {
            location,
            schema,
            identity: OnceLock::new(),
            writer: Mutex::new(Some(writer)),
            is_deferring: AtomicBool::new(false),
            readers: Mutex::default(),
            returned: Condvar::new(),
        };
        if !is_current {
            db.write(|writer| db.migrate(writer))?;
        }
        if db.is_shared() {
            db.maintain(|writer| db.check_identity(writer))?;
        } else {
            // One reader is opened at once, so that reads still work when descriptors have run out.
            db.read(|_| Ok::<_, Error>(()))?;
        }
        Ok(db)
    }

    fn migrate(&self, writer: &Connection) -> Result<(), Error> {
        if self.schema.is_earlier(writer)? && self.location.is_served(writer)? {
            let message = "an earlier ppce is serving from this state, and could not write to it \
                after a migration";
            let help = "stop that server, or all nodes, first";
            return Err(Error::incompatible(message).with_help(help));
        }
        self.schema.migrate(writer)
    }

    /// Whether the database is in PostgreSQL, where the nodes of a cluster share it.
    pub fn is_shared(&self) -> bool {
        matches!(self.location, Location::Postgres(_))
    }

    /// Fails if a restore has replaced the schema since it was opened.
    pub fn check_identity(&self, db: &Connection) -> Result<(), Error> {
        if !self.is_shared() {
            return Ok(());
        }
        let now = db.number("SELECT to_regnamespace(?)::oid::bigint", &[&self.schema.name])?;
        if *self.identity.get_or_init(|| now) != now {
            return Err(Error::unusable("the database has been restored meanwhile")
                .with_help("restart ppce"));
        }
        Ok(())
    }

    pub fn read<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        work(self.usable(&mut self.acquire_reader(ReadLength::Short)?.connection)?)
    }

    /// Runs several reads that all see the same snapshot.
    pub fn snapshot<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        self.read(|db| in_snapshot(db, work))
    }

    /// Like [`Database::snapshot`], for work that may take long.
    pub fn long_snapshot<T>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        in_snapshot(self.usable(&mut self.acquire_reader(ReadLength::Long)?.connection)?, work)
    }

    /// Runs `work` in a transaction, and commits unless it fails. No other process writes
    /// meanwhile.
    pub fn write<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        self.write_with(Durability::Now, work)
    }

    /// Like [`Database::write`]. Only SQLite's main database may defer a write.
    pub fn write_with<T, E: From<Error>>(
        &self,
        durability: Durability,
        work: impl FnOnce(&Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        let deadline = Instant::now() + DATABASE_TIMEOUT;
        let mut writer = self.writer.try_lock_until(deadline).ok_or(Error::Busy)?;
        if let Location::Sqlite(path) = &self.location
            && let Some(state) = path.parent()
        {
            release_reserve_if_full(state);
        }
        let mut transaction = Transaction { db: self.usable(&mut writer)?, is_committed: false };
        match transaction.db {
            Connection::Sqlite(db) => {
                let left = deadline.saturating_duration_since(Instant::now());
                db.busy_timeout(left).map_err(Error::from)?;
                self.set_durability(transaction.db, durability)?;
                transaction.db.run("BEGIN IMMEDIATE", &[]).map(drop)?;
            }
            // Each later statement sees all that the lock's last holder committed.
            Connection::Postgres(db) => db.batch(&format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({})",
                self.schema.lock
            ))?,
        }
        let result = work(transaction.db)?;
        match transaction.db {
            Connection::Sqlite(_) => transaction.db.run("COMMIT", &[]).map(drop)?,
            // After a failed statement, COMMIT alone would roll back and report success.
            Connection::Postgres(db) => db.batch("SELECT; COMMIT")?,
        }
        transaction.is_committed = true;
        Ok(result)
    }

    /// Gives `work` the writer's connection, for statements that cannot run within a transaction.
    pub fn maintain<T>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut writer = self.writer.lock();
        let db = self.usable(&mut writer)?;
        if let Connection::Sqlite(db) = db {
            db.busy_timeout(DATABASE_TIMEOUT)?;
        }
        self.set_durability(db, Durability::Now)?;
        work(db)
    }

    fn set_durability(&self, writer: &Connection, durability: Durability) -> Result<(), Error> {
        let defers = durability == Durability::Deferred;
        if self.is_deferring.load(Relaxed) != defers {
            writer.batch(if defers {
                "PRAGMA synchronous = NORMAL"
            } else {
                "PRAGMA synchronous = FULL"
            })?;
            self.is_deferring.store(defers, Relaxed);
        }
        Ok(())
    }

    /// Copies a snapshot of an SQLite database to a new file, while writes continue.
    pub fn copy_to(&self, file: &Path) -> Result<(), Error> {
        let file = file.to_str().ok_or_else(|| Error::incompatible("the path is not UTF-8"))?;
        self.read(|db| db.run("VACUUM INTO ?", &[&file]).map(drop))
    }

    fn acquire_reader(&self, length: ReadLength) -> Result<ReaderGuard<'_>, Error> {
        let is_long = length == ReadLength::Long;
        let mut readers = self.readers.lock();
        if self.is_shared() {
            let is_full = |readers: &mut Readers| {
                readers.in_use >= self.schema.readers
                    || is_long && readers.in_long_use >= LONG_READERS
            };
            if self.returned.wait_while_for(&mut readers, is_full, DATABASE_TIMEOUT).timed_out() {
                return Err(Error::Busy);
            }
        }
        readers.in_use += 1;
        readers.in_long_use += usize::from(is_long);
        Ok(ReaderGuard { from: self, connection: readers.idle.pop(), is_long })
    }

    /// Returns the kept connection, or reconnects if there is none or the server has closed it.
    fn usable<'a>(&self, kept: &'a mut Option<Connection>) -> Result<&'a Connection, Error> {
        let open = kept
            .take()
            .filter(|connection| !matches!(connection, Connection::Postgres(db) if db.is_closed()));
        Ok(kept.insert(match (open, &self.location) {
            (Some(open), _) => open,
            (None, Location::Sqlite(path)) => Connection::Sqlite(sqlite::connect(path)?),
            (None, Location::Postgres(server)) => {
                let new = Connection::Postgres(server.connect(self.schema.name)?);
                self.check_identity(&new).map(|()| new)?
            }
        }))
    }
}

fn in_snapshot<T, E: From<Error>>(
    db: &Connection,
    work: impl FnOnce(&Connection) -> Result<T, E>,
) -> Result<T, E> {
    let _transaction = Transaction { db, is_committed: false };
    db.batch(db.pick("BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"))?;
    work(db)
}

impl Drop for ReaderGuard<'_> {
    fn drop(&mut self) {
        let mut readers = self.from.readers.lock();
        readers.in_use -= 1;
        readers.in_long_use -= usize::from(self.is_long);
        if readers.idle.len() < KEPT_READERS {
            readers.idle.extend(self.connection.take());
        }
        self.from.returned.notify_all();
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if !self.is_committed {
            let _ = self.db.batch("ROLLBACK");
        }
    }
}

impl Location {
    /// Whether another server is using the store. A node that has only just connected is starting
    /// too, and does not count.
    fn is_served(&self, db: &Connection) -> Result<bool, Error> {
        let nodes = format!(
            "SELECT FROM pg_stat_activity WHERE datname = current_database()
             AND application_name LIKE '{SERVER_PREFIX}%' AND pid <> pg_backend_pid()
             AND backend_start < now() - interval '5 s'"
        );
        match self {
            Location::Postgres(_) => db.exists(&nodes, &[]),
            Location::Sqlite(path) => {
                let lock = std::fs::File::open(path.with_file_name(SERVER_LOCK));
                Ok(lock.is_ok_and(|file| {
                    matches!(file.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock))
                }))
            }
        }
    }
}
