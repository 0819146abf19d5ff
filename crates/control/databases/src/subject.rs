//! Exports, counts and erases the rows that are about one person.

use std::collections::BTreeSet;
use std::pin::pin;

use errors::Error;
use futures_util::TryStreamExt;
use policy::UserId;

use crate::owner::Owner;

impl Owner {
    /// Calls `visit` with a line of JSON for each row. With `only`, it takes just these tables, and no row that is
    /// about somebody else too.
    pub async fn export(
        &self,
        (person, name): (UserId, &str),
        only: Option<&BTreeSet<String>>,
        mut visit: impl FnMut(&str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let catalog = self.catalog().await?;
        let export = async {
            for rows in self.schema(&catalog)?.rows_about_person() {
                let condition = match only {
                    Some(tables) if tables.contains(&rows.table.name) => &rows.sole,
                    Some(_) => continue,
                    None => &rows.own,
                };
                let sql = format!(
                    "SELECT to_jsonb(ppce_subject)::text FROM {} WHERE {condition}",
                    rows.from
                );
                let [database, table, name] = [&self.settings.name, &rows.table.name, name]
                    .map(|text| serde_json::json!(text));
                let failed = |error| self.failed(&error);
                let mut found = pin!(
                    self.client
                        .query_raw(&self.prepare(&sql).await?, [person.0])
                        .await
                        .map_err(failed)?
                );
                while let Some(row) = found.try_next().await.map_err(failed)? {
                    let row: &str = row.get(0);
                    visit(&format!(
                        r#"{{"database":{database},"table":{table},"person":{name},"row":{row}}}"#
                    ))?;
                }
            }
            Ok(())
        };
        self.in_transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", export).await
    }

    /// The tables that have rows about a person, each with their number.
    pub async fn count(&self, person: UserId) -> Result<Vec<(String, i64)>, Error> {
        self.for_each_table(person, |rows| format!("SELECT FROM {} WHERE {}", rows.from, rows.held))
            .await
    }

    /// Deletes a person's rows from all tables at once, so that the order of foreign keys does not matter. It
    /// deletes nothing if that would take other rows with it.
    pub async fn erase(&self, person: UserId) -> Result<Vec<(String, i64)>, Error> {
        let erase = async {
            let counts = self
                .for_each_table(person, |rows| {
                    format!("DELETE FROM {} WHERE {} RETURNING 1", rows.from, rows.held)
                })
                .await?;
            self.run("SET CONSTRAINTS ALL IMMEDIATE").await?;
            let sql = "SELECT coalesce(sum(n_tup_del), 0)::bigint, coalesce(string_agg(relname, ', '), '')
                FROM pg_stat_xact_user_tables WHERE n_tup_del > 0 AND schemaname <> 'ppce_rls'";
            let deleted = self.query_one(sql, &[]).await?;
            if deleted.get::<_, i64>(0) > counts.iter().map(|(_, count)| count).sum() {
                let (name, tables) = (&self.settings.name, deleted.get::<_, &str>(1));
                return Err(Error::conflict(format!(
                    "database {name:?}: a foreign key would also delete rows that are not this person's, among {tables}"
                )));
            }
            self.query("DELETE FROM ppce_rls.links WHERE user_id = $1", &[&person.0]).await?;
            Ok(counts)
        };
        self.in_transaction("BEGIN", erase).await.map_err(|error| {
            error.with_help("no row has been deleted; as the owner, delete or detach the rows that refer to this person's, and try again")
        })
    }

    /// Runs a statement for each table as parts of one, and counts the rows that each returns.
    async fn for_each_table(
        &self,
        person: UserId,
        sql: impl Fn(&rows::RowsAbout<'_>) -> String,
    ) -> Result<Vec<(String, i64)>, Error> {
        let catalog = self.catalog().await?;
        let tables = self.schema(&catalog)?.rows_about_person();
        if tables.is_empty() {
            return Ok(Vec::new());
        }
        let parts: Vec<String> = tables
            .iter()
            .enumerate()
            .map(|(index, rows)| format!("ppce_part_{index} AS ({})", sql(rows)))
            .collect();
        let counts: Vec<String> = (0..tables.len())
            .map(|index| format!("(SELECT count(*) FROM ppce_part_{index})"))
            .collect();
        let sql = format!("WITH {} SELECT ARRAY[{}]", parts.join(", "), counts.join(", "));
        let counts: Vec<i64> = self.query_one(&sql, &[&person.0]).await?.get(0);
        Ok(tables
            .iter()
            .map(|rows| rows.table.name.clone())
            .zip(counts)
            .filter(|(_, count)| *count > 0)
            .collect())
    }
}
