//! The entry points of an instance helper process.

use std::sync::Arc;

use dispatcher::ConnectionLimit;
use privsep::channel::Channel;
use runtime::{ServiceListener, Stream};

use crate::client::InstanceClient;
use crate::helper::client::HelperClient;
use crate::{api, service};

/// The main function of an instance helper.
pub async fn instance_helper_main(channel: Channel) {
    runtime::helper::serve(channel, |to_server| {
        let client = InstanceClient::Remote(HelperClient::new(to_server));
        let connections = Arc::new(ConnectionLimit::default());
        move |service: Option<&Arc<ServiceListener>>, stream: Stream| {
            let client = client.clone();
            let service = service.cloned();
            let connections = connections.clone();
            tokio::spawn(async move {
                let Some(_connection_permit) = connections.add().await else { return };
                match service {
                    Some(listener) => service::serve(client, &listener, stream, &connections).await,
                    None => api::serve(client, stream).await,
                }
            });
        }
    })
    .await;
}

/// Decodes any bytes as a request from an instance helper, and panics if that yields an invalid
/// key.
#[cfg(feature = "fuzz")]
pub async fn fuzz(bytes: &[u8]) {
    use store::RecordKey;

    use crate::helper::protocol::HelperRequest;

    if let Some(
        HelperRequest::Read(_, key)
        | HelperRequest::Put { key, .. }
        | HelperRequest::Delete(_, key, _),
    ) = privsep::fuzz::rpc_message(bytes).await
    {
        assert_eq!(RecordKey::new(key.as_str()), Ok(key));
    }
}
