//! One interface to SQLite and PostgreSQL.
//!
//! Statements are written in the SQL that the two have in common, with SQLite's `?` for parameters.
//! Each database has one writer at a time, so a transaction means the same in both.

mod connection;
mod database;
mod dialect;
mod postgres;
pub(crate) mod schema;
mod sqlite;
mod timeout;
mod value;

pub(crate) use connection::Connection;
pub(crate) use database::Database;
pub use database::{Durability, SERVER_LOCK, SERVER_PREFIX};
pub use postgres::Postgres;
pub(crate) use schema::Schema;
pub(crate) use timeout::DATABASE_TIMEOUT;
pub(crate) use value::{Param, Row, Values, values};
