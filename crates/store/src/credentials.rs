//! Tokens, sessions and cookies. Only digests of the secrets are kept.

use labels::{User, UserId};
use rusqlite::{OptionalExtension, Row, params};

use crate::users::{USER, user};
use crate::{Change, Error, Store, now};

/// A user's oldest sessions end when she has more than this.
const SESSIONS_PER_USER: u32 = 256;
/// Each tab that opens an app at the same moment gets a cookie, and the browser keeps any one.
const COOKIES_PER_HOST: u32 = 32;

/// The SHA-256 of a secret.
pub type Digest = [u8; 32];

#[derive(Debug)]
pub struct Token {
    pub id: String,
    pub user: String,
    pub created: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Session {
    pub id: i64,
    pub expires: i64,
}

impl Change<'_> {
    pub fn add_token(&self, id: &str, digest: &Digest, user: UserId) -> Result<(), Error> {
        let sql = "INSERT INTO tokens (digest, id, user, created) VALUES (?, ?, ?, ?)";
        self.run(sql, params![digest, id, user.0, now()]).map(drop)
    }

    /// Whose it was. None if there is no such token.
    pub fn remove_token(&self, id: &str) -> Result<Option<UserId>, Error> {
        let sql = "DELETE FROM tokens WHERE id = ? RETURNING user";
        Ok(self.db.query_row(sql, [id], |row| row.get(0).map(UserId)).optional()?)
    }
}

impl Store {
    /// The tokens of one user, or of all.
    pub fn tokens(&self, of: Option<UserId>) -> Result<Vec<Token>, Error> {
        let sql = "SELECT tokens.id, name, created FROM tokens JOIN users ON users.id = user
                   WHERE ?1 IS NULL OR user = ?1 ORDER BY tokens.rowid";
        let token =
            |row: &Row<'_>| Ok(Token { id: row.get(0)?, user: row.get(1)?, created: row.get(2)? });
        self.db.read(|db| db.prepare(sql)?.query_map([of.map(|id| id.0)], token)?.collect())
    }

    pub fn user_by_token(&self, digest: &Digest) -> Result<Option<User>, Error> {
        let sql =
            format!("SELECT {USER} FROM tokens JOIN users ON users.id = user WHERE digest = ?");
        self.db.read(|db| db.prepare_cached(&sql)?.query_row([digest], user).optional())
    }

    /// Opens a session, unless her password is no longer the hash that was `checked`.
    pub fn add_session(
        &self,
        user: UserId,
        checked: Option<&str>,
        expires: i64,
    ) -> Result<Option<i64>, Error> {
        self.db.write(|db| {
            let prune = "DELETE FROM sessions WHERE expires <= ? OR id IN (
                         SELECT id FROM sessions WHERE user = ? ORDER BY id DESC LIMIT -1 OFFSET ?)";
            db.execute(prune, params![now(), user.0, SESSIONS_PER_USER - 1])?;
            let add = "INSERT INTO sessions (user, expires)
                       SELECT id, ? FROM users WHERE id = ? AND password IS ? RETURNING id";
            db.query_row(add, params![expires, user.0, checked], |row| row.get(0)).optional()
        })
    }

    pub fn remove_session(&self, id: i64) -> Result<(), Error> {
        self.db.write(|db| db.execute("DELETE FROM sessions WHERE id = ?", [id]).map(drop))
    }

    /// False if the session has ended.
    pub fn add_cookie(&self, digest: &Digest, session: i64, host: &str) -> Result<bool, Error> {
        self.db.write(|db| {
            let prune = "DELETE FROM cookies WHERE rowid IN (SELECT rowid FROM cookies
                         WHERE session = ? AND host = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
            db.execute(prune, params![session, host, COOKIES_PER_HOST - 1])?;
            let add = "INSERT INTO cookies (digest, session, host)
                       SELECT ?, id, ? FROM sessions WHERE id = ? AND expires > ?";
            Ok(db.execute(add, params![digest, host, session, now()])? > 0)
        })
    }

    pub fn user_by_cookie(
        &self,
        digest: &Digest,
        host: &str,
    ) -> Result<Option<(User, Session)>, Error> {
        let sql = format!(
            "SELECT {USER}, sessions.id, expires FROM cookies
             JOIN sessions ON sessions.id = session JOIN users ON users.id = user
             WHERE digest = ? AND host = ? AND expires > ?"
        );
        let found =
            |row: &Row<'_>| Ok((user(row)?, Session { id: row.get(4)?, expires: row.get(5)? }));
        let values = params![digest, host, now()];
        self.db.read(|db| db.prepare_cached(&sql)?.query_row(values, found).optional())
    }
}
