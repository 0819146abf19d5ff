//! `/call/APP/PATH`: forwards a request directly to an instance of another app, and streams its
//! response back.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::{HOST, TRANSFER_ENCODING};
use http::request::Parts;
use http::{Method, Request, Version};
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use monitor::InstanceError;
use web::forward;

use crate::callee::CalleeInfo;
use crate::client::InstanceClient;
use crate::response::{ApiError, ApiResponse, BoxError};

/// `rest` is the path after `/call/`. `body` is taken only once the call has been admitted.
pub(crate) async fn relay(
    client: &InstanceClient,
    head: &Parts,
    rest: &str,
    body: &mut Option<Incoming>,
) -> Result<ApiResponse, ApiError> {
    let (app, path) = rest.find('/').map_or((rest, "/"), |slash| rest.split_at(slash));
    let malformed = || ApiError::invalid("the request is malformed");
    if head.method == Method::CONNECT {
        return Err(malformed());
    }
    let (callee, stream) = client.call(app, path).await?;
    let request = build_request(head, path, &callee.info).map_err(|_| malformed())?;

    let failed = |_| InstanceError::Unreachable(format!("app {app:?} failed to answer"));
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(failed)?;
    tokio::spawn(connection);
    let counts = callee.counts.clone();
    let body = body.take().ok_or_else(malformed)?;
    // Trailers are dropped. Some servers merge them into the headers, where they could pass for
    // headers that ppce has set.
    let body =
        body.map_frame(move |frame| count(&counts.sent, frame.into_data().unwrap_or_default()));
    let request = request.map(|()| body);
    let (mut head, body) = sender.send_request(request).await.map_err(failed)?.into_parts();
    if head.status.is_informational() {
        return Err(
            InstanceError::Unreachable(format!("app {app:?} switched protocols unasked")).into()
        );
    }

    head.version = Version::HTTP_11;
    forward::strip(&mut head.headers, |name| name.starts_with("x-ppce-"));
    if let Ok(id) = callee.info.instance.to_string().try_into() {
        head.headers.insert(forward::INSTANCE, id);
    }
    // The closure captures the whole callee, so that the call stays admitted until its response
    // ends.
    let body = body.map_frame(move |frame| {
        let callee = &callee;
        count(&callee.counts.received, frame.into_data().unwrap_or_default())
    });
    Ok(ApiResponse::from_parts(head, body.map_err(BoxError::from).boxed_unsync()))
}

fn build_request(
    head: &Parts,
    path: &str,
    CalleeInfo { route, principal, .. }: &CalleeInfo,
) -> Result<Request<()>, http::Error> {
    let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let mut request =
        Request::builder().method(&head.method).uri(format!("{path}{query}")).body(())?;
    let headers = request.headers_mut();
    *headers = head.headers.clone();
    forward::strip_request(headers, route);
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.insert(TRANSFER_ENCODING, "chunked".try_into()?);
    }
    headers.insert(HOST, route.inner_host().try_into()?);
    let user =
        principal.user.as_deref().map(|name| (name, principal.roles.iter().map(String::as_str)));
    forward::set_identity(headers, route, &principal.level, user)?;
    Ok(request)
}

fn count(counter: &AtomicU64, data: Bytes) -> Frame<Bytes> {
    counter.fetch_add(data.len() as u64, Relaxed);
    Frame::data(data)
}
