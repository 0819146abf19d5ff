//! Serves a connection from an instance to an outside service.

mod failure;
mod form_override;
mod http;
mod request;
mod server_name;
mod tcp;
mod upstream;

use config::ServiceTarget;
use dispatcher::ConnectionLimit;
use runtime::{ServiceListener, Stream};

use crate::client::InstanceClient;

pub(crate) async fn serve(
    client: InstanceClient,
    listener: &ServiceListener,
    stream: Stream,
    connections: &ConnectionLimit,
) {
    // A write to the raw stream fails once the instance has closed it, which ends the connection.
    let stream = stream.into_raw();
    match &listener.endpoint.target {
        ServiceTarget::Tcp(_) => {
            _ = tcp::relay(&client, &listener.endpoint, stream, connections).await
        }
        ServiceTarget::Postgres(targets) => Box::pin(client.serve_postgres(targets, stream)).await,
        ServiceTarget::Http(services) => {
            _ = Box::pin(http::serve(&client, listener, services, stream)).await
        }
    }
}
