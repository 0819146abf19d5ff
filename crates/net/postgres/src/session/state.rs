//! The state of a session.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use databases::Verified;
use monitor::InstanceMonitor;
use parking_lot::Mutex;
use policy::UserId;
use rows::{Allowed, Clearance, Statement, Write};
use tokio::sync::{Semaphore, watch};

use super::reports::Reports;
use crate::budget::{Budget, Charge};
use crate::client::Client;
use crate::database::Database;
use crate::databases::Databases;
use crate::error::SqlError;
use crate::instance::CancelSlot;
use crate::pool::{Lease, SessionId};
use crate::server::{ServerConnection, lost};
use crate::startup::SavedSession;

/// While a session has a server connection: its database, and the widest clearance that it has been bound to.
pub(super) type InUse = Mutex<Option<(Arc<Database>, Arc<Clearance>)>>;

pub(super) struct Session<'a> {
    pub id: SessionId,
    pub databases: &'a Databases,
    pub monitor: &'a InstanceMonitor,
    pub budget: &'a Budget,
    pub client: &'a mut Client,
    /// Its settings, and what the client has been told. The statements are in `statements`.
    pub saved: SavedSession,
    pub rights: Rights,
    pub rights_changes: watch::Receiver<()>,
    pub verified: Arc<Verified>,
    pub lease: Option<Lease>,
    pub in_use: &'a InUse,
    pub cancel_slot: Arc<CancelSlot>,
    pub statements: HashMap<String, Arc<Prepared>>,
    pub portals: HashMap<String, Portal>,
    pub next_statement: u64,
    /// The responses that the server owes, in order.
    pub pending: VecDeque<Pending>,
    /// Whether an error has been sent, so that all requests up to the next `Sync` are ignored.
    pub is_skipping: bool,
    /// Whether the client has at most prepared, described or closed statements since the last `ReadyForQuery`.
    pub is_ready: bool,
    /// Whether a `WITH HOLD` cursor ties the session to its connection.
    pub is_pinned: bool,
    pub transaction: Transaction,
    pub reports: Reports,
}

/// What the monitor has last said that the instance may see.
pub(super) struct Rights {
    pub is_bound: bool,
    pub database: Arc<Database>,
    pub clearance: Arc<Clearance>,
    pub share: Arc<Semaphore>,
}

pub(super) struct Prepared {
    /// Tells it from other statements that have had its name.
    pub id: u64,
    pub text: String,
    /// None if `text` is a `PREPARE` statement.
    pub types: Option<Vec<u32>>,
    pub statement: Arc<Statement>,
    pub _charge: Charge,
}

pub(super) struct Portal {
    pub prepared: Arc<Prepared>,
    pub allowed: Allowed,
}

/// It lasts until the server reports that no transaction is open.
#[derive(Default)]
pub(super) struct Transaction {
    /// Whether it is known to have begun with `BEGIN`. If not, a `Sync` may commit it.
    pub is_block: bool,
    pub is_failed: bool,
    /// Whether the server has been told to allow writes, at any time or at present.
    pub may_have_written: bool,
    pub allows_writes: bool,
    pub writes: BTreeSet<Write>,
    /// The people whom it has added, by the key of their link and their name.
    pub added: BTreeMap<(String, String), (UserId, String)>,
    /// Whether it has state that another connection could not take over, such as a lock or a cursor.
    pub has_state: bool,
    /// Whether it has changed the connection's binding, which a rollback would undo.
    pub has_rebound: bool,
    /// The settings that it may have changed.
    pub changed_settings: BTreeSet<String>,
    pub has_changed_cursors: bool,
    /// The names that it has given to portals with `Bind`.
    pub bound_portals: HashMap<String, Charge>,
}

pub(super) struct Pending {
    pub expect: Expect,
    /// Whether the client gets the response. It always gets an error.
    pub is_forwarded: bool,
    /// What to take back if the request fails or is skipped.
    pub undo: Undo,
}

pub(super) enum Expect {
    /// `ParseComplete`, `BindComplete` or `CloseComplete`.
    Acknowledgement,
    Description,
    /// The description that a simple query starts with. It has none if it returns no rows.
    RowDescription,
    Execution(Running),
    /// A simple query that was sent as it is. It ends with `ReadyForQuery`.
    Query(Running),
    Ready,
}

#[derive(Default)]
pub(super) struct Running {
    /// None for a statement of ppce's own.
    pub prepared: Option<Arc<Prepared>>,
    pub allowed: Allowed,
}

pub(super) enum Undo {
    Nothing,
    /// The server may lack this statement.
    Presence(String),
    Statement(String, Option<Arc<Prepared>>),
    Portal(String),
}

impl Session<'_> {
    pub fn connection(&mut self) -> Result<&mut ServerConnection, SqlError> {
        let connection = self.lease.as_mut().and_then(|lease| lease.connection.as_deref_mut());
        connection.ok_or_else(|| lost("the session has none"))
    }

    /// Whether the connection could be given up without a change to what the client has begun.
    pub fn is_at_rest(&self) -> bool {
        self.is_ready && self.pending.is_empty() && !self.is_skipping
    }

    /// Notes the response to a request of the client's.
    pub fn expect(&mut self, expect: Expect, undo: Undo) {
        self.pending.push_back(Pending { expect, is_forwarded: true, undo });
    }

    pub fn expect_hidden(&mut self, expect: Expect, undo: Undo) {
        self.pending.push_back(Pending { expect, is_forwarded: false, undo });
    }

    /// Queues a statement of ppce's own among the client's, in the same transaction.
    pub fn queue_own(
        &mut self,
        sql: &str,
        parameters: &[&str],
        may_write: bool,
    ) -> Result<(), SqlError> {
        self.connection()?.queue_own(sql, parameters);
        (0..4).for_each(|_| self.expect_hidden(Expect::Acknowledgement, Undo::Nothing));
        let running =
            Running { prepared: None, allowed: Allowed { may_write, ..Allowed::default() } };
        self.expect_hidden(Expect::Execution(running), Undo::Nothing);
        Ok(())
    }
}

impl Pending {
    pub fn running(&self) -> Option<&Running> {
        if let Expect::Execution(running) | Expect::Query(running) = &self.expect {
            Some(running)
        } else {
            None
        }
    }
}
