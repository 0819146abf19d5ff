//! The connections that instances make to ppce.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use config::{GUEST_API_PORT, ServiceEndpoint, ServiceEndpoints};
use egress::Identity;
use serde::{Deserialize, Serialize};

use crate::Stream;

/// A connection that an instance has made to ppce.
pub enum InstanceConnection {
    Api(Stream),
    Service(Arc<ServiceListener>, Stream),
    /// A connection from the instance's file server, with the pid of the sandbox's first process.
    Files(OwnedFd, Option<u32>),
    /// The channel from the instance helper, which serves API and service connections itself.
    Helper(OwnedFd),
}

/// An address inside an instance at which ppce listens for a service.
#[derive(Serialize, Deserialize)]
pub struct ServiceListener {
    pub endpoint: ServiceEndpoint,
    /// The certificate that the instance trusts for services with a `url`. A unikernel has none.
    pub identity: Option<Arc<Identity>>,
}

/// The listeners of one version of an app, by address.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ServiceListeners(BTreeMap<SocketAddr, Arc<ServiceListener>>);

pub(crate) type ConnectionHandler = Box<dyn Fn(InstanceConnection) + Send + Sync>;

impl ServiceListeners {
    pub fn new(endpoints: &ServiceEndpoints, identity: Option<&Arc<Identity>>) -> ServiceListeners {
        let listener = |endpoint: &ServiceEndpoint| ServiceListener {
            endpoint: endpoint.clone(),
            identity: identity.cloned(),
        };
        ServiceListeners(
            endpoints
                .iter()
                .map(|(address, endpoint)| (*address, Arc::new(listener(endpoint))))
                .collect(),
        )
    }

    /// Returns `None` for the address of the instance API.
    pub fn at(&self, address: SocketAddr) -> Option<&Arc<ServiceListener>> {
        self.0.get(&address)
    }

    /// Returns the ports that a unikernel may connect to.
    pub fn guest_ports(&self) -> Vec<u16> {
        self.0.keys().map(SocketAddr::port).chain([GUEST_API_PORT]).collect()
    }
}

/// The address that a sandbox would have for the port that a unikernel connects to.
pub(crate) fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
