//! What ppce needs in order to send requests to a service: its credential, and whom to trust.
//!
//! No type here implements `Debug`, so that no credential can end up in a message.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use config::{HttpService, Invalid};
use policy::HttpRules;
use rustls::client::Resumption;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{ServerName, TrustAnchor};
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, Serialize};

use crate::value::read_value;

/// A service with a `url`, whose files have been read.
#[derive(Clone)]
pub struct Upstream {
    pub settings: Arc<RequestSettings>,
    pub tls: Option<Arc<ClientTls>>,
}

/// What applies to each request. A reload can change it while a connection is open.
#[derive(Serialize, Deserialize)]
pub struct RequestSettings {
    pub authority: String,
    pub rules: HttpRules,
    /// The names, in lower case, and the values of the headers to add.
    pub headers: Vec<(String, String)>,
    pub timeout: Duration,
}

/// How the service's certificate is verified.
#[derive(Serialize, Deserialize)]
pub struct ClientTls {
    host: String,
    anchors: Vec<Anchor>,
    #[serde(skip)]
    config: OnceLock<Option<Arc<ClientConfig>>>,
}

/// A [`TrustAnchor`] that can be sent to an instance helper, which cannot open files.
#[derive(Serialize, Deserialize)]
struct Anchor {
    subject: Vec<u8>,
    key: Vec<u8>,
    constraints: Option<Vec<u8>>,
}

impl Upstream {
    /// Reads the service's secrets and its certificate authorities. This blocks.
    pub fn load(service: &HttpService) -> Result<Upstream, Invalid> {
        let mut headers = Vec::new();
        for (name, value) in &service.headers {
            let value = read_value("headers", value)?;
            if let Some(odd) = value.chars().find(|c| *c != ' ' && !c.is_ascii_graphic()) {
                let what = if odd == '\n' || odd == '\r' {
                    "more than one line"
                } else {
                    "a character that is not printable ASCII"
                };
                return Err(Invalid::new("headers", format!("the value of {name:?} has {what}")).help("it must be only the header's value; pasted text may have invisible characters"));
            }
            headers.push((name.clone(), value));
        }
        let settings = RequestSettings {
            authority: service.authority.clone(),
            rules: service.rules.clone(),
            headers,
            timeout: service.timeout,
        };
        let tls = service.is_tls.then(|| ClientTls::load(service).map(Arc::new)).transpose()?;
        Ok(Upstream { settings: Arc::new(settings), tls })
    }
}

impl ClientTls {
    fn load(service: &HttpService) -> Result<ClientTls, Invalid> {
        let mut roots = RootCertStore::empty();
        match &service.ca {
            Some(file) => {
                let invalid = |why: String| {
                    Invalid::new("ca", why).help(
                        "name the PEM file of the authority that issued the service's certificate",
                    )
                };
                for certificate in
                    http_client::certificates(file).map_err(|error| invalid(error.to_string()))?
                {
                    roots.add(certificate).map_err(|error| {
                        invalid(format!("cannot use {}: {error}", file.display()))
                    })?;
                }
            }
            None => {
                _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs)
            }
        }
        let anchor = |root: TrustAnchor<'_>| Anchor {
            subject: root.subject.to_vec(),
            key: root.subject_public_key_info.to_vec(),
            constraints: root.name_constraints.map(|constraints| constraints.to_vec()),
        };
        let anchors = roots.roots.into_iter().map(anchor).collect();
        Ok(ClientTls { host: service.host().to_owned(), anchors, config: OnceLock::new() })
    }

    pub fn server_name(&self) -> Option<ServerName<'static>> {
        self.host.clone().try_into().ok()
    }

    pub fn config(&self) -> Option<Arc<ClientConfig>> {
        let build = || {
            let anchor = |anchor: &Anchor| TrustAnchor {
                subject: anchor.subject.clone().into(),
                subject_public_key_info: anchor.key.clone().into(),
                name_constraints: anchor.constraints.clone().map(Into::into),
            };
            let roots = RootCertStore { roots: self.anchors.iter().map(anchor).collect() };
            let builder = ClientConfig::builder_with_provider(default_provider().into());
            let mut config = builder
                .with_safe_default_protocol_versions()
                .ok()?
                .with_root_certificates(roots)
                .with_no_client_auth();
            config.alpn_protocols = vec![b"http/1.1".to_vec()];
            // All instances share this, and a cache of sessions would be a channel between them.
            config.resumption = Resumption::disabled();
            Some(Arc::new(config))
        };
        self.config.get_or_init(build).clone()
    }
}
