//! The policy for rows in an app's own PostgreSQL database. Like `policy`, this crate decides from
//! values alone: there is no I/O, no clock and no `unsafe`.
//!
//! PostgreSQL filters the rows, and ppce decides everything else:
//!
//! 1. [`Schema`] matches the declared tables with the catalog, and [`Schema::script`] writes the roles,
//!    grants, policies and triggers. `sql/runtime.sql` has the functions that those call.
//! 2. Each connection is bound to a [`Clearance`], which is an instance's ceiling in a form that the
//!    policies can test.
//! 3. [`AllowList`] decides which statements may be sent at all.
//! 4. The policies send a [`Report`] for the rows that a statement reads and writes. The monitor turns
//!    each [`Read`] into a label, and has [`Database::may_write`] decide each [`Write`].

#![forbid(unsafe_code)]

mod access;
mod advice;
mod allow_list;
mod builtins;
mod catalog;
mod clearance;
mod policies;
mod report;
mod schema;
mod script;
mod statement;
mod stored_label;
mod subject;
mod table;
mod triggers;

pub use access::{NEW_PERSON, Read, Write, needs_role_to_add, person_named};
pub use advice::Advice;
pub use allow_list::{AllowList, Allowed, Refused};
pub use catalog::{Catalog, Column, ForeignKey, Function, Relation, RelationKind};
pub use clearance::{Clearance, People, Roles, is_read_by_role};
pub use report::{REPORT_CODE, Report, RowPerson};
pub use schema::{Schema, SchemaError};
pub use script::{FORMAT, STATE_SQL, Step, TEARDOWN_SQL};
pub use statement::{Kind, Name, Statement};
pub use stored_label::StoredLabel;
pub use subject::RowsAbout;
pub use table::{Database, PeopleColumn, Private, Table};
