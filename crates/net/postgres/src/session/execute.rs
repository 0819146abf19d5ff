//! Runs a portal, and follows what each kind of statement does to the session.

use std::sync::Arc;

use postgres_protocol::message::frontend;
use rows::{Allowed, Kind, Statement};

use super::attach::{Outcome, or_refuse};
use super::state::{Expect, Prepared, Running, Session, Transaction, Undo};
use crate::client::is_valid_name;
use crate::error::SqlError;

impl Session<'_> {
    pub async fn execute(&mut self, name: &str, max_rows: i32) -> Outcome {
        or_refuse!(self.refresh().await?);
        let Some(portal) = self.portals.get_mut(name) else {
            return Ok(Err(SqlError::new("34000", format!("portal \"{name}\" does not exist"))));
        };
        // The portal holds locks from its first run on, so its policies cannot change after that.
        let allowed =
            Allowed { filtered: std::mem::take(&mut portal.allowed.filtered), ..portal.allowed };
        let prepared = portal.prepared.clone();
        self.transaction.has_state |= max_rows > 0;
        self.run_portal(name, max_rows, prepared, allowed).await
    }

    pub async fn run_portal(
        &mut self,
        name: &str,
        max_rows: i32,
        prepared: Arc<Prepared>,
        mut allowed: Allowed,
    ) -> Outcome {
        let statement = prepared.statement.clone();
        // A statement of ppce's own, and a `Bind` of a `PREPARE`d one, both stand for the query inside.
        let kind = if prepared.types.is_none() { &Kind::Query } else { &statement.kind };
        // What follows depends on how these turn out, and a refused write must not be followed by a rollback
        // to a savepoint or by a commit.
        let is_barrier = !matches!(
            kind,
            Kind::Empty
                | Kind::Query
                | Kind::CopyTo
                | Kind::Begin
                | Kind::Set
                | Kind::Reset
                | Kind::Fetch(_)
                | Kind::Inert
                | Kind::Execute(_)
        );
        if is_barrier {
            self.drain().await?;
        }
        if self.is_skipping {
            return Ok(Ok(()));
        }
        match kind {
            Kind::Commit if !self.prepare_commit().await? => {
                return self.abandon_commit().await.map(Ok);
            }
            // They would clear what the triggers have noted, and older servers commit before `DISCARD ALL`.
            Kind::DiscardAll | Kind::ResetAll if self.transaction.may_have_written => {
                return Ok(Err(SqlError::new(
                    "25001",
                    "DISCARD ALL and RESET ALL cannot run in a transaction that has written",
                )));
            }
            // That would run the portal's statement without the checks here.
            Kind::Fetch(name)
                if self.transaction.bound_portals.contains_key(name) || !is_valid_name(name) =>
            {
                return Ok(Err(SqlError::new(
                    "42501",
                    "ppce lets FETCH and MOVE use only cursors, and not the protocol's portals",
                )));
            }
            Kind::Prepare(name) => {
                allowed = Allowed::default();
                self.queue_close(name)?;
            }
            // The statement may have been replaced since the portal was bound.
            Kind::Execute(name) => {
                let inner = or_refuse!(self.statement(name));
                or_refuse!(inner.can_be_executed());
                let more = or_refuse!(self.verified.allow_list.check(&inner.statement));
                allowed.filtered.extend(more.filtered);
                allowed.may_write |= more.may_write;
                self.queue_presence(name, &inner)?;
                self.note_effects(&inner.statement, &allowed)?;
            }
            // A cursor or a deferred trigger may write, but only in a transaction that could already.
            Kind::Fetch(_) | Kind::SetConstraints => {
                allowed.may_write = self.transaction.may_have_written
            }
            _ => {}
        }
        self.note_effects(&statement, &allowed)?;
        frontend::execute(name, max_rows, &mut self.connection()?.output)
            .map_err(SqlError::protocol)?;
        // The server's own defaults are not those of the client's startup packet.
        let is_reset = |(name, _): &(&String, &String)| match kind {
            Kind::Reset => statement.settings.iter().any(|(reset, _)| reset == *name),
            _ => matches!(kind, Kind::ResetAll | Kind::DiscardAll),
        };
        let initial = self.saved.initial_settings.iter().filter(is_reset);
        let initial: Vec<_> = initial.map(|(name, value)| (name.clone(), value.clone())).collect();
        self.expect(
            Expect::Execution(Running { prepared: Some(prepared), allowed }),
            Undo::Nothing,
        );
        if !initial.is_empty() {
            self.queue_settings(initial)?;
        }
        if is_barrier {
            self.drain().await?;
        }
        Ok(Ok(()))
    }

    /// Notes what a statement may do, whether or not it will succeed.
    pub fn note_effects(
        &mut self,
        statement: &Statement,
        allowed: &Allowed,
    ) -> Result<(), SqlError> {
        let transaction = &mut self.transaction;
        let is_plain = matches!(
            statement.kind,
            Kind::Empty | Kind::Query | Kind::CopyTo | Kind::Begin | Kind::Inert | Kind::Execute(_)
        );
        transaction.has_state |= !is_plain
            || allowed.may_write
            || statement.locks_rows
            || statement.functions.iter().any(|function| function.name == "nextval")
            || !statement.settings.is_empty();
        transaction
            .changed_settings
            .extend(statement.settings.iter().map(|(name, _)| name.clone()));
        transaction.has_changed_cursors |=
            matches!(statement.kind, Kind::DeclareCursor | Kind::CloseCursor | Kind::DiscardAll);
        if matches!(statement.kind, Kind::ResetAll | Kind::ResetRole | Kind::DiscardAll) {
            transaction.changed_settings.extend(self.saved.settings.keys().cloned());
            transaction.has_rebound = true;
            self.doubt_binding()?;
        }
        if statement.settings.iter().any(|(name, _)| name.contains('.')) {
            self.connection()?.has_custom_settings = true;
        }
        if allowed.may_write && !self.transaction.allows_writes {
            self.allow_writes()?;
        }
        Ok(())
    }

    /// Without this, the policies refuse every write of the transaction.
    pub fn allow_writes(&mut self) -> Result<(), SqlError> {
        self.transaction.allows_writes = true;
        self.transaction.may_have_written = true;
        let setting = format!("{}writing", self.verified.secret);
        self.queue_own("SELECT pg_catalog.set_config($1, 'on', true)", &[&setting], false)
    }

    /// Follows a statement that has succeeded. `tag` is the server's word for what it has done.
    pub fn complete(&mut self, prepared: &Prepared, tag: &[u8]) -> Result<(), SqlError> {
        let has_ended = tag.starts_with(b"COMMIT") || tag.starts_with(b"ROLLBACK");
        let kind = &prepared.statement.kind;
        if has_ended != matches!(kind, Kind::Commit | Kind::Rollback | Kind::RollbackToSavepoint) {
            return Err(SqlError::protocol(
                "the server has run another statement than the portal was bound to",
            ));
        }
        match kind {
            Kind::Begin => {
                self.transaction.is_block = tag.starts_with(b"BEGIN") || tag.starts_with(b"START");
            }
            Kind::Commit | Kind::Rollback => {
                self.doubt_binding()?;
                let Transaction { changed_settings, has_changed_cursors, .. } =
                    std::mem::take(&mut self.transaction);
                self.transaction = Transaction {
                    changed_settings,
                    has_changed_cursors,
                    has_state: true,
                    ..Transaction::default()
                };
                self.portals.clear();
            }
            Kind::RollbackToSavepoint => {
                self.doubt_binding()?;
                self.transaction.is_failed = false;
            }
            Kind::Prepare(name) if prepared.types.is_some() => {
                let new =
                    self.new_prepared(prepared.text.clone(), None, prepared.statement.clone())?;
                self.connection()?.prepared.insert(name.clone(), new.id);
                self.statements.insert(name.clone(), new);
            }
            Kind::Deallocate(Some(name)) => {
                self.connection()?.prepared.remove(name);
                self.statements.remove(name);
            }
            Kind::Deallocate(None) | Kind::DiscardAll => {
                self.connection()?.prepared.clear();
                self.statements.retain(|name, _| name.is_empty());
            }
            _ => {}
        }
        Ok(())
    }
}
