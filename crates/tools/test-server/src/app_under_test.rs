//! The app that a test or a measurement is about.

use std::collections::BTreeSet;

use config::{App, AppSpec, Config};
use errors::{Error, Kind};
use identity::Fields;
use policy::{Allow, Per, Rule};

/// An app of a real installation, with that installation's configuration.
pub struct AppUnderTest {
    pub config: Config,
    pub app: App,
    /// The level and the roles that each made-up user gets.
    pub(crate) user_fields: Fields,
}

impl AppUnderTest {
    /// Looks the app up in `config`. Its made-up users get the highest level, `extra_roles`, and every role
    /// that gives access to the app or to its label.
    pub fn new(
        config: Config,
        name: &str,
        extra_roles: Vec<String>,
    ) -> Result<AppUnderTest, Error> {
        let unknown = || config.no_such_app(name).with_kind(Kind::Invalid);
        let app = config.apps.get(name).ok_or_else(unknown)?.clone();
        if app.route.tcp.is_some() {
            return Err(Error::invalid(format!(
                "app {name:?} has `tcp`, and this command plays users over HTTP"
            )));
        } else if app.backends().is_some() {
            return Err(Error::invalid(format!(
                "app {name:?} has `backends`, and this command starts instances of its own"
            )));
        }
        let tags = app.policy.label.names(|_| String::new());
        let label_rules =
            tags.iter().filter_map(|tag| config.policy.compartments.get(tag)).flatten();
        let app_rules = if let Allow::Rules(rules) = &app.policy.allow { &rules[..] } else { &[] };
        let role_of =
            |rule: &Rule| if let Rule::Role(role) = rule { Some(role.clone()) } else { None };
        let roles: BTreeSet<String> =
            app_rules.iter().chain(label_rules).filter_map(role_of).chain(extra_roles).collect();
        let user_fields = Fields {
            level: config.policy.levels.last().cloned(),
            roles: Some(roles),
            ..Fields::default()
        };
        Ok(AppUnderTest { config, app, user_fields })
    }

    /// Returns the app's settings, but open to all users and with no practical limit on instances.
    pub fn unrestricted_spec(&self) -> AppSpec {
        AppSpec {
            allow: None,
            max_instances: Some(1_000_000),
            max_per_user: Some(1_000_000),
            ..self.app.spec.clone()
        }
    }

    /// Returns the unrestricted settings with the given `per`. Load balancing is left out, and so are the
    /// settings that this `per` does not allow.
    pub fn spec_with_per(&self, per: Per) -> AppSpec {
        let spec = self.unrestricted_spec();
        AppSpec {
            per: Some(per.as_str().to_owned()),
            home: spec.home.filter(|_| per == Per::User),
            home_quota: spec.home_quota.clone().filter(|_| per == Per::User),
            keep: spec.keep.clone().filter(|_| per == Per::User),
            rewind: spec.rewind.filter(|_| per == Per::Request),
            writes: spec.writes.clone().filter(|_| per != Per::Class),
            replicas: None,
            max_replicas: None,
            replica_load: None,
            balance: None,
            health: None,
            health_interval: None,
            ..spec
        }
    }
}
