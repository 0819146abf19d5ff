//! Describes the categories, collections, services and releases of the policy.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use config::{Config, Job, Method, Release, format_duration};
use errors::Error;
use identity::UserDirectory;
use policy::{Basis, Label, Privacy, Rule};

use crate::print;

pub fn describe_policy(config: &Config) -> Result<(), Error> {
    let policy = &config.policy;
    for (name, category) in &policy.categories {
        outln!("category {name}\n  read by    {}", Rule::either(&category.read))?;
        let purpose = |(name, basis): (&String, &Basis)| {
            format!("{name}{}", if *basis == Basis::Consent { " (with consent)" } else { "" })
        };
        if let Some(purposes) = &category.purposes {
            outln!("  for        {}", purposes.iter().map(purpose).collect::<Vec<_>>().join(", "))?;
        }
    }
    for (name, collection) in &policy.collections {
        let personal = collection.categories.iter().map(|category| format!("{category}:PERSON"));
        outln!(
            "collection {name}\n  label      {}\n  written by {}",
            describe_label(&collection.label, personal),
            Rule::either(&collection.write)
        )?;
    }
    for (name, service) in &config.services {
        outln!(
            "service {name} at {}\n  label      {}\n  inside     {}port {}",
            service.address,
            describe_label(&service.policy.label, None),
            service.host.iter().map(|host| format!("{host}, ")).collect::<String>(),
            service.port
        )?;
        if let Some(http) = &service.http {
            let methods = Vec::from_iter(http.rules.methods.clone()).join(", ");
            outln!("  requests   {methods} under {}{}/", http.authority, http.rules.path)?;
            http.headers.keys().try_for_each(|name| outln!("  ppce adds  the header {name}"))?;
        }
        if !service.policy.receives.is_empty() {
            outln!(
                "  trust      it may be sent {} data, and is trusted not to pass that on",
                describe_label(&service.policy.receives, None)
            )?;
        }
        for category in &service.policy.holds {
            outln!(
                "  trust      it holds {category} data, and is trusted to keep people apart: \
                 ppce cannot see what it gives to whom"
            )?;
        }
    }
    for (name, job) in &config.jobs {
        let at = job.at.map(|at| {
            format!(", from {:02}:{:02} UTC", at.as_secs() / 3600, at.as_secs() / 60 % 60)
        });
        let Job { app, user, command, every, .. } = job;
        outln!(
            "job {name} in app {app}, as {user}\n  runs       {command:?} every {}{}",
            format_duration(*every),
            at.unwrap_or_default()
        )?;
    }
    if !policy.emergency.is_empty() {
        outln!(
            "emergency access\n  open to    {}, for {}",
            Rule::either(&policy.emergency),
            format_duration(config.emergency)
        )?;
    }
    config.releases.values().try_for_each(describe_release)
}

/// Warns of rules that match nobody, and of reads that the audit log cannot record.
pub fn warn_of_gaps(config: &Config, people: &UserDirectory) {
    for (table, name) in config.user_rules().filter(|(_, name)| people.find(name).is_err()) {
        print::warn_with_help(
            format_args!("the rule \"user:{name}\" in {table} names nobody"),
            "add the user, or remove the rule",
        );
    }
    for (name, job) in config.jobs.iter().filter(|(_, job)| people.find(&job.user).is_err()) {
        print::warn_with_help(
            format_args!("the user {:?} of job {name:?} does not exist", job.user),
            "add the user, or name another",
        );
    }
    for app in config
        .apps
        .values()
        .filter(|app| !app.route.origins.is_empty() && config.domain == "localhost")
    {
        print::warn_with_help(
            format_args!(
                "app {:?} has `origins`, and a browser that blocks third-party cookies sends none from one host under localhost to another",
                app.name
            ),
            "set a `domain` with a dot in it, such as \"ppce.localhost\"",
        );
    }
    let is_readable = |file: &&Path| {
        file.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o004 != 0)
    };
    for file in BTreeSet::from_iter(config.secret_files()).into_iter().filter(is_readable) {
        print::warn_with_help(
            format_args!("every account on this machine may read the secret {}", file.display()),
            "run chmod o-r on it",
        );
    }
    for app in config.unaudited_apps() {
        errln!(
            "warning: app {app:?} reaches data through backends or a service, so ppce cannot see \
             whose data it shows; each person's trail says so"
        );
    }
    for (name, _) in config.services.iter().filter(|(_, service)| service.policy.holds.is_empty()) {
        print::warn_with_help(
            format_args!(
                "service {name:?} has no `holds`, so ppce takes it to have no personal data"
            ),
            "if it has some, list the categories",
        );
    }
}

fn describe_release(Release { name, policy, to, method, every }: &Release) -> Result<(), Error> {
    let how = match (method, policy.privacy) {
        (Method::Certified(_), _) => "certified code, which is trusted".to_owned(),
        (Method::Aggregate(aggregate), Privacy::Noisy { epsilon, budget }) => {
            format!(
                "{}, with epsilon {} from a budget of {}",
                aggregate.statistic.as_str(),
                epsilon.0 as f64 / 1e6,
                budget.0 as f64 / 1e6
            )
        }
        (Method::Aggregate(aggregate), Privacy::Exact) => {
            print::warn_with_help(
                format_args!(
                    "release {name:?} is exact, so two results that differ by one person reveal that person"
                ),
                "give it `epsilon` and `budget`",
            );
            format!("exact {}", aggregate.statistic.as_str())
        }
    };
    let when =
        every.map_or("when asked".to_owned(), |every| format!("every {}", format_duration(every)));
    outln!("release {name} from {} to {to}/{name}", policy.from)?;
    outln!(
        "  over       {}, at least {}, for {}\n  by         {how}\n  runs       {when}",
        Rule::either(&policy.group),
        policy.min_people,
        policy.purpose
    )
}

pub fn describe_label(label: &Label, more: impl IntoIterator<Item = String>) -> String {
    let names: Vec<String> = label.names(|_| String::new()).into_iter().chain(more).collect();
    if names.is_empty() { "the lowest level".to_owned() } else { names.join(", ") }
}
