//! Reads the server's responses, and matches each with its request.

use bytes::BytesMut;
use pgwire::messages::response::{ReadyForQuery, TransactionStatus};
use policy::Refusal;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use rows::{Kind, REPORT_CODE, Report};

use super::state::{Expect, Pending, Session, Undo};
use crate::error::{Fatal, INSUFFICIENT_PRIVILEGE, Origin, SqlError};
use crate::server::lost;

/// A result is delivered in parts of this size.
const MAX_HELD: usize = 256 << 10;
/// The errors that can tell of another row, which may be hidden: a unique key, a foreign key, an exclusion,
/// and a refusal by a policy or a trigger.
const CONFLICTS: [&str; 4] = ["23505", "23503", "23P01", INSUFFICIENT_PRIVILEGE];

enum Notice {
    Report(usize, Report),
    ForLog,
    Other,
}

impl Session<'_> {
    /// Waits for all the responses that the server owes.
    pub async fn drain(&mut self) -> Result<(), Fatal> {
        let Some(refusal) = self.read_responses().await? else { return Ok(()) };
        self.client.output.truncate(self.reports.output_start);
        self.discard_pending().await?;
        self.send_error(&refusal);
        Ok(())
    }

    /// Fails the current request, and the transaction with it, as an error from the server would.
    pub async fn fail(&mut self, error: SqlError) -> Result<(), Fatal> {
        self.drain().await?;
        if self.is_skipping {
            return Ok(());
        }
        if self.transaction.is_block {
            self.attach().await??;
        }
        if self.lease.is_some() {
            self.discard_pending().await?;
        }
        self.send_error(&error);
        // A client that has sent `Flush` may be waiting for this, and PostgreSQL too sends an error at once.
        self.deliver().await
    }

    /// Ends a series of requests. Outside a transaction block, this commits.
    pub async fn sync(&mut self) -> Result<(), Fatal> {
        let is_writing =
            |pending: &Pending| pending.running().is_some_and(|running| running.allowed.may_write);
        if self.transaction.may_have_written
            && (!self.transaction.is_block || self.pending.iter().any(is_writing))
        {
            self.drain().await?;
            if !self.transaction.is_block && !self.is_skipping {
                self.prepare_commit().await?;
            }
        }
        if self.lease.is_some() {
            frontend::sync(&mut self.connection()?.output);
            self.expect(Expect::Ready, Undo::Nothing);
        }
        self.finish_sync().await
    }

    /// Waits for `ReadyForQuery`, and passes everything on.
    pub async fn finish_sync(&mut self) -> Result<(), Fatal> {
        self.drain().await?;
        let status = match (self.transaction.is_block, self.transaction.is_failed) {
            (false, _) => TransactionStatus::Idle,
            (true, false) => TransactionStatus::Transaction,
            (true, true) => TransactionStatus::Error,
        };
        if self.lease.is_some() && !self.transaction.is_block {
            self.end_transaction().await?;
        }
        self.report_parameters();
        self.client.push(&ReadyForQuery::new(status));
        self.is_skipping = false;
        self.is_ready = true;
        self.deliver().await
    }

    /// Stops at a write that is refused, and returns why. That statement is then the first that is pending.
    async fn read_responses(&mut self) -> Result<Option<SqlError>, Fatal> {
        if self
            .pending
            .back()
            .is_some_and(|last| !matches!(last.expect, Expect::Ready | Expect::Query(_)))
        {
            frontend::flush(&mut self.connection()?.output);
        }
        let mut long_row = None;
        while !self.pending.is_empty() {
            let Some(frame) = self.connection()?.next()? else {
                if let (None, Some(length)) = (&long_row, self.connection()?.long_message()) {
                    // The row before this one is delivered first, so only this one counts.
                    self.client.long_row = None;
                    long_row = Some(self.budget.charge(length)?);
                }
                self.connection()?.exchange().await?;
                continue;
            };
            let is_last = matches!(frame[0], b'C' | b's' | b'E');
            let held = self.client.output.len().max(self.reports.unjudged_bytes);
            if (is_last || held > MAX_HELD)
                && self.reports.has_writes()
                && let Err(refusal) = Box::pin(self.judge_writes()).await?
            {
                self.connection()?.put_back(frame);
                return Ok(Some(refusal));
            }
            if self.client.output.len() > MAX_HELD {
                self.require_policies(false);
                self.deliver().await?;
            }
            if let Some(conflict) = self.on_response(frame)? {
                Box::pin(self.monitor.refuse_statement(&self.saved.database, conflict)).await;
            }
            if long_row.is_some() {
                self.client.long_row = long_row.take();
            }
        }
        Ok(None)
    }

    /// Returns a refusal to audit-log, if there is one.
    fn on_response(&mut self, mut frame: BytesMut) -> Result<Option<Refusal>, SqlError> {
        let first =
            self.pending.front().ok_or_else(|| lost("it has sent more than was asked for"))?;
        let is_forwarded = first.is_forwarded;
        let tag = frame[0];
        match (tag, &first.expect) {
            (b'S', _) | (b'A', _) => {}
            (b'N', _) => self.on_notice(frame, is_forwarded)?,
            (b'E', _) => return self.on_error(frame),
            (b'Z', Expect::Ready | Expect::Query(_)) => {
                let Ok(Some(Message::ReadyForQuery(body))) = Message::parse(&mut frame) else {
                    return Err(lost("a message is malformed"));
                };
                self.transaction.is_block = body.status() != b'I';
                self.transaction.is_failed = body.status() == b'E';
                self.end_statement(true);
            }
            (b'1' | b'2' | b'3', Expect::Acknowledgement)
            | (b'T' | b'n', Expect::Description)
            | (b'T', Expect::RowDescription) => {
                self.forward(&frame, is_forwarded);
                self.end_statement(true);
            }
            (b'n', Expect::RowDescription) => self.end_statement(true),
            (b't', Expect::Description) | (b'T', Expect::Query(_)) => {
                self.forward(&frame, is_forwarded)
            }
            (b'D' | b'd' | b'H' | b'c', Expect::Execution(_) | Expect::Query(_)) => {
                self.reports.has_rows = true;
                self.forward(&frame, is_forwarded);
            }
            (b'C' | b'I' | b's', Expect::Execution(running) | Expect::Query(running)) => {
                let is_done = matches!(first.expect, Expect::Execution(_));
                let prepared = running.prepared.clone();
                let holds_cursor = tag == b's'
                    || prepared.as_ref().is_some_and(|it| it.statement.kind == Kind::DeclareCursor);
                self.require_policies(holds_cursor);
                if let Some(prepared) = prepared.filter(|_| tag == b'C') {
                    self.complete(&prepared, &frame[5..])?;
                }
                self.forward(&frame, is_forwarded);
                self.end_statement(is_done);
            }
            _ => {
                return Err(lost(format_args!(
                    "it has sent an unexpected message of type {:?}",
                    char::from(tag)
                )));
            }
        }
        Ok(None)
    }

    fn on_notice(&mut self, frame: BytesMut, is_forwarded: bool) -> Result<(), SqlError> {
        let (table, report) = match self.read_notice(frame.clone())? {
            Notice::Report(table, report) => (table, report),
            // It could be a query plan, which counts hidden rows.
            Notice::ForLog => return Ok(()),
            Notice::Other => {
                // A trigger's notice may quote a row.
                self.reports.has_rows = true;
                self.forward(&frame, is_forwarded);
                return Ok(());
            }
        };
        if matches!(report, Report::Write { .. }) {
            let running = self.pending.front().and_then(Pending::running);
            if !running.is_some_and(|running| running.allowed.may_write) {
                let message = "ppce cannot judge this write, because it did not expect one";
                return Err(SqlError::new(INSUFFICIENT_PRIVILEGE, message));
            }
            self.reports.unjudged_bytes += frame.len();
        }
        self.reports.add(table, report);
        Ok(())
    }

    fn read_notice(&self, mut frame: BytesMut) -> Result<Notice, SqlError> {
        let Ok(Some(Message::NoticeResponse(body))) = Message::parse(&mut frame) else {
            return Err(lost("a notice is malformed"));
        };
        let (notice, origin) = SqlError::from_fields(body.fields());
        if notice.code != REPORT_CODE {
            return Ok(if origin.is_for_log { Notice::ForLog } else { Notice::Other });
        }
        let tables = self.rights.database.settings.rules.tables.len();
        let report = Report::parse(&notice.message).filter(|(table, _)| *table < tables);
        let (table, report) = report.ok_or_else(|| lost("a policy's report is malformed"))?;
        Ok(Notice::Report(table, report))
    }

    /// The server skips all requests up to the next `Sync`.
    fn on_error(&mut self, frame: BytesMut) -> Result<Option<Refusal>, SqlError> {
        let (error, origin) = error_in(frame.clone())?;
        // A deferred key is checked only as the transaction commits.
        let may_conflict = self.transaction.may_have_written;
        // An error may quote a row. A cascade runs as the owner, so it may be one that no policy has reported.
        self.require_policies(true);
        if origin.is_nested {
            let rules = &self.rights.database.settings.rules;
            for write in &self.transaction.writes {
                let people = rules.people_in_label(write, self.rights.clearance.user());
                if !people.is_empty() {
                    self.reports.add(write.table, Report::Row(people));
                }
            }
        }
        self.forward(&frame, true);
        self.is_skipping = true;
        self.doubt_binding()?;
        self.undo_skipped()?;
        self.end_statement(false);
        let is_conflict = may_conflict && CONFLICTS.contains(&&*error.code);
        Ok(is_conflict
            .then_some(Refusal::Sql("a write conflicts with another row, which may be hidden")))
    }

    /// Makes the server's transaction fail, and drops the responses to all that has been queued. What that has
    /// read still counts, because a cursor can keep it past a rollback to a savepoint.
    async fn discard_pending(&mut self) -> Result<(), SqlError> {
        self.undo_skipped()?;
        self.doubt_binding()?;
        let connection = self.connection()?;
        // An error is the only way to make a transaction fail. This one shows in the server's log.
        connection.queue_own("SELECT ppce_has_refused_a_statement_of_this_transaction", &[]);
        frontend::flush(&mut connection.output);
        loop {
            match self.connection()?.next()? {
                Some(frame) if frame[0] == b'E' => break error_in(frame).map(drop)?,
                Some(frame) if frame[0] == b'N' => match self.read_notice(frame)? {
                    Notice::Report(_, Report::Write { .. }) | Notice::ForLog | Notice::Other => {}
                    Notice::Report(table, report) => self.reports.add(table, report),
                },
                Some(_) => {}
                None => self.connection()?.exchange().await?,
            }
        }
        self.end_statement(false);
        Ok(())
    }

    /// Takes back the requests up to the next `Sync`, last first.
    fn undo_skipped(&mut self) -> Result<(), SqlError> {
        let is_end = |pending: &Pending| matches!(pending.expect, Expect::Ready | Expect::Query(_));
        let count = self.pending.iter().position(is_end).unwrap_or(self.pending.len());
        let skipped: Vec<Pending> = self.pending.drain(..count).collect();
        for pending in skipped.into_iter().rev() {
            match pending.undo {
                Undo::Nothing => {}
                Undo::Presence(name) => _ = self.connection()?.prepared.remove(&name),
                Undo::Statement(name, old) => {
                    self.connection()?.prepared.remove(&name);
                    self.statements.remove(&name);
                    self.statements.extend(old.map(|old| (name, old)));
                }
                // The server may have the new portal or the old one, and the transaction has failed anyway.
                Undo::Portal(name) => _ = self.portals.remove(&name),
            }
        }
        Ok(())
    }

    /// If a statement has a result, and the policy of one of its tables has not reported, that policy may
    /// have just been turned off.
    fn require_policies(&mut self, even_without_rows: bool) {
        if let Some(running) = self.pending.front().and_then(Pending::running)
            && (even_without_rows || self.reports.has_rows || running.allowed.may_write)
        {
            self.reports.require(&running.allowed.filtered);
        }
    }

    fn end_statement(&mut self, is_answered: bool) {
        if is_answered {
            self.pending.pop_front();
        }
        self.reports.end_statement(self.client.output.len());
    }

    fn forward(&mut self, frame: &[u8], is_forwarded: bool) {
        if is_forwarded {
            self.client.output.extend_from_slice(frame);
        }
    }

    fn send_error(&mut self, error: &SqlError) {
        error.encode("ERROR", &mut self.client.output);
        self.is_skipping = true;
        self.end_statement(false);
    }
}

/// Fails if the error has ended the connection.
fn error_in(mut frame: BytesMut) -> Result<(SqlError, Origin), SqlError> {
    let Ok(Some(Message::ErrorResponse(body))) = Message::parse(&mut frame) else {
        return Err(lost("an error is malformed"));
    };
    match SqlError::from_fields(body.fields()) {
        (error, origin) if origin.is_fatal => Err(error),
        other => Ok(other),
    }
}
