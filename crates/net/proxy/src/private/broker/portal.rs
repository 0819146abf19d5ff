//! Serves a relay's requests for the portal, and for the paths under `/.ppce/` on an app's host.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use dispatcher::{Cause, Denied};
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use policy::UserId;
use privsep::channel;
use runtime::Stream;
use rustix::net::SocketType;
use telemetry::RequestId;
use tokio::task::JoinSet;
use web::{Authenticator, Endpoints, Problem, ProblemFormat};

use crate::client::ClientState;
use crate::limits::{MAX_HEAD, MAX_STREAMS};
use crate::listener_kind::ListenerKind;
use crate::private::broker::session::RelaySession;
use crate::remote::protocol::CLOSE_AFTER;
use crate::request_body::RequestBody;
use crate::response_body::{BodySource, ResponseBody};

/// The tasks of one relay's portal requests that are in flight.
#[derive(Default)]
pub(super) struct PortalRequests(Mutex<JoinSet<()>>);

impl PortalRequests {
    /// Returns a socket on which the relay can send one HTTP request.
    pub fn open(&self, session: &Arc<RelaySession>) -> Result<OwnedFd, Denied> {
        let busy = || session.deny("", Denied::unavailable(Cause::RelayLimit));
        let mut tasks = self.0.lock();
        while tasks.try_join_next().is_some() {}
        if tasks.len() >= MAX_STREAMS as usize
            || matches!(session.listener_kind, ListenerKind::Tcp(_))
        {
            return Err(busy());
        }
        let pair = channel::pair(SocketType::STREAM)
            .and_then(|(ours, theirs)| Ok((Stream::passed(ours)?, theirs)));
        let (ours, theirs) = pair.map_err(|_| busy())?;
        let session = session.clone();
        tasks.spawn(RequestId::scope(RequestId::current(), async move {
            let service = service_fn(|request| async {
                Ok::<_, Infallible>(respond(&session, request).await)
            });
            let mut builder = http1::Builder::new();
            // A head that arrived over HTTP/2 grows a little when it is written as HTTP/1.1.
            builder
                .max_buf_size(2 * MAX_HEAD)
                .keep_alive(false)
                .title_case_headers(true)
                .header_read_timeout(None);
            let _ = builder.serve_connection(TokioIo::new(ours), service).await;
        }));
        Ok(theirs)
    }

    pub fn abort_all(&self) {
        self.0.lock().abort_all();
    }
}

async fn respond(session: &RelaySession, request: Request<Incoming>) -> Response<ResponseBody> {
    let (head, body) = request.into_parts();
    let client = Arc::new(ClientState::default());
    let format = ProblemFormat::of(&head);
    let result = respond_to_owner(session, head, RequestBody::new(body, &client)).await;
    let must_close = result.is_err() || session.has_signed_out().await;
    let mut response = result.unwrap_or_else(|denied| {
        Problem::from(denied).to_response_as(format).map(BodySource::from)
    });
    if must_close {
        response.headers_mut().insert(CLOSE_AFTER, HeaderValue::from_static("1"));
    }
    response.map(|source| ResponseBody { source, client })
}

/// Handles a request, and makes sure that a relay which is bound to one user gets neither a page nor a
/// new cookie of another user.
async fn respond_to_owner(
    session: &RelaySession,
    head: Parts,
    body: RequestBody,
) -> Result<Response<BodySource>, Denied> {
    let secure = session.listener_kind == ListenerKind::Https;
    let endpoints = Endpoints::of(&head, session.peer, secure).ok_or(Denied::NoSuchApp)?;
    let proxy_handle = &session.state.proxy_handle;
    if session.has_signed_out().await {
        // This response closes the connection. It is a redirect because a browser retries a 421 at
        // most once, perhaps on another connection that is closing too, and an error page would
        // stop the sign-out halfway.
        let target = head.uri.path_and_query().filter(|_| web::is_navigation(&head));
        let url = endpoints.url(&endpoints.host, target.ok_or(Denied::Misdirected)?.as_str());
        return Ok(web::redirect(StatusCode::TEMPORARY_REDIRECT, &url).map(BodySource::from));
    }
    // A request without a valid credential needs no binding, since the portal finds none in it either.
    if let Ok(Some(presented)) = web::presented_credential(
        proxy_handle,
        &proxy_handle.snapshot().gateway,
        &head,
        &endpoints,
        &[],
    )
    .await
    {
        match proxy_handle.user_of(&presented.credential).await {
            Ok(user) => session.bind(user, Some(&presented.credential))?,
            Err(Denied::BadCredential) => {}
            Err(denied) => return Err(denied),
        }
    }
    let response = session.state.serve_internal(head, body, endpoints).await;
    // A response that signs a user in names that user.
    if let Some(user) = response.extensions().get::<UserId>() {
        session.bind(*user, None)?;
    }
    Ok(response)
}
