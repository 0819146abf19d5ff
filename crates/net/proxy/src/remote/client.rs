//! A private relay's client for its broker, and the streams that the broker has delegated to it.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dispatcher::{AssetKey, CachedAsset, Cause, Denied, GatewayConfig, Routes, UpstreamConn};
use identity::Credential;
use monitor::AbortHandle;
use parking_lot::Mutex;
use policy::UserId;
use privsep::channel::Channel;
use privsep::rpc::Client as RpcClient;
use runtime::Stream;
use slab::Slab;
use telemetry::RequestMetrics;
use tokio::sync::watch;

use crate::diagnostics::Report;
use crate::open_request::OpenRequest;
use crate::remote::protocol::{BrokerMessage, BrokerRequest, Envelope, OpenStream, PermitInfo};

/// How long a relay reuses a route lookup or an admission for further requests of the same kind.
/// This does not delay a revocation, which the broker enforces on the stream itself.
const CACHE_TTL: Duration = Duration::from_millis(100);
const UNAVAILABLE: Denied = Denied::unavailable(Cause::RelayLimit);

/// A relay's end of the channel to its broker. It shares this file with [`DelegatedStream`] because
/// each refers to the other: the client aborts streams, and a stream releases itself through the
/// client.
pub(crate) struct BrokerClient {
    rpc: Arc<RpcClient<BrokerMessage>>,
    cached_routes: Mutex<CachedRoutes>,
    streams: Mutex<BTreeMap<u64, Weak<DelegatedStream>>>,
    clients_waiting: AtomicBool,
    pub stopping: watch::Sender<bool>,
    pub metrics: RequestMetrics,
}

/// The result of the last route lookup.
struct CachedRoutes {
    host: String,
    config: Arc<GatewayConfig>,
    apps: Option<Routes>,
    checked_at: Instant,
}

/// A stream to an instance, for which the broker holds a permit. Dropping it releases both.
pub(crate) struct DelegatedStream {
    id: u64,
    broker: Arc<BrokerClient>,
    /// The last admission on this stream, unless that was valid for one path only.
    admission: Mutex<Option<CachedAdmission>>,
    /// The requests that are using the stream, which are aborted together with it.
    clients: Mutex<Slab<Arc<dyn AbortHandle>>>,
    is_aborted: AtomicBool,
}

struct CachedAdmission {
    credential: Option<Credential>,
    info: Arc<PermitInfo>,
    checked_at: Instant,
}

/// One request's use of a [`DelegatedStream`].
pub(crate) struct DelegatedPermit {
    pub stream: Arc<DelegatedStream>,
    pub info: Arc<PermitInfo>,
    slot: usize,
}

impl BrokerClient {
    pub fn new(channel: Channel, config: Arc<GatewayConfig>) -> Arc<BrokerClient> {
        Arc::new(BrokerClient {
            rpc: RpcClient::new(channel),
            cached_routes: Mutex::new(CachedRoutes {
                host: String::new(),
                config,
                apps: None,
                checked_at: Instant::now(),
            }),
            streams: Mutex::default(),
            clients_waiting: AtomicBool::new(false),
            stopping: watch::Sender::new(false),
            metrics: RequestMetrics::default(),
        })
    }

    /// Receives the broker's messages until the server disconnects.
    pub async fn listen(&self) {
        let on_notification = |(message, _)| match message {
            BrokerMessage::Aborted(id) => {
                let stream = self.streams.lock().get(&id).and_then(Weak::upgrade);
                if let Some(stream) = stream {
                    stream.abort();
                }
            }
            BrokerMessage::ClientsWaiting => self.clients_waiting.store(true, Relaxed),
            _ => self.stop(),
        };
        self.rpc.listen(on_notification).await;
    }

    /// Sends the request counts since the last call to the server.
    pub fn flush_metrics(&self) {
        let counts = self.metrics.take();
        if !counts.is_empty() {
            self.notify(BrokerRequest::Count(counts));
        }
    }

    /// Sends a message that has no response. If the server has gone, the relay is about to end anyway.
    pub fn notify(&self, message: BrokerRequest) {
        let _ = self.rpc.notify(&Envelope::new(message), &[]);
    }

    /// Reports that this relay could not get or use a descriptor.
    pub fn unavailable(&self, app: &str) -> Denied {
        let report = Report::Request {
            app: app.to_owned(),
            cause: UNAVAILABLE.cause(),
            status: UNAVAILABLE.status(),
            instance: None,
        };
        self.notify(BrokerRequest::Report(report));
        UNAVAILABLE
    }

    pub fn config(&self) -> Arc<GatewayConfig> {
        self.cached_routes.lock().config.clone()
    }

    /// Whether the broker has reported waiting clients since the last call.
    pub fn has_waiting_clients(&self) -> bool {
        self.clients_waiting.swap(false, Relaxed)
    }

    pub async fn find(&self, host: &str) -> (Arc<GatewayConfig>, Option<Routes>) {
        {
            let cached_routes = self.cached_routes.lock();
            if cached_routes.host == host && cached_routes.checked_at.elapsed() < CACHE_TTL {
                return (cached_routes.config.clone(), cached_routes.apps.clone());
            }
        }
        let Some(BrokerMessage::Routes(config, apps)) =
            self.call(BrokerRequest::Find(host.to_owned())).await
        else {
            return (self.config(), None);
        };
        *self.cached_routes.lock() = CachedRoutes {
            host: host.to_owned(),
            config: config.clone(),
            apps: apps.clone(),
            checked_at: Instant::now(),
        };
        (config, apps)
    }

    pub async fn user_of(&self, credential: &Credential) -> Result<UserId, Denied> {
        match self.call(BrokerRequest::Identify(credential.clone())).await {
            Some(BrokerMessage::User(id)) => Ok(UserId(id)),
            other => Err(self.denial(other)),
        }
    }

    pub async fn acme_proof(&self, token: &str) -> Option<String> {
        match self.call(BrokerRequest::AcmeProof(token.to_owned())).await? {
            BrokerMessage::AcmeProof(proof) => proof,
            _ => None,
        }
    }

    pub async fn asset(
        &self,
        credential: Option<&Credential>,
        app: &str,
        key: AssetKey,
    ) -> Option<Arc<CachedAsset>> {
        let request =
            BrokerRequest::Asset { credential: credential.cloned(), app: app.into(), key };
        match self.call(request).await? {
            BrokerMessage::Asset(asset) => asset,
            _ => None,
        }
    }

    /// Admits a request, from the cache if `pooled` has a recent admission for the same credential.
    pub async fn open(
        self: &Arc<Self>,
        request: OpenRequest<'_>,
        client: &Arc<impl AbortHandle + 'static>,
        pooled: Option<Arc<DelegatedStream>>,
    ) -> Result<(DelegatedPermit, UpstreamConn), Denied> {
        if let Some((stream, info)) =
            pooled.as_ref().and_then(|stream| Some((stream, stream.cached_permit(request)?)))
        {
            return Ok((DelegatedPermit::new(stream.clone(), info, client), UpstreamConn::Reused));
        }
        Box::pin(self.open_at_broker(request, client, pooled)).await
    }

    /// Asks for a socket on which the portal accepts one HTTP request.
    pub async fn portal_socket(&self) -> Option<OwnedFd> {
        let (_, mut fds) = self.rpc.call(&Envelope::new(BrokerRequest::Portal), &[]).await?;
        fds.pop()
    }

    async fn open_at_broker(
        self: &Arc<Self>,
        request: OpenRequest<'_>,
        client: &Arc<impl AbortHandle + 'static>,
        pooled: Option<Arc<DelegatedStream>>,
    ) -> Result<(DelegatedPermit, UpstreamConn), Denied> {
        let credential = request.credential.cloned();
        let message = BrokerRequest::Open(OpenStream {
            credential: credential.clone(),
            app: request.target.app.to_owned(),
            path: request.has_about.then(|| request.target.path.to_owned()),
            pooled: pooled.as_ref().map(|stream| stream.id),
            is_page: request.target.is_page,
        });
        let broker = self.clone();
        let checked_at = Instant::now();
        // This runs even if the request is cancelled, so that a new stream is always released again.
        let on_response = move |(response, mut fds): (BrokerMessage, Vec<OwnedFd>)| {
            let BrokerMessage::Opened(id, info) = response else {
                return Err(broker.denial(Some(response)));
            };
            if let Some(stream) = pooled.filter(|stream| stream.id == id) {
                return Ok((stream, *info, UpstreamConn::Reused));
            }
            let stream = Arc::new(DelegatedStream {
                id,
                broker: broker.clone(),
                admission: Mutex::default(),
                clients: Mutex::default(),
                is_aborted: AtomicBool::new(false),
            });
            broker.streams.lock().insert(id, Arc::downgrade(&stream));
            let socket = fds
                .pop()
                .and_then(|socket| Stream::passed(socket).ok())
                .ok_or_else(|| broker.unavailable(""))?;
            Ok((stream, *info, UpstreamConn::New(socket)))
        };
        let (stream, info, conn) = self
            .rpc
            .call_with(&Envelope::new(message), &[], on_response)
            .await
            .ok_or(UNAVAILABLE)??;
        let info = Arc::new(info);
        *stream.admission.lock() = (!request.has_about).then(|| CachedAdmission {
            credential,
            info: info.clone(),
            checked_at,
        });
        Ok((DelegatedPermit::new(stream, info, client), conn))
    }

    async fn call(&self, message: BrokerRequest) -> Option<BrokerMessage> {
        Box::pin(self.rpc.call(&Envelope::new(message), &[])).await.map(|(response, _)| response)
    }

    fn denial(&self, response: Option<BrokerMessage>) -> Denied {
        let Some(BrokerMessage::Denied(denied)) = response else { return UNAVAILABLE };
        if denied == Denied::Misdirected {
            self.stop();
        }
        denied
    }

    /// Makes the connection take no more requests.
    pub fn stop(&self) {
        self.stopping.send_replace(true);
    }
}

impl DelegatedStream {
    pub async fn has_crashed(&self) -> bool {
        !matches!(
            self.broker.call(BrokerRequest::HasCrashed(self.id)).await,
            Some(BrokerMessage::Flag(false))
        )
    }

    pub async fn is_out_of_memory(&self) -> bool {
        matches!(
            self.broker.call(BrokerRequest::IsOutOfMemory(self.id)).await,
            Some(BrokerMessage::Flag(true))
        )
    }

    pub async fn was_reset(&self) -> bool {
        !matches!(
            self.broker.call(BrokerRequest::WasReset(self.id)).await,
            Some(BrokerMessage::Flag(false))
        )
    }

    pub async fn until_gone(&self) {
        self.broker.call(BrokerRequest::UntilGone(self.id)).await;
    }

    fn cached_permit(&self, request: OpenRequest<'_>) -> Option<Arc<PermitInfo>> {
        let admission = self.admission.lock();
        let CachedAdmission { credential, info, checked_at } = admission.as_ref()?;
        let is_valid = !request.has_about
            && credential.as_ref() == request.credential
            && checked_at.elapsed() < CACHE_TTL;
        (is_valid && !self.is_aborted.load(Relaxed)).then(|| info.clone())
    }

    fn abort(&self) {
        self.is_aborted.store(true, Relaxed);
        for (_, client) in self.clients.lock().iter() {
            client.abort();
        }
    }
}

impl Drop for DelegatedStream {
    fn drop(&mut self) {
        self.broker.streams.lock().remove(&self.id);
        self.broker.notify(BrokerRequest::Release(self.id));
    }
}

impl DelegatedPermit {
    fn new(
        stream: Arc<DelegatedStream>,
        info: Arc<PermitInfo>,
        client: &Arc<impl AbortHandle + 'static>,
    ) -> DelegatedPermit {
        let slot = stream.clients.lock().insert(client.clone());
        DelegatedPermit { stream, info, slot }
    }
}

impl Drop for DelegatedPermit {
    fn drop(&mut self) {
        self.stream.clients.lock().remove(self.slot);
    }
}
