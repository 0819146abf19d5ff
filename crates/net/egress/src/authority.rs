//! The certificate authority that a sandbox trusts for the hosts of its `url` services.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use errors::{Context, Error};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    NameConstraints,
};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::server::NoServerSessionStorage;
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

/// Neither certificate outlives the server, so this only has to exceed any uptime.
const VALIDITY: Duration = Duration::days(3650);

/// An authority that has signed one certificate. Its key was then discarded, so it can sign no other.
pub struct Authority {
    pub certificate: CertificateDer<'static>,
    pub identity: Arc<Identity>,
}

/// The certificate and the key with which ppce stands in for the services.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    certificate: Vec<u8>,
    key: Vec<u8>,
    #[serde(skip)]
    config: OnceLock<Option<Arc<ServerConfig>>>,
}

impl Authority {
    /// Creates an authority that is valid only for `hosts`, which are names or IP addresses.
    pub fn new(hosts: &BTreeSet<String>) -> Result<Authority, Error> {
        let create = || {
            let mut own = params("ppce authority for services", Vec::new())?;
            own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            own.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            own.name_constraints = Some(constraints(hosts));
            let own_key = KeyPair::generate()?;
            let certificate = own.self_signed(&own_key)?.into();

            let mut leaf = params("ppce service", hosts.iter().cloned().collect())?;
            leaf.is_ca = IsCa::ExplicitNoCa;
            leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            leaf.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate()?;
            let identity = Identity {
                certificate: leaf.signed_by(&key, &Issuer::new(own, own_key))?.der().to_vec(),
                key: key.serialize_der(),
                config: OnceLock::new(),
            };
            Ok::<_, rcgen::Error>(Authority { certificate, identity: Arc::new(identity) })
        };
        create().context("cannot make a certificate for its services")
    }
}

impl Identity {
    pub fn server_config(&self) -> Option<Arc<ServerConfig>> {
        let build = || {
            let key = PrivatePkcs8KeyDer::from(self.key.clone()).into();
            let builder = ServerConfig::builder_with_provider(default_provider().into());
            let builder = builder.with_safe_default_protocol_versions().ok()?.with_no_client_auth();
            let mut config =
                builder.with_single_cert(vec![self.certificate.clone().into()], key).ok()?;
            config.alpn_protocols = vec![b"http/1.1".to_vec()];
            // All instances of an app share this, and a cache of sessions would be a channel between them.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            Some(Arc::new(config))
        };
        self.config.get_or_init(build).clone()
    }
}

fn params(title: &str, hosts: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    let now = OffsetDateTime::now_utc();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, title);
    params.not_before = now - Duration::DAY;
    params.not_after = now + VALIDITY;
    Ok(params)
}

/// A kind of name that no constraint mentions would be allowed, so each kind gets a name that is reserved.
fn constraints(hosts: &BTreeSet<String>) -> NameConstraints {
    let subtree = |host: &str| match host.parse::<IpAddr>() {
        Ok(ip) => GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(
            ip,
            if ip.is_ipv4() { 32 } else { 128 },
        )),
        Err(_) => GeneralSubtree::DnsName(host.to_owned()),
    };
    let all = hosts.iter().map(String::as_str).chain(["invalid", "0.0.0.0"]);
    NameConstraints {
        permitted_subtrees: all.map(subtree).collect(),
        excluded_subtrees: Vec::new(),
    }
}
