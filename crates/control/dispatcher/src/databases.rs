//! Gives the PostgreSQL endpoint what it needs from the rest of the server.

use std::sync::Arc;

use audit::Actor;
use identity::Accounts;
use monitor::Administration;
use postgres::Databases;
use privsep::HelperRole;
use runtime::Host;
use sql_parser::Parser;
use store::AsyncStore;

pub(crate) fn start(host: &Arc<Host>, monitor: &Administration, store: &AsyncStore) -> Databases {
    let (host, monitor) = (host.clone(), monitor.clone());
    let accounts = Accounts { store: store.blocking().clone(), by: Actor::System };
    Databases::new(Parser::new(move || host.helper(HelperRole::SqlParser)), accounts, move || {
        // A refresh must not be broken off. If it fails, the new user stays unknown, and is refused.
        let monitor = monitor.clone();
        let refreshed = tokio::spawn(async move { monitor.refresh().await });
        Box::pin(async { _ = refreshed.await })
    })
}
