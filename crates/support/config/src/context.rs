//! What the validation of one table needs to know about the rest of the configuration.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use policy::Policy;

use crate::error::Invalid;

/// The settings that have been validated so far.
pub(crate) struct Context<'a> {
    /// The absolute path of the configuration file.
    pub file: &'a Path,
    pub listen: SocketAddr,
    pub domain: &'a str,
    pub policy: &'a Policy,
    pub databases: &'a dyn Databases,
    pub listeners: &'a dyn Listeners,
}

/// The addresses that a configuration listens on.
pub(crate) trait Listeners {
    /// Names the setting or the app whose address clashes with `address`.
    fn holder_of(&self, address: SocketAddr) -> Option<String>;
}

/// The databases that a configuration declares.
pub(crate) trait Databases {
    fn names(&self) -> Vec<&str>;
    fn address_of(&self, name: &str) -> Option<&DatabaseAddress>;
}

/// Where an instance finds a database.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DatabaseAddress {
    /// The server's name or IP address, unless that is loopback.
    pub host: Option<String>,
    pub port: u16,
    /// Whether the settings have a `port`, which must then be open on 127.0.0.1.
    pub has_port: bool,
    /// The name of the database on its server.
    pub name: String,
}

impl Context<'_> {
    /// Resolves a path in a setting against the directory of the configuration file.
    pub fn path(&self, path: &str) -> PathBuf {
        self.file.parent().unwrap_or(Path::new("/")).join(path).components().collect()
    }

    /// Refuses an address that something else in the configuration listens on.
    pub fn check_free(&self, key: &str, address: SocketAddr) -> Result<(), Invalid> {
        let Some(holder) = self.listeners.holder_of(address) else { return Ok(()) };
        Err(Invalid::new(key, format!("{holder} has that port already")).help("choose another"))
    }
}
