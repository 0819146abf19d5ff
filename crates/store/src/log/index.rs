//! Finds the entries about a person or by a user.
//!
//! Each entry would rewrite a page of the index for each of them, which is most of what a commit
//! costs. So the index is brought up to date now and then, and the few entries past it are read through.

use std::collections::BTreeSet;

use labels::UserId;
use rusqlite::{Connection, Row, params};
use serde::Deserialize;

/// The most entries that are past the index.
const MAX_BEHIND: u64 = 512;

/// Which entries to find. Those that are given must all hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filter {
    pub person: Option<UserId>,
    pub user: Option<UserId>,
}

/// Up to `limit` entries between two numbers.
pub(super) struct Page {
    pub after: i64,
    pub before: i64,
    pub newest_first: bool,
    pub limit: usize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    people: BTreeSet<i64>,
    user_id: Option<i64>,
}

/// An entry's rows in the table `subjects`. One that is malformed has none, and fails to verify.
pub(super) fn subjects(line: &[u8]) -> impl Iterator<Item = i64> + use<> {
    let Named { people, user_id } = serde_json::from_slice(line).unwrap_or_default();
    people.into_iter().chain(user_id.map(i64::wrapping_neg))
}

/// How many entries the index covers.
pub(super) fn covered(db: &Connection) -> rusqlite::Result<i64> {
    db.prepare_cached("SELECT indexed FROM head")?.query_row([], |row| row.get(0))
}

/// Call it when the log has grown from `before` entries to `size`.
pub(super) fn keep_up(db: &Connection, before: u64, size: u64) -> rusqlite::Result<()> {
    if before / MAX_BEHIND == size / MAX_BEHIND {
        return Ok(());
    }
    let mut new = Vec::new();
    for found in db
        .prepare_cached("SELECT seq, line FROM entries WHERE seq > ?")?
        .query_map([covered(db)?], numbered)?
    {
        let (seq, line) = found?;
        new.extend(subjects(line.as_bytes()).map(|subject| [subject, seq.cast_signed()]));
    }
    new.sort_unstable();
    let mut add = db.prepare_cached("INSERT OR IGNORE INTO subjects VALUES (?, ?)")?;
    new.into_iter().try_for_each(|row| add.execute(row).map(drop))?;
    db.execute("UPDATE head SET indexed = size", []).map(drop)
}

/// The entries' numbers and lines. `db` must show one moment.
pub(super) fn find(
    db: &Connection,
    filter: Filter,
    page: &Page,
) -> rusqlite::Result<Vec<(u64, String)>> {
    let Page { after, before, newest_first, limit } = *page;
    let (order, most) =
        (if newest_first { "DESC" } else { "ASC" }, i64::try_from(limit).unwrap_or(i64::MAX));
    let plain = |after: i64, most: i64| {
        let sql = format!(
            "SELECT seq, line FROM entries WHERE seq > ? AND seq < ? ORDER BY seq {order} LIMIT ?"
        );
        db.prepare_cached(&sql)?
            .query_map([after, before, most], numbered)?
            .collect::<Result<Vec<_>, _>>()
    };
    let wanted = [filter.person.map(|it| it.0), filter.user.map(|it| it.0.wrapping_neg())];
    let Some(first) = wanted[0].or(wanted[1]) else { return plain(after, most) };

    let covered = covered(db)?;
    let sql = format!(
        "SELECT found.seq, line FROM subjects AS found CROSS JOIN entries USING (seq)
         WHERE subject = ?1 AND found.seq > ?3 AND found.seq < ?4
         AND (?2 IS NULL OR EXISTS (SELECT 1 FROM subjects WHERE subject = ?2 AND seq = found.seq))
         ORDER BY found.seq {order} LIMIT ?5"
    );
    let values = params![first, wanted[1], after, before.min(covered.saturating_add(1)), most];
    let older: Vec<_> =
        db.prepare_cached(&sql)?.query_map(values, numbered)?.collect::<Result<_, _>>()?;
    let mut newer = plain(after.max(covered), i64::MAX)?;
    newer.retain(|(_, line)| {
        wanted.iter().flatten().all(|it| subjects(line.as_bytes()).any(|own| own == *it))
    });
    let (start, rest) = if newest_first { (newer, older) } else { (older, newer) };
    Ok(start.into_iter().chain(rest).take(limit).collect())
}

fn numbered(row: &Row<'_>) -> rusqlite::Result<(u64, String)> {
    Ok((row.get::<_, i64>(0)?.cast_unsigned(), row.get(1)?))
}
