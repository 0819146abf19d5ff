//! The file system operations, as methods of the file server's state.

mod attributes;
mod locks;
mod names;
mod reading;
mod saving;
mod writing;
