//! Loads each part of the configuration as a server would, and prints its description.

use std::sync::Arc;

use clock::SystemClock;
use config::{Config, Dns, Invalid, Method};
use errors::Error;
use identity::UserDirectory;
use server::IsolatedRunner;

use super::apps::describe_app;
use super::policy::{describe_policy, warn_of_gaps};
use super::{databases, trial};
use crate::inspector::Inspector;
use crate::registered_apps::add_registered;

/// `to_start` names the apps that are also started. An empty list stands for all.
pub async fn run(mut config: Config, to_start: Option<Vec<String>>) -> Result<(), Error> {
    let mut is_valid = true;
    let store = server::storage::open_existing(&config)?;
    let people = match &store {
        Some(store) => {
            is_valid = add_registered(&mut config, store)?;
            store.check_policy(&config.policy)?;
            UserDirectory::load(store)?
        }
        None => UserDirectory::new(Arc::new(SystemClock)),
    };
    if let Some(name) = to_start.iter().flatten().find(|name| !config.apps.contains_key(*name)) {
        return Err(config.no_such_app(name));
    }
    dispatcher::load_upstreams(&config)?;
    let inspector = Inspector::new(&config, &[])?;
    for app in config.apps.values() {
        if app.backends().is_some() {
            describe_app(&config, app, None, &people)?;
            continue;
        }
        match inspector.host.load(app).await {
            Ok(version) => {
                describe_app(&config, app, Some(&version), &people)?;
                if to_start
                    .as_ref()
                    .is_some_and(|names| names.is_empty() || names.contains(&app.name))
                {
                    is_valid &= trial::try_app(&config, app).await?;
                }
            }
            Err(invalid) => {
                errln!("error: {}", config.locate(invalid));
                is_valid = false;
            }
        }
    }
    check_network(&config).await?;
    describe_policy(&config)?;
    for database in config.databases.values() {
        is_valid &=
            databases::check(database, store.as_ref().map(|store| store.restricted())).await?;
    }
    warn_of_gaps(&config, &people);
    let runner = IsolatedRunner(inspector.host.clone());
    for release in config.releases.values() {
        if let Method::Certified(code) = &release.method
            && let Err(error) = release::Code::load(&runner, &config, code).await
        {
            errln!("error: release {:?} cannot run: {error}", release.name);
            is_valid = false;
        }
    }
    if !is_valid {
        let what = if config.databases.is_empty() {
            "apps or releases"
        } else {
            "apps, databases or releases"
        };
        return Err(Error::invalid(format!("some {what} cannot run")));
    }
    errln!("{} is valid", config.file.display());
    Ok(())
}

/// Checks and describes the settings for DNS, the cluster, single sign-on and TLS.
async fn check_network(config: &Config) -> Result<(), Error> {
    if let Some(dns) = &config.dns {
        let addresses: Vec<String> = dns.addresses.iter().map(ToString::to_string).collect();
        outln!(
            "DNS at {} answers for {} with {}",
            dns.listen,
            config.domain,
            addresses.join(", ")
        )?;
        for app in config.apps.values() {
            if !Dns::is_within(&app.route.host, &config.domain) {
                outln!("  but not for {}, which is outside it", app.route.host)?;
            }
        }
    }
    if let Some(cluster) = &config.cluster {
        outln!(
            "this is node {} of a cluster, with the policy {}",
            cluster.node,
            config.policy_version()
        )?;
        if cluster.secret_file.is_none() {
            errln!(
                "warning: there is no `cluster.secret_file`, so whoever can read the database has \
                 the cluster's keys"
            );
        }
    }
    if let Some(settings) = &config.oidc {
        let provider = oidc::Provider::new(settings).map_err(|invalid| config.locate(invalid))?;
        match provider.check().await {
            Ok(()) => outln!("users sign in at {}", settings.issuer)?,
            Err(error) => errln!("warning: {error}"),
        }
    }
    if let Some(tls) = &config.tls {
        let checked = tls::check(tls, config.web_hosts()).await;
        let warnings =
            checked.map_err(|why| config.locate(Invalid::new("tls", why.to_string())))?;
        for warning in warnings {
            errln!("warning: {warning}");
        }
    }
    Ok(())
}
