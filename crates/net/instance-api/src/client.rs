//! The instance API's interface to the instance monitor, which is either in this process or, for an
//! instance helper, in the server.

use config::DatabaseTarget;
use dispatcher::{InstanceHandle, ServiceConnection};
use egress::{ClientTls, RequestSettings};
use hyper::body::Incoming;
use monitor::{CollectionAccess, Location, Principal, WriteIntent};
use policy::RequestRefusal;
use runtime::{Duplex, Stream};
use std::sync::Arc;
use store::{Durability, Edit, Expect, Meta, Record, RecordKey};

use crate::address::DataPath;
use crate::callee::Callee;
use crate::helper::client::{HelperClient, ResourceGuard};
use crate::helper::protocol::ServiceFailure;
use crate::response::ApiError;
use crate::{bodies, local};

#[derive(Clone)]
pub(crate) enum InstanceClient {
    /// The instance API runs in the server process.
    Local(InstanceHandle),
    /// The instance API runs in an instance helper.
    Remote(HelperClient),
}

/// Keeps a connection to a service allowed, until it is dropped or the monitor revokes it.
pub(crate) enum ServiceGuard {
    Local(InstanceHandle, ServiceConnection),
    Remote(ResourceGuard),
}

impl ServiceGuard {
    /// In an instance helper this never returns. There, the socket's shutdown ends the connection.
    pub async fn until_revoked(&self) {
        match self {
            ServiceGuard::Local(_, connection) => connection.until_revoked().await,
            ServiceGuard::Remote(_) => std::future::pending().await,
        }
    }

    /// How to verify a service with a `url`, unless that has no TLS.
    pub async fn tls(&self) -> Result<Option<Arc<ClientTls>>, ApiError> {
        match self {
            ServiceGuard::Local(instance, connection) => Ok(instance.upstream(connection)?.tls),
            ServiceGuard::Remote(guard) => guard.tls().await,
        }
    }

    pub async fn settings(&self) -> Result<Arc<RequestSettings>, ApiError> {
        match self {
            ServiceGuard::Local(instance, connection) => {
                Ok(instance.upstream(connection)?.settings)
            }
            ServiceGuard::Remote(guard) => guard.settings().await,
        }
    }
}

impl InstanceClient {
    pub async fn connect(
        &self,
        service: &str,
    ) -> Result<(ServiceGuard, Box<dyn Duplex>), ApiError> {
        match self {
            InstanceClient::Local(instance) => {
                let (connection, socket) =
                    instance.connect(service).await.map_err(ApiError::unlogged)?;
                Ok((ServiceGuard::Local(instance.clone(), connection), Box::new(socket)))
            }
            InstanceClient::Remote(remote) => {
                let (guard, stream) = remote.connect(service.to_owned()).await?;
                Ok((ServiceGuard::Remote(guard), stream.into_raw()))
            }
        }
    }

    /// Only the server may see a result before it is audit-logged, so an instance helper just relays the bytes.
    pub async fn serve_postgres(&self, targets: &[DatabaseTarget], mut stream: Box<dyn Duplex>) {
        match self {
            InstanceClient::Local(instance) => instance.serve_postgres(targets, stream).await,
            InstanceClient::Remote(remote) => {
                if let Ok((_guard, server)) = remote.open_postgres(targets).await {
                    let _ =
                        tokio::io::copy_bidirectional(&mut stream, &mut server.into_raw()).await;
                }
            }
        }
    }

    /// Has the audit log say that a request was not sent to a service.
    pub async fn refuse(&self, service: &str, refusal: RequestRefusal) {
        match self {
            InstanceClient::Local(instance) => {
                instance.monitor().refuse_request(service, refusal).await
            }
            InstanceClient::Remote(remote) => remote.refuse(service, refusal).await,
        }
    }

    /// Has the server's log say that a service has failed.
    pub fn report(&self, service: &str, failure: ServiceFailure) {
        match self {
            InstanceClient::Local(instance) => local::report(instance, service, failure),
            InstanceClient::Remote(remote) => remote.report(service, failure),
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self, InstanceClient::Remote(_))
    }

    pub async fn whoami(&self) -> Result<(Principal, Vec<String>), ApiError> {
        match self {
            InstanceClient::Local(instance) => Ok(instance.monitor().whoami()?),
            InstanceClient::Remote(remote) => Box::pin(remote.whoami()).await,
        }
    }

    pub async fn access(&self, collection: &str) -> Result<CollectionAccess, ApiError> {
        match self {
            InstanceClient::Local(instance) => {
                Ok(instance.monitor().collection_access(collection)?)
            }
            InstanceClient::Remote(remote) => Box::pin(remote.access(collection)).await,
        }
    }

    pub async fn read(
        &self,
        location: Location,
        key: RecordKey,
    ) -> Result<Option<Record>, ApiError> {
        match self {
            InstanceClient::Local(instance) => {
                Ok(instance.monitor().read(&location, key, Durability::Now).await?)
            }
            InstanceClient::Remote(remote) => Box::pin(remote.read(location, key)).await,
        }
    }

    pub async fn names(
        &self,
        target: DataPath,
        after: Option<String>,
        limit: usize,
    ) -> Result<Vec<String>, ApiError> {
        match self {
            InstanceClient::Local(instance) => {
                Ok(local::names(instance, target, after, limit).await?)
            }
            InstanceClient::Remote(remote) => remote.names(target, after, limit).await,
        }
    }

    pub async fn put(
        &self,
        location: Location,
        key: RecordKey,
        content_type: Option<String>,
        expect: Expect,
        body: &mut Incoming,
    ) -> Result<Option<Meta>, ApiError> {
        match self {
            InstanceClient::Local(instance) => {
                // The write is checked first, so that no disk space is spent on a body that would
                // be refused.
                instance.monitor().check_write(&location, Some(&key), WriteIntent::Write).await?;
                let content = bodies::receive(body, instance.draft()?).await?;
                Ok(instance
                    .monitor()
                    .edit(
                        &location,
                        key,
                        Edit::Put { content, content_type, expect, attributes: Default::default() },
                        None,
                        Durability::Now,
                    )
                    .await?)
            }
            InstanceClient::Remote(remote) => {
                remote.put(location, key, content_type, expect, body).await
            }
        }
    }

    pub async fn delete(
        &self,
        location: Location,
        key: RecordKey,
        expect: Expect,
    ) -> Result<(), ApiError> {
        match self {
            InstanceClient::Local(instance) => Ok(instance
                .monitor()
                .edit(&location, key, Edit::Delete(expect), None, Durability::Now)
                .await
                .map(drop)?),
            InstanceClient::Remote(remote) => remote.delete(location, key, expect).await,
        }
    }

    pub async fn call(&self, app: &str, path: &str) -> Result<(Callee, Stream), ApiError> {
        match self {
            InstanceClient::Local(instance) => Ok(local::call(instance, app, Some(path)).await?),
            InstanceClient::Remote(remote) => remote.call(app, path).await,
        }
    }
}
