use std::path::PathBuf;
use std::sync::Arc;

use config::{App, Config, format_duration, format_size};
use labels::{Allow, NoFacts, User, World};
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
    let users = store.map_or(Ok(Vec::new()), |store| store.users())?;
    let inspector = Inspector::new(&config, &[])?;
    for app in config.apps.values() {
        match inspector.host.load(app).await {
            Ok(version) => describe(&config, app, &version, &users)?,
            Err(invalid) => {
                note!("error: {}", config.blame(invalid));
                sound = false;
            }
        }
    }
    if !sound {
        return Err(Error::usage("some apps cannot be served"));
    }
    note!("{} is valid", config.file.display());
    Ok(())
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

fn describe(config: &Config, app: &App, version: &Version, users: &[User]) -> Result<(), Error> {
    let mut who = match &app.policy.allow {
        Allow::Anyone => "anyone, visitors too".to_owned(),
        Allow::SignedIn => "anyone who is signed in".to_owned(),
        Allow::Rules(rules) if rules.is_empty() => "nobody".to_owned(),
        Allow::Rules(rules) => {
            rules.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or ")
        }
    };
    if !app.policy.label.is_empty() {
        who += &format!(
            ", if cleared for {}",
            app.policy.label.names(|_| String::new()).join(" and ")
        );
    }
    let world = World { policy: &config.policy, facts: &NoFacts };
    let admitted = users.iter().filter(|user| world.admit(&app.policy, Some(user), None).is_ok());
    let names: Vec<&str> = admitted.map(|user| &*user.name).collect();
    let today = match names.len() {
        0 => "none".to_owned(),
        1..=NAMED => names.join(", "),
        count => format!("{} and {} more", names[..NAMED].join(", "), count - NAMED),
    };
    let (per, home) = (app.policy.per.as_str(), if app.keeps_home() { ", $HOME kept" } else { "" });
    let (memory, idle) =
        (format_size(app.workload.memory.value), format_duration(app.lifetimes.idle));
    say!("{} at {}{}/", app.name, app.route.host, app.route.path)?;
    say!("  open to    {who}")?;
    say!("  users      {today}")?;
    say!("  instances  one per {per}, {memory} each, ended after {idle} idle{home}")?;
    say!("  it sees    {}", reach(version))
}
