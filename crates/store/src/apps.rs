//! Apps that were registered at run time.

use serde_json::Value;

use crate::{Error, Store};

impl Store {
    /// False if the name is taken.
    pub fn add_app(&self, name: &str, settings: &Value) -> Result<bool, Error> {
        let sql = "INSERT INTO apps (name, settings) VALUES (?, ?) ON CONFLICT DO NOTHING";
        self.write(|db| Ok(db.execute(sql, [name, &settings.to_string()])? > 0))
    }

    /// False if there is no such app.
    pub fn remove_app(&self, name: &str) -> Result<bool, Error> {
        self.write(|db| Ok(db.execute("DELETE FROM apps WHERE name = ?", [name])? > 0))
    }

    /// Names and settings, oldest first.
    pub fn apps(&self) -> Result<Vec<(String, Value)>, Error> {
        let rows: Vec<(String, String)> = self.read(|db| {
            let mut query = db.prepare_cached("SELECT name, settings FROM apps ORDER BY rowid")?;
            query.query_map([], |row| row.try_into())?.collect()
        })?;
        rows.into_iter().map(|(name, text)| Ok((name, serde_json::from_str(&text)?))).collect()
    }
}
