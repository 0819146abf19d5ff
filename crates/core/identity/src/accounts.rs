//! Adds, changes and removes users.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use audit::Actor;
use config::Config;
use policy::{Policy, User, UserId, fold};
use store::{Change, Person, Store, UserChange};

use crate::error::Error;
use crate::exposure::Exposure;
use crate::names::check_text;
use crate::password;

const MAX_ROLES: usize = 1024;
const MAX_ALIASES: usize = 64;

/// Makes changes to users and tokens, and audit-logs each as done `by` an actor. Calls block.
#[derive(Clone)]
pub struct Accounts {
    pub store: Arc<Store>,
    pub by: Actor,
}

/// A user's name and fields after validation, with the password hashed.
pub struct ValidatedUser {
    name: String,
    fields: UserChange,
    subject: Option<(String, String)>,
    aliases: Option<BTreeSet<String>>,
}

/// The fields to set on a user. Those that are None stay as they are.
#[derive(Clone, Default)]
pub struct Fields {
    pub level: Option<String>,
    pub roles: Option<BTreeSet<String>>,
    pub password: Option<String>,
    pub disabled: Option<bool>,
    /// Further names by which the paths of apps name this person, such as a patient number.
    pub aliases: Option<BTreeSet<String>>,
    /// The issuer of an identity provider, and the user's subject there. An empty subject removes
    /// the link.
    pub subject: Option<(String, String)>,
}

impl Accounts {
    pub fn add(&self, name: &str, fields: Fields, config: &Config) -> Result<User, Error> {
        let validated = ValidatedUser::new(name, fields, &config.policy)?;
        self.store.change(|change| {
            let id = self.add_within(change, &validated)?;
            let user = User {
                id,
                name: name.to_owned(),
                level: None,
                roles: BTreeSet::new(),
                disabled: false,
            };
            let person = Person {
                user: validated.applied_to(user),
                folded: fold(name),
                aliases: BTreeSet::new(),
                relations: BTreeMap::new(),
                consents: BTreeSet::new(),
                emergencies: BTreeMap::new(),
            };
            if let Some(exposure) =
                Exposure::of(&self.store, &self.by, config, id, |_| Some(person))?
            {
                change.log(exposure.of_new_rights()?);
            }
            Ok::<_, Error>(())
        })?;
        self.find(name)
    }

    /// Adds a user as part of a larger change. Every new user is added here.
    ///
    /// Rules and apps know users by name, so only an operator may reuse the name of a removed user.
    pub fn add_within(
        &self,
        change: &mut Change<'_>,
        user: &ValidatedUser,
    ) -> Result<UserId, Error> {
        let added = change.add_user(&user.name, &fold(&user.name), &user.fields)?;
        let id = added.ok_or_else(|| Error::Taken(user.name.clone()))?;
        if change.is_alias(&fold(&user.name))? {
            return Err(Error::invalid(format!("{:?} is another user's alias", user.name)));
        }
        let is_operator = matches!(self.by, Actor::Operator(_));
        if !is_operator && !self.store.removed_users(&fold(&user.name))?.is_empty() {
            return Err(Error::NameOfRemoved);
        }
        user.link(change, id)?;
        user.set_aliases(change, id)?;
        change.log([self.by.manages("user add", user.describe()).about(id)]);
        Ok(id)
    }

    pub fn set(&self, name: &str, fields: Fields, config: &Config) -> Result<(), Error> {
        let validated = ValidatedUser::new(&self.find(name)?.name, fields, &config.policy)?;
        self.store.change(|change| {
            let id = self.set_within(change, &validated)?;
            let apply = |person: Option<Person>| {
                person.map(|person| Person { user: validated.applied_to(person.user), ..person })
            };
            if let Some(exposure) = Exposure::of(&self.store, &self.by, config, id, apply)? {
                change.log(exposure.of_new_rights()?);
                if validated.fields.password.is_some() {
                    change.log(exposure.of_new_password()?);
                }
            }
            Ok(())
        })
    }

    /// Sets the password of a user who has proved the current one. That exposes nobody's data.
    pub(crate) fn set_own_password(&self, user: &User, password: String) -> Result<(), Error> {
        let fields = Fields { password: Some(password), ..Fields::default() };
        let validated = ValidatedUser::new(&user.name, fields, &Policy::default())?;
        self.store.change(|change| self.set_for(change, user.id, &validated)).map(drop)
    }

    pub fn set_within(
        &self,
        change: &mut Change<'_>,
        user: &ValidatedUser,
    ) -> Result<UserId, Error> {
        self.set_for(change, self.find(&user.name)?.id, user)
    }

    pub(crate) fn set_for(
        &self,
        change: &mut Change<'_>,
        id: UserId,
        user: &ValidatedUser,
    ) -> Result<UserId, Error> {
        change.change_user(id, &user.fields)?;
        user.link(change, id)?;
        user.set_aliases(change, id)?;
        change.log([self.by.manages("user set", user.describe()).about(id)]);
        Ok(id)
    }

    pub fn remove(&self, name: &str) -> Result<User, Error> {
        let user = self.find(name)?;
        self.store.change(|change| {
            change.log([self.by.manages("user remove", &user.name).about(user.id)]);
            change.remove_user(user.id)
        })?;
        Ok(user)
    }

    pub fn find(&self, name: &str) -> Result<User, Error> {
        let account = self.store.account(&fold(name))?;
        account.map(|account| account.user).ok_or_else(|| Error::NoUser(name.to_owned()))
    }

    /// Finds the id and name of a user, or else of the last removed user who had that name.
    pub fn find_ever(&self, name: &str) -> Result<(UserId, String), Error> {
        if let Some(account) = self.store.account(&fold(name))? {
            return Ok((account.user.id, account.user.name));
        }
        let removed = self.store.removed_users(&fold(name))?;
        removed.into_iter().next().ok_or_else(|| Error::NoUser(name.to_owned()))
    }
}

impl ValidatedUser {
    pub fn new(name: &str, fields: Fields, policy: &Policy) -> Result<ValidatedUser, Error> {
        check_text("name", name)?;
        Ok(ValidatedUser {
            name: name.to_owned(),
            subject: fields.subject.clone(),
            aliases: fields.aliases.clone(),
            fields: fields.check(policy)?,
        })
    }

    /// The user as they will be once these fields are stored.
    fn applied_to(&self, user: User) -> User {
        User {
            level: self.fields.level.clone().or(user.level),
            roles: self.fields.roles.clone().unwrap_or(user.roles),
            disabled: self.fields.disabled.unwrap_or(user.disabled),
            ..user
        }
    }

    fn set_aliases(&self, change: &Change<'_>, id: UserId) -> Result<(), Error> {
        let Some(aliases) = &self.aliases else { return Ok(()) };
        change.set_aliases(id, aliases)?.map_or(Ok(()), |taken| {
            Err(Error::invalid_with_help(
                format!("{taken:?} is another user's name or alias"),
                "a path must name one person only; take it from the other user first",
            ))
        })
    }

    fn link(&self, change: &Change<'_>, id: UserId) -> Result<(), Error> {
        let Some((issuer, subject)) = &self.subject else { return Ok(()) };
        change.unlink(issuer, id)?;
        if !subject.is_empty() && !change.link(issuer, subject, id)? {
            let holder =
                change.subject(issuer, subject)?.map(|holder| holder.user.name).unwrap_or_default();
            return Err(Error::invalid_with_help(
                format!("{holder:?} has that subject"),
                "free it with --subject ''",
            ));
        }
        Ok(())
    }

    fn describe(&self) -> String {
        let UserChange { level, roles, password, disabled } = &self.fields;
        let parts = [
            Some(self.name.clone()),
            level.as_ref().map(|level| format!("level {level}")),
            roles
                .as_ref()
                .map(|roles| format!("roles [{}]", Vec::from_iter(roles.clone()).join(", "))),
            self.subject
                .as_ref()
                .map(|(issuer, subject)| format!("subject {subject:?} at {issuer}")),
            self.aliases
                .as_ref()
                .map(|all| format!("aliases [{}]", Vec::from_iter(all.clone()).join(", "))),
            password.as_ref().map(|_| "a new password".to_owned()),
            disabled.map(|is_disabled| if is_disabled { "disabled" } else { "enabled" }.to_owned()),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }
}

impl Fields {
    fn check(self, policy: &Policy) -> Result<UserChange, Error> {
        if let Some(level) = self.level.as_ref().filter(|level| policy.rank(level).is_none()) {
            let known = policy.levels.join(", ");
            return Err(Error::invalid_with_help(
                format!("unknown level {level:?}"),
                format!("choose from: {known}"),
            ));
        }
        if self.roles.as_ref().is_some_and(|roles| roles.len() > MAX_ROLES) {
            return Err(Error::invalid(format!("a user has at most {MAX_ROLES} roles")));
        }
        for role in self.roles.iter().flatten() {
            check_text("role", role)?;
            if role.contains([',', ':']) || role.trim() != role {
                return Err(Error::invalid_with_help(
                    format!("{role:?} cannot be a role"),
                    "give each role by its bare name: --role medic --role trainer",
                ));
            }
        }
        if self.aliases.as_ref().is_some_and(|aliases| aliases.len() > MAX_ALIASES) {
            return Err(Error::invalid(format!("a user has at most {MAX_ALIASES} aliases")));
        }
        self.aliases.iter().flatten().try_for_each(|alias| check_alias(alias))?;
        let password = self.password.as_deref().map(password::hash).transpose()?;
        Ok(UserChange { level: self.level, roles: self.roles, password, disabled: self.disabled })
    }
}

fn check_alias(alias: &str) -> Result<(), Error> {
    check_text("person's alias", alias)?;
    let is_rounded = alias.contains("E+") && alias.replace(',', ".").parse::<f64>().is_ok();
    if alias.contains(['/', '\\', ';']) {
        Err(Error::invalid_with_help(
            format!("the alias {alias:?} cannot be one segment of a path"),
            "write it as it is in the app's paths, without /, \\ or ;",
        ))
    } else if is_rounded || alias.starts_with("=\"") {
        Err(Error::invalid_with_help(
            format!("the alias {alias:?} is a spreadsheet's form of a number"),
            "format the column as text, and enter the whole number",
        ))
    } else {
        Ok(())
    }
}
