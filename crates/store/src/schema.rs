use rusqlite::{Connection, TransactionBehavior};

use crate::Error;

/// Step n takes a database from format n to n + 1. A released step never changes.
pub(crate) const MAIN: &[&str] = &[include_str!("schema/1.sql"), include_str!("schema/2.sql")];
pub(crate) const LOG: &[&str] = &[include_str!("schema/log-1.sql")];

pub(crate) fn migrate(db: &mut Connection, steps: &[&str]) -> Result<(), Error> {
    let format =
        |db: &Connection| db.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0));
    // Without the write lock, which a long import may hold.
    if format(db)? as usize == steps.len() {
        return Ok(());
    }
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let format = format(&transaction)?;
    let pending = steps.get(format as usize..).ok_or(Error::TooNew(format as usize))?;
    for (step, reached) in pending.iter().zip(format + 1..) {
        transaction.execute_batch(step)?;
        transaction.pragma_update(None, "user_version", reached)?;
    }
    Ok(transaction.commit()?)
}
