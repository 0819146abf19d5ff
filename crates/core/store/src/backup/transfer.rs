//! Copies all rows between SQLite and PostgreSQL. SQLite's schema says which tables there are.

use std::fs::File;
use std::path::PathBuf;

use crate::error::Error;
use crate::log::SHARED_KEY;
use crate::pieces;
use crate::sql::{Connection, Database, Param, Row, Schema, Values, values};
use crate::store::Store;

/// The most rows that are held in memory at a time.
const BATCH: usize = 512;
/// The tables in which the order of insertion matters.
const ORDERED: [&str; 3] = ["apps", "cookies", "tokens"];
/// The tables whose ids are never reused, so that their sequences must be copied too.
const COUNTED: [&str; 3] = ["users", "sessions", "homes"];

/// Copies the PostgreSQL snapshot `from` into a new SQLite file.
pub(super) fn to_file(
    from: &Connection,
    file: PathBuf,
    schema: &'static Schema,
) -> Result<Database, Error> {
    let copy = Database::open(file, "PRAGMA synchronous = OFF", schema)?;
    copy.write(|to| {
        let sql = "SELECT name, sql FROM sqlite_schema WHERE type = 'trigger'";
        let triggers: Vec<(String, String)> =
            to.all(sql, &[], |row| Ok((row.get(0)?, row.get(1)?)))?;
        triggers.iter().try_for_each(|(name, _)| to.batch(&format!("DROP TRIGGER {name}")))?;
        for table in copy_rows(from, to)?.iter().filter(|table| COUNTED.contains(&table.as_str())) {
            let last = from.number(&format!("SELECT last_value FROM {table}_id_seq"), &[])?;
            to.run("DELETE FROM sqlite_sequence WHERE name = ?", &[table])?;
            to.run("INSERT INTO sqlite_sequence VALUES (?, ?)", values![table, last])?;
        }
        triggers.iter().try_for_each(|(_, sql)| to.batch(sql))
    })?;
    copy.maintain(|db| db.number("PRAGMA wal_checkpoint(TRUNCATE)", &[]))?;
    Ok(copy)
}

/// Atomically replaces a cluster's store with `from`. The two old schemas get the suffix `aside`,
/// or are dropped if there is none.
pub(super) fn to_cluster(from: &Store, to: &Store, aside: Option<&str>) -> Result<(), Error> {
    let replace = |db: &Connection, from: &Database| {
        let Schema { name, lock, .. } = from.schema;
        db.batch(&format!("SELECT pg_advisory_xact_lock({lock}); SET LOCAL search_path = {name}"))?;
        db.batch(&match aside {
            Some(aside) => format!("ALTER SCHEMA {name} RENAME TO {name}{aside}"),
            None => format!("DROP SCHEMA {name} CASCADE"),
        })?;
        from.schema.migrate(db)?;
        from.snapshot(|from| copy_rows(from, db))
    };
    to.db.write(|db| {
        replace(db, &from.db)?;
        from.db.read(|file| {
            file.each("SELECT name, seq FROM sqlite_sequence WHERE seq > 0", &[], |row| {
                let sequence = format!("{}_id_seq", row.get::<String>(0)?);
                let last = row.get::<i64>(1)?;
                db.number("SELECT setval(?::regclass, ?)", values![sequence, last]).map(drop)
            })?;
            file.each("SELECT file FROM records WHERE file IS NOT NULL", &[], |row| {
                let name: String = row.get(0)?;
                let mut body = File::open(from.bodies.join(&name))?;
                let mut seq = 0;
                while pieces::add_next(db, &name, seq, &mut body)? {
                    seq += 1;
                }
                Ok(())
            })
        })?;
        db.run("UPDATE homes SET node = ?", &[&to.node_name()])?;
        replace(db, &from.log.db)?;
        to.cipher.set(db, SHARED_KEY, from.log.key_text.as_bytes())
    })
}

/// Copies the rows of all tables, and returns the tables' names.
fn copy_rows(from: &Connection, to: &Connection) -> Result<Vec<String>, Error> {
    let sqlite = from.pick(from, to);
    // This order has each table after those that it refers to. A backup has no unlogged entries.
    let sql = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%' \
        AND name <> 'unlogged' ORDER BY rowid";
    let tables: Vec<String> = sqlite.all(sql, &[], |row| row.get(0))?;
    for table in &tables {
        let sql = "SELECT name, type FROM pragma_table_info(?) ORDER BY cid";
        let columns =
            sqlite.all(sql, &[table], |row| Ok((row.get::<String>(0)?, row.get::<String>(1)?)))?;
        let (names, kinds): (Vec<String>, Vec<String>) = columns.into_iter().unzip();
        if !names
            .iter()
            .chain([table])
            .all(|name| name.bytes().all(|b| b.is_ascii_lowercase() || b == b'_'))
        {
            return Err(Error::incompatible(format!("the table {table:?} is not ppce's")));
        }
        let marks = vec!["?"; names.len()].join(", ");
        let names = names.join(", ");
        let insert = format!("INSERT INTO {table} ({names}) VALUES ({marks})");
        let mut rows: Vec<Vec<Box<dyn Param>>> = Vec::new();
        let flush = |rows: &mut Vec<Vec<Box<dyn Param>>>| {
            let rows = std::mem::take(rows);
            let rows: Vec<Vec<&dyn Param>> =
                rows.iter().map(|row| row.iter().map(Box::as_ref).collect()).collect();
            to.run_all(&insert, &rows.iter().map(Vec::as_slice).collect::<Vec<Values<'_>>>())
        };
        to.batch(&format!("DELETE FROM {table}"))?;
        let order = if ORDERED.contains(&table.as_str()) { "ORDER BY rowid" } else { "" };
        from.each(&format!("SELECT {names} FROM {table} {order}"), &[], |row| {
            let cells = kinds.iter().enumerate().map(|(column, kind)| cell(row, column, kind));
            rows.push(cells.collect::<Result<_, _>>()?);
            if rows.len() < BATCH { Ok(()) } else { flush(&mut rows) }
        })?;
        flush(&mut rows)?;
    }
    Ok(tables)
}

fn cell(row: &Row<'_>, column: usize, kind: &str) -> Result<Box<dyn Param>, Error> {
    Ok(match kind {
        "INTEGER" => Box::new(row.get::<Option<i64>>(column)?),
        "TEXT" => Box::new(row.get::<Option<String>>(column)?),
        _ => Box::new(row.get::<Option<Vec<u8>>>(column)?),
    })
}
