//! `ppce check`: validates the configuration, and describes who can reach what.

mod apps;
mod databases;
mod policy;
mod trial;
mod validate;

pub use apps::describe_visibility;
pub use databases::warn_of_schema;
pub use validate::run;
