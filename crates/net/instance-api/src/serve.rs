//! Starts a task for each connection from an instance.

use dispatcher::InstanceHandle;
use runtime::InstanceConnection;

use crate::client::InstanceClient;
use crate::task::spawn;
use crate::{api, files, helper, service};

/// Serves a connection until it or its instance ends.
pub fn serve(instance: InstanceHandle, connection: InstanceConnection) {
    match connection {
        InstanceConnection::Api(stream) => spawn(instance, move |instance| async move {
            if let Some(_permit) = instance.connections().add().await {
                api::serve(InstanceClient::Local(instance), stream).await;
            }
        }),
        InstanceConnection::Service(listener, stream) => {
            spawn(instance, move |instance| async move {
                if let Some(_permit) = instance.connections().add().await {
                    service::serve(
                        InstanceClient::Local(instance.clone()),
                        &listener,
                        stream,
                        instance.connections(),
                    )
                    .await;
                }
            })
        }
        // An instance has one file server and one helper at a time, so these need no limit.
        InstanceConnection::Files(channel, sandbox) => {
            spawn(instance, move |instance| files::serve(instance, channel, sandbox))
        }
        InstanceConnection::Helper(channel) => {
            spawn(instance, |instance| helper::server::serve(instance, channel))
        }
    }
}
