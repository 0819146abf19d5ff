//! Applies and removes the roles, grants and policies, each in one transaction.

use errors::Error;
use identity::Accounts;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use rows::{Catalog, FORMAT, RelationKind, STATE_SQL, Step, TEARDOWN_SQL};

use crate::installation::required_steps;
use crate::owner::Owner;

/// Only one process changes ppce's objects at a time. A table's lock is not waited for long, because all
/// other use of that table queues up behind the request.
const BEGIN: &str =
    "BEGIN; SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock(x'70706365'::bigint);
    SET LOCAL lock_timeout = '15s'";

/// What `ppce db apply` would do.
pub struct Plan {
    pub catalog: Catalog,
    pub steps: Vec<Step>,
    pub login_role: String,
    /// Whether an earlier set of policies would be replaced.
    pub replaces: bool,
}

#[derive(PartialEq)]
pub enum Removed {
    Nothing,
    Everything,
    /// ppce's own tables have been kept, because they hold what a later `apply` could not find out again.
    AllButState,
}

impl Owner {
    pub async fn plan(&self) -> Result<Plan, Error> {
        let replaces =
            self.installation().await?.is_some_and(|installation| !installation.steps.is_empty());
        let catalog = self.catalog().await?;
        let schema = self.schema(&catalog)?;
        let (steps, login_role) = (schema.script(), schema.roles.login.clone());
        Ok(Plan { catalog, steps, login_role, replaces })
    }

    /// Replaces all of ppce's objects, and opens the database to instances. With `relink`, it forgets all
    /// links, and who wrote each private row.
    pub async fn apply(&self, accounts: &Accounts, relink: bool) -> Result<(), Error> {
        let apply = async {
            match self.installation().await? {
                Some(_) if relink => {
                    self.run("DELETE FROM ppce_rls.links; DELETE FROM ppce_rls.private_rows")
                        .await?
                }
                Some(_) => self.check_links(accounts).await?,
                None => {}
            }
            self.replace_objects().await
        };
        self.in_transaction(BEGIN, apply).await.map_err(add_help)
    }

    /// Applies the policies to a scratch copy, which has no links yet.
    pub(crate) async fn apply_first(&self) -> Result<(), Error> {
        self.in_transaction(BEGIN, self.replace_objects()).await.map_err(add_help)
    }

    /// The other roles that have got a grant on a declared table since the policies were applied.
    pub async fn roles_without_policy(&self, catalog: &Catalog) -> Result<Vec<String>, Error> {
        let schema = self.schema(catalog)?;
        let tables =
            schema.relations().filter(|it| it.kind == RelationKind::Table && !it.has_own_security);
        let (oids, roles): (Vec<u32>, Vec<&String>) =
            tables.flat_map(|table| table.grantees.iter().map(|role| (table.oid, role))).unzip();
        let sql = "SELECT DISTINCT name FROM unnest($1::oid[], $2::text[]) AS granted (relation, name) WHERE NOT EXISTS (
            SELECT FROM pg_policy JOIN pg_roles ON pg_roles.oid = ANY (polroles) WHERE polrelid = relation AND rolname = name)";
        let rows = self.query(sql, &[&oids, &roles]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// Closes the database to instances, and takes the policies out of a migration's way.
    pub async fn close_for_migration(&self) -> Result<(), Error> {
        if self.installation().await?.is_none() {
            return Ok(());
        }
        // Servers see this first, and end the transactions that hold locks.
        self.run("UPDATE ppce_rls.installation SET state = 'migrating'").await?;
        self.in_transaction(BEGIN, self.run(TEARDOWN_SQL)).await.map_err(add_help)
    }

    /// With `purge`, ppce's own tables go too, whatever they hold.
    pub async fn remove(&self, purge: bool) -> Result<Removed, Error> {
        let Some(installation) = self.installation().await? else { return Ok(Removed::Nothing) };
        self.close_for_migration().await?;
        let remove = async {
            let login = rows::Roles::new(&self.catalog().await?, &self.settings.rules).login;
            self.drop_roles(&installation.roles, &login, &[]).await?;
            let sql = "SELECT EXISTS (SELECT FROM ppce_rls.private_rows WHERE label IS NOT NULL)
                OR EXISTS (SELECT FROM ppce_rls.links WHERE closed IN ('renamed', 'collision') OR lower(name) <> lower(user_name))";
            let row = self.query_one(sql, &[]).await?;
            if row.get(0) && !purge {
                self.run("UPDATE ppce_rls.installation SET state = 'removed', roles = '{}'")
                    .await?;
                return Ok(Removed::AllButState);
            }
            self.run("DROP SCHEMA ppce_rls CASCADE").await.map(|()| Removed::Everything)
        };
        self.in_transaction(BEGIN, remove).await.map_err(add_help)
    }

    async fn replace_objects(&self) -> Result<(), Error> {
        if self.installation().await?.is_none() {
            self.run(STATE_SQL).await?;
            let sql = "INSERT INTO ppce_rls.installation (secret, format, state, password) VALUES ($1, $2, 'migrating', $3)";
            self.query(sql, &[&format!("ppce.k{}_", random()?), &FORMAT, &random()?]).await?;
        }
        let old = self.installation().await?.unwrap_or_default();
        let catalog = self.catalog().await?;
        let schema = self.schema(&catalog)?;
        let roles = schema.roles.all();
        self.run(TEARDOWN_SQL).await?;
        self.drop_roles(&old.roles, &schema.roles.login, &roles).await?;
        for step in schema.script() {
            self.run(&step.sql).await?;
        }
        // A copy of a database has roles of its own, which must not open with the original's password.
        let password = if old.roles.first() == roles.first() { old.password } else { random()? };
        // The server may log the statement, so it gets only a verifier.
        let verifier =
            escape_literal(&postgres_protocol::password::scram_sha_256(password.as_bytes()));
        self.run(&format!("ALTER ROLE {} PASSWORD {verifier}", schema.roles.login)).await?;
        let steps = serde_json::json!(required_steps(&schema)).to_string();
        let objects = serde_json::json!(self.objects(&schema).await?).to_string();
        let sql = "UPDATE ppce_rls.installation SET state = 'open', password = $1, roles = $2,
            secured = $3::oid[]::regclass[], steps = $4::text::jsonb, objects = $5::text::jsonb";
        self.query(sql, &[&password, &roles, &schema.secured(), &steps, &objects]).await?;
        Ok(())
    }

    /// Drops the old roles that are not `kept`. Those that do not start with `login` belong to the database
    /// that this one is a copy of. A kept role loses what it has been granted of other roles.
    async fn drop_roles(&self, old: &[String], login: &str, kept: &[String]) -> Result<(), Error> {
        for role in old.iter().filter(|role| role.starts_with(login) && !kept.contains(role)) {
            self.run(&format!("DROP ROLE IF EXISTS {}", escape_identifier(role))).await?;
        }
        let sql = "SELECT DISTINCT format('REVOKE %s FROM %I', roleid::regrole, rolname)
            FROM pg_auth_members JOIN pg_roles ON pg_roles.oid = member
            WHERE rolname = ANY ($1::text[]) AND NOT (rolname = $2 AND roleid::regrole::text = ANY ($1))";
        for row in self.query(sql, &[&kept, &login]).await? {
            self.run(row.get(0)).await?;
        }
        Ok(())
    }
}

fn add_help(error: Error) -> Error {
    let help = match error.message() {
        text if text.contains("lock timeout") => {
            "another session holds a lock on a table; end it, and try again"
        }
        text if text.contains("permission denied") && text.contains("role") => {
            "the owner needs CREATEROLE: ALTER ROLE … CREATEROLE"
        }
        text if text.contains("permission denied for database") => {
            "the owner needs CREATE on the database"
        }
        _ => return error,
    };
    error.with_help(help)
}

pub(crate) fn random() -> Result<String, Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Error::internal)?;
    Ok(hex::encode(bytes))
}
