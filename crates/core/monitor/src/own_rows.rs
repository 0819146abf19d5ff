//! A user's download of their own rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use audit::{Actor, Event};
use config::Database;
use errors::Error;
use policy::Label;

use crate::{Administration, Authenticated};

/// A database, and the names of some of its tables.
pub type OwnTables = (Arc<Database>, BTreeSet<String>);

impl Administration {
    /// Returns the tables in which a user may read the rows that are about them alone, and audit-logs that.
    pub async fn authorize_row_download(
        &self,
        caller: &Authenticated,
    ) -> Result<Vec<OwnTables>, Error> {
        let user = &caller.user;
        let (mut allowed, mut entries) = (Vec::new(), Vec::new());
        {
            let rules = &self.monitor.current.read().rules;
            let readable = rules.evaluator().reach(user, user.id, &[]).collections;
            for database in rules.config.databases.values() {
                let (mut names, mut label) = (BTreeSet::new(), Label::default());
                for table in &database.rules.tables {
                    if readable.contains(&*format!("{}.{}", database.name, table.name)) {
                        names.insert(table.name.clone());
                        label.raise(&table.label_for([&user.id]));
                    }
                }
                if !names.is_empty() {
                    let entry = Actor::User(user.clone()).entry(Event::Read, "download");
                    entries.extend(rules.tagged(entry.on(&database.name), &label));
                    allowed.push((database.clone(), names));
                }
            }
        }
        if !entries.is_empty() {
            self.monitor.storage.record(entries).await?;
        }
        Ok(allowed)
    }
}
