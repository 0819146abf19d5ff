//! Validates the settings of one app.

use std::collections::BTreeMap;

use policy::{Allow, Per};

use crate::about::AboutPattern;
use crate::balance::{self, Backend, Balancing};
use crate::context::Context;
use crate::error::Invalid;
use crate::image::Images;
use crate::lifetimes::{Lifetimes, lifetimes};
use crate::route::Route;
use crate::service::Service;
use crate::spec::{AboutList, AppSpec};
use crate::value::Value;
use crate::workload::{Program, Workload, refuse, workload};
use crate::{access, names, units};

/// An app whose settings are valid.
#[derive(Clone, Debug, PartialEq)]
pub struct App {
    pub name: String,
    /// Whether the app was added at run time, and is not in the file.
    pub registered: bool,
    pub spec: AppSpec,
    pub policy: policy::App,
    pub about: Vec<AboutPattern>,
    pub route: Route,
    pub workload: Workload,
    pub lifetimes: Lifetimes,
    pub balancing: Balancing,
    /// The disk quota of each home. Without it, the size of the disk decides.
    pub home_quota: Option<u64>,
}

impl App {
    pub(crate) fn new(
        name: &str,
        spec: AppSpec,
        context: &Context<'_>,
        images: &Images,
        services: &BTreeMap<String, Service>,
    ) -> Result<App, Invalid> {
        names::app(name)?;
        let backends =
            spec.backends.as_ref().map(|_| balance::backends(&spec, context.policy)).transpose()?;
        let route = Route::new(name, &spec, context.domain)?;
        let policy = access::access(&spec, context)?;
        let patterns = spec.about.iter().flat_map(AboutList::all);
        let about =
            patterns.map(|about| AboutPattern::new(about, &route)).collect::<Result<_, _>>()?;
        let workload = workload(&spec, &policy, backends, context, images, services)?;
        let lifetimes = lifetimes(&spec)?;
        let app = App {
            name: name.to_owned(),
            registered: false,
            balancing: Balancing::new(&spec, policy.per, lifetimes.max_instances)?,
            home_quota: spec
                .home_quota
                .as_ref()
                .map(|text| units::size("home_quota", text))
                .transpose()?,
            policy,
            about,
            route,
            workload,
            lifetimes,
            spec,
        };
        check_tcp(&app, context)?;
        refuse(&[("home_quota", app.home_quota.is_some() && !app.keeps_home())], "`home = true`")?;
        if app.keeps_home() && app.policy.per != Per::User {
            return Err(Invalid::new("home", "a home belongs to one user")
                .help("set `per = \"user\"`, or remove `home`"));
        }
        let keeps_others = app.workload.server().is_some_and(|server| !server.keep.is_empty());
        if keeps_others && app.may_have_spares() {
            return Err(Invalid::new(
                "keep",
                "a spare or a copy starts before it has a user's files",
            )
            .help("remove `keep`, or remove `clone`, `spares` and `max_spares`"));
        }
        Ok(app)
    }

    /// The backends that the settings list. None if ppce runs the app itself.
    pub fn backends(&self) -> Option<&[Backend]> {
        if let Program::Backends(listed) = &self.workload.program { Some(listed) } else { None }
    }

    /// The configuration key that says what the app runs.
    pub fn kind(&self) -> &'static str {
        match self.workload.program {
            _ if self.workload.image().is_some() => "image",
            Program::Server(_) => "command",
            Program::Unikernel(_) => "unikernel",
            Program::Backends(_) => "backends",
        }
    }

    /// Whether the path of a request can name a person.
    pub fn has_about(&self) -> bool {
        !self.about.is_empty()
    }

    /// The files that the app's environment variables are read from.
    pub fn secret_files(&self) -> impl Iterator<Item = &std::path::Path> {
        self.workload
            .server()
            .into_iter()
            .flat_map(|server| server.env.values())
            .filter_map(Value::file)
    }

    /// Whether an instance may start before it has a user. An app that keeps homes must ask for that, because
    /// it then starts without its home.
    pub fn may_have_spares(&self) -> bool {
        !self.keeps_home() || self.lifetimes.max_spares > 0 || self.workload.cloning().is_some()
    }

    pub fn keeps_home(&self) -> bool {
        matches!(&self.workload.program, Program::Server(server) if server.home)
    }
}

/// For an app with `tcp`, refuses the settings that need a signed-in user, and an address that is
/// in use.
fn check_tcp(app: &App, context: &Context<'_>) -> Result<(), Invalid> {
    let Some(address) = app.route.tcp else { return Ok(()) };
    let visitors = |key, help| {
        Err(Invalid::new(key, "a client over `tcp` cannot sign in, so each is a visitor")
            .help(help))
    };
    if !app.policy.label.is_empty() {
        return visitors("label", "remove the label: visitors are cleared for none");
    } else if app.keeps_home() {
        return visitors("home", "remove it: a home belongs to a user");
    } else if app.policy.allow != Allow::Anyone {
        return visitors(
            "allow",
            "if all who reach that address may use it, set allow = [\"anyone\"]",
        );
    }
    context.check_free("tcp", address)
}
