//! All databases of a server.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use identity::Accounts;
use parking_lot::Mutex;
use sql_parser::Parser;

use crate::database::{Database, Environment};

/// Nothing here connects to a database until an instance does.
pub struct Databases {
    pub(crate) parser: Parser,
    pub(crate) environment: Arc<Environment>,
    by_name: Mutex<HashMap<String, Arc<Database>>>,
}

impl Databases {
    /// `accounts` adds a user for each unknown person, after which `refresh_users` has the monitor load them.
    pub fn new(
        parser: Parser,
        accounts: Accounts,
        refresh_users: impl Fn() -> BoxFuture<'static, ()> + Send + Sync + 'static,
    ) -> Databases {
        let environment = Environment {
            accounts,
            refresh_users: Box::new(refresh_users),
            closings: Default::default(),
        };
        Databases { parser, environment: Arc::new(environment), by_name: Mutex::default() }
    }

    /// The database with these settings, which takes the place of one with other settings.
    pub(crate) fn get(&self, settings: &Arc<config::Database>) -> Arc<Database> {
        let mut by_name = self.by_name.lock();
        if let Some(current) =
            by_name.get(&settings.name).filter(|current| current.settings == *settings)
        {
            return current.clone();
        }
        let new = Arc::new(Database::new(settings.clone(), self.environment.clone()));
        if let Some(old) = by_name.insert(settings.name.clone(), new.clone()) {
            old.retire();
        }
        new
    }
}
