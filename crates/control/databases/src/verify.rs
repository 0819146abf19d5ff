//! Decides whether a database is as `ppce db apply` left it, and still fits the configuration.

use std::collections::BTreeSet;

use errors::Error;
use rows::{AllowList, Roles};
use tokio_postgres::Statement;

use crate::installation::{Hashes, required_steps};
use crate::owner::Owner;

const MAX_DIFFERENCES: usize = 8;
/// An app expects the owner's values of these, which may come from `ALTER ROLE`.
const INHERITED_SETTINGS: &str = "
    SELECT name, current_setting(name) FROM unnest(ARRAY['TimeZone', 'DateStyle', 'IntervalStyle',
        'default_transaction_isolation', 'default_text_search_config', 'bytea_output', 'statement_timeout']) AS name
    UNION ALL SELECT 'search_path', coalesce(string_agg(quote_ident(each), ', '), '') FROM unnest(current_schemas(false)) AS each";

/// Proof that instances could use a database when it was checked, with all that they need to.
pub struct Verified {
    pub allow_list: AllowList,
    pub roles: Roles,
    pub password: String,
    /// The start of the names of the settings that hold a clearance.
    pub secret: String,
    pub has_deferred_triggers: bool,
    pub inherited_settings: Vec<(String, String)>,
    pub server_version: String,
    pub server_encoding: String,
    relations: Vec<u32>,
}

/// A cheap way to learn that the schema has changed.
pub struct Signature {
    statement: Statement,
    relations: Vec<u32>,
    text: String,
}

impl Owner {
    /// The error says what differs.
    pub async fn verify(&self) -> Result<Verified, Error> {
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
        self.in_transaction(begin, self.compare()).await
    }

    /// Like [`Owner::verify`], but also returns a signature that is no newer than what was verified.
    pub async fn verify_and_sign(&self) -> Result<(Verified, Signature), Error> {
        // The signature needs the declared relations, and must be taken before the comparison that counts.
        let relations = match self.verify().await {
            Ok(verified) => verified.relations,
            // `ppce db apply` may have committed halfway through.
            Err(_) => self.verify().await?.relations,
        };
        let statement = self.prepare(include_str!("sql/signature.sql")).await;
        let statement = statement?;
        let mut signature = Signature { statement, relations, text: String::new() };
        signature.text = self.sign(&signature).await?.0;
        Ok((self.verify().await?, signature))
    }

    /// Connects once as instances do.
    pub async fn try_login(&self, verified: &Verified) -> Result<(), Error> {
        let login = &verified.roles.login;
        let connected = Owner::connect_as(&self.settings, Some((login, &verified.password))).await;
        connected.map(drop).map_err(|error| {
            error.with_help(format!("pg_hba.conf must let the role {login} in with a password"))
        })
    }

    /// Returns None if the schema has changed, and otherwise whether people wait to be linked.
    pub async fn is_unchanged(&self, signature: &Signature) -> Option<bool> {
        let (text, has_waiting_links) = self.sign(signature).await.ok()?;
        (text == signature.text).then_some(has_waiting_links)
    }

    async fn sign(&self, signature: &Signature) -> Result<(String, bool), Error> {
        let row = self.client.query_one(&signature.statement, &[&signature.relations]).await;
        row.map(|row| (row.get(0), row.get(1))).map_err(|error| self.failed(&error))
    }

    async fn compare(&self) -> Result<Verified, Error> {
        let name = &self.settings.name;
        let apply = format!(
            "`ppce db plan {name}` shows the policies, and `ppce db apply {name}` applies them"
        );
        let installation =
            self.installation().await?.filter(|installation| installation.state != "removed");
        let installation = installation.ok_or_else(|| {
            Error::conflict(format!("database {name:?} has no policies yet")).with_help(&apply)
        })?;
        if installation.state != "open" {
            return Err(Error::conflict(format!("database {name:?} is closed for a migration"))
                .with_help(format!("if none is running, `ppce db apply {name}` opens it again")));
        }
        let catalog = self.catalog().await?;
        let schema = self.schema(&catalog)?;
        let inherited = self.query(INHERITED_SETTINGS, &[]).await?;
        let sql = "SELECT current_setting('server_version'), current_setting('server_encoding')";
        let server = self.query_one(sql, &[]).await?;

        let outdated = differences(
            &installation.steps,
            &required_steps(&schema),
            ["no longer needed", "not applied", "outdated"],
        );
        if !outdated.is_empty() {
            let message = format!(
                "the policies of database {name:?} do not fit its settings or its schema: {outdated}"
            );
            return Err(Error::conflict(message).with_help(apply));
        }
        let drift = differences(
            &installation.objects,
            &self.objects(&schema).await?,
            ["missing", "added", "changed"],
        );
        if !drift.is_empty() {
            return Err(Error::conflict(format!(
                "database {name:?} has drifted from what ppce applied: {drift}"
            ))
            .with_help(format!(
                "`ppce db apply {name}` restores it; change the schema with `ppce db migrate`"
            )));
        }
        Ok(Verified {
            allow_list: AllowList::new(&schema),
            relations: schema.relations().map(|relation| relation.oid).collect(),
            roles: schema.roles,
            password: installation.password,
            secret: installation.secret,
            has_deferred_triggers: catalog.has_deferred_triggers,
            inherited_settings: inherited.iter().map(|row| (row.get(0), row.get(1))).collect(),
            server_version: server.get(0),
            server_encoding: server.get(1),
        })
    }
}

/// Lists what differs. `words` describe what only `old` has, what only `new` has, and what has changed.
fn differences(old: &Hashes, new: &Hashes, words: [&str; 3]) -> String {
    let subjects: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
    let describe = |subject: &String| {
        let word = match (old.get(subject), new.get(subject)) {
            (old, new) if old == new => return None,
            (_, None) => words[0],
            (None, _) => words[1],
            _ => words[2],
        };
        Some(format!("{subject} ({word})"))
    };
    let mut all: Vec<String> = subjects.into_iter().filter_map(describe).collect();
    if all.len() > MAX_DIFFERENCES {
        let more = all.split_off(MAX_DIFFERENCES).len();
        all.push(format!("and {more} more"));
    }
    all.join(", ")
}
