//! A connection to a database as its owner.

use std::sync::Arc;
use std::time::Duration;

use errors::{Error, Kind};
use rows::{Catalog, Schema};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::{ClientConfig, RootCertStore};
use tokio::task::AbortHandle;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const OLDEST_VERSION: i32 = 15;

type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

pub struct Owner {
    pub settings: Arc<config::Database>,
    pub client: Client,
    connection: AbortHandle,
}

impl Owner {
    pub async fn connect(settings: &Arc<config::Database>) -> Result<Owner, Error> {
        Owner::connect_as(settings, None).await
    }

    /// `login` has a user and a password to use in place of the owner's.
    pub(crate) async fn connect_as(
        settings: &Arc<config::Database>,
        login: Option<(&str, &str)>,
    ) -> Result<Owner, Error> {
        let name = &settings.name;
        let url = settings.url.as_ref().map_err(|invalid| {
            Error::invalid(format!("database {name:?}: {}", invalid.message))
                .with_optional_help(invalid.help.as_ref())
        })?;
        let mut config = url.settings.clone();
        if let Some((user, password)) = login {
            config.user(user).password(password);
        }
        config.application_name("ppce").keepalives_idle(Duration::from_secs(10));
        let connecting = config.connect(MakeRustlsConnect::new(tls_config(settings)?));
        let unreachable = |why: String| {
            let help = why
                .contains("certificate")
                .then_some("`ca` can name the PEM file of the server's authority");
            Error::unavailable(format!("cannot connect to database {name:?} at {url}: {why}"))
                .with_optional_help(help)
        };
        let (client, connection) = (tokio::time::timeout(CONNECT_TIMEOUT, connecting).await)
            .map_err(|_| unreachable("it does not answer".to_owned()))?
            .map_err(|error| unreachable(describe(&error)))?;
        let owner = Owner {
            settings: settings.clone(),
            client,
            connection: tokio::spawn(connection).abort_handle(),
        };
        let sql = "SELECT current_setting('server_version_num')::integer / 10000, set_config('jit', 'off', false)";
        let version: i32 = owner.query_one(sql, &[]).await?.get(0);
        if let Some(scratch) = &settings.scratch {
            owner.query("SELECT set_config('search_path', $1 || ', ' || current_setting('search_path'), false)", &[scratch]).await?;
        }
        if version < OLDEST_VERSION {
            let message = format!(
                "database {name:?} runs PostgreSQL {version}, and ppce needs {OLDEST_VERSION} or later"
            );
            return Err(Error::invalid(message));
        }
        Ok(owner)
    }

    pub(crate) async fn run(&self, sql: &str) -> Result<(), Error> {
        self.client
            .batch_execute(&self.settings.localize(sql))
            .await
            .map_err(|error| self.failed(&error))
    }

    pub(crate) async fn query(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row>, Error> {
        self.client
            .query(&*self.settings.localize(sql), parameters)
            .await
            .map_err(|error| self.failed(&error))
    }

    pub(crate) async fn query_one(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<Row, Error> {
        self.client
            .query_one(&*self.settings.localize(sql), parameters)
            .await
            .map_err(|error| self.failed(&error))
    }

    pub(crate) async fn prepare(&self, sql: &str) -> Result<Statement, Error> {
        self.client.prepare(&self.settings.localize(sql)).await.map_err(|error| self.failed(&error))
    }

    pub(crate) fn failed(&self, error: &tokio_postgres::Error) -> Error {
        let kind = if error.as_db_error().is_some() { Kind::Upstream } else { Kind::Unavailable };
        Error::new(kind, format!("database {:?}: {}", self.settings.name, describe(error)))
    }

    /// Matches the declared tables with the catalog.
    pub fn schema<'a>(&'a self, catalog: &'a Catalog) -> Result<Schema<'a>, Error> {
        Schema::new(&self.settings.rules, catalog).map_err(|error| {
            let table = error.table.map(|name| format!(", table {name:?}")).unwrap_or_default();
            Error::invalid(format!("database {:?}{table}: {}", self.settings.name, error.message))
                .with_help(error.help)
        })
    }
}

/// A server that hangs must not keep the connection open.
impl Drop for Owner {
    fn drop(&mut self) {
        self.connection.abort();
    }
}

/// The settings that verify the server's certificate and its name.
pub fn tls_config(settings: &config::Database) -> Result<ClientConfig, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &settings.ca {
        Some(file) => http_client::certificates(file)?,
        None if settings.url.as_ref().is_ok_and(|url| url.uses_tls()) => {
            rustls_native_certs::load_native_certs().certs
        }
        None => Vec::new(),
    });
    let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(Error::internal)?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// The server's message without its details, which may quote a row.
fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(reported), _) => reported.message().to_owned(),
        (None, Some(cause)) => cause.to_string(),
        (None, None) => error.to_string(),
    }
}
