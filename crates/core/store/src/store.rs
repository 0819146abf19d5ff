//! Opens the store, on one machine or in a cluster.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::bodies::Draft;
use crate::cipher::SecretCipher;
use crate::disk::{self, Disk};
use crate::error::Error;
use crate::layout::{BODIES, MAIN_FILE};
use crate::log::Log;
use crate::os::create_private_directory;
use crate::reservation::Reserved;
use crate::sql::{Connection, Database, Postgres, schema};
use crate::unsynced::Unsynced;

/// An open store. Its methods are spread over this crate's modules, by the tables that they use.
pub struct Store {
    /// The state directory.
    pub(crate) state: PathBuf,
    pub(crate) db: Arc<Database>,
    /// The audit log is a separate database, so that no import or erasure holds up an audited read.
    pub(crate) log: Log,
    /// The directory that holds long bodies.
    pub(crate) bodies: PathBuf,
    pub(crate) reserved: Reserved,
    pub(crate) unsynced: Mutex<Unsynced>,
    pub(crate) default_quota: u64,
    pub(crate) cipher: SecretCipher,
    /// None outside a cluster.
    pub(crate) node: Option<ClusterNode>,
}

/// What the store needs to know about this node of a cluster.
#[derive(Clone)]
pub struct ClusterNode {
    pub name: String,
    /// A directory for homes that all nodes have mounted. Without it, each home stays on its node.
    pub shared: Option<PathBuf>,
}

impl Store {
    /// Opens the store in the directory `state`, and creates both if they are missing.
    pub(crate) fn open(state: &Path) -> Result<Store, Error> {
        // This takes a lock, because SQLite does not wait for another process that is also
        // switching a new file to WAL.
        let lock_state = || {
            create_private_directory(state)?;
            File::open(state).and_then(|directory| directory.lock().map(|()| directory))
        };
        let _lock = lock_state().map_err(|cause| Error::Open { path: state.to_owned(), cause })?;
        disk::release_reserve_for_command(state);
        let store = Store {
            db: Arc::new(Database::open(
                state.join(MAIN_FILE),
                "PRAGMA synchronous = FULL",
                &schema::MAIN,
            )?),
            log: Log::open(state)?,
            bodies: create_bodies_directory(state)?,
            state: state.to_owned(),
            reserved: Arc::default(),
            unsynced: Mutex::default(),
            default_quota: Disk::of(state)?.default_quota(),
            cipher: SecretCipher::default(),
            node: None,
        };
        // A crash may have left entries unlogged. If this fails, the next transaction logs them.
        let _ = store.sync();
        Ok(store)
    }

    /// Opens the store of a cluster, and creates it if it is missing. `state` holds this node's
    /// working files.
    pub(crate) fn connect(
        state: &Path,
        server: Postgres,
        secret: Option<&str>,
        node: ClusterNode,
    ) -> Result<Store, Error> {
        let server = Arc::new(server);
        let cipher = SecretCipher::new(secret);
        Ok(Store {
            bodies: create_bodies_directory(state)?,
            db: Arc::new(Database::connect(server.clone(), &schema::MAIN)?),
            log: Log::connect(server, &cipher)?,
            state: state.to_owned(),
            reserved: Arc::default(),
            unsynced: Mutex::default(),
            default_quota: Disk::of(state)?.default_quota(),
            cipher,
            node: Some(node),
        })
    }

    /// Whether a directory holds the store of a single machine.
    pub fn is_in(state: &Path) -> bool {
        state.join(MAIN_FILE).exists()
    }

    /// The application names of all clients that are connected to this PostgreSQL database.
    pub fn clients(&self) -> Result<Vec<String>, Error> {
        let sql = "SELECT DISTINCT application_name FROM pg_stat_activity
                   WHERE datname = current_database() AND application_name IS NOT NULL ORDER BY 1";
        self.db.read(|db| db.all(sql, &[], |row| row.get(0)))
    }

    /// The directory that holds `homes`.
    pub(crate) fn homes_root(&self) -> &Path {
        self.node.as_ref().and_then(|node| node.shared.as_deref()).unwrap_or(&self.state)
    }

    /// This node's name, in a cluster.
    pub(crate) fn node_name(&self) -> Option<&String> {
        self.node.as_ref().map(|node| &node.name)
    }

    /// Starts a new body, which stays in memory for as long as it is short.
    pub fn draft(&self) -> Draft {
        Draft::new(self.bodies.clone(), self.db.is_shared().then(|| self.db.clone()))
    }

    /// Creates an unnamed temporary file, for bytes that are not yet a body.
    pub fn scratch_file(&self) -> Result<File, Error> {
        Ok(tempfile::tempfile_in(&self.bodies)?)
    }

    pub fn disk(&self) -> std::io::Result<Disk> {
        Disk::of(&self.state)
    }

    /// Brings the reserve file to its full size, if the disk has the space. A cluster's node needs
    /// none.
    pub fn keep_reserve(&self) -> std::io::Result<()> {
        let disk = self.disk()?;
        if self.db.is_shared() { Ok(()) } else { disk::fill_reserve(&self.state, disk) }
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// Whether the store has never had a user, and has no record or registered app.
    pub fn is_unused(&self) -> Result<bool, Error> {
        let any =
            "SELECT 1 FROM changed UNION ALL SELECT 1 FROM records UNION ALL SELECT 1 FROM apps";
        self.db.read(|db| Ok(!db.exists(any, &[])?))
    }

    /// A number that rises with each change, by any process, to users and the facts about them, to
    /// the registered apps, to the labels of collections or to which homes are in use.
    pub fn revision(&self) -> Result<i64, Error> {
        self.db.read(|db| {
            revision(db).and_then(|revision| self.db.check_identity(db).map(|()| revision))
        })
    }
}

pub(crate) fn revision(db: &Connection) -> Result<i64, Error> {
    db.number("SELECT n FROM revision", &[])
}

fn create_bodies_directory(state: &Path) -> Result<PathBuf, Error> {
    let path = state.join(BODIES);
    match create_private_directory(&path) {
        Ok(()) => Ok(path),
        Err(cause) => Err(Error::Open { path, cause }),
    }
}
