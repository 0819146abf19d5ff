//! Serves an instance's HTTP connection to a service with a `url`, and sends its requests on.

use std::convert::Infallible;
use std::io::Cursor;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use policy::HttpRules;
use runtime::{Duplex, ServiceListener};
use tokio::io::{AsyncReadExt, AsyncWriteExt, join, split};
use tokio_rustls::TlsAcceptor;

use super::failure::Failure;
use super::request::{self, OutgoingBody};
use super::server_name::{ALERT, Start, read_start};
use super::upstream::{BUFFER, UpstreamConnection};
use crate::client::InstanceClient;
use crate::response::{ApiError, ApiResponse, BoxError};
use crate::{bodies, response};

/// A connection to the service is closed if it has carried no request for one or two of these.
const IDLE_INTERVAL: Duration = Duration::from_secs(15);

/// One connection from an instance. No other ever uses its connection to the service.
struct Session<'a> {
    client: &'a InstanceClient,
    /// Each service's path and name.
    services: &'a [(String, String)],
    upstream: Mutex<Option<UpstreamConnection>>,
}

/// The instance may speak TLS or plain HTTP, whatever the service speaks.
pub(super) async fn serve(
    client: &InstanceClient,
    listener: &ServiceListener,
    services: &[(String, String)],
    stream: Box<dyn Duplex>,
) -> Option<()> {
    let (mut reader, mut writer) = split(stream);
    let start = read_start(client, &listener.endpoint, &mut reader).await.ok()?;
    let stream: Box<dyn Duplex> = match (start, &listener.identity) {
        (Start::Plain(bytes), _) => Box::new(join(Cursor::new(bytes).chain(reader), writer)),
        (Start::Tls(bytes), Some(identity)) => {
            let stream = join(Cursor::new(bytes).chain(reader), writer);
            let acceptor = TlsAcceptor::from(identity.server_config()?);
            Box::new(
                acceptor
                    .accept_with(stream, |tls| tls.set_buffer_limit(Some(BUFFER)))
                    .await
                    .ok()?,
            )
        }
        (Start::Tls(_) | Start::Refused, _) => return writer.write_all(&ALERT).await.ok(),
    };
    let session = &Session { client, services, upstream: Mutex::default() };
    let service = |request| async move { Ok::<_, Infallible>(session.respond(request).await) };
    let mut builder = http1::Builder::new();
    builder
        .max_buf_size(BUFFER)
        .auto_date_header(false)
        .preserve_header_case(true)
        .title_case_headers(true);
    tokio::select! {
        biased;
        served = builder.serve_connection(TokioIo::new(stream), service_fn(service)) => served.ok(),
        never = session.close_when_idle() => match never {},
    }
}

impl Session<'_> {
    async fn respond(&self, request: Request<Incoming>) -> ApiResponse {
        let (head, body) = request.into_parts();
        let found =
            self.services.iter().find(|(path, _)| HttpRules::is_under(head.uri.path(), path));
        let name = found.or(self.services.last()).map_or("", |(_, name)| name);
        let mut body = Some(body);
        let failure = match self.forward(name, head, &mut body).await {
            Ok(response) => return response,
            Err(failure) => failure,
        };
        if let Failure::Refused(refusal) = failure {
            self.client.refuse(name, refusal).await;
        }
        // Most clients send the whole body before they read, and would miss a response that came earlier.
        if let Some(body) = body {
            bodies::discard(body).await;
        }
        error_response(name, &failure.into_error(self.client, name))
    }

    /// `body` is taken only once the request has been allowed.
    async fn forward(
        &self,
        name: &str,
        head: http::request::Parts,
        body: &mut Option<Incoming>,
    ) -> Result<ApiResponse, Failure> {
        let kept = self.upstream.lock().take().filter(|upstream| upstream.is_usable_for(name));
        let mut may_be_stale = kept.is_some();
        let mut upstream = match kept {
            Some(upstream) => upstream,
            None => Box::pin(UpstreamConnection::open(self.client, name)).await?,
        };
        let mut outgoing = None;
        let response = loop {
            let attempt = async {
                let settings = upstream.settings().await?;
                let request = request::prepare(&head, &settings)?;
                let body = outgoing
                    .take()
                    .unwrap_or_else(|| OutgoingBody::new(body.take(), &head, &settings));
                let is_repeatable = head.method.is_safe() && body.is_empty();
                let sent = upstream.send(request.map(|()| body), settings.timeout).await;
                sent.map_err(|(failure, unsent)| {
                    outgoing = unsent.or_else(|| is_repeatable.then(OutgoingBody::default));
                    failure
                })
            };
            match attempt.await {
                Ok(response) => break response,
                // The service may have closed a kept connection just now, or the label may have risen.
                Err(Failure::Closed(_) | Failure::Ppce(_))
                    if may_be_stale && (outgoing.is_some() || body.is_some()) =>
                {
                    may_be_stale = false;
                    drop(upstream);
                    upstream = Box::pin(UpstreamConnection::open(self.client, name)).await?;
                }
                Err(failure) => {
                    *self.upstream.lock() = Some(upstream).filter(|_| body.is_some());
                    return Err(failure);
                }
            }
        };
        *self.upstream.lock() = Some(upstream);
        let (mut head, body) = response.into_parts();
        if head.status.is_informational() {
            return Err(Failure::Closed("it switched protocols unasked".to_owned()));
        }
        head.version = Version::HTTP_11;
        // Only this connection leads to the service, so an alternative would be of no use.
        web::forward::strip(&mut head.headers, |name| {
            name.starts_with("x-ppce-") || name == "alt-svc"
        });
        Ok(ApiResponse::from_parts(head, body.map_err(BoxError::from).boxed_unsync()))
    }

    async fn close_when_idle(&self) -> Infallible {
        loop {
            tokio::time::sleep(IDLE_INTERVAL).await;
            self.upstream.lock().take_if(UpstreamConnection::has_stayed_idle);
        }
    }
}

/// Git shows the body of an error if it is plain text, and pip and npm show the reason phrase.
fn error_response(name: &str, error: &ApiError) -> ApiResponse {
    let text = match error.status() {
        StatusCode::FORBIDDEN => {
            format!("ppce refuses this request to service {name:?}: {}", error.message)
        }
        _ => format!("ppce: {}", error.message),
    };
    let mut response = response::bytes(error.status(), format!("{text}\n"));
    let phrase: String = text
        .chars()
        .map(|c| if c == ' ' || c.is_ascii_graphic() { c } else { '?' })
        .take(300)
        .collect();
    if let Ok(phrase) = ReasonPhrase::try_from(phrase) {
        response.extensions_mut().insert(phrase);
    }
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    headers.extend(
        HeaderValue::try_from(&error.code)
            .ok()
            .map(|code| (const { http::HeaderName::from_static("x-ppce-error") }, code)),
    );
    response
}
