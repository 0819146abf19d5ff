use rusqlite::{Connection, TransactionBehavior};

use crate::Error;

/// Step n takes a database from format n to n + 1. A released step never changes.
const STEPS: [&str; 1] = [include_str!("schema/1.sql")];

pub(crate) fn migrate(db: &mut Connection) -> Result<(), Error> {
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let format: u32 = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let pending = STEPS.get(format as usize..).ok_or(Error::TooNew(format as usize))?;
    for (step, reached) in pending.iter().zip(format + 1..) {
        transaction.execute_batch(step)?;
        transaction.pragma_update(None, "user_version", reached)?;
    }
    Ok(transaction.commit()?)
}
