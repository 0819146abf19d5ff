//! Reads what `ppce db apply` has left in a database, and the catalog around it.

use std::collections::BTreeMap;

use errors::Error;
use rows::{Catalog, FORMAT, Schema};

use crate::owner::Owner;

/// Hashes, by what they are about.
pub(crate) type Hashes = BTreeMap<String, String>;

/// The row of `ppce_rls.installation`.
#[derive(Default)]
pub(crate) struct Installation {
    pub secret: String,
    pub state: String,
    pub password: String,
    pub roles: Vec<String>,
    pub secured: Vec<u32>,
    pub steps: Hashes,
    pub objects: Hashes,
}

impl Owner {
    pub(crate) async fn installation(&self) -> Result<Option<Installation>, Error> {
        let exists = "SELECT to_regclass('ppce_rls.installation') IS NOT NULL";
        if !self.query_one(exists, &[]).await?.get::<_, bool>(0) {
            return Ok(None);
        }
        let format = self.query("SELECT format FROM ppce_rls.installation", &[]).await?;
        let Some(format) = format.first().map(|row| row.get::<_, i32>(0)) else { return Ok(None) };
        if format != FORMAT {
            let name = &self.settings.name;
            return Err(Error::invalid(format!("database {name:?} has ppce's tables in format {format}, and this version knows {FORMAT}"))
                .with_help("upgrade ppce"));
        }
        let sql = "SELECT secret, state, password, roles, secured::oid[], steps::text, objects::text FROM ppce_rls.installation";
        let row = self.query_one(sql, &[]).await?;
        let hashes = |column: usize| serde_json::from_str(row.get(column)).unwrap_or_default();
        Ok(Some(Installation {
            secret: row.get(0),
            state: row.get(1),
            password: row.get(2),
            roles: row.get(3),
            secured: row.get(4),
            steps: hashes(5),
            objects: hashes(6),
        }))
    }

    /// The catalog as it would be without ppce's objects.
    pub async fn catalog(&self) -> Result<Catalog, Error> {
        let Installation { roles, secured, .. } = self.installation().await?.unwrap_or_default();
        let row = self.query_one(include_str!("sql/catalog.sql"), &[&roles, &secured]).await;
        let catalog: Catalog = serde_json::from_str(row?.get(0)).map_err(Error::internal)?;
        Ok(Catalog { scratch: self.settings.scratch.clone().unwrap_or_default(), ..catalog })
    }

    /// Hashes each policy, grant, trigger, function and role. The caller must be in a transaction.
    pub(crate) async fn objects(&self, schema: &Schema<'_>) -> Result<Hashes, Error> {
        // How PostgreSQL prints a definition depends on these settings.
        self.run("SET LOCAL search_path = pg_catalog; SET LOCAL quote_all_identifiers = off")
            .await?;
        let relations: Vec<u32> = schema.relations().map(|relation| relation.oid).collect();
        let rows =
            self.query(include_str!("sql/objects.sql"), &[&schema.roles.all(), &relations]).await;
        let rows = rows?;
        Ok(rows
            .iter()
            .map(|row| (row.get(0), row.get::<_, Option<String>>(1).unwrap_or_default()))
            .collect())
    }

    /// Runs `work` in a transaction, which it commits if that succeeds.
    pub(crate) async fn in_transaction<T>(
        &self,
        begin: &str,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let result = async { self.run(begin).await.and(Ok(work))?.await }.await;
        let ended = self.run(if result.is_ok() { "COMMIT" } else { "ROLLBACK" }).await;
        result.and_then(|value| ended.map(|()| value))
    }
}

/// The hash of each step that instances depend on.
pub(crate) fn required_steps(schema: &Schema<'_>) -> Hashes {
    let required = schema.script().into_iter().filter(|step| step.is_required);
    required.map(|step| (step.subject.clone(), step.digest())).collect()
}
