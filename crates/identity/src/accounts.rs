use std::collections::BTreeSet;
use std::sync::Arc;

use labels::{Policy, User};
use store::{Store, Token, UserChange};
use unicode_normalization::UnicodeNormalization;

use crate::secret::digest;
use crate::{Error, Secret, is_token, password};

const MAX_NAME: usize = 255;
const MAX_ROLES: usize = 1024;

/// Changes to users and tokens. Calls block.
#[derive(Clone)]
pub struct Accounts(pub Arc<Store>);

/// What to set on a user. The rest stays as it is.
#[derive(Default)]
pub struct Fields {
    pub level: Option<String>,
    pub roles: Option<BTreeSet<String>>,
    pub password: Option<String>,
}

impl Accounts {
    pub fn add(&self, name: &str, fields: Fields, policy: &Policy) -> Result<User, Error> {
        check_text("name", name)?;
        let added = self.0.add_user(name, &fold(name), &fields.check(policy)?)?;
        added.ok_or_else(|| Error::Taken(name.to_owned()))?;
        self.find(name)
    }

    pub fn set(&self, name: &str, fields: Fields, policy: &Policy) -> Result<(), Error> {
        Ok(self.0.change_user(self.find(name)?.id, &fields.check(policy)?)?)
    }

    pub fn remove(&self, name: &str) -> Result<(), Error> {
        Ok(self.0.remove_user(self.find(name)?.id)?)
    }

    pub fn find(&self, name: &str) -> Result<User, Error> {
        let account = self.0.account(&fold(name))?;
        account.map(|account| account.user).ok_or_else(|| Error::NoUser(name.to_owned()))
    }

    pub fn create_token(&self, name: &str) -> Result<Secret, Error> {
        let (user, token) = (self.find(name)?, Secret::token()?);
        self.0.add_token(&token_id(token.expose()), &token.digest(), user.id)?;
        Ok(token)
    }

    pub fn tokens(&self, of: Option<&str>) -> Result<Vec<Token>, Error> {
        let user = of.map(|name| self.find(name)).transpose()?;
        Ok(self.0.tokens(user.map(|user| user.id))?)
    }

    /// Takes a token or its id.
    pub fn revoke_token(&self, text: &str) -> Result<(), Error> {
        let id = if is_token(text.as_bytes()) { token_id(text) } else { text.to_owned() };
        self.0.remove_token(&id)?.then_some(()).ok_or(Error::NoToken)
    }
}

impl Fields {
    fn check(self, policy: &Policy) -> Result<UserChange, Error> {
        if let Some(level) = self.level.as_ref().filter(|level| policy.rank(level).is_none()) {
            let known = policy.levels.join(", ");
            return Err(Error::Invalid(format!(
                "unknown level {level:?}\n  help: choose from: {known}"
            )));
        }
        if self.roles.as_ref().is_some_and(|roles| roles.len() > MAX_ROLES) {
            return Err(Error::Invalid(format!("a user has at most {MAX_ROLES} roles")));
        }
        for role in self.roles.iter().flatten() {
            check_text("role", role)?;
            if role.contains([',', ':']) || role.trim() != role {
                return Err(Error::Invalid(format!(
                    "{role:?} cannot be a role\n  help: give each role by its bare name: --role medic --role trainer"
                )));
            }
        }
        let password = self.password.as_deref().map(password::hash).transpose()?;
        Ok(UserChange { level: self.level, roles: self.roles, password })
    }
}

/// A name as it is compared. Two names that an app might take for one cannot both exist.
pub(crate) fn fold(name: &str) -> String {
    // Some scripts need the two joiners, so they may be in a name, but do not tell it apart.
    name.replace(['\u{200c}', '\u{200d}'], "").trim().to_lowercase().nfc().collect()
}

fn token_id(token: &str) -> String {
    hex::encode(&digest(token.as_bytes())[..8])
}

fn check_text(what: &str, text: &str) -> Result<(), Error> {
    // Marks that are invisible or that reorder text can disguise a name as well as controls can.
    let hidden = |c: char| {
        c.is_control()
            || matches!(c, '\u{ad}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}')
    };
    if text.trim().is_empty() || text.len() > MAX_NAME {
        Err(Error::Invalid(format!("a {what} has 1 to {MAX_NAME} bytes, and is not blank")))
    } else if text.contains(hidden) {
        Err(Error::Invalid(format!("the {what} {text:?} holds a control character")))
    } else {
        Ok(())
    }
}
