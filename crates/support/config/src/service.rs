//! The settings of services, which are an instance's only network egress.

use std::path::Path;

use policy::Label;

use crate::context::Context;
use crate::error::Invalid;
use crate::http_service::{HttpService, Url};
use crate::spec::ServiceSpec;
use crate::value::Value;
use crate::values::number;
use crate::{names, policy_tables};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    /// The host and the port that ppce connects to.
    pub address: String,
    /// The name or the IP address by which an instance reaches the service, unless that is loopback.
    pub host: Option<String>,
    /// The port at which an instance reaches the service.
    pub port: u16,
    /// Whether the settings have a `port`, which must then be open on 127.0.0.1.
    pub has_port: bool,
    /// Set for a service with a `url`, to which ppce itself speaks HTTP.
    pub http: Option<HttpService>,
    pub max_connections: Option<u32>,
    pub policy: policy::Service,
}

impl Service {
    pub(crate) fn new(
        name: &str,
        spec: &ServiceSpec,
        context: &Context<'_>,
    ) -> Result<Service, Invalid> {
        names::plain(name)?;
        let url = spec.url.as_deref().map(Url::parse).transpose()?;
        if spec
            .address
            .as_ref()
            .is_some_and(|text| text.starts_with("http://") || text.starts_with("https://"))
        {
            return Err(Invalid::new("address", "it is a URL, and not a host and a port")
                .help("name the key `url`"));
        }
        let written = spec.address.as_deref().map(|text| names::endpoint("address", text));
        let written = written.transpose()?;
        let (named, port) = match (&url, &written) {
            (Some(url), _) => (url.endpoint.clone(), url.port),
            (None, Some(address)) => address.clone(),
            (None, None) => {
                let help = format!("{}; or give an HTTP service a `url`", names::ENDPOINT);
                return Err(Invalid::missing("address", &help));
            }
        };
        let address = written.map_or_else(|| named.clone(), |(address, _)| address);
        if spec.port == Some(0) {
            return Err(Invalid::new("port", "0 is not a port").help("leave it out"));
        }
        let host = match &spec.host {
            Some(_) if url.is_some() => {
                return Err(Invalid::new("host", "the host of this service is in its `url`")
                    .help("remove it; `address` can say where to connect"));
            }
            Some(host) => names::host("host", host)?,
            None => names::host_of(&named).to_owned(),
        };
        let http = HttpService::new(url, spec, &address, context)?;
        let max_connections = spec
            .max_connections
            .map(|count| number("max_connections", Some(count), 0, 1..=1_000_000));
        Ok(Service {
            address,
            host: names::unless_local(host),
            port: spec.port.unwrap_or(port),
            has_port: spec.port.is_some(),
            max_connections: max_connections.transpose()?,
            policy: policy(spec, http.as_ref(), context)?,
            http,
        })
    }

    /// Whether a connection that was made under `old` is still to the same place, on the same terms.
    pub fn keeps_connections_of(&self, old: &Service) -> bool {
        let identity = |service: &Service| {
            service.http.as_ref().map(|http| (http.authority.clone(), http.is_tls, http.ca.clone()))
        };
        self.address == old.address && self.policy == old.policy && identity(self) == identity(old)
    }

    pub(crate) fn secret_files(&self) -> impl Iterator<Item = &Path> {
        self.http.iter().flat_map(|http| http.headers.values()).filter_map(Value::file)
    }
}

fn policy(
    spec: &ServiceSpec,
    http: Option<&HttpService>,
    context: &Context<'_>,
) -> Result<policy::Service, Invalid> {
    let policy = context.policy;
    let help = "list the levels and compartments that it may be sent; [] is the lowest level";
    let label = spec.label.as_ref().ok_or_else(|| Invalid::missing("label", help))?;
    let mut service = policy::Service {
        label: policy_tables::label(policy, label)?,
        holds: Default::default(),
        receives: Label::default(),
    };
    for name in &spec.holds {
        match policy.label(name) {
            Some(tags) if http.is_some_and(|http| http.rules.is_read_only()) => {
                service.receives.raise(&tags)
            }
            Some(_) => {
                let message = format!(
                    "{name:?} is a level or a compartment, and a service that can store would hand that data to instances without the tag"
                );
                return Err(Invalid::new("holds", message).help(
                    "put it in `label`; or, for a package mirror, give a `url` and methods = [\"GET\", \"HEAD\"]",
                ));
            }
            None => {
                names::declared("holds", "category", name, &policy.categories)?;
                service.holds.insert(name.clone());
            }
        }
    }
    Ok(service)
}
