//! Forwards one request to its instance, and the response back to the client.

use std::sync::Arc;

use dispatcher::{Cause, Denied, FailureKind, GatewayConfig, RouteInfo, Target, UpstreamConn};
use http::header::TRANSFER_ENCODING;
use http::request::Parts;
use http::{Request, Response, StatusCode, Version};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::upgrade::OnUpgrade;
use identity::Credential;
use web::{Endpoints, PresentedCredential, Problem, ProblemFormat, TextResponse};

use crate::client::ClientState;
use crate::connection::Connection;
use crate::diagnostics::{Report, cause_of};
use crate::inner_address::InnerAddress;
use crate::open_request::OpenRequest;
use crate::outbound::BrowserCache;
use crate::permit::RequestPermit;
use crate::request_body::RequestBody;
use crate::response_body::BodySource;
use crate::tunnel::Tunnel;
use crate::upstream::{PooledUpstream, http_handshake};
use crate::{assets, inbound, outbound, strict};

/// One request to an app, and its response.
pub(crate) struct Exchange<'a> {
    pub connection: &'a Connection,
    pub client: &'a Arc<ClientState>,
    pub config: &'a GatewayConfig,
    pub app: &'a Arc<RouteInfo>,
    pub endpoints: &'a Endpoints,
    pub presented: Option<&'a PresentedCredential>,
}

/// A connection to an instance that is ready for a request.
pub(crate) struct UpstreamSender {
    sender: SendRequest<RequestBody>,
    /// The connection was not opened for this request, so the instance may have closed it by now.
    may_be_stale: bool,
}

/// A failure to send a request, with the request itself if no part of it was sent.
struct SendError {
    cause: Cause,
    request: Option<Box<Request<RequestBody>>>,
}

/// What the dispatcher may assume about a request when it picks a connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RequestKind {
    /// The request can be sent only once.
    Unrepeatable,
    /// The request can be sent again if its connection turns out to be dead.
    Repeatable,
    /// A repeatable navigation in a browser, which can be shown a page while the app starts.
    Page,
}

impl RequestKind {
    pub fn of(head: &Parts, body: &RequestBody) -> RequestKind {
        if !is_repeatable(head, body) {
            RequestKind::Unrepeatable
        } else if web::is_browser_navigation(head) {
            RequestKind::Page
        } else {
            RequestKind::Repeatable
        }
    }
}

impl Exchange<'_> {
    /// Has the request admitted, and returns a connection to its instance.
    pub async fn open(
        &self,
        path: &str,
        kind: RequestKind,
    ) -> Result<(RequestPermit, UpstreamSender), Denied> {
        let Connection { monitor, upstreams, .. } = self.connection;
        let request = OpenRequest {
            credential: self.presented.map(|presented| &presented.credential),
            target: Target {
                app: &self.app.name,
                path,
                from: self.endpoints.peer,
                repeatable: kind != RequestKind::Unrepeatable,
                is_page: kind == RequestKind::Page,
                is_permit_reused: false,
            },
            has_about: self.app.has_about,
        };
        let (permit, conn, upstream) = monitor.open(request, self.client, upstreams).await?;
        // Since the route was looked up, a reload may have made this a TCP app, which accepts bytes
        // from anybody.
        if permit.route().tcp.is_some() {
            return Err(Denied::NoSuchApp);
        }
        let may_be_stale = !matches!(conn, UpstreamConn::New(_));
        let sender = match conn {
            UpstreamConn::Reused => upstream.map(|pooled| pooled.sender),
            UpstreamConn::New(stream) | UpstreamConn::Prepared(stream) => {
                http_handshake(stream, permit.delegated_stream()).await
            }
        };
        let Some(sender) = sender else {
            self.report_bad_gateway(Cause::ConnectFailed, &permit);
            return Err(Denied::unreachable(FailureKind::Failed, Cause::ConnectFailed));
        };
        Ok((permit, UpstreamSender { sender, may_be_stale }))
    }

    /// Returns the response to a request under `static`, unless the user's own instance is to give it.
    pub async fn respond_from_cache(
        &self,
        head: &Parts,
        path: &str,
    ) -> Option<Response<BodySource>> {
        let key = assets::key(head, path)?;
        let credential = self.presented.map(|presented| &presented.credential);
        let monitor = &self.connection.monitor;
        let cached = monitor.asset(credential, &self.app.name, self.endpoints.peer, key).await?;
        let cache = self.browser_cache(head);
        let (mut head, body) = assets::respond(head, &cached)?.into_parts();
        let route = &self.app.route;
        outbound::rewrite(&mut head, &self.inner_address(None), route, cached.instance, cache)
            .ok()?;
        (!route.strict || strict::confine(&mut head.headers, self.endpoints))
            .then(|| Response::from_parts(head, body))
    }

    fn browser_cache(&self, head: &Parts) -> BrowserCache {
        let in_browser = |presented: &PresentedCredential| {
            matches!(presented.credential, Credential::Cookie { .. }) || web::is_browser(head)
        };
        if !self.presented.is_some_and(in_browser) {
            BrowserCache::Unrestricted
        } else if web::is_static_asset(head) {
            BrowserCache::StaticAsset
        } else {
            BrowserCache::NoStore
        }
    }

    fn inner_address<'a>(&'a self, backend: Option<&'a str>) -> InnerAddress<'a> {
        InnerAddress {
            app: self.app,
            backend,
            endpoints: self.endpoints,
            domain: &self.config.domain,
        }
    }

    fn report_bad_gateway(&self, cause: Cause, permit: &RequestPermit) {
        self.connection.monitor.report(Report::Request {
            app: self.app.name.to_string(),
            cause,
            status: StatusCode::BAD_GATEWAY.as_u16(),
            instance: Some(permit.instance()),
        });
    }

    /// Sends the request, and returns the app's response. An `Err` is a response that ppce
    /// generates instead.
    pub async fn forward(
        &self,
        mut permit: RequestPermit,
        mut upstream_sender: UpstreamSender,
        mut head: Parts,
        path: &str,
        mut body: RequestBody,
    ) -> Result<Response<BodySource>, TextResponse> {
        let format = ProblemFormat::of(&head);
        let is_http2 = head.version == Version::HTTP_2;
        let failed = |cause, text, permit: &RequestPermit| {
            self.report_bad_gateway(cause, permit);
            Problem::new(StatusCode::BAD_GATEWAY, text).to_response_as(format)
        };
        let cache = self.browser_cache(&head);
        let upgrade =
            head.extensions.remove::<OnUpgrade>().filter(|_| inbound::is_websocket(&head.headers));
        let mut response = loop {
            // The copy is made before the rewrite, which adds many headers.
            let copy = (upstream_sender.may_be_stale && is_repeatable(&head, &body))
                .then(|| copy_of(&head));
            inbound::rewrite(
                &mut head,
                path,
                self.endpoints,
                self.config,
                &permit,
                upgrade.is_some(),
            )
            .map_err(|_| {
                Problem::new(StatusCode::BAD_REQUEST, "The request is malformed.")
                    .to_response_as(format)
            })?;
            // Only a request on a connection that may be stale is sent again. Each failure takes
            // one such connection out of the pool, and a failure on a new connection is final.
            (head, body) = match upstream_sender.send(Request::from_parts(head, body)).await {
                Ok(response) => break response,
                Err(SendError { request: Some(unsent), .. }) => unsent.into_parts(),
                Err(SendError { cause: cause @ Cause::AuditLogDown, .. }) => {
                    let problem = Problem::from(Denied::Unrecorded);
                    self.connection.monitor.report_request(&self.app.name, cause, problem.status);
                    return Err(problem.to_response_as(format));
                }
                Err(SendError { cause, request: None }) => {
                    // Sending such a request again would only have another process killed.
                    if cause == Cause::UpstreamClosed
                        && Box::pin(self.connection.monitor.is_out_of_memory(&permit)).await
                    {
                        self.report_bad_gateway(Cause::OutOfMemory, &permit);
                        let denied =
                            Denied::unreachable(FailureKind::OutOfMemory, Cause::OutOfMemory);
                        return Err(Problem::from(denied).to_response_as(format));
                    }
                    let head =
                        copy.ok_or_else(|| failed(cause, "The app failed to answer.", &permit))?;
                    (head, RequestBody::default())
                }
            };
            let reopened = Box::pin(self.open(path, RequestKind::Unrepeatable)).await;
            (permit, upstream_sender) =
                reopened.map_err(|denied| Problem::from(denied).to_response_as(format))?;
        };

        permit.mark_responded();
        let instance = response.extensions_mut().remove::<OnUpgrade>();
        let (mut head, body) = response.into_parts();
        if head.status.is_server_error() {
            self.connection.monitor.report(Report::ServerError {
                app: self.app.name.clone(),
                instance: permit.instance(),
            });
        }
        let inner = self.inner_address(permit.backend());
        outbound::rewrite(&mut head, &inner, permit.route(), permit.instance(), cache).map_err(
            |_| failed(Cause::InvalidResponse, "The app's answer is malformed.", &permit),
        )?;
        if permit.route().strict && !strict::confine(&mut head.headers, self.endpoints) {
            return Err(failed(
                Cause::ForbiddenRedirect,
                "The app leads to another site, which its `browser` setting forbids.",
                &permit,
            ));
        }

        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            let (client, instance) = upgrade.zip(instance).ok_or_else(|| {
                failed(Cause::UnexpectedUpgrade, "The app switched protocols unasked.", &permit)
            })?;
            *self.client.tunnel.lock() = Some(Tunnel { client, instance, _permit: permit });
            return Ok(Response::from_parts(head, String::new().into()));
        }
        // This applies to a single-use instance too: closing the connection here would come before
        // the end of the response.
        if let Some(reuse) = permit.reuse_handle() {
            let upstream =
                PooledUpstream { sender: upstream_sender.sender, app: self.app.clone(), reuse };
            self.connection.upstreams.put(upstream, is_http2);
        }
        let source =
            if body.size_hint().exact().is_some() || head.headers.contains_key(TRANSFER_ENCODING) {
                BodySource::Instance { body, _permit: permit }
            } else {
                BodySource::Unframed {
                    body: Some(body),
                    crashed: Box::pin(async move { permit.has_crashed().await }),
                }
            };
        Ok(Response::from_parts(head, source))
    }
}

/// Whether a request may be sent a second time if it gets no response.
fn is_repeatable(head: &Parts, body: &RequestBody) -> bool {
    head.method.is_safe() && body.is_end_stream()
}

/// Copies a request's head without the original case of the header names, which would be a second map
/// to clone.
fn copy_of(head: &Parts) -> Parts {
    let (mut copy, ()) = Request::new(()).into_parts();
    copy.method = head.method.clone();
    copy.uri = head.uri.clone();
    copy.headers = head.headers.clone();
    copy
}

impl UpstreamSender {
    async fn send(
        &mut self,
        request: Request<RequestBody>,
    ) -> Result<Response<Incoming>, SendError> {
        if !self.may_be_stale {
            let response = self.sender.send_request(request).await;
            return response.map_err(|error| SendError { cause: cause_of(&error), request: None });
        }
        let result = self.sender.try_send_request(request).await;
        result.map_err(|mut error| SendError {
            request: error.take_message().map(Box::new),
            cause: cause_of(error.error()),
        })
    }
}
