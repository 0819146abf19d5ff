//! Handles the messages from one relay.

use std::collections::HashSet;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use dispatcher::Denied;
use parking_lot::Mutex;
use privsep::channel::Channel;
use privsep::rpc;
use telemetry::RequestId;
use web::Authenticator;

use crate::diagnostics::{AccessLine, Report};
use crate::limits::TICK;
use crate::listener_kind::ListenerKind;
use crate::private::broker::portal::PortalRequests;
use crate::private::broker::session::RelaySession;
use crate::private::broker::streams::StreamTable;
use crate::remote::protocol::{BrokerMessage, BrokerRequest, Envelope};
use crate::state::GatewayState;

struct RelayBroker {
    session: Arc<RelaySession>,
    streams: StreamTable,
    portal: PortalRequests,
    identified: IdentifiedUsers,
}

/// The users whose credentials a relay has had verified.
#[derive(Default)]
struct IdentifiedUsers(Mutex<HashSet<i64>>);

impl IdentifiedUsers {
    fn add(&self, id: i64) {
        self.0.lock().insert(id);
    }

    /// A relay is not trusted to name its client, or a user whose credential it has not shown.
    fn correct(&self, line: AccessLine, peer: IpAddr) -> AccessLine {
        let user_id = line.user_id.filter(|id| self.0.lock().contains(id));
        AccessLine { client: peer.to_canonical(), user_id, ..line }
    }
}

/// Serves a relay until it disconnects.
pub(crate) async fn serve(
    state: Arc<GatewayState>,
    channel: Arc<Channel>,
    peer: IpAddr,
    listener_kind: ListenerKind,
) {
    let broker = Arc::new(RelayBroker {
        session: Arc::new(RelaySession::new(state, channel, peer, listener_kind)),
        streams: StreamTable::default(),
        portal: PortalRequests::default(),
        identified: IdentifiedUsers::default(),
    });
    let handle = |(Envelope { request_id, request }, _)| {
        // Reports are handled before a task is spawned, because the relay may be about to exit.
        let request = RequestId::sync_scope(request_id, || broker.take_reports(request));
        let broker = broker.clone();
        RequestId::scope(request_id, async move {
            match broker.handle(request).await {
                Ok((response, socket)) => (response, Vec::from_iter(socket)),
                Err(denied) => (BrokerMessage::Denied(denied), Vec::new()),
            }
        })
    };
    tokio::select! {
        biased;
        () = rpc::serve(&broker.session.channel, handle) => {}
        () = send_notifications(&broker.session) => {}
    }
    broker.portal.abort_all();
}

impl RelayBroker {
    /// Handles counts and reports, and returns any other request.
    fn take_reports(&self, request: BrokerRequest) -> Option<BrokerRequest> {
        let proxy_handle = &self.session.state.proxy_handle;
        match request {
            BrokerRequest::Count(by_app) => {
                let apps = &proxy_handle.snapshot().config.apps;
                for (app, counts) in &by_app {
                    if app.is_empty() || apps.contains_key(app) {
                        proxy_handle.request_metrics().add(app, counts);
                    }
                }
            }
            BrokerRequest::Report(Report::Access(line)) => {
                Report::Access(self.identified.correct(line, self.session.peer))
                    .write(proxy_handle);
            }
            BrokerRequest::Report(report) => report.write(proxy_handle),
            other => return Some(other),
        }
        None
    }

    /// Handles a request. `None` stands for a report, which has been handled already.
    async fn handle(
        &self,
        request: Option<BrokerRequest>,
    ) -> Result<(BrokerMessage, Option<OwnedFd>), Denied> {
        let Some(request) = request else { return Ok((BrokerMessage::Done, None)) };
        let state = &self.session.state;
        let response = match request {
            BrokerRequest::Find(host) => {
                let (config, apps) = state.find(&host);
                BrokerMessage::Routes(config, apps)
            }
            BrokerRequest::AcmeProof(token) => BrokerMessage::AcmeProof(state.acme_proof(&token)),
            BrokerRequest::Count(_) | BrokerRequest::Report(_) => BrokerMessage::Done,
            // A relay that only redirects to HTTPS needs none of the requests below.
            _ if matches!(self.session.listener_kind, ListenerKind::Redirect(_)) => {
                return Err(Denied::NotAllowed);
            }
            BrokerRequest::Identify(credential) => {
                let id = state.proxy_handle.user_of(&credential).await?.0;
                self.identified.add(id);
                BrokerMessage::User(id)
            }
            BrokerRequest::Open(request) => return self.streams.open(&self.session, request).await,
            BrokerRequest::Asset { credential, app, key } => {
                let (handle, credential) = (&state.proxy_handle, credential.as_ref());
                if matches!(self.session.listener_kind, ListenerKind::Tcp(_)) {
                    return Err(Denied::NotAllowed);
                } else if let Some(credential) = credential {
                    self.session.bind(handle.user_of(credential).await?, Some(credential))?;
                }
                let from = self.session.peer.to_canonical();
                BrokerMessage::Asset(handle.asset(credential, &app, from, &key).await)
            }
            BrokerRequest::Release(id) => {
                self.streams.release(id);
                BrokerMessage::Done
            }
            BrokerRequest::HasCrashed(id) => {
                BrokerMessage::Flag(self.streams.permit(id)?.has_crashed().await)
            }
            BrokerRequest::IsOutOfMemory(id) => BrokerMessage::Flag(
                state.proxy_handle.is_out_of_memory(&*self.streams.permit(id)?).await,
            ),
            BrokerRequest::WasReset(id) => {
                let permit = self.streams.permit(id)?;
                let is_unikernel =
                    matches!(permit.app().workload.program, config::Program::Unikernel(_));
                BrokerMessage::Flag(is_unikernel && permit.has_crashed().await)
            }
            BrokerRequest::UntilGone(id) => {
                self.streams.permit(id)?.until_gone().await;
                BrokerMessage::Done
            }
            BrokerRequest::Portal => {
                return Ok((BrokerMessage::Done, Some(self.portal.open(&self.session)?)));
            }
        };
        Ok((response, None))
    }
}

/// Tells the relay when it must stop, and when other clients are waiting. Never returns.
async fn send_notifications(session: &RelaySession) {
    let mut stopping = session.state.stopping.subscribe();
    loop {
        let stopped = async { stopping.wait_for(|stopping| *stopping).await.is_ok() };
        if tokio::time::timeout(TICK, stopped).await.is_ok() || session.has_signed_out().await {
            let _ = rpc::notify(&session.channel, &BrokerMessage::Stop, &[]);
            return std::future::pending().await;
        } else if session.state.has_waiting_clients(session.peer) {
            // If the relay does not read its channel, the socket fills up and this is dropped.
            let _ = rpc::try_notify(&session.channel, &BrokerMessage::ClientsWaiting);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_relay_cannot_put_another_user_or_address_in_the_access_log() {
        let peer = IpAddr::V4(Ipv4Addr::LOCALHOST);
        let identified = IdentifiedUsers::default();
        identified.add(1);
        let logged = |user_id| {
            let line = AccessLine {
                client: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
                user_id: Some(user_id),
                method: "GET".into(),
                host: "app.localhost".into(),
                path: "/".into(),
                status: 200,
                microseconds: 1,
            };
            let line = identified.correct(line, peer);
            (line.client, line.user_id)
        };
        assert_eq!([logged(1), logged(2)], [(peer, Some(1)), (peer, None)]);
    }
}
