//! What comes from an identity provider: the subjects of users, and the provider's tokens.

use policy::{User, UserId};

use crate::change::Change;
use crate::credentials::{Digest, prune_sessions};
use crate::error::Error;
use crate::sql::{Row, values};
use crate::store::Store;
use crate::users::{USER, user};

/// Beyond this number, a user's oldest access tokens are forgotten, and verified again if they are
/// used.
const ACCESS_TOKENS_PER_USER: u32 = 1024;
const SESSION_COLUMNS: &str = "session, subject, id_token, refresh_token, due, last";

/// A user who is linked to a subject at an identity provider.
pub struct Subject {
    pub user: User,
    /// Which of the user's rights the provider last decided, as JSON. `as_of` says when.
    pub managed: String,
    pub as_of: i64,
}

/// The tokens with which a session from an identity provider is refreshed. Times are in seconds
/// since 1970.
#[derive(Clone)]
pub struct ProviderSession {
    pub session: i64,
    pub subject: String,
    pub id_token: String,
    pub refresh_token: Option<String>,
    /// When the next refresh is due.
    pub due: i64,
    /// When the session ends, however often it is refreshed.
    pub last: i64,
}

impl Change<'_> {
    pub fn subject(&self, issuer: &str, subject: &str) -> Result<Option<Subject>, Error> {
        let sql = format!(
            "SELECT {USER}, managed, as_of FROM subjects JOIN users ON users.id = user \
             WHERE issuer = ? AND subject = ?"
        );
        let found = |row: &Row<'_>| {
            Ok(Subject { user: user(row)?, managed: row.get(5)?, as_of: row.get(6)? })
        };
        self.db.find(&sql, values![issuer, subject], found)
    }

    /// Links a user to a subject. Returns false if the user has one at this issuer, or the subject
    /// is taken.
    pub fn link(&self, issuer: &str, subject: &str, user: UserId) -> Result<bool, Error> {
        let sql = "INSERT INTO subjects VALUES (?, ?, ?, '{}', 0) ON CONFLICT DO NOTHING";
        Ok(self.run(sql, values![issuer, subject, user.0])? > 0)
    }

    /// Removes a user's link to a provider, and ends their sessions and access tokens from it.
    pub fn unlink(&self, issuer: &str, user: UserId) -> Result<(), Error> {
        let sql = "DELETE FROM subjects WHERE issuer = ? AND user = ?";
        let was_linked = self.run(sql, values![issuer, user.0])? > 0;
        self.run(
            "DELETE FROM sessions WHERE user = ? AND id IN (SELECT session FROM grants)",
            &[&user],
        )?;
        let had_tokens = self.run("DELETE FROM access_tokens WHERE user = ?", &[&user])? > 0;
        if was_linked || had_tokens { self.revise() } else { Ok(()) }
    }

    pub fn set_managed(
        &self,
        issuer: &str,
        subject: &str,
        managed: &str,
        as_of: i64,
    ) -> Result<(), Error> {
        let sql = "UPDATE subjects SET managed = ?, as_of = ? WHERE issuer = ? AND subject = ?";
        self.run(sql, values![managed, as_of, issuer, subject]).map(drop)
    }

    /// The people to whom `user` is, say, the trainer.
    pub fn related(&self, user: UserId, relation: &str) -> Result<Vec<User>, Error> {
        let sql = format!(
            "SELECT {USER} FROM relations JOIN users ON users.id = person \
             WHERE user = ? AND relation = ?"
        );
        self.db.all(&sql, values![user, relation], self::user)
    }

    /// Opens a session that lasts until `expires` unless it is extended, and returns its id.
    pub fn add_provider_session(
        &self,
        user: UserId,
        issuer: &str,
        provider_session: &ProviderSession,
        expires: i64,
    ) -> Result<i64, Error> {
        prune_sessions(self.db, user)?;
        let sql = "INSERT INTO sessions (user, expires) VALUES (?, ?) RETURNING id";
        let session = self.db.number(sql, values![user, expires])?;
        let ProviderSession { subject, id_token, refresh_token, due, last, .. } = provider_session;
        let values = values![session, issuer, subject, id_token, *refresh_token, *due, *last];
        self.run("INSERT INTO grants VALUES (?, ?, ?, ?, ?, ?, ?)", values).map(|_| session)
    }

    /// Stores refreshed tokens. With `expires`, this also extends the session, unless that has
    /// ended.
    pub fn update_provider_session(
        &self,
        provider_session: &ProviderSession,
        expires: Option<i64>,
    ) -> Result<(), Error> {
        let sql = "UPDATE grants SET id_token = ?, refresh_token = ?, due = ? WHERE session = ?";
        self.run(
            sql,
            values![
                provider_session.id_token,
                provider_session.refresh_token,
                provider_session.due,
                provider_session.session
            ],
        )?;
        let Some(expires) = expires else { return Ok(()) };
        // A server looks a credential up again when it expires, so only an earlier end needs a revision.
        let session = provider_session.session;
        let later = "SELECT 1 FROM sessions WHERE id = ? AND expires > ?";
        if self.db.exists(later, values![session, expires])? {
            self.revise()?;
        }
        let sql = "UPDATE sessions SET expires = ? WHERE id = ? AND expires > ?";
        self.run(sql, values![expires, session, clock::now()]).map(drop)
    }

    pub fn add_access_token(
        &self,
        digest: &Digest,
        user: UserId,
        expires: i64,
    ) -> Result<(), Error> {
        self.run("DELETE FROM access_tokens WHERE expires <= ?", &[&clock::now()])?;
        let prune = "DELETE FROM access_tokens WHERE user = ?1 AND rowid IN (
                     SELECT rowid FROM access_tokens WHERE user = ?1 ORDER BY expires DESC LIMIT -1 OFFSET ?2)";
        self.run(prune, values![user, ACCESS_TOKENS_PER_USER - 1])?;
        let add = "INSERT INTO access_tokens VALUES (?1, ?2, ?3)
                   ON CONFLICT (digest) DO UPDATE SET user = ?2, expires = ?3";
        self.run(add, values![digest, user, expires]).map(drop)
    }
}

impl Store {
    /// Each user's subject at a provider.
    pub fn subjects(&self, issuer: &str) -> Result<Vec<(UserId, String)>, Error> {
        let row = |row: &Row<'_>| Ok((UserId(row.get(0)?), row.get(1)?));
        self.db.read(|db| {
            db.all("SELECT user, subject FROM subjects WHERE issuer = ?", &[&issuer], row)
        })
    }

    pub fn provider_session(&self, session: i64) -> Result<Option<ProviderSession>, Error> {
        let sql = format!("SELECT {SESSION_COLUMNS} FROM grants WHERE session = ?");
        self.db.read(|db| db.find(&sql, &[&session], provider_session))
    }

    /// The live sessions that are due for a refresh, the most overdue first.
    pub fn due_provider_sessions(
        &self,
        issuer: &str,
        limit: u32,
    ) -> Result<Vec<ProviderSession>, Error> {
        let sql = format!(
            "SELECT {SESSION_COLUMNS} FROM grants JOIN sessions ON id = session
             WHERE refresh_token IS NOT NULL AND due <= ?1 AND expires > ?1 AND issuer = ?2 ORDER BY due LIMIT ?3"
        );
        self.db.read(|db| db.all(&sql, values![clock::now(), issuer, limit], provider_session))
    }

    /// Finds the user of a valid access token, and when the token expires.
    pub fn user_by_access_token(&self, digest: &Digest) -> Result<Option<(User, i64)>, Error> {
        let sql = format!(
            "SELECT {USER}, expires FROM access_tokens JOIN users ON users.id = user \
             WHERE digest = ? AND expires > ?"
        );
        let found = |row: &Row<'_>| Ok((user(row)?, row.get(5)?));
        self.db.read(|db| db.find(&sql, values![digest, clock::now()], found))
    }

    /// Applies a change of the provider's settings. This ends the sessions from any other provider
    /// and those that cannot be refreshed, makes the rest due at once, and forgets all verified
    /// access tokens.
    pub fn adopt_issuer(&self, issuer: Option<&str>) -> Result<(), Error> {
        let any = "SELECT 1 FROM grants UNION ALL SELECT 1 FROM access_tokens";
        if !self.db.read(|db| db.exists(any, &[]))? {
            return Ok(());
        }
        self.change(|change| {
            let end_sessions = "DELETE FROM sessions WHERE id IN (SELECT session FROM grants \
                WHERE issuer IS DISTINCT FROM ? OR refresh_token IS NULL)";
            change.run(end_sessions, &[&issuer])?;
            change.run("UPDATE grants SET due = 0", &[])?;
            change.run("DELETE FROM access_tokens", &[])?;
            change.revise()
        })
    }
}

fn provider_session(row: &Row<'_>) -> Result<ProviderSession, Error> {
    Ok(ProviderSession {
        session: row.get(0)?,
        subject: row.get(1)?,
        id_token: row.get(2)?,
        refresh_token: row.get(3)?,
        due: row.get(4)?,
        last: row.get(5)?,
    })
}
