mod data;

use std::path::PathBuf;
use std::sync::Arc;

use config::{App, Config, Dns, Method, format_duration, format_size};
use identity::Directory;
use labels::{Allow, Per, Rule, World};
use runtime::{Host, Version};
use store::Store;
use tempfile::TempDir;

use super::apps::add_registered;
use crate::{BUILTINS, Error};

/// Users who are named for each app.
const NAMED: usize = 10;

/// Loads apps as a server would, without touching the working files of one that runs.
pub struct Inspector {
    pub host: Arc<Host>,
    _scratch: TempDir,
}

impl Inspector {
    pub fn new(config: &Config, hidden: &[PathBuf]) -> Result<Inspector, Error> {
        let scratch = tempfile::Builder::new().prefix("ppce-check-").tempdir()?;
        Ok(Inspector {
            host: Host::new(config, scratch.path(), hidden, BUILTINS)?,
            _scratch: scratch,
        })
    }
}

pub async fn check(mut config: Config) -> Result<(), Error> {
    let store = config.state.exists().then(|| Store::open(&config.state)).transpose()?;
    let mut sound = store.as_ref().map_or(Ok(true), |store| add_registered(&mut config, store))?;
    store.iter().try_for_each(|store| store.check_policy(&config.policy))?;
    let people = store.as_ref().map(Directory::load).transpose()?.unwrap_or_default();
    let inspector = Inspector::new(&config, &[])?;
    for app in config.apps.values() {
        match inspector.host.load(app).await {
            Ok(version) => describe(&config, app, &version, &people)?,
            Err(invalid) => {
                note!("error: {}", config.blame(invalid));
                sound = false;
            }
        }
    }
    if let Some(dns) = &config.dns {
        let addresses: Vec<String> = dns.addresses.iter().map(ToString::to_string).collect();
        say!("DNS at {} answers for {} with {}", dns.listen, config.domain, addresses.join(", "))?;
        let outside = |app: &&App| !Dns::is_within(&app.route.host, &config.domain);
        for app in config.apps.values().filter(outside) {
            say!("  but not for {}, which is outside it", app.route.host)?;
        }
    }
    data::describe_policy(&config)?;
    for release in config.releases.values() {
        if let Method::Certified(code) = &release.method
            && let Err(error) = release::Code::load(&inspector.host, &config, code).await
        {
            note!("error: release {:?} cannot run: {error}", release.name);
            sound = false;
        }
    }
    if !sound {
        return Err(Error::usage("some apps or releases cannot run"));
    }
    note!("{} is valid", config.file.display());
    Ok(())
}

/// A list of rules, in words.
pub fn either(rules: &[Rule]) -> String {
    let words: Vec<String> = rules.iter().map(ToString::to_string).collect();
    if words.is_empty() { "nobody".to_owned() } else { words.join(" or ") }
}

/// What an instance can reach of the host.
pub fn reach(version: &Version) -> String {
    match version.visible() {
        None => "no files and no network".to_owned(),
        Some(paths) => {
            let paths: String = paths.iter().map(|path| format!(", {}", path.display())).collect();
            format!("/usr{paths} (read-only), its own /tmp and $HOME, and no network")
        }
    }
}

fn describe(
    config: &Config,
    app: &App,
    version: &Version,
    people: &Directory,
) -> Result<(), Error> {
    let mut who = match &app.policy.allow {
        Allow::Anyone => "anyone, visitors too".to_owned(),
        Allow::SignedIn => "anyone who is signed in".to_owned(),
        Allow::Rules(rules) => either(rules),
    };
    if !app.policy.label.is_empty() {
        who += &format!(
            ", if cleared for {}",
            app.policy.label.names(|_| String::new()).join(" and ")
        );
    }
    let world = World { policy: &config.policy, facts: people };
    let admitted = people
        .people(None)
        .map(|it| &it.user)
        .filter(|user| world.admit(&app.policy, Some(user), None).is_ok());
    let names: Vec<&str> = admitted.map(|user| &*user.name).collect();
    let today = match names.len() {
        0 => "none".to_owned(),
        1..=NAMED => names.join(", "),
        count => format!("{} and {} more", names[..NAMED].join(", "), count - NAMED),
    };
    let per = match app.route.tcp {
        Some(_) if app.policy.per != Per::Class => "connection",
        _ => app.policy.per.as_str(),
    };
    let home = if app.keeps_home() { ", $HOME kept" } else { "" };
    let (memory, idle) =
        (format_size(app.workload.memory.value), format_duration(app.lifetimes.idle));
    match app.route.tcp {
        Some(address) => say!("{} at {address}, over TCP", app.name)?,
        None => say!("{} at {}{}/", app.name, app.route.host, app.route.path)?,
    }
    say!("  open to    {who}")?;
    say!("  users      {today}")?;
    let copied = match app.workload.cloning() {
        Some(cloning) if cloning.accepts_repeated_random => {
            ", copied from a template, random numbers may repeat"
        }
        Some(_) => ", copied from a template",
        None if version.is_vm() => ", each a virtual machine",
        None => "",
    };
    say!("  instances  one per {per}, {memory} each, ended after {idle} idle{home}{copied}")?;
    say!("  it sees    {}", reach(version))?;
    data::describe_app(config, app)
}
