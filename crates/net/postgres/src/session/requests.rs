//! Judges the statements in a client's requests, and queues the requests for the server.

use std::sync::Arc;

use bytes::BytesMut;
use pgwire::messages::response::EmptyQueryResponse;
use postgres_protocol::IsNull;
use postgres_protocol::message::frontend;
use rows::{Allowed, Kind, Statement};
use sql_parser::{Piece, split};

use super::attach::{Outcome, or_refuse};
use super::state::{Expect, Portal, Prepared, Running, Session, Undo};
use crate::client::is_valid_name;
use crate::error::{Fatal, SqlError};

impl Session<'_> {
    pub async fn parse(&mut self, name: String, text: String, types: Vec<u32>) -> Outcome {
        or_refuse!(self.refresh().await?);
        if !name.is_empty() && self.statements.contains_key(&name) {
            return Ok(Err(SqlError::new(
                "42P05",
                format!("prepared statement \"{name}\" already exists"),
            )));
        }
        let prepared = or_refuse!(self.prepare(text, Some(types)).await);
        or_refuse!(self.check(&prepared.statement).await);
        or_refuse!(self.attach().await?);
        self.queue_parse(&name, &prepared)?;
        let old = self.statements.insert(name.clone(), prepared);
        self.expect(Expect::Acknowledgement, Undo::Statement(name, old));
        Ok(Ok(()))
    }

    pub async fn bind(&mut self, portal: String, statement: &str, frame: &BytesMut) -> Outcome {
        or_refuse!(self.refresh().await?);
        let prepared = or_refuse!(self.statement(statement));
        if !portal.is_empty() {
            self.transaction
                .bound_portals
                .insert(portal.clone(), or_refuse!(self.budget.charge(0)));
        }
        let allowed = or_refuse!(self.admit(&prepared).await?);
        self.queue_presence(statement, &prepared)?;
        self.connection()?.output.extend_from_slice(frame);
        self.transaction.has_state |= !portal.is_empty();
        self.portals.insert(portal.clone(), Portal { prepared, allowed });
        self.expect(Expect::Acknowledgement, Undo::Portal(portal));
        Ok(Ok(()))
    }

    pub async fn describe(&mut self, variant: u8, name: &str) -> Outcome {
        or_refuse!(self.refresh().await?);
        let prepared = or_refuse!((variant == b'S').then(|| self.statement(name)).transpose());
        match prepared {
            Some(prepared) => {
                or_refuse!(self.admit(&prepared).await?);
                self.queue_presence(name, &prepared)?;
            }
            None => or_refuse!(self.attach().await?),
        }
        frontend::describe(variant, name, &mut self.connection()?.output)
            .map_err(SqlError::protocol)?;
        self.expect(Expect::Description, Undo::Nothing);
        Ok(Ok(()))
    }

    pub async fn close(&mut self, variant: u8, name: String) -> Outcome {
        or_refuse!(self.refresh().await?);
        or_refuse!(self.attach().await?);
        frontend::close(variant, &name, &mut self.connection()?.output)
            .map_err(SqlError::protocol)?;
        let undo = if variant == b'S' {
            self.connection()?.prepared.remove(&name);
            let old = self.statements.remove(&name);
            Undo::Statement(name, old)
        } else {
            self.transaction.has_changed_cursors |= self.is_pinned;
            self.portals.remove(&name);
            Undo::Nothing
        };
        self.expect(Expect::Acknowledgement, undo);
        Ok(Ok(()))
    }

    /// Serves a simple query. Its statements go to the server one by one in the extended protocol, which
    /// takes one statement at a time and commits only when ppce says so.
    pub async fn query(&mut self, sql: &str) -> Result<(), Fatal> {
        // Earlier requests may yet fail, and then this one is skipped.
        self.drain().await?;
        if self.is_skipping {
            return Ok(());
        }
        self.statements.remove("");
        self.portals.remove("");
        let mut pieces = split(sql).peekable();
        let mut count = 0;
        while let Some(piece) = pieces.next().filter(|_| !self.is_skipping) {
            let is_only = count == 0 && pieces.peek().is_none();
            match self.run_piece(&piece, is_only).await? {
                Ok(Sent::Nothing) => continue,
                Ok(Sent::Query) => return self.finish_sync().await,
                Ok(Sent::Extended) => self.limit_queue().await?,
                Err(error) => self.fail(error).await?,
            }
            count += 1;
        }
        if count == 0 {
            self.client.push(&EmptyQueryResponse::new());
        }
        self.sync().await
    }

    async fn run_piece(&mut self, piece: &Piece<'_>, is_only: bool) -> Outcome<Sent> {
        or_refuse!(self.refresh().await?);
        let statement = or_refuse!(self.databases.parser.parse(piece).await);
        if statement.kind == Kind::Empty {
            return Ok(Ok(Sent::Nothing));
        }
        let prepared =
            or_refuse!(self.new_prepared(piece.text.to_owned(), Some(Vec::new()), statement));
        let allowed = or_refuse!(self.admit(&prepared).await?);
        self.connection()?.prepared.remove("");
        // A plain read costs the server less as a simple query. Without a semicolon, it can only be one statement.
        let is_plain =
            matches!(prepared.statement.kind, Kind::Query | Kind::CopyTo) && !allowed.may_write;
        let could_commit = self.transaction.may_have_written && !self.transaction.is_block;
        if is_only
            && is_plain
            && !could_commit
            && self.pending.is_empty()
            && !piece.text.contains(';')
        {
            self.note_effects(&prepared.statement, &allowed)?;
            frontend::query(piece.text, &mut self.connection()?.output)
                .map_err(SqlError::protocol)?;
            self.expect(
                Expect::Query(Running { prepared: Some(prepared), allowed }),
                Undo::Nothing,
            );
            return Ok(Ok(Sent::Query));
        }
        let buffer = &mut self.connection()?.output;
        frontend::parse("", piece.text, [], buffer).map_err(SqlError::protocol)?;
        queue_bind("", "", buffer)?;
        frontend::describe(b'P', "", buffer).map_err(SqlError::protocol)?;
        self.expect_hidden(Expect::Acknowledgement, Undo::Nothing);
        self.expect_hidden(Expect::Acknowledgement, Undo::Nothing);
        self.expect(Expect::RowDescription, Undo::Nothing);
        Ok(self.run_portal("", 0, prepared, allowed).await?.map(|()| Sent::Extended))
    }

    /// Parses a text that must be one statement.
    pub async fn prepare(
        &mut self,
        text: String,
        types: Option<Vec<u32>>,
    ) -> Result<Arc<Prepared>, SqlError> {
        let mut found = None;
        for piece in split(&text) {
            let statement = self.databases.parser.parse(&piece).await?;
            if statement.kind != Kind::Empty && found.replace(statement).is_some() {
                return Err(SqlError::new(
                    "42601",
                    "cannot insert multiple commands into a prepared statement",
                ));
            }
        }
        let statement = found
            .unwrap_or_else(|| Arc::new(Statement { kind: Kind::Empty, ..Statement::default() }));
        self.new_prepared(text, types, statement)
    }

    pub fn new_prepared(
        &mut self,
        text: String,
        types: Option<Vec<u32>>,
        statement: Arc<Statement>,
    ) -> Result<Arc<Prepared>, SqlError> {
        let _charge =
            self.budget.charge(2 * text.len() + 4 * types.as_ref().map_or(0, Vec::len))?;
        self.next_statement += 1;
        Ok(Arc::new(Prepared { id: self.next_statement, text, types, statement, _charge }))
    }

    /// Decides a statement under the current allow-list, and readies a connection for it.
    async fn admit(&mut self, prepared: &Prepared) -> Outcome<Allowed> {
        let statement = &prepared.statement;
        let allowed = or_refuse!(self.check(statement).await);
        let named = match &statement.kind {
            Kind::Execute(name) | Kind::Deallocate(Some(name)) => {
                Some((name, or_refuse!(self.statement(name))))
            }
            Kind::Prepare(name)
                if prepared.types.is_some()
                    && (self.statements.contains_key(name) || !is_valid_name(name)) =>
            {
                return Ok(Err(SqlError::new(
                    "42P05",
                    format!("prepared statement \"{name}\" already exists"),
                )));
            }
            _ => None,
        };
        if let Some((_, inner)) = &named {
            or_refuse!(self.check(&inner.statement).await);
        }
        or_refuse!(self.attach().await?);
        // Before other statements, a query would take the snapshot that `SET TRANSACTION` must precede.
        if matches!(
            statement.kind,
            Kind::Query
                | Kind::CopyTo
                | Kind::DeclareCursor
                | Kind::Fetch(_)
                | Kind::Execute(_)
                | Kind::Prepare(_)
        ) {
            self.queue_binding()?;
        }
        if let Some((name, inner)) = named {
            self.queue_presence(name, &inner)?;
        }
        Ok(Ok(allowed))
    }

    async fn check(&mut self, statement: &Statement) -> Result<Allowed, SqlError> {
        let refused = match self.verified.allow_list.check(statement) {
            Ok(allowed) => return Ok(allowed),
            Err(refused) => refused,
        };
        Box::pin(self.monitor.refuse_statement(&self.saved.database, refused.refusal.clone()))
            .await;
        Err(refused.into())
    }

    pub fn statement(&self, name: &str) -> Result<Arc<Prepared>, SqlError> {
        let unknown =
            || SqlError::new("26000", format!("prepared statement \"{name}\" does not exist"));
        self.statements.get(name).cloned().ok_or_else(unknown)
    }

    /// Prepares a statement on this connection, unless that has it.
    pub fn queue_presence(&mut self, name: &str, prepared: &Prepared) -> Result<(), SqlError> {
        if self.connection()?.prepared.get(name) == Some(&prepared.id) {
            return Ok(());
        }
        if prepared.types.is_some() {
            self.queue_parse(name, prepared)?;
            self.expect_hidden(Expect::Acknowledgement, Undo::Presence(name.to_owned()));
            return Ok(());
        }
        self.queue_close(name)?;
        self.queue_own(&prepared.text, &[], false)?;
        self.connection()?.prepared.insert(name.to_owned(), prepared.id);
        if let Some(last) = self.pending.back_mut() {
            last.undo = Undo::Presence(name.to_owned());
        }
        Ok(())
    }

    /// The server may have a statement of this name that the session has lost track of.
    pub fn queue_close(&mut self, name: &str) -> Result<(), SqlError> {
        frontend::close(b'S', name, &mut self.connection()?.output).map_err(SqlError::protocol)?;
        self.expect_hidden(Expect::Acknowledgement, Undo::Presence(name.to_owned()));
        Ok(())
    }

    fn queue_parse(&mut self, name: &str, prepared: &Prepared) -> Result<(), SqlError> {
        // The server looks names up as it parses, which it may only do under the instance's role.
        if !prepared.statement.relations.is_empty() {
            self.queue_binding()?;
        }
        if !name.is_empty() {
            self.queue_close(name)?;
        }
        let connection = self.connection()?;
        connection.prepared.insert(name.to_owned(), prepared.id);
        let types = prepared.types.iter().flatten().copied();
        frontend::parse(name, &prepared.text, types, &mut connection.output)
            .map_err(SqlError::protocol)
    }
}

/// How a statement of a simple query has been sent.
enum Sent {
    Nothing,
    Query,
    Extended,
}

impl Prepared {
    /// `EXECUTE` could otherwise run a `COMMIT` that was prepared through the protocol.
    pub fn can_be_executed(&self) -> Result<(), SqlError> {
        let is_query = self.types.is_none() || self.statement.kind == Kind::Query;
        is_query
            .then_some(())
            .ok_or_else(|| SqlError::new("42501", "ppce lets EXECUTE run only queries"))
    }
}

fn queue_bind(portal: &str, statement: &str, buffer: &mut BytesMut) -> Result<(), SqlError> {
    let bound = frontend::bind(portal, statement, [], [(); 0], |(), _| Ok(IsNull::Yes), [], buffer);
    bound.map_err(|_| SqlError::protocol("a name has a NUL"))
}
