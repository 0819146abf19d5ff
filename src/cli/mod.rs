//! The definition of the command line. Once a command or a flag has been released, it must keep working.
//!
//! The doc comments on variants and fields are the `--help` text and the manual page. The argument structs
//! have none, because clap would use them as the description of a command.

mod benchmark;
mod command;
mod common;
mod data;
mod db;

pub use benchmark::*;
pub use command::*;
pub use data::*;
pub use db::DbCommand;
