//! `ppce check`: validates the configuration, and describes who can reach what.

mod apps;
mod policy;
mod trial;
mod validate;

pub use apps::describe_visibility;
pub use validate::run;
