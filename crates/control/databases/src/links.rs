//! Links the people in a database to ppce's users. Each is linked once, by id, so a reused name inherits
//! nothing.

use std::collections::HashMap;

use errors::Error;
use identity::{Accounts, Fields, ValidatedUser};
use policy::{Policy, User, UserId, fold};
use serde::Serialize;
use store::Store;

use crate::owner::Owner;

/// This many users are added in one transaction of ppce's store.
const BATCH: usize = 1000;
const ANALYZE_AFTER: usize = 100;

/// What has become of the people who waited for a link.
#[derive(Default, Serialize)]
pub struct Linked {
    pub linked: usize,
    /// How many of those were unknown, and are now users who cannot sign in.
    pub added: usize,
    pub closed: usize,
}

/// A person whose rows nobody can see until an operator links them.
#[derive(Serialize)]
pub struct ClosedLink {
    pub name: String,
    /// The primary key of their row in the `people` table. A name in another table has none.
    pub row: Option<String>,
    pub reason: &'static str,
}

/// A user, and whether it is new; or else why a name stays closed.
type Resolution = Result<(UserId, String, bool), &'static str>;

impl Owner {
    /// Links each person whom the owner, or a migration, has added.
    pub async fn link_waiting(&self, accounts: &Accounts) -> Result<Linked, Error> {
        let link = async {
            self.run("DELETE FROM ppce_rls.links WHERE user_id IS NULL AND closed IS NULL AND NOT ppce_rls.has_person(key)").await?;
            let sql = "SELECT key, name FROM ppce_rls.links WHERE user_id IS NULL AND closed IS NULL ORDER BY key";
            let rows = self.query(sql, &[]).await?;
            let waiting: Vec<(String, String)> =
                rows.iter().map(|row| (row.get(0), row.get(1))).collect();
            let accounts = accounts.clone();
            let (waiting, resolved) =
                tasks::blocking(move || resolve_all(&accounts, &waiting).map(|all| (waiting, all)))
                    .await?;
            let added =
                resolved.iter().filter(|resolution| matches!(resolution, Ok((.., true)))).count();
            let to_json =
                |((key, name), resolution): (&(String, String), &Resolution)| match resolution {
                    Ok((id, user, _)) => {
                        serde_json::json!({ "key": key, "name": name, "id": id.0, "linked": user })
                    }
                    Err(reason) => {
                        serde_json::json!({ "key": key, "name": name, "reason": reason })
                    }
                };
            let json = serde_json::Value::from_iter(waiting.iter().zip(&resolved).map(to_json))
                .to_string();
            // The link of a row that has since been deleted must make way for the user's new row.
            let sql = "DELETE FROM ppce_rls.links USING json_to_recordset($1::text::json) AS found (key text, id bigint)
                WHERE user_id = id AND found.key LIKE 'r%' AND NOT ppce_rls.has_person(links.key)";
            self.query(sql, &[&json]).await?;
            let sql = "WITH judged AS (
                    SELECT key, name, id, linked, coalesce(reason, (SELECT 'collision' FROM ppce_rls.links AS other
                        WHERE other.user_id = id AND left(other.key, 1) = left(found.key, 1) LIMIT 1)) AS reason
                    FROM json_to_recordset($1::text::json) AS found (key text, name text, id bigint, linked text, reason text))
                UPDATE ppce_rls.links SET closed = reason, user_name = CASE WHEN reason IS NULL THEN linked END,
                    user_id = CASE WHEN reason IS NULL THEN id END
                FROM judged WHERE links.key = judged.key AND links.name = judged.name AND user_id IS NULL
                RETURNING reason IS NULL";
            let rows = self.query(sql, &[&json]).await?;
            let linked = rows.iter().filter(|row| row.get(0)).count();
            // Until autovacuum gets to it, the policies would be planned for a table without rows.
            if linked >= ANALYZE_AFTER {
                self.run("ANALYZE ppce_rls.links").await?;
            }
            Ok(Linked { linked, added, closed: rows.len() - linked })
        };
        // Only one node links at a time.
        self.in_transaction("BEGIN; SELECT pg_advisory_xact_lock(x'70706366'::bigint)", link).await
    }

    /// Lists the people who have no user, or whose user has been removed.
    pub async fn closed_links(&self, store: &Store) -> Result<Vec<ClosedLink>, Error> {
        let users: Vec<i64> = store.users()?.iter().map(|user| user.id.0).collect();
        let sql = "SELECT name, CASE WHEN key LIKE 'r%' THEN substr(key, 2) END, coalesce(closed, 'removed')
            FROM ppce_rls.links WHERE (closed IS NOT NULL OR user_id NOT IN (SELECT unnest($1::bigint[])) AND user_id IS NOT NULL)
            AND ppce_rls.has_person(key) IS NOT FALSE ORDER BY 1, 2";
        let rows = self.query(sql, &[&users]).await?;
        let reason = |code: &str| match code {
            "collision" => "another person has the same name, apart from letter case or accents",
            "removed" => "the name is that of a removed user",
            "renamed" => "the name changed during a migration",
            _ => "it cannot be a user's name",
        };
        Ok(rows
            .iter()
            .map(|row| ClosedLink { name: row.get(0), row: row.get(1), reason: reason(row.get(2)) })
            .collect())
    }

    /// Fails if a person who has no user could be this one, because their rows would then be overlooked.
    pub async fn check_is_linked(&self, user: &str) -> Result<(), Error> {
        let sql = "SELECT name, coalesce(user_name, '') FROM ppce_rls.links
            WHERE closed IS NOT NULL AND ppce_rls.has_person(key) IS NOT FALSE ORDER BY 1";
        let is_same =
            |name: &str| fold(&rows::person_named(name, |name| name == user)) == fold(user);
        let closed = self.query(sql, &[]).await?;
        let Some(row) = closed.iter().find(|row| is_same(row.get(0)) || is_same(row.get(1))) else {
            return Ok(());
        };
        let (database, name) = (&self.settings.name, row.get::<_, &str>(0));
        Err(Error::conflict(format!(
            "database {database:?} has a person {name:?} who is linked to no user, and who could be {user:?}"
        ))
        .with_help(format!("`ppce db link {database}` lists such people, and links each to a user")))
    }

    /// Links the person with exactly this name to a user. `row` chooses among rows with the same name.
    pub async fn link(&self, name: &str, row: Option<&str>, user: &User) -> Result<(), Error> {
        let link = async {
            let sql = "SELECT key FROM ppce_rls.links WHERE name = $1 AND ppce_rls.has_person(key) IS NOT FALSE
                AND ($2::text IS NULL OR key = 'r' || $2)";
            let keys: Vec<String> =
                self.query(sql, &[&name, &row]).await?.iter().map(|row| row.get(0)).collect();
            if keys.is_empty() {
                return Err(Error::not_found(format!(
                    "database {:?} has no person named exactly {name:?}",
                    self.settings.name
                )));
            }
            if keys.iter().filter(|key| key.starts_with('r')).count() > 1 {
                return Err(Error::conflict(format!("several rows have the name {name:?}"))
                    .with_help("choose one with --row KEY"));
            }
            for key in keys {
                let done = self
                    .query_one("SELECT ppce_rls.link($1, $2, $3)", &[&key, &user.id.0, &user.name])
                    .await;
                if !done?.get::<_, bool>(0) {
                    return Err(Error::conflict(format!(
                        "{:?} is linked to another row already",
                        user.name
                    ))
                    .with_help("a user has one row; link that one to another user first"));
                }
            }
            Ok(())
        };
        self.in_transaction("BEGIN", link).await
    }

    /// Checks that the ids in the database still mean the same users. They do not if another installation
    /// of ppce linked them, or if the state was restored from a backup that is older than they are.
    pub async fn check_links(&self, accounts: &Accounts) -> Result<(), Error> {
        let sql = "SELECT user_id, user_name FROM ppce_rls.links WHERE user_id IS NOT NULL
            UNION SELECT user_id, user_name FROM ppce_rls.private_rows WHERE user_id IS NOT NULL";
        let rows = self.query(sql, &[]).await?;
        let store = accounts.store.clone();
        let count_foreign = move || {
            let names: HashMap<UserId, String> =
                store.users()?.into_iter().map(|user| (user.id, user.name)).collect();
            let mut foreign = 0;
            for row in rows {
                let id = UserId(row.get(0));
                let name = names
                    .get(&id)
                    .cloned()
                    .map_or_else(|| store.name_of(id), |name| Ok(Some(name)))?;
                foreign += usize::from(name != row.get(1));
            }
            Ok::<_, store::Error>(foreign)
        };
        match tasks::blocking(count_foreign).await? {
            0 => Ok(()),
            count => {
                let name = &self.settings.name;
                Err(Error::conflict(format!("database {name:?} links {count} people to users that this installation of ppce does not have"))
                    .with_help(format!(
                        "restore the state that belongs to it; or `ppce db apply {name} --relink` links all people \
                         again by name, and hides the rows of private tables"
                    )))
            }
        }
    }
}

/// Adds a user who cannot sign in, for a name that an instance has been allowed to write. This blocks.
/// Returns false if the name cannot be a new user's.
pub fn add_person(accounts: &Accounts, name: &str) -> Result<bool, Error> {
    Ok(resolve_all(accounts, &[(String::new(), name.to_owned())])?.iter().all(Result::is_ok))
}

/// Takes the key and the name of each link.
fn resolve_all(
    accounts: &Accounts,
    waiting: &[(String, String)],
) -> Result<Vec<Resolution>, Error> {
    let is_user = |name: &str| accounts.find(name).is_ok();
    let names: Vec<String> =
        waiting.iter().map(|(_, name)| rows::person_named(name, is_user)).collect();
    // A row and a value in a column of names may well be the same person.
    let people: Vec<_> = waiting
        .iter()
        .zip(&names)
        .map(|((key, _), name)| (key.starts_with('r'), fold(name)))
        .collect();
    let mut counts = HashMap::<_, usize>::new();
    people.iter().for_each(|person| *counts.entry(person).or_default() += 1);
    let mut added = HashMap::<&str, (UserId, &str)>::new();
    let mut resolved = Vec::new();
    for (names, people) in names.chunks(BATCH).zip(people.chunks(BATCH)) {
        accounts.store.change(|change| {
            for (name, person @ (_, folded)) in names.iter().zip(people) {
                resolved.push(if counts[person] > 1 || change.is_alias(folded)? {
                    Err("collision")
                } else if !accounts.store.removed_users(folded)?.is_empty() {
                    Err("removed")
                } else if let Some((id, name)) = added.get(&**folded) {
                    Ok((*id, (*name).to_owned(), false))
                } else if let Some(account) = accounts.store.account(folded)? {
                    Ok((account.user.id, account.user.name, false))
                } else if let Ok(user) =
                    ValidatedUser::new(name, Fields::default(), &Policy::default())
                {
                    let id = accounts.add_within(change, &user)?;
                    added.insert(folded, (id, name));
                    Ok((id, name.clone(), true))
                } else {
                    Err("invalid")
                });
            }
            Ok::<_, identity::Error>(())
        })?;
    }
    Ok(resolved)
}
