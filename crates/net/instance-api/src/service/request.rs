//! Checks an instance's request to a service with a `url`, and rewrites it with the service's credential.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use egress::RequestSettings;
use http::header::{CONTENT_TYPE, HOST, TE, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Request};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use policy::RequestRefusal;
use tokio::time::Instant;
use web::forward::{is_same_header, strip_untrusted};

use super::failure::Failure;
use super::form_override::FormScanner;
use crate::response::{ApiError, BoxError};

/// Many frameworks take a request's method from one of these headers.
const OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

/// The body of a request on its way to the service.
#[derive(Default)]
pub(super) struct OutgoingBody {
    /// None for an empty body. Otherwise it comes with the time at which a part was last sent.
    body: Option<(Incoming, Arc<Mutex<Instant>>)>,
    scanner: Option<FormScanner>,
}

/// Returns the head to send, unless the service may not be sent this request.
pub(super) fn prepare(head: &Parts, settings: &RequestSettings) -> Result<Request<()>, Failure> {
    settings.rules.check(head.method.as_str(), head.uri.path())?;
    // WebDAV's MOVE and COPY have a second path.
    for value in head.headers.get_all("destination") {
        let uri = http::Uri::try_from(value.as_bytes()).map_err(|_| RequestRefusal::Path)?;
        if uri.authority().is_some_and(|authority| *authority != *settings.authority) {
            return Err(RequestRefusal::Path.into());
        }
        settings.rules.check(head.method.as_str(), uri.path())?;
    }
    let has_header = head
        .headers
        .keys()
        .any(|name| OVERRIDES.iter().any(|other| is_same_header(name.as_str(), other)));
    if has_header
        || FormScanner::urlencoded().finds_override(head.uri.query().unwrap_or_default().as_bytes())
    {
        return Err(RequestRefusal::MethodOverride.into());
    }
    let build = || {
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
        let mut request = Request::builder().method(&head.method).uri(target).body(())?;
        *request.extensions_mut() = head.extensions.clone();
        let headers = request.headers_mut();
        *headers = head.headers.clone();
        strip_untrusted(headers, |name| {
            name == TE || settings.headers.iter().any(|(added, _)| is_same_header(name, added))
        });
        if headers.contains_key(TRANSFER_ENCODING) {
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        headers.insert(HOST, settings.authority.as_str().try_into()?);
        for (name, value) in &settings.headers {
            headers.insert(HeaderName::try_from(name)?, value.try_into()?);
        }
        Ok::<_, http::Error>(request)
    };
    build().map_err(|_| ApiError::invalid("the request is malformed").into())
}

impl OutgoingBody {
    pub fn new(body: Option<Incoming>, head: &Parts, settings: &RequestSettings) -> OutgoingBody {
        let body = body
            .filter(|body| !body.is_end_stream())
            .map(|body| (body, Arc::new(Mutex::new(Instant::now()))));
        // If every method that a form could ask for is allowed, a form gains nothing by asking.
        let has_all = ["PUT", "PATCH", "DELETE"]
            .iter()
            .all(|method| settings.rules.methods.contains(*method));
        let is_scanned = head.method == Method::POST && !has_all;
        let scanner = is_scanned
            .then(|| FormScanner::for_types(head.headers.get_all(CONTENT_TYPE)))
            .flatten();
        OutgoingBody { body, scanner }
    }

    pub fn is_empty(&self) -> bool {
        self.body.is_none()
    }

    pub fn progress(&self) -> Option<Arc<Mutex<Instant>>> {
        self.body.as_ref().map(|(_, time)| time.clone())
    }
}

impl Body for OutgoingBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let OutgoingBody { body: Some((body, time)), scanner } = &mut *self else {
            return Poll::Ready(None);
        };
        let Some(frame) = ready!(Pin::new(body).poll_frame(cx)).transpose()? else {
            return Poll::Ready(None);
        };
        *time.lock() = Instant::now();
        // Trailers are dropped, because some servers merge them into the headers.
        let data = frame.into_data().unwrap_or_default();
        if scanner.as_mut().is_some_and(|scanner| scanner.finds_override(&data)) {
            return Poll::Ready(Some(Err(RequestRefusal::MethodOverride.into())));
        }
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}
