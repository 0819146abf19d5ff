//! Connects an instance to a service.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use monitor::{InstanceError, ServicePermit};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::instance_handle::InstanceHandle;
use crate::refusals::describe_for_log;
use crate::service_slots::Slot;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The right to one connection to a service. The monitor shuts its socket down when that right ends.
pub struct ServiceConnection {
    service: String,
    permit: Arc<ServicePermit>,
    _slot: Option<Arc<Slot>>,
}

impl ServiceConnection {
    pub async fn until_revoked(&self) {
        self.permit.until_revoked().await;
    }
}

impl InstanceHandle {
    /// Has the monitor decide a connection to a service, and then makes it.
    pub async fn connect(
        &self,
        service: &str,
    ) -> Result<(ServiceConnection, TcpStream), InstanceError> {
        let connected = self.try_connect(service).await;
        // The name may come from an instance helper, which must not be able to write to the log.
        if let Err(error) = &connected
            && self.knows_service(service)
        {
            self.report_failure(service, error);
        }
        connected
    }

    pub fn knows_service(&self, service: &str) -> bool {
        self.dispatcher.snapshot.read().config.services.contains_key(service)
    }

    /// The credential and the rules for requests on a connection, as they are now.
    pub fn upstream(
        &self,
        connection: &ServiceConnection,
    ) -> Result<egress::Upstream, InstanceError> {
        let snapshot = self.dispatcher.snapshot.read();
        let name = &connection.service;
        // A new credential must not go to an old address.
        let is_current = !connection.permit.is_revoked()
            && snapshot
                .config
                .services
                .get(name)
                .is_some_and(|new| new.keeps_connections_of(connection.permit.settings()));
        let upstream = snapshot.upstreams.get(name).filter(|_| is_current).cloned();
        upstream.ok_or_else(|| {
            InstanceError::Unavailable(format!(
                "the connection to service {name:?} has just been closed"
            ))
        })
    }

    async fn try_connect(
        &self,
        service: &str,
    ) -> Result<(ServiceConnection, TcpStream), InstanceError> {
        let permit = self.monitor().connect(service).await?;
        let settings = permit.settings();
        let slot = match settings.max_connections {
            Some(limit) => Some(
                self.dispatcher.service_slots.take(service, limit, &self.context.instance).await?,
            ),
            None => None,
        };
        let dial = async {
            let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect(&settings.address)).await??;
            socket.set_nodelay(true)?;
            if let Some(slot) = &slot {
                let _ = slot.socket.set(socket.as_fd().try_clone_to_owned()?);
            }
            let is_allowed = permit.attach_socket(socket.as_fd().try_clone_to_owned()?);
            std::io::Result::Ok(is_allowed.then_some(socket))
        };
        let socket = dial.await.map_err(|error| {
            InstanceError::Unreachable(format!(
                "cannot reach service {service:?} at {}: {error}",
                settings.address
            ))
        })?;
        let socket = socket.ok_or_else(|| {
            InstanceError::Unavailable(format!(
                "the right to use service {service:?} ended as the connection was made"
            ))
        })?;
        Ok((ServiceConnection { service: service.to_owned(), permit, _slot: slot }, socket))
    }

    /// A refused connection can only be closed, so the cause also goes where the app's own error will be.
    fn report_failure(&self, service: &str, error: &InstanceError) {
        let instance = self.context.instance.upgrade();
        if let Some(running) = instance.as_ref().and_then(|instance| instance.machine()) {
            running
                .machine
                .output()
                .note(format_args!("no connection to service {service:?}: {error}"));
        }
        let app = &**self.monitor().app();
        let instance = tracing::field::display(self.monitor().id());
        match error {
            InstanceError::Refused(refusal) if tasks::may_log("service_refused") => {
                tracing::info!(
                    app,
                    instance,
                    "a connection to service {service:?} was refused: {}",
                    describe_for_log(refusal)
                );
            }
            InstanceError::Unreachable(_) | InstanceError::Unavailable(_)
                if tasks::may_log("service_failed") =>
            {
                tracing::error!(app, instance, "{error}");
            }
            _ => {}
        }
    }
}
