//! Describes each app: who may use it, how it is isolated, and which data it can reach.

use std::collections::BTreeSet;

use config::{App, Backend, Balancing, Config, format_duration, format_size};
use errors::Error;
use identity::UserDirectory;
use policy::{Allow, Evaluator, Per, Rule};
use runtime::Version;

use crate::print;

/// The most users that are listed by name for one app.
const MAX_LISTED_USERS: usize = 10;

/// Prints an app's description. `version` is `None` for an app with `backends`, which ppce does not start.
pub fn describe_app(
    config: &Config,
    app: &App,
    version: Option<&Version>,
    people: &UserDirectory,
) -> Result<(), Error> {
    match app.route.tcp {
        Some(address) => outln!("{} at {address}, over TCP", app.name)?,
        None => outln!("{} at {}{}/", app.name, app.route.host, app.route.path)?,
    }
    outln!("  open to    {}", describe_access(app))?;
    outln!("  users      {}", list_admitted_users(config, app, people))?;
    let Some(version) = version else {
        for Backend { address, level } in app.backends().unwrap_or_default() {
            outln!("  backend    {address}, for users of the level {level}")?;
        }
        describe_data_access(app)?;
        let rule = app.balancing.rule.as_str();
        return outln!("  ppce routes to backends by {rule}, and cannot confine them");
    };
    outln!("  instances  {}", describe_instances(app, version))?;
    outln!("  it sees    {}", describe_visibility(app, version))?;
    describe_data_access(app)?;
    warn_of_refusals(config, app);
    Ok(())
}

/// Describes which of the host's files, and what of the network, an instance of the app can reach.
pub fn describe_visibility(app: &App, version: &Version) -> String {
    let network = if app.workload.services.is_empty() {
        "no network"
    } else {
        "no network except the services that it uses"
    };
    let Some(paths) = version.visible() else { return format!("no files and {network}") };
    let paths: String = paths.iter().map(|path| format!(", {}", path.display())).collect();
    if version.has_image() {
        format!("its image{paths}, its own /tmp and $HOME, and {network}")
    } else {
        format!("/usr{paths} (read-only), its own /tmp and $HOME, and {network}")
    }
}

fn describe_access(app: &App) -> String {
    let who = match &app.policy.allow {
        Allow::Anyone => "anyone, visitors too".to_owned(),
        Allow::SignedIn => "anyone who is signed in".to_owned(),
        Allow::Rules(rules) => Rule::either(rules),
    };
    if app.policy.label.is_empty() {
        return who;
    }
    format!("{who}, if cleared for {}", app.policy.label.names(|_| String::new()).join(" and "))
}

fn list_admitted_users(config: &Config, app: &App, people: &UserDirectory) -> String {
    let evaluator = Evaluator { policy: &config.policy, facts: people };
    let names: Vec<&str> = people
        .people(None)
        .map(|person| &person.user)
        .filter(|user| evaluator.admit(&app.policy, Some(user), None).is_ok())
        .map(|user| &*user.name)
        .collect();
    match names.len() {
        0 => "none".to_owned(),
        1..=MAX_LISTED_USERS => names.join(", "),
        count => format!(
            "{} and {} more",
            names[..MAX_LISTED_USERS].join(", "),
            count - MAX_LISTED_USERS
        ),
    }
}

fn describe_instances(app: &App, version: &Version) -> String {
    let Balancing { rule, replicas, max_replicas, .. } = app.balancing;
    let count = if max_replicas == 1 {
        "one".to_owned()
    } else if replicas == max_replicas {
        format!("{replicas} by {}", rule.as_str())
    } else {
        format!("{replicas} to {max_replicas} by {}", rule.as_str())
    };
    let per = match app.route.tcp {
        Some(_) if app.policy.per != Per::Class => "connection",
        _ => app.policy.per.as_str(),
    };
    let memory = format_size(app.workload.memory.value);
    let idle = format_duration(app.lifetimes.idle);
    let home = if app.keeps_home() { ", $HOME kept" } else { "" };
    let start = match app.workload.cloning() {
        Some(cloning) if cloning.accepts_repeated_random => {
            ", copied from a template, random numbers may repeat"
        }
        Some(_) => ", copied from a template",
        None if version.is_vm() => ", each a virtual machine",
        None => "",
    };
    format!("{count} per {per}, {memory} each, ended after {idle} idle{home}{start}")
}

fn describe_data_access(app: &App) -> Result<(), Error> {
    let policy = &app.policy;
    if let Some(purpose) = &policy.purpose {
        outln!("  purpose    {purpose}")?;
    }
    for about in &app.about {
        outln!("  about      {} is {} data", about.path, about.category)?;
    }
    if !app.route.origins.is_empty() {
        outln!("  origins    the pages of {} may call it", app.route.origins.join(" and "))?;
    }
    for (title, names) in [
        ("reads", &policy.reads),
        ("writes", &policy.writes),
        ("uses", &(&policy.uses | &policy.databases)),
        ("calls", &policy.calls),
    ] {
        if !names.is_empty() {
            outln!("  {title:<9}  {}", Vec::from_iter(names.clone()).join(", "))?;
        }
    }
    if policy.mixes_people {
        outln!(
            "  trust      it may write one person's data while it holds another's, and is trusted not to mix them"
        )?;
    }
    Ok(())
}

/// Warns of settings under which the policy will refuse reads or writes that the app is declared to make.
fn warn_of_refusals(config: &Config, app: &App) {
    let policy = &app.policy;
    let categories_of = |name: &String| {
        config
            .policy
            .collections
            .get(name)
            .into_iter()
            .flat_map(|collection| &collection.categories)
    };
    let databases = policy.databases.iter().filter_map(|name| config.databases.get(name));
    let tables: Vec<_> = databases.flat_map(|database| &database.rules.tables).collect();
    let writes_people = policy.writes.iter().flat_map(categories_of).next().is_some()
        || tables.iter().any(|table| {
            table.is_personal() && table.rules.write.iter().any(|rule| *rule != Rule::Oneself)
        });
    if policy.per == Per::User && writes_people && !policy.mixes_people {
        print::warn_with_help(
            format_args!(
                "app {:?} writes personal records, and an instance that has touched two people can \
                 write for neither",
                app.name
            ),
            "consider `per = \"person\"` or `per = \"request\"`",
        );
    }
    // A callee takes on the purpose of the app that calls it, so its own purpose may not matter.
    if config.apps.values().any(|other| other.policy.calls.contains(&app.name)) {
        return;
    }
    let in_tables = tables.iter().flat_map(|table| &table.rules.categories);
    let in_collections = policy.reads.union(&policy.writes).flat_map(categories_of);
    let used: BTreeSet<_> = in_collections.chain(in_tables).chain(&policy.about).collect();
    for name in used {
        let purposes =
            config.policy.categories.get(name).and_then(|category| category.purposes.as_ref());
        if let Some(purposes) = purposes
            && policy.purpose.as_ref().is_none_or(|purpose| !purposes.contains_key(purpose))
        {
            errln!(
                "warning: app {:?} is refused all {name:?} data, as that category does not list \
                 its `purpose`",
                app.name
            );
        }
    }
}
