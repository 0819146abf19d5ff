//! Apps that were registered at run time.

use audit::Actor;
use serde_json::Value;

use crate::{Error, Store};

impl Store {
    /// False if the name is taken.
    pub fn add_app(&self, name: &str, settings: &Value, by: &Actor) -> Result<bool, Error> {
        let sql = "INSERT INTO apps (name, settings) VALUES (?, ?) ON CONFLICT DO NOTHING";
        self.change(|change| {
            let added = change.run(sql, [name, &settings.to_string()])? > 0;
            // Its settings are left out, as `env` may hold a secret.
            change.log(added.then(|| by.manages("app add", name)));
            Ok(added)
        })
    }

    /// False if there is no such app.
    pub fn remove_app(&self, name: &str, by: &Actor) -> Result<bool, Error> {
        self.change(|change| {
            let removed = change.run("DELETE FROM apps WHERE name = ?", [name])? > 0;
            change.log(removed.then(|| by.manages("app remove", name)));
            Ok(removed)
        })
    }

    /// Names and settings, oldest first.
    pub fn apps(&self) -> Result<Vec<(String, Value)>, Error> {
        let rows: Vec<(String, String)> = self.db.read(|db| {
            let mut query = db.prepare_cached("SELECT name, settings FROM apps ORDER BY rowid")?;
            query.query_map([], |row| row.try_into())?.collect()
        })?;
        rows.into_iter().map(|(name, text)| Ok((name, serde_json::from_str(&text)?))).collect()
    }
}
