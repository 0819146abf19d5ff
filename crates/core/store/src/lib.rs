//! The persistent state of ppce: users, records and the audit log. All SQL is here.
//!
//! The state is in SQLite, or for a cluster in PostgreSQL. Calls block, and several processes may
//! have one store open. [`Store`] returns records only for a [`policy::ReadProof`];
//! [`OperatorStore`] is the only way to read without one.

#![forbid(unsafe_code)]

mod apps;
mod async_store;
mod backup;
mod bodies;
mod budgets;
mod change;
mod cipher;
mod collections;
mod credentials;
mod disk;
mod error;
mod export;
mod homes;
mod labels;
mod layout;
mod log;
mod operator;
mod os;
mod people;
mod pieces;
mod provider;
mod quota;
mod records;
mod reservation;
mod secrets;
mod sql;
mod store;
mod sweep;
mod unlogged;
mod unsynced;
mod users;
mod version;

pub use async_store::{AsyncStore, AuditError, Edit, EditError, PendingEdit, Recheck, Recorder};
pub use backup::{CarriedOver, Restored, is_backup, restore};
pub use bodies::{Body, Content, Draft, MAX_RECORD};
pub use change::Change;
pub use credentials::{Digest, Session, SessionInfo, SignInMethods, Token};
pub use disk::{BLOCK, Disk};
pub use error::{Conflict, Error};
pub use export::write_json_line;
pub use homes::{Home, directory_size};
pub use labels::{decode_label, encode_label};
pub use log::{Author, Filter, Log, Share};
pub use operator::OperatorStore;
pub use people::Person;
pub use provider::{ProviderSession, Subject};
pub use records::{
    Attributes, CONTENT_TYPE_RULE, Expect, KeyTarget, Meta, NewRecord, Record, RecordKey,
    RecordSet, is_content_type,
};
pub use reservation::{Quota, Reservation};
pub use sql::Durability;
pub use sql::{Postgres, SERVER_LOCK, SERVER_PREFIX};
pub use store::{ClusterNode, Store};
pub use users::{Account, UserChange};
pub use version::Version;
