//! Carries a session from a template to its copies.
//!
//! As a sandbox freezes a template, it asks each session for its state, and stores the reply in the
//! snapshot. Each copy then opens a connection of its own with that reply as the first packet.

use bytes::BufMut;
use rows::Kind;
use snapshot::sql_session::FREEZE_TAG;

use super::state::Session;
use crate::client::is_valid_name;
use crate::error::{Fatal, SqlError};
use crate::startup::SavedStatement;

impl Session<'_> {
    /// Replies with the packet, or with an empty message if the session has state that cannot be copied.
    pub async fn freeze(&mut self, is_at_rest: bool) -> Result<(), Fatal> {
        let can_be_copied = is_at_rest && (self.lease.is_none() || self.suspend().await?);
        let statements = self.statements.iter().map(|(name, prepared)| SavedStatement {
            name: name.clone(),
            text: prepared.text.clone(),
            types: prepared.types.clone(),
        });
        self.saved.statements = statements.collect();
        let packet = self.saved.to_packet().filter(|_| can_be_copied).unwrap_or_default();
        self.saved.statements.clear();
        self.client.output.put_u8(FREEZE_TAG);
        self.client.output.put_i32(packet.len() as i32 + 4);
        self.client.output.put_slice(&packet);
        self.deliver().await
    }

    /// Each statement is judged again when it is used.
    pub async fn restore(&mut self, statements: Vec<SavedStatement>) -> Result<(), SqlError> {
        for SavedStatement { name, text, types } in statements {
            let prepared = self.prepare(text, types).await?;
            let is_named_so =
                matches!(&prepared.statement.kind, Kind::Prepare(own) if *own == name);
            if !is_valid_name(&name) || prepared.types.is_none() && !is_named_so {
                return Err(SqlError::protocol("a saved statement has the wrong name"));
            }
            self.statements.insert(name, prepared);
        }
        Ok(())
    }
}
