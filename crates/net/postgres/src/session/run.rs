//! Starts a session, serves its requests, and ends it when it loses its rights.

use std::sync::Arc;
use std::time::Duration;

use config::DatabaseTarget;
use monitor::InstanceMonitor;
use pgwire::messages::response::{ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::{Authentication, BackendKeyData, ParameterStatus, SecretKey};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::attach::{current_rights, lost_rights};
use super::state::{InUse, Session, Transaction};
use crate::client::{Client, Request};
use crate::databases::Databases;
use crate::error::{Fatal, SqlError};
use crate::instance::InstanceSessions;
use crate::startup::{self, Opening};

/// Requests are sent to the server once this many bytes or responses are waiting.
const MAX_QUEUED_BYTES: usize = 256 << 10;
const MAX_PENDING: usize = 4096;

/// Serves one connection from an instance to the address that has `targets`.
pub async fn serve(
    databases: &Databases,
    monitor: &InstanceMonitor,
    instance: &InstanceSessions,
    targets: &[DatabaseTarget],
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) {
    let mut client = Client::new(Box::new(stream), instance.budget.clone());
    let Err(Fatal::Error(error)) = open(databases, monitor, instance, targets, &mut client).await
    else {
        return;
    };
    if !client.is_sending {
        client.output.clear();
        error.encode("FATAL", &mut client.output);
        let _ = timeout(Duration::from_secs(1), client.send()).await;
    }
}

async fn open(
    databases: &Databases,
    monitor: &InstanceMonitor,
    instance: &InstanceSessions,
    targets: &[DatabaseTarget],
    client: &mut Client,
) -> Result<(), Fatal> {
    let (mut saved, is_new) = match startup::open(client, targets, &instance.budget).await? {
        Opening::New(saved) => (saved, true),
        Opening::Resumed(saved) => (saved, false),
        Opening::Cancel(key) => {
            instance.cancel(key).await;
            return Ok(());
        }
    };
    let name = saved.database.clone();
    let statements = std::mem::take(&mut saved.statements);
    // A spare copy may be made while the database is closed, and be used once that is open again.
    if !is_new && client.input.is_empty() {
        // An empty write tells a rewindable instance's connection that no response is owed.
        let _ = client.stream.write(&[]).await;
        client.receive().await?;
    }
    let rights_changes = monitor.watch_rights();
    let rights = current_rights(databases, monitor, &name)?;
    let in_use = InUse::default();
    let mut session = Session {
        id: Arc::default(),
        verified: rights.database.verified().await?,
        cancel_slot: instance.register(saved.cancel_key),
        transaction: Transaction { is_block: saved.suspended.is_some(), ..Transaction::default() },
        databases,
        monitor,
        budget: &instance.budget,
        client,
        saved,
        rights,
        rights_changes,
        lease: None,
        in_use: &in_use,
        statements: Default::default(),
        portals: Default::default(),
        next_statement: 0,
        pending: Default::default(),
        is_skipping: false,
        is_ready: true,
        is_pinned: false,
        reports: Default::default(),
    };
    if is_new {
        session.greet().await?;
    } else {
        session.restore(statements).await?;
    }
    let result = tokio::select! {
        biased;
        error = until_rights_narrow(databases, monitor, &name, &in_use) => Err(error.into()),
        result = session.run() => result,
    };
    // How a session ends may depend on the rows that it has read.
    Box::pin(session.settle_reads()).await?;
    result
}

/// Returns once the session's transaction or cursor has more than the instance may now see.
async fn until_rights_narrow(
    databases: &Databases,
    monitor: &InstanceMonitor,
    name: &str,
    in_use: &InUse,
) -> SqlError {
    let mut rights = monitor.watch_rights();
    let mut closings = databases.environment.closings.subscribe();
    loop {
        tokio::select! {
            Ok(()) = rights.changed() => {}
            Ok(()) = closings.changed() => {}
            else => std::future::pending().await,
        }
        let Some((database, clearance)) = in_use.lock().clone() else { continue };
        if let Some(error) = database.refusal() {
            return error;
        }
        match monitor.clearance(name) {
            Ok((settings, new)) if settings == database.settings && new.covers(&clearance) => {}
            _ => return lost_rights(),
        }
    }
}

impl Session<'_> {
    async fn greet(&mut self) -> Result<(), Fatal> {
        let fixed = [
            ("server_version", &*self.verified.server_version),
            ("server_encoding", &self.verified.server_encoding),
            ("client_encoding", "UTF8"),
            ("standard_conforming_strings", "on"),
            ("integer_datetimes", "on"),
            ("is_superuser", "off"),
            ("in_hot_standby", "off"),
        ];
        let inherited =
            self.verified.inherited_settings.iter().map(|(name, value)| (&**name, &**value));
        let reported = inherited.filter(|(name, _)| name.starts_with(char::is_uppercase));
        self.client.push(&Authentication::Ok);
        for (name, value) in fixed.into_iter().chain(reported).chain([("application_name", "")]) {
            // A date style has two parts, and a client may have given just one.
            let value = match self.saved.settings.get(&name.to_lowercase()) {
                Some(own) if name == "DateStyle" && own.eq_ignore_ascii_case("ISO") => "ISO, MDY",
                own => own.map_or(value, String::as_str),
            };
            self.saved.parameters.insert(name.to_owned(), value.to_owned());
            self.client.push(&ParameterStatus::new(name.to_owned(), value.to_owned()));
        }
        let (process, key) = self.saved.cancel_key;
        self.client.push(&BackendKeyData::new(process, SecretKey::I32(key)));
        self.client.push(&ReadyForQuery::new(TransactionStatus::Idle));
        self.client.send().await
    }

    async fn run(&mut self) -> Result<(), Fatal> {
        loop {
            let Some(request) = self.client.next()? else {
                self.receive().await?;
                continue;
            };
            let was_at_rest = self.is_at_rest();
            self.is_ready &= matches!(
                request,
                Request::Parse { .. }
                    | Request::Describe { variant: b'S', .. }
                    | Request::Close { variant: b'S', .. }
                    | Request::Flush
                    | Request::Freeze
                    | Request::Echo(_)
                    | Request::Ignored
            );
            let result = match request {
                Request::Terminate => return self.terminate(was_at_rest).await,
                Request::Freeze => self.freeze(was_at_rest).await.map(Ok)?,
                Request::Echo(responses) => {
                    self.client.output.unsplit(responses);
                    self.deliver().await.map(Ok)?
                }
                Request::Sync => self.sync().await.map(Ok)?,
                Request::Flush => {
                    self.drain().await?;
                    self.deliver().await.map(Ok)?
                }
                Request::Ignored => Ok(()),
                _ if self.is_skipping => Ok(()),
                Request::Query(sql) => self.query(&sql).await.map(Ok)?,
                Request::Parse { name, text, types } => self.parse(name, text, types).await?,
                Request::Bind { portal, statement, frame } => {
                    self.bind(portal, &statement, &frame).await?
                }
                Request::Describe { variant, name } => self.describe(variant, &name).await?,
                Request::Close { variant, name } => self.close(variant, name).await?,
                Request::Execute { portal, max_rows } => self.execute(&portal, max_rows).await?,
                Request::Refused { error, is_complete: false } => Err(error),
                Request::Refused { error, is_complete: true } => {
                    self.fail(error).await?;
                    self.sync().await.map(Ok)?
                }
            };
            if let Err(error) = result {
                self.fail(error).await?;
            }
            self.limit_queue().await?;
        }
    }

    pub(super) async fn limit_queue(&mut self) -> Result<(), Fatal> {
        let queued = self.connection().map_or(0, |connection| connection.output.len());
        if queued > MAX_QUEUED_BYTES || self.pending.len() > MAX_PENDING {
            self.drain().await?;
            self.deliver().await?;
        }
        Ok(())
    }
}
