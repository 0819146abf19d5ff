//! Forwards a request whose instance is on another node.
//!
//! This node admits the request, and so does the other, which then joins the stream to its instance.
//! Either node aborts the stream if the right is lost.

use std::sync::Arc;
use std::time::Duration;

use cluster::{Member, Node, PeerStream, Subject};
use policy::InstanceKey;
use runtime::Stream;
use telemetry::RequestId;
use telemetry::metrics::METRICS;
use tokio::time::{Instant, sleep};

use super::hosting::HANDOVER_TIMEOUT;
use super::locate::{Choice, Located, log_no_owner};
use super::protocol::{Call, OpenRequest, OpenResponse};
use crate::denied::{Cause, Denied};
use crate::dispatcher::Dispatcher;
use crate::open::{Opened, Opening};
use crate::upstream::{Forwarded, Upstream, UpstreamConn, UpstreamPermit};

/// The wait before another attempt doubles from the first to the second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

impl Dispatcher {
    /// Nothing has reached an instance until this returns, so it can wait out a node's death or drain.
    pub(crate) async fn forward(
        &self,
        mut permit: UpstreamPermit,
        opening: &mut Opening<'_>,
    ) -> Result<(UpstreamPermit, UpstreamConn), Denied> {
        let node = self.node.as_ref().ok_or(Denied::unavailable(Cause::NoNode))?;
        let target = opening.target;
        let deadline = Instant::now() + 2 * node.settings.lease + HANDOVER_TIMEOUT;
        let mut pause = Duration::ZERO;
        // The leases of the nodes that were chosen for the key, and did not take it.
        let mut declined = Vec::new();
        while Instant::now() < deadline
            && let Upstream::OtherNode { admission, forwarded } = &mut permit.upstream
        {
            let key = admission.key().clone();
            let subject = Subject::Instance(target.app, &key);
            let app = permit.permit.app();
            let located =
                self.locate(app, &key, permit.permit.level(), Choice::Open, &declined).await;
            let located = located.unwrap_or_else(|error| {
                log_no_owner(&error);
                Located::Later
            });
            match &located {
                Located::Nowhere => {
                    self.hosting.warn_of_no_node(
                        target.app,
                        "none that is open has room, and a high enough ceiling",
                    );
                    return Err(Denied::unavailable(Cause::NoNode));
                }
                Located::Here(_) | Located::Later => {}
                Located::At(member, choice) => {
                    let request = OpenRequest {
                        credential: opening.credential.cloned(),
                        app: target.app.to_owned(),
                        path: if app.has_about() { target.path } else { "/" }.to_owned(),
                        from: target.from,
                        repeatable: target.repeatable,
                        is_page: target.is_page,
                        policy: self.snapshot().policy_version.clone(),
                        key: node.name_of(subject),
                        is_chosen: *choice == Choice::Made,
                        request_id: RequestId::current(),
                    };
                    let asked = Instant::now();
                    let response = open_on(node, member, request).await;
                    let is_owner = matches!(
                        response,
                        Some((OpenResponse::Opened { .. } | OpenResponse::Denied(_), _))
                    );
                    let hint = is_owner.then_some(member.lease);
                    if !matches!(key, InstanceKey::Fresh(_)) && hint != node.hint(subject) {
                        node.set_hint(subject, hint);
                    }
                    match response {
                        Some((OpenResponse::Opened { instance, is_waiting }, stream)) => {
                            METRICS.forwarded.inc();
                            *forwarded = Some(Arc::new(Forwarded { instance, key, asked }));
                            let stream = Stream::Other(Box::new(stream));
                            let connection = if is_waiting {
                                UpstreamConn::Prepared(stream)
                            } else {
                                UpstreamConn::New(stream)
                            };
                            return Ok((permit, connection));
                        }
                        Some((OpenResponse::Denied(denied), _)) => return Err(denied),
                        Some((OpenResponse::Differs, _)) => _ = self.monitor.refresh().await,
                        // Another node can have the key, unless that one has claimed it after all.
                        Some((OpenResponse::NotHere, _)) | None if *choice == Choice::Made => {
                            declined.push(member.lease)
                        }
                        Some((OpenResponse::NotHere | OpenResponse::Later, _)) | None => {}
                    }
                }
            }
            if !matches!(located, Located::Here(_)) {
                sleep(pause).await;
                pause = (2 * pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            }
            permit = match opening.open_here(|_| None).await? {
                Opened::Ready(permit, connection) => return Ok((permit, connection)),
                Opened::Elsewhere(permit) => permit,
            };
        }
        Err(Denied::unavailable(Cause::NodeTimeout))
    }
}

async fn open_on(
    node: &Node,
    member: &Member,
    request: OpenRequest,
) -> Option<(OpenResponse, PeerStream)> {
    let exchange = async {
        let mut stream = node.call(member, &Call::Open(request)).await?;
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>((stream.receive().await?, stream))
    };
    match exchange.await {
        Ok(opened) => Some(opened),
        Err(error) => {
            if tasks::may_log("peer_request") {
                tracing::warn!("cannot forward a request to node {:?}: {error}", member.name);
            }
            None
        }
    }
}
