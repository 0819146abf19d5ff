//! What releases have spent on each person, and when each last ran on its schedule.

use std::collections::HashMap;

use labels::{Cleared, Epsilon, UserId};
use rusqlite::{Row, params};

use crate::{Change, Error, Store, now_ms};

impl Store {
    /// When a release's period began, in milliseconds since 1970. Its first begins now.
    pub fn period_start(&self, release: &str) -> Result<i64, Error> {
        let sql = "INSERT INTO schedules VALUES (?, ?) ON CONFLICT DO UPDATE SET last = last RETURNING last";
        self.db.write(|db| db.query_row(sql, params![release, now_ms()], |row| row.get(0)))
    }

    /// Ends the period that began at `start`. False if another process has.
    pub fn end_period(&self, release: &str, start: i64) -> Result<bool, Error> {
        let sql = "UPDATE schedules SET last = ? WHERE release = ? AND last = ?";
        self.db.write(|db| Ok(db.execute(sql, params![now_ms(), release, start])? > 0))
    }
}

impl Change<'_> {
    /// It cannot change until this change is over.
    pub fn spent(&self) -> Result<HashMap<UserId, Epsilon>, Error> {
        let row = |row: &Row<'_>| {
            Ok((UserId(row.get(0)?), Epsilon(row.get::<_, i64>(1)?.cast_unsigned())))
        };
        Ok(self
            .db
            .prepare("SELECT person, spent FROM budgets")?
            .query_map([], row)?
            .collect::<Result<_, _>>()?)
    }

    pub fn spend(&self, cleared: &Cleared) -> Result<(), Error> {
        cleared.people().iter().filter(|(_, total)| total.0 > 0).try_for_each(|(person, total)| {
            self.run(
                "INSERT OR REPLACE INTO budgets VALUES (?, ?)",
                [person.0, total.0.cast_signed()],
            )
            .map(drop)
        })
    }
}
