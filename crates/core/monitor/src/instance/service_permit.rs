//! The right to one connection to a service.

use std::os::fd::OwnedFd;

use config::{Config, Service};
use parking_lot::Mutex;
use rustix::net::{Shutdown, shutdown};
use tokio::sync::SetOnce;

/// The right to one connection to a service, which lasts only while the instance's label allows it.
///
/// Whoever connects must call [`ServicePermit::attach_socket`] before writing to the service. Data that
/// may not go there reaches the instance only after the permit is revoked.
pub struct ServicePermit {
    pub(super) service: String,
    pub(super) settings: Service,
    revoked: SetOnce<()>,
    socket: Mutex<Option<OwnedFd>>,
}

impl ServicePermit {
    pub(super) fn new(service: &str, settings: &Service) -> ServicePermit {
        ServicePermit {
            service: service.to_owned(),
            settings: settings.clone(),
            revoked: SetOnce::new(),
            socket: Mutex::default(),
        }
    }

    /// The service's settings as they were when the connection was allowed.
    pub fn settings(&self) -> &Service {
        &self.settings
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.initialized()
    }

    pub async fn until_revoked(&self) {
        self.revoked.wait().await;
    }

    /// Has a revocation shut down this socket, so that nothing more can be written to it. Returns false if the permit is revoked already.
    pub fn attach_socket(&self, socket: OwnedFd) -> bool {
        *self.socket.lock() = Some(socket);
        !self.is_revoked()
    }

    pub(super) fn revoke(&self) {
        let _ = self.revoked.set(());
        if let Some(socket) = self.socket.lock().take() {
            let _ = shutdown(socket, Shutdown::Both);
        }
    }

    /// Whether `config` has the service at the same place and with the same label.
    pub(super) fn is_current(&self, config: &Config) -> bool {
        let current = config.services.get(&self.service);
        current.is_some_and(|new| new.keeps_connections_of(&self.settings))
    }
}
