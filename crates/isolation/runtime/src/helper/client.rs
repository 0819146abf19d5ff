//! Starts an instance helper, and sends it requests from the server.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use privsep::channel::{self, Channel};
use privsep::rpc::Client as RpcClient;
use privsep::{Context, Error, Helper, Process};
use rustix::net::SocketType;
use tokio::sync::SetOnce;

use super::protocol::{HelperRequest, HelperResponse};
use crate::connection::ServiceListeners;
use crate::{Host, Stream};

/// The server's handle on an instance helper.
pub(crate) struct InstanceHelper {
    process: Process,
    caller: Arc<RpcClient<HelperResponse>>,
    /// Set when the guest has closed its end of the link, or the helper has died.
    closed: Arc<SetOnce<()>>,
}

impl InstanceHelper {
    /// Starts a helper. Also returns the server's end of the helper's channel to the instance
    /// monitor.
    pub fn start(
        host: &Host,
        services: &ServiceListeners,
        link: Option<OwnedFd>,
        tracks_traffic: bool,
    ) -> Result<(InstanceHelper, OwnedFd), Error> {
        let Helper { process, channel } = host.instance_helper()?;
        let caller = RpcClient::new(Channel::new(channel).context("watch a channel")?);
        let (ours, theirs) = channel::pair(SocketType::SEQPACKET).context("make a channel")?;
        let fds: Vec<_> = [&theirs].into_iter().chain(&link).map(AsFd::as_fd).collect();
        caller
            .notify(&HelperRequest::Begin { services: services.clone(), tracks_traffic }, &fds)
            .context("start its instance helper")?;
        let helper = InstanceHelper { process, caller: caller.clone(), closed: Arc::default() };
        let closed = helper.closed.clone();
        tokio::spawn(async move {
            caller.listen(|_| _ = closed.set(())).await;
            closed.set(())
        });
        Ok((helper, ours))
    }

    pub async fn connect(&self, port: u16) -> io::Result<Stream> {
        let (ours, theirs) = channel::pair(SocketType::STREAM)?;
        match self.caller.call(&HelperRequest::Connect(port), &[theirs.as_fd()]).await {
            Some((HelperResponse::Done, _)) => Stream::passed(ours),
            Some((HelperResponse::Refused, _)) => Err(ErrorKind::ConnectionRefused.into()),
            Some((HelperResponse::Full, _)) => Err(ErrorKind::QuotaExceeded.into()),
            _ => Err(ErrorKind::NotConnected.into()),
        }
    }

    /// Hands the helper a connection that a sandbox has made. This waits until the helper has taken
    /// it, so that an app cannot pile up connections in the server.
    pub async fn pass(&self, address: SocketAddr, socket: OwnedFd) {
        self.caller.call(&HelperRequest::InstanceConnection(address), &[socket.as_fd()]).await;
    }

    pub async fn has_seen_reset(&self) -> bool {
        self.caller
            .call(&HelperRequest::CheckReset, &[])
            .await
            .is_none_or(|(response, _)| response != HelperResponse::Done)
    }

    /// See [`Traffic::is_quiet`](crate::traffic::Traffic::is_quiet). A dead helper has no
    /// connections.
    pub async fn is_quiet(&self, idle_since: Duration) -> bool {
        let response = self.caller.call(&HelperRequest::IsQuiet(idle_since), &[]).await;
        response.is_none_or(|(response, _)| response == HelperResponse::Done)
    }

    pub async fn kill(&self) {
        self.process.kill();
        self.process.exited().await;
    }

    pub async fn closed(&self) {
        self.closed.wait().await;
    }

    pub fn has_died(&self) -> bool {
        self.process.has_exited() || self.closed.initialized()
    }
}
