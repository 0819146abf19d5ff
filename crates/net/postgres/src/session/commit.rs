//! Has the monitor decide the writes of each statement, and of the whole transaction before it commits.

use std::collections::BTreeSet;

use policy::{Refusal, UserId};
use postgres_protocol::message::frontend;
use rows::{NEW_PERSON, Private, RowPerson, StoredLabel, Write};

use super::attach::{Outcome, or_refuse};
use super::reports::WrittenRow;
use super::state::{Expect, Session, Undo};
use crate::error::{Fatal, SqlError};

/// The most distinct combinations of a table and people in one transaction.
const MAX_WRITES: usize = 1_000_000;

impl Session<'_> {
    /// Decides the rows that the running statement has written so far, under the label that its reads give.
    pub async fn judge_writes(&mut self) -> Outcome {
        self.settle_reads().await?;
        let settings = self.rights.database.settings.clone();
        let mut accepted = BTreeSet::new();
        for row in self.reports.take_writes() {
            let name = &settings.rules.tables[row.table].name;
            let named = |error: SqlError| error.of(format_args!("the write to {name}"));
            let write = or_refuse!(self.resolve(&row).await.map_err(named));
            // A cascade has removed the parent that would say whose row this was. It was one of those that
            // the transaction has written.
            let mut causes = BTreeSet::new();
            if row.is_old && row.people.contains(&RowPerson::MissingParent) {
                let earlier = self.transaction.writes.iter().chain(&accepted);
                causes.extend(
                    earlier
                        .map(|write: &Write| write.people.clone())
                        .filter(|people| !people.is_empty()),
                );
            }
            let with_cause = |cause: Vec<UserId>| {
                let known = row
                    .people
                    .iter()
                    .zip(&write.people)
                    .filter(|(person, _)| **person != RowPerson::MissingParent);
                Write { people: known.map(|(_, id)| *id).chain(cause).collect(), ..write.clone() }
            };
            let writes: Vec<Write> = if causes.is_empty() {
                vec![write.clone()]
            } else {
                causes.into_iter().map(with_cause).collect()
            };
            for write in writes {
                or_refuse!(
                    self.monitor
                        .check_row_write(&settings, &write)
                        .await
                        .map_err(|error| named(error.into()))
                );
                accepted.insert(write);
            }
        }
        self.transaction.writes.extend(accepted);
        if self.transaction.writes.len() > MAX_WRITES {
            return Ok(Err(SqlError::new(
                "54000",
                "a transaction may write the rows of a million people",
            )));
        }
        Ok(Ok(()))
    }

    /// Finds the users whom a row is about. A name that no user has becomes one, if the write is allowed.
    async fn resolve(&mut self, row: &WrittenRow) -> Result<Write, SqlError> {
        let database = self.rights.database.clone();
        let is_people_table = database.settings.rules.is_people_table(row.table);
        let me = self.rights.clearance.user();
        let describe = |session: &Self| {
            let mut write = Write {
                table: row.table,
                is_delete: row.is_delete,
                is_excepted: row.is_excepted,
                people: Vec::new(),
                needs_role: false,
            };
            for person in &row.people {
                write.people.push(match person {
                    RowPerson::Known(id) => *id,
                    RowPerson::MissingParent => UserId::UNKNOWN,
                    RowPerson::New { name, .. } => {
                        let user = session.monitor.user_named(name);
                        write.needs_role |=
                            rows::needs_role_to_add(name, user.as_ref(), me, is_people_table);
                        user.map_or(NEW_PERSON, |(id, _)| id)
                    }
                });
            }
            write
        };
        let new = || {
            row.people.iter().filter_map(|person| {
                if let RowPerson::New { key, name } = person { Some((key, name)) } else { None }
            })
        };
        let mut write = describe(self);
        if write.people.contains(&NEW_PERSON) {
            self.monitor.check_row_write(&database.settings, &write).await?;
            for (_, name) in new().filter(|(_, name)| self.monitor.user_named(name).is_none()) {
                let (accounts, name) = (database.environment.accounts.clone(), name.clone());
                tasks::blocking(move || databases::add_person(&accounts, &name)).await?;
            }
            (database.environment.refresh_users)().await;
            write = describe(self);
        }
        for (key, name) in new() {
            let refusal = Refusal::Sql(
                "the name cannot be a new person's: it is not valid, is an alias, or was a removed user's",
            );
            let user =
                self.monitor.user_named(name).ok_or(monitor::InstanceError::Refused(refusal))?;
            self.transaction.added.insert((key.clone(), name.clone()), user);
        }
        Ok(write)
    }

    /// Does all that must come before a commit. Returns false if the transaction has failed instead.
    pub async fn prepare_commit(&mut self) -> Result<bool, Fatal> {
        if !self.transaction.may_have_written || self.transaction.is_failed {
            return Ok(true);
        }
        let settings = self.rights.database.settings.clone();
        if self.verified.has_deferred_triggers {
            self.allow_writes()?;
            self.queue_own("SET CONSTRAINTS ALL IMMEDIATE", &[], true)?;
            self.drain().await?;
            if self.is_skipping {
                return Ok(false);
            }
        }
        // The decision to commit may depend on all that has been read.
        self.settle_reads().await?;
        self.confirm_policies().await?;
        let label = match self.transaction.writes.is_empty() {
            true => Ok(Default::default()),
            false => self.monitor.commit_rows(&settings, &self.transaction.writes).await,
        };
        let label = match label {
            Ok(label) => label,
            Err(error) => {
                return self.fail(SqlError::from(error).of("the commit")).await.map(|()| false);
            }
        };
        let is_labelled =
            |write: &Write| settings.rules.tables[write.table].private == Some(Private::Labelled);
        let has_labels = self.transaction.writes.iter().any(is_labelled);
        // With trusted functions, a `WITH HOLD` cursor could write as the commit reads it to its end.
        if has_labels || !self.transaction.added.is_empty() || !settings.rules.functions.is_empty()
        {
            let person = |((key, name), (id, user)): (&(String, String), &(UserId, String))| serde_json::json!({ "key": key, "name": name, "user_id": id.0, "user_name": user });
            let people =
                serde_json::Value::from_iter(self.transaction.added.iter().map(person)).to_string();
            let stored = StoredLabel::new(&if has_labels { label } else { Default::default() });
            let secret = self.verified.secret.clone();
            self.transaction.allows_writes = false;
            self.queue_binding()?;
            self.queue_own(
                &settings.localize("SELECT ppce_commit.finish($1, $2, $3, $4)"),
                &[&secret, &people, &stored.json, &stored.digest],
                false,
            )?;
            self.drain().await?;
        }
        Ok(!self.is_skipping)
    }

    /// A `COMMIT` that fails ends its transaction, so one that is refused does too.
    pub async fn abandon_commit(&mut self) -> Result<(), Fatal> {
        frontend::sync(&mut self.connection()?.output);
        self.expect_hidden(Expect::Ready, Undo::Nothing);
        self.queue_own("ROLLBACK", &[], false)?;
        frontend::sync(&mut self.connection()?.output);
        self.expect_hidden(Expect::Ready, Undo::Nothing);
        self.drain().await
    }
}
