//! Carries revocations over a restore. A restore must not give back what has been revoked or erased
//! since the backup, so this applies those changes from the store that is being replaced (`old`) to
//! the restored store (`new`).

use std::collections::{BTreeMap, BTreeSet};

use audit::{Actor, Entry, Event, Query};
use policy::{Policy, UserId};

use crate::change::Change;
use crate::error::Error;
use crate::log::Filter;
use crate::sql::{Connection, Row, values};
use crate::store::Store;
use crate::users::{USER, UserChange, user};

/// The text around the number in the target of a [`restore_entry`].
const BEFORE_SIZE: &str = "a backup with ";
const AFTER_SIZE: &str = " entries";

/// Tables whose rows grant something, each with an expression that identifies a row.
const GRANTS: [(&str, &str); 8] = [
    ("aliases", "CAST(user AS TEXT) || ' ' || folded"),
    ("tokens", "id"),
    ("sessions", "coalesce(handle, '')"),
    ("relations", "CAST(user AS TEXT) || ' ' || CAST(person AS TEXT) || ' ' || relation"),
    ("consents", "CAST(person AS TEXT) || ' ' || purpose"),
    ("emergencies", "CAST(user AS TEXT) || ' ' || CAST(person AS TEXT)"),
    ("subjects", "CAST(user AS TEXT) || ' ' || issuer || ' ' || subject"),
    ("apps", "name || ' ' || settings"),
];

/// How the restored store differs from the backup.
#[derive(Debug, Default)]
pub struct CarriedOver {
    /// How many things of each kind were revoked again.
    pub counts: BTreeMap<&'static str, usize>,
    /// The people whose records were erased again.
    pub erased: BTreeSet<UserId>,
    /// Why the audit entries since the backup were not kept, if they were not.
    pub log_fault: Option<String>,
    /// Whether the replaced store could show which rights have been revoked.
    pub knows_rights: bool,
}

/// Whether `old` is a later state of `new`: its log has the last entry of `new`, at the same
/// position.
pub(super) fn is_later_state(old: &Store, new: &Store) -> bool {
    let line = |store: &Store, seq: i64| {
        let sql = "SELECT line FROM entries WHERE seq = ?";
        store.log.db.read(|db| db.find(sql, &[&seq], |row| row.get::<String>(0))).ok().flatten()
    };
    let last = new.log.head().map_or(0, |head| head.size.cast_signed());
    line(new, last).is_some_and(|own| line(old, last) == Some(own))
}

/// Whether `old` has at some time held all rights that the backup grants, so that any which it
/// lacks have been revoked. That is not so if its database was lost and recreated, or was restored
/// from an earlier backup.
fn covers_backup_rights(old: &Store, new: &Store) -> Result<bool, Error> {
    let ids = |store: &Store, sql| {
        store.db.read(|db| db.all(sql, &[], |row| row.user(0))).map(BTreeSet::from_iter)
    };
    let ever_known = ids(old, "SELECT id FROM users UNION SELECT id FROM departed")?;
    let backup_size = new.log.head()?.size;
    let sql = "SELECT line FROM entries WHERE seq > ? AND line LIKE '%\"action\":\"restore\"%'";
    let later_restores = old
        .log
        .db
        .read(|db| db.all(sql, &[&backup_size.cast_signed()], |row| row.get::<String>(0)))?;
    // A restore whose entry cannot be read may have been from an earlier backup too.
    let was_rolled_back =
        later_restores.iter().any(|line| restored_size(line).is_none_or(|size| size < backup_size));
    Ok(!was_rolled_back && ids(new, "SELECT id FROM users")?.is_subset(&ever_known))
}

/// The audit entry for the restore of a backup whose log has `size` entries.
///
/// The text is a stored format, which [`restored_size`] reads back.
pub(super) fn restore_entry(by: &Actor, size: u64) -> Entry {
    by.manages("restore", format!("{BEFORE_SIZE}{size}{AFTER_SIZE}"))
}

/// The size of the backup's log, if `line` is a [`restore_entry`].
fn restored_size(line: &str) -> Option<u64> {
    let target = serde_json::from_str::<Entry>(line).ok()?.target?;
    target.strip_prefix(BEFORE_SIZE)?.strip_suffix(AFTER_SIZE)?.parse().ok()
}

/// Applies the revocations and erasures of `old` to `new`. `old` must be a later state of `new`.
pub(super) fn carry_over(old: &Store, new: &Store, policy: &Policy) -> Result<CarriedOver, Error> {
    let mut carried =
        CarriedOver { knows_rights: covers_backup_rights(old, new)?, ..CarriedOver::default() };
    match old.log.verify(&[new.log.head()?], |_, _| {}) {
        Ok(_) => new.log.append_from(&old.log)?,
        Err(error) => carried.log_fault = Some(error.to_string()),
    }
    let erasures = erasures(old)?;
    old.db.snapshot(|old| {
        new.change(|change| {
            let mut counts = Vec::new();
            if carried.knows_rights {
                counts.push(("users", users(old, change, policy)?));
                for (table, identity) in GRANTS {
                    counts.push((table, keep_common_rows(old, change, table, identity)?));
                }
            }
            retire_later_users(old, change)?;
            counts.push(("budgets", budgets(old, change)?));
            for (person, time) in erasures {
                let before =
                    "collection IN (SELECT name FROM collections) AND person = ? AND modified <= ?";
                if change.delete_where(before, values![person, time])? > 0 {
                    carried.erased.insert(person);
                }
            }
            carried.counts = counts.into_iter().filter(|(_, count)| *count > 0).collect();
            change.run("DELETE FROM access_tokens", &[])?;
            Ok::<_, Error>(())
        })
    })?;
    if !carried.erased.is_empty() {
        new.scrub()?;
    }
    Ok(carried)
}

/// When each person was last erased, in milliseconds since 1970.
fn erasures(store: &Store) -> Result<BTreeMap<UserId, i64>, Error> {
    let mut all = BTreeMap::new();
    let query = Query { event: Some(Event::Write), ..Query::default() };
    store.log.each_line(Filter::default(), |_, line| {
        // A damaged line is skipped. The verification of the log has reported it.
        let is_erasure = line.contains("data erase") && query.matches(line);
        let entry = is_erasure.then(|| serde_json::from_str::<Entry>(line).ok()).flatten();
        if let Some(entry) = entry.filter(|entry| entry.action == "data erase") {
            let time = humantime::parse_rfc3339(&entry.time).ok();
            let since = time.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
            let millis = since.map_or(i64::MAX, |since| since.as_millis() as i64);
            all.extend(entry.people.iter().map(|id| (UserId(*id), millis)));
        }
        Ok::<_, Error>(())
    })?;
    Ok(all)
}

/// Limits each user to the rights that they have in `old`, and gives them their password from
/// there. Returns how many users have changed.
fn users(old: &Connection, change: &mut Change<'_>, policy: &Policy) -> Result<usize, Error> {
    let read = |db: &Connection| {
        let sql = format!("SELECT {}, password FROM users", USER);
        let row = |row: &Row<'_>| {
            let user = user(row)?;
            let password = row.get::<Option<String>>(5)?;
            Ok((user.id, (user, password)))
        };
        db.all(&sql, &[], row).map(BTreeMap::from_iter)
    };
    let later = read(old)?;
    let mut changed = 0;
    let rank =
        |level: &Option<String>| level.as_deref().and_then(|level| policy.rank(level)).unwrap_or(0);
    for (id, (user, password)) in read(change.db)? {
        let Some((now, new_password)) = later.get(&id) else {
            change.remove_user(id)?;
            changed += 1;
            continue;
        };
        let fields = UserChange {
            level: (rank(&now.level) < rank(&user.level))
                .then(|| policy.effective_level(now.level.as_deref()).to_owned()),
            roles: Some(&user.roles & &now.roles).filter(|roles| *roles != user.roles),
            password: new_password.clone().filter(|new| Some(new) != password.as_ref()),
            disabled: (now.disabled && !user.disabled).then_some(true),
        };
        if fields != UserChange::default() {
            change.change_user(id, &fields)?;
            changed += 1;
        }
    }
    Ok(changed)
}

/// Stores the users who were added since the backup as removed. The log names them, so their ids
/// and names must not go to anybody else.
fn retire_later_users(old: &Connection, change: &Change<'_>) -> Result<(), Error> {
    let all = "SELECT id, name, folded FROM users UNION ALL SELECT id, name, folded FROM departed";
    old.each(all, &[], |row| {
        let sql = "INSERT INTO departed SELECT ?1, ?2, ?3 WHERE NOT EXISTS (SELECT 1 FROM users WHERE id = ?1)
            ON CONFLICT DO NOTHING";
        change
            .run(sql, values![row.user(0)?, row.get::<String>(1)?, row.get::<String>(2)?])
            .map(drop)
    })?;
    let last =
        "SELECT coalesce(max(id), 0) FROM (SELECT id FROM users UNION ALL SELECT id FROM departed)";
    change.run("DELETE FROM sqlite_sequence WHERE name = 'users'", &[])?;
    change.run(&format!("INSERT INTO sqlite_sequence VALUES ('users', ({last}))"), &[]).map(drop)
}

/// Deletes the rows that `old` lacks, and returns their number.
fn keep_common_rows(
    old: &Connection,
    change: &Change<'_>,
    table: &str,
    identity: &str,
) -> Result<usize, Error> {
    change.db.batch("CREATE TEMP TABLE kept (identity TEXT PRIMARY KEY)")?;
    old.each(&format!("SELECT {identity} FROM {table}"), &[], |row| {
        change.run("INSERT OR IGNORE INTO kept VALUES (?)", &[&row.get::<String>(0)?]).map(drop)
    })?;
    let deleted = change.run(&format!("DELETE FROM {table} WHERE {identity} NOT IN kept"), &[])?;
    change.db.batch("DROP TABLE kept").map(|()| deleted)
}

/// Raises each person's spent budget to what it is in `old`. Returns how many have risen.
fn budgets(old: &Connection, change: &Change<'_>) -> Result<usize, Error> {
    let sql = "INSERT INTO budgets VALUES (?1, ?2) ON CONFLICT (person) DO UPDATE SET spent = ?2 \
        WHERE spent < ?2";
    let mut raised = 0;
    old.each("SELECT person, spent FROM budgets", &[], |row| {
        raised += change.run(sql, values![row.user(0)?, row.get::<i64>(1)?])?;
        Ok(())
    })?;
    Ok(raised)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_of_a_restored_backup_is_read_back_from_its_entry() {
        let size_in = |entry: &Entry| restored_size(&serde_json::to_string(entry).unwrap());
        let entry = restore_entry(&Actor::System, 42);
        assert_eq!(entry.target.as_deref(), Some("a backup with 42 entries"));
        assert_eq!(size_in(&entry), Some(42));
        assert_eq!(size_in(&entry.on("backup 7 of 9")), None);
        assert_eq!(restored_size("damaged"), None);
    }
}
