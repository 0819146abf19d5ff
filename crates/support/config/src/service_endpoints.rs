//! Gives each service and database that an app uses its addresses inside the app's instances.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::context::Databases;
use crate::error::Invalid;
use crate::names;
use crate::service::Service;

/// The port of the instance API inside a sandbox.
pub const API_PORT: u16 = 7723;
/// The port of the instance API for a unikernel.
pub const GUEST_API_PORT: u16 = 80;
/// The loopback address of an app's first host name. Each further name has the next address.
const FIRST_NAMED: Ipv4Addr = Ipv4Addr::new(127, 77, 0, 1);

/// What is behind one address inside an instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceEndpoint {
    /// The name or the IP address by which the app knows it.
    pub host: Option<String>,
    pub target: ServiceTarget,
    /// Whether an instance that has no user yet may use it.
    pub admits_spares: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ServiceTarget {
    /// The name of a service whose bytes are relayed as they are.
    Tcp(String),
    /// The services with a `url` on this host and port. Each has its path and then its name.
    Http(Vec<(String, String)>),
    /// The databases on this host and port.
    Postgres(Vec<DatabaseTarget>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatabaseTarget {
    /// Its name in the configuration.
    pub name: String,
    /// Its name on its server, by which a client chooses it.
    pub server_name: String,
}

/// A service or a database that needs addresses.
struct Used<'a> {
    /// The table of the configuration that it is in.
    table: &'static str,
    name: &'a str,
    host: Option<&'a str>,
    port: u16,
    has_port: bool,
    endpoint: ServiceEndpoint,
}

pub type ServiceEndpoints = BTreeMap<SocketAddr, ServiceEndpoint>;

impl ServiceEndpoint {
    /// The name of the service, or of one of those that share the address.
    pub fn service(&self) -> &str {
        match &self.target {
            ServiceTarget::Tcp(name) => name,
            ServiceTarget::Http(all) => all.last().map_or("", |(_, name)| name),
            ServiceTarget::Postgres(all) => all.last().map_or("", |database| &database.name),
        }
    }

    pub fn databases(&self) -> &[DatabaseTarget] {
        if let ServiceTarget::Postgres(all) = &self.target { all } else { &[] }
    }

    fn new(name: &str, service: &Service, app: &policy::App) -> ServiceEndpoint {
        let target = match &service.http {
            Some(http) => ServiceTarget::Http(vec![(http.rules.path.clone(), name.to_owned())]),
            None => ServiceTarget::Tcp(name.to_owned()),
        };
        let host = service.host.clone().or_else(|| Some(service.http.as_ref()?.host().to_owned()));
        ServiceEndpoint { host, target, admits_spares: service.policy.admits_spares_of(app) }
    }

    /// Adds another service, if the paths of requests tell the two apart. Neither path may be under the other, because
    /// a request for the outer service could then be spelled so that the server takes it for the inner one.
    fn merge(&mut self, other: &ServiceEndpoint) -> bool {
        let is_under = |path: &str, prefix: &str| {
            policy::HttpRules::is_under(&path.to_lowercase(), &prefix.to_lowercase())
        };
        let overlap = |a, b| is_under(a, b) || is_under(b, a);
        match (&mut self.target, &other.target) {
            (ServiceTarget::Http(all), ServiceTarget::Http(new))
                if self.host == other.host
                    && all.iter().all(|(path, _)| !overlap(path, &new[0].0)) =>
            {
                all.extend(new.iter().cloned());
                self.admits_spares &= other.admits_spares;
                true
            }
            (ServiceTarget::Postgres(all), ServiceTarget::Postgres(new))
                if self.host == other.host
                    && all.iter().all(|it| it.server_name != new[0].server_name) =>
            {
                all.extend(new.iter().cloned());
                true
            }
            _ => false,
        }
    }
}

/// `app_port` is the port of a Linux server. A unikernel has none here, and cannot look up names.
pub(crate) fn endpoints(
    app: &policy::App,
    app_port: Option<u16>,
    services: &BTreeMap<String, Service>,
    databases: &dyn Databases,
) -> Result<ServiceEndpoints, Invalid> {
    let api = if app_port.is_some() { API_PORT } else { GUEST_API_PORT };
    if app_port == Some(api) {
        return Err(
            Invalid::new("port", format!("{api} is the port of $PPCE_URL")).help("choose another")
        );
    }
    let mut used = Vec::new();
    for name in &app.uses {
        let service = names::declared("uses", "service", name, services)?;
        let Service { port, has_port, .. } = *service;
        let endpoint = ServiceEndpoint::new(name, service, app);
        used.push(Used {
            table: "service",
            name,
            host: service.host.as_deref(),
            port,
            has_port,
            endpoint,
        });
    }
    for (name, address) in
        app.databases.iter().filter_map(|name| Some((name, databases.address_of(name)?)))
    {
        let target = DatabaseTarget { name: name.clone(), server_name: address.name.clone() };
        let target = ServiceTarget::Postgres(vec![target]);
        let endpoint = ServiceEndpoint { host: address.host.clone(), target, admits_spares: true };
        let (host, port, has_port) = (address.host.as_deref(), address.port, address.has_port);
        used.push(Used { table: "database", name, host, port, has_port, endpoint });
    }
    let mut all = ServiceEndpoints::new();
    let mut hosts: Vec<&str> = Vec::new();
    let mut optional = Vec::new();
    for Used { table, name, host, port, has_port, endpoint } in used {
        let clash = |holder: String| {
            Invalid::new(
                "uses",
                format!("inside, {table} {name:?} and {holder} would both have port {port}"),
            )
            .help(format!("give the {table} another with `port` in [{table}s.{name}]"))
        };
        if Some(port) == app_port {
            return Err(clash("the app".to_owned()).help(format!(
                "give the app another `port`, or the {table} another with `port` in [{table}s.{name}]"
            )));
        }
        let own = host.filter(|_| app_port.is_some()).map(|host| {
            host.parse::<IpAddr>().unwrap_or_else(|_| {
                let index = hosts.iter().position(|known| *known == host).unwrap_or_else(|| {
                    hosts.push(host);
                    hosts.len() - 1
                });
                Ipv4Addr::from_bits(FIRST_NAMED.to_bits() + index as u32).into()
            })
        });
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        let needs_loopback = own.is_none() || has_port;
        if needs_loopback && port == api {
            return Err(clash("$PPCE_URL".to_owned()));
        }
        for ip in own.into_iter().chain(needs_loopback.then_some(loopback)) {
            let held = all.entry(SocketAddr::new(ip, port)).or_insert_with(|| endpoint.clone());
            if *held != endpoint && !held.merge(&endpoint) {
                let kind = if held.databases().is_empty() { "service" } else { "database" };
                let error = clash(format!("{kind} {:?}", held.service()));
                let is_http = matches!(
                    (&held.target, &endpoint.target),
                    (ServiceTarget::Http(_), ServiceTarget::Http(_))
                );
                let help = "on one host, the path of no `url` may be under that of another";
                return Err(if is_http && held.host == endpoint.host {
                    error.help(help)
                } else {
                    error
                });
            }
        }
        optional.extend(
            own.filter(|_| !needs_loopback && port != api).map(|ip| SocketAddr::new(ip, port)),
        );
    }
    // A port on 127.0.0.1 leads to a service only if no other host has that port too.
    for address in &optional {
        if optional.iter().all(|other| other.port() != address.port() || other == address) {
            let endpoint = all[address].clone();
            all.entry((Ipv4Addr::LOCALHOST, address.port()).into()).or_insert(endpoint);
        }
    }
    Ok(all)
}
