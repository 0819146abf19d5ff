//! Gives an app the host names of its services, and has it trust ppce for those with a `url`.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use config::{Invalid, ServiceEndpoints, ServiceTarget};
use egress::{Authority, TrustStore};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use sandbox::{AppFiles, ImageRoot};

/// Where the images of Debian, Red Hat and Alpine have their certificate authorities.
const IMAGE_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];
const MAX_BUNDLE: u64 = 4 << 20;

/// One authority for each set of hosts. It lasts as long as the server, so a reload changes no instance.
#[derive(Default)]
pub(crate) struct Authorities(Mutex<HashMap<BTreeSet<String>, Arc<Authority>>>);

impl Authorities {
    /// Returns `None` if none of the services has a `url`.
    pub fn for_services(
        &self,
        endpoints: &ServiceEndpoints,
    ) -> Result<Option<Arc<Authority>>, Invalid> {
        let with_url =
            endpoints.values().filter(|endpoint| matches!(endpoint.target, ServiceTarget::Http(_)));
        let hosts: BTreeSet<String> =
            with_url.filter_map(|endpoint| endpoint.host.clone()).collect();
        let mut all = self.0.lock();
        if !hosts.is_empty() && !all.contains_key(&hosts) {
            let authority =
                Authority::new(&hosts).map_err(|error| Invalid::new("uses", error.to_string()))?;
            all.insert(hosts.clone(), Arc::new(authority));
        }
        Ok(all.get(&hosts).cloned())
    }
}

/// The lines to add to the app's /etc/hosts.
pub(crate) fn host_names(endpoints: &ServiceEndpoints) -> BTreeSet<(IpAddr, &str)> {
    let own = endpoints.iter().filter(|(address, _)| address.ip() != std::net::Ipv4Addr::LOCALHOST);
    let named =
        own.filter_map(|(address, endpoint)| Some((address.ip(), endpoint.host.as_deref()?)));
    named.filter(|(_, host)| host.parse::<IpAddr>().is_err()).collect()
}

pub(crate) fn add_trust_stores(
    files: &mut AppFiles,
    authority: &Authority,
    image: Option<&ImageRoot>,
) {
    let read = |path: &&str| {
        let file = ImageRoot::open(&image?.path, Path::new(path), OFlags::RDONLY)?;
        let mut bundle = Vec::new();
        File::from(file).take(MAX_BUNDLE).read_to_end(&mut bundle).ok().map(|_| bundle)
    };
    let store = TrustStore::new(authority, IMAGE_BUNDLES.iter().find_map(read).as_deref());
    files.add_trust_stores(store.to_pem(), store.to_jks());
}
