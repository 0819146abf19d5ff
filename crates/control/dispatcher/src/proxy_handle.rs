//! All that the proxy and the name server can do.

use std::net::IpAddr;
use std::sync::Arc;

use config::Dns;
use identity::{Credential, LoginTicket, SignedIn};
use monitor::{AbortHandle, Authenticated};
use policy::UserId;
use telemetry::{InstanceId, RequestMetrics};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, watch};

use crate::asset_cache::{AssetKey, CachedAsset};
use crate::denied::{Cause, Denied};
use crate::dispatcher::Dispatcher;
use crate::open::{Opened, Opening};
use crate::snapshot::{ConfigSnapshot, VirtualHost};
use crate::upstream::{ReuseKey, Target, UpstreamConn, UpstreamPermit};

/// The proxy's handle. It turns a credential into a stream to an instance, and cannot read a record,
/// change a user or reload the configuration.
#[derive(Clone)]
pub struct ProxyHandle(Arc<Dispatcher>);

impl Dispatcher {
    pub fn proxy_handle(self: &Arc<Self>) -> ProxyHandle {
        ProxyHandle(self.clone())
    }
}

impl ProxyHandle {
    /// Admits a request, and connects to the instance that is to serve it, on whichever node that runs.
    ///
    /// `reusable` may offer a connection of the caller's for which [`UpstreamPermit::may_reuse`] holds.
    /// A denial has been logged and counted when this returns.
    pub async fn open(
        &self,
        credential: Option<&Credential>,
        target: Target<'_>,
        abort: Arc<dyn AbortHandle>,
        reusable: impl FnMut(&UpstreamPermit) -> Option<ReuseKey>,
    ) -> Result<(UpstreamPermit, UpstreamConn), Denied> {
        let mut opening = Opening::new(&self.0, credential, target, &abort);
        let opened = match opening.open_here(reusable).await {
            Ok(Opened::Ready(permit, connection)) => Ok((permit, connection)),
            Ok(Opened::Elsewhere(permit)) => Box::pin(self.0.forward(permit, &mut opening)).await,
            Err(denied) => Err(denied),
        };
        opened.inspect_err(|denied| {
            self.report(target.app, denied.cause(), denied.status(), opening.instance)
        })
    }

    /// Admits a request under `static`, and returns its response. With `None`, call [`ProxyHandle::open`].
    pub async fn asset(
        &self,
        credential: Option<&Credential>,
        app: &str,
        from: IpAddr,
        key: &AssetKey,
    ) -> Option<Arc<CachedAsset>> {
        self.0.asset(credential, app, from, key).await
    }

    /// Finds whom a credential stands for. An access token that is new is verified first.
    pub async fn identify(&self, credential: &Credential) -> Result<Authenticated, Denied> {
        let mut identity = self.0.gate.identify(credential).await.map_err(Denied::from);
        if let (Err(Denied::BadCredential), Credential::Access(token)) = (&identity, credential) {
            identity = match Box::pin(self.0.accept_access_token(token)).await {
                Ok(()) => self.0.gate.identify(credential).await.map_err(Denied::from),
                Err(denied) => Err(denied),
            };
        }
        match &identity {
            // The caller may still treat the request as a visitor's.
            Ok(_) | Err(Denied::BadCredential) => {}
            Err(denied) => self.report("", denied.cause(), denied.status(), None),
        }
        identity
    }

    /// Logs and counts a request that was refused or has failed. An unknown app counts as none.
    pub fn report(&self, app: &str, cause: Cause, status: u16, instance: Option<InstanceId>) {
        let is_known = self.0.snapshot.read().served(app).is_some();
        cause.report(if is_known { app } else { "" }, status, instance);
        if let Some(instance) = instance.filter(|_| status == 502) {
            self.note_server_error(app, instance);
        }
    }

    /// Has an instance keep its output around a response with a server error.
    pub fn note_server_error(&self, app: &str, instance: InstanceId) {
        self.0.note_server_error(app, instance);
    }

    /// Whether a request has failed because its instance ran out of memory.
    pub async fn is_out_of_memory(&self, permit: &UpstreamPermit) -> bool {
        permit.backend().is_none()
            && self.0.is_out_of_memory(&permit.app().name, permit.instance()).await
    }

    /// A user's name, for the access log.
    pub fn name_of(&self, user: UserId) -> String {
        self.0.monitor.view(|_, people| people.name_of(user))
    }

    /// Uses up a code that carries a session from the portal to an app's host.
    pub async fn redeem(
        &self,
        code: &str,
        host: &str,
    ) -> Result<Option<LoginTicket>, identity::Error> {
        self.0.sessions.redeem(code, host).await
    }

    /// Makes the session cookie for a code that has been redeemed.
    pub async fn enter(&self, ticket: &LoginTicket) -> Result<SignedIn, identity::Error> {
        self.0.sessions.enter(ticket).await
    }

    pub fn snapshot(&self) -> Arc<ConfigSnapshot> {
        self.0.snapshot()
    }

    /// Reads the configuration in force, at less cost than [`ProxyHandle::snapshot`]. A reload waits
    /// for `read`, so it must be brief and must not call this handle.
    pub fn with_snapshot<T>(&self, read: impl FnOnce(&ConfigSnapshot) -> T) -> T {
        read(&self.0.snapshot.read())
    }

    pub fn watch_snapshot(&self) -> watch::Receiver<()> {
        self.0.watch_snapshot()
    }

    pub fn request_metrics(&self) -> &RequestMetrics {
        self.0.request_metrics()
    }

    /// Why the server cannot serve anybody at present, if that is so.
    pub fn outage(&self) -> Option<&'static str> {
        self.0.outage()
    }

    /// Waits while the nodes load a new policy. Returns false if this node does not serve by then.
    pub async fn until_serving(&self) -> bool {
        self.0.until_serving().await
    }

    /// Counts a connection to an app with `tcp`. Returns None if those apps are at their limit.
    pub fn try_add_tcp_connection(&self) -> Option<OwnedSemaphorePermit> {
        self.0.tcp_capacity.clone().try_acquire_owned().ok()
    }

    /// Tells the scheduler that the machine is out of descriptors or memory.
    pub fn note_shortage(&self) {
        self.0.scheduler.shortage.record();
    }

    /// The addresses of the nodes that could serve a new user of a host, or of the portal if it has no apps.
    pub fn addresses(&self, dns: &Dns, host: Option<&VirtualHost>) -> Vec<IpAddr> {
        self.0.addresses(dns, host)
    }

    /// Serves a connection from another node, which must authenticate itself.
    pub async fn serve_peer(&self, socket: TcpStream) {
        self.0.serve_peer(socket).await;
    }
}
