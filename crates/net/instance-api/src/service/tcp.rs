//! Relays the bytes between an instance and a service with an `address`.

use std::io;
use std::pin::pin;

use config::ServiceEndpoint;
use dispatcher::ConnectionLimit;
use runtime::Duplex;
use runtime::relay::copy;
use tokio::io::{AsyncWriteExt, split};

use super::server_name::{ALERT, Start, read_start};
use crate::client::InstanceClient;

/// Relays the connection until it ends. A refusal just closes it, and the reason goes to the audit log.
pub(super) async fn relay(
    client: &InstanceClient,
    endpoint: &ServiceEndpoint,
    instance: Box<dyn Duplex>,
    connections: &ConnectionLimit,
) -> Option<()> {
    let (guard, service) = client.connect(endpoint.service()).await.ok()?;
    let (from_service, mut to_service) = split(service);
    let (mut from_instance, mut to_instance) = split(instance);
    let is_refused = {
        let mut up = pin!(async {
            // The service may speak first, so this is not done before the relaying begins.
            if endpoint.host.is_some() {
                match read_start(client, endpoint, &mut from_instance).await? {
                    Start::Plain(bytes) | Start::Tls(bytes) => to_service.write_all(&bytes).await?,
                    Start::Refused => return io::Result::Ok(true),
                }
            }
            copy(from_instance, &mut to_service).await?;
            to_service.shutdown().await.map(|()| false)
        });
        let mut down = pin!(async {
            copy(from_service, &mut to_instance).await?;
            to_instance.shutdown().await
        });
        let both = async {
            tokio::select! {
                is_refused = &mut up => if is_refused? { return Ok(true) },
                received = &mut down => { received?; return up.await; }
            }
            tokio::select! {
                received = down => received.map(|()| false),
                () = connections.until_evicted() => Ok(false),
            }
        };
        tokio::select! {
            biased;
            () = guard.until_revoked() => false,
            is_refused = both => is_refused.ok()?,
        }
    };
    if is_refused { to_instance.write_all(&ALERT).await.ok() } else { Some(()) }
}
