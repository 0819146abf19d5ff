//! A connection's interface to the monitor, which is either in this process or, for a private
//! relay, in the server.

use std::net::IpAddr;
use std::sync::Arc;

use dispatcher::{
    AssetKey, CachedAsset, Cause, Denied, GatewayConfig, Routes, UpstreamConn, UpstreamPermit,
};
use http::request::Parts;
use http::{Response, StatusCode};
use identity::Credential;
use policy::UserId;
use telemetry::RequestMetrics;
use tokio::sync::watch;
use web::{Authenticator, Endpoints};

use crate::client::ClientState;
use crate::diagnostics::Report;
use crate::open_request::OpenRequest;
use crate::permit::{RequestPermit, ReuseHandle};
use crate::remote::client::BrokerClient;
use crate::remote::portal;
use crate::remote::protocol::BrokerRequest;
use crate::request_body::RequestBody;
use crate::response_body::BodySource;
use crate::state::GatewayState;
use crate::upstream::{PooledUpstream, UpstreamPool};

pub(crate) enum MonitorClient {
    /// The connection is served in the server process.
    Local(Arc<GatewayState>),
    /// The connection is served in a private relay.
    Remote(Arc<BrokerClient>),
}

impl MonitorClient {
    pub fn config(&self) -> Arc<GatewayConfig> {
        match self {
            MonitorClient::Local(state) => state.proxy_handle.snapshot().gateway.clone(),
            MonitorClient::Remote(broker) => broker.config(),
        }
    }

    /// Returns the current configuration, and the routes of `host` if it has any apps.
    pub async fn find(&self, host: &str) -> (Arc<GatewayConfig>, Option<Routes>) {
        match self {
            MonitorClient::Local(state) => state.find(host),
            MonitorClient::Remote(broker) => broker.find(host).await,
        }
    }

    /// Applies a trusted proxy's `X-Forwarded-*` headers. A private relay trusts no proxy.
    pub fn apply_forwarded_headers(&self, endpoints: &mut Endpoints, request: &Parts) {
        if let MonitorClient::Local(state) = self {
            state.proxy_handle.with_snapshot(|snapshot| {
                endpoints.apply_forwarded_headers(&snapshot.config.trusted_proxies, request);
            });
        }
    }

    /// Asks the monitor to admit a request, and gets a stream to its instance. If a connection from
    /// `pool` can be used, this returns [`UpstreamConn::Reused`] together with that connection.
    pub async fn open(
        &self,
        request: OpenRequest<'_>,
        client: &Arc<ClientState>,
        pool: &UpstreamPool,
    ) -> Result<(RequestPermit, UpstreamConn, Option<PooledUpstream>), Denied> {
        let app = request.target.app;
        match self {
            MonitorClient::Local(state) => {
                let mut upstream = None;
                let reusable = |permit: &UpstreamPermit| {
                    upstream = pool.take(app, |handle| {
                        handle.reuse_key().is_some_and(|key| permit.may_reuse(key))
                    });
                    upstream.as_ref()?.reuse.reuse_key().cloned()
                };
                let (permit, conn) = state
                    .proxy_handle
                    .open(request.credential, request.target, client.clone(), reusable)
                    .await?;
                Ok((RequestPermit::Local(permit), conn, upstream))
            }
            MonitorClient::Remote(broker) => {
                let upstream = pool.take(app, |_| true);
                let stream = match &upstream {
                    Some(PooledUpstream { reuse: ReuseHandle::Remote(stream), .. }) => {
                        stream.upgrade()
                    }
                    _ => None,
                };
                let (delegated, conn) = broker.open(request, client, stream).await?;
                Ok((RequestPermit::Remote(delegated), conn, upstream))
            }
        }
    }

    /// See [`dispatcher::ProxyHandle::asset`].
    pub async fn asset(
        &self,
        credential: Option<&Credential>,
        app: &str,
        from: IpAddr,
        key: AssetKey,
    ) -> Option<Arc<CachedAsset>> {
        match self {
            MonitorClient::Local(state) => {
                state.proxy_handle.asset(credential, app, from, &key).await
            }
            MonitorClient::Remote(broker) => broker.asset(credential, app, key).await,
        }
    }

    /// Handles a request for the portal, or for a path under `/.ppce/`.
    pub async fn serve_internal(
        &self,
        head: Parts,
        body: RequestBody,
        endpoints: Endpoints,
    ) -> Response<BodySource> {
        match self {
            MonitorClient::Local(state) => state.serve_internal(head, body, endpoints).await,
            MonitorClient::Remote(broker) => portal::forward(broker, head, body).await,
        }
    }

    /// Returns the response to the ACME HTTP challenge with this token.
    pub async fn acme_proof(&self, token: &str) -> Option<String> {
        match self {
            MonitorClient::Local(state) => state.acme_proof(token),
            MonitorClient::Remote(broker) => broker.acme_proof(token).await,
        }
    }

    /// Becomes true when the connection is to take no more requests.
    pub fn stopping(&self) -> watch::Receiver<bool> {
        match self {
            MonitorClient::Local(state) => state.stopping.subscribe(),
            MonitorClient::Remote(broker) => broker.stopping.subscribe(),
        }
    }

    /// Whether closing a connection from `peer` would let another client in.
    pub fn has_waiting_clients(&self, peer: IpAddr) -> bool {
        match self {
            MonitorClient::Local(state) => state.has_waiting_clients(peer),
            MonitorClient::Remote(broker) => broker.has_waiting_clients(),
        }
    }

    /// Whether a request has failed because its instance ran out of memory.
    pub async fn is_out_of_memory(&self, permit: &RequestPermit) -> bool {
        match (self, permit) {
            (MonitorClient::Local(state), RequestPermit::Local(permit)) => {
                state.proxy_handle.is_out_of_memory(permit).await
            }
            (_, RequestPermit::Remote(delegated)) => delegated.stream.is_out_of_memory().await,
            (MonitorClient::Remote(_), RequestPermit::Local(_)) => false,
        }
    }

    pub fn report(&self, report: Report) {
        match self {
            MonitorClient::Local(state) => report.write(&state.proxy_handle),
            MonitorClient::Remote(broker) => broker.notify(BrokerRequest::Report(report)),
        }
    }

    /// Logs and counts a request that the proxy itself has refused.
    pub fn report_request(&self, app: &str, cause: Cause, status: StatusCode) {
        self.report(Report::Request {
            app: app.to_owned(),
            cause,
            status: status.as_u16(),
            instance: None,
        });
    }

    pub fn metrics(&self) -> &RequestMetrics {
        match self {
            MonitorClient::Local(state) => state.proxy_handle.request_metrics(),
            MonitorClient::Remote(broker) => &broker.metrics,
        }
    }
}

impl Authenticator for MonitorClient {
    async fn user_of(&self, credential: &Credential) -> Result<UserId, Denied> {
        match self {
            MonitorClient::Local(state) => state.proxy_handle.user_of(credential).await,
            MonitorClient::Remote(broker) => broker.user_of(credential).await,
        }
    }
}
