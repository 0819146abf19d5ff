//! The instance API, on one connection.

use std::convert::Infallible;
use std::sync::Arc;

use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use monitor::{Fault, Guard, Stream};
use serde_json::json;

use crate::reply::{self, Reply};
use crate::{bodies, call, records};

/// A request's head, and what is read at a time.
const MAX_HEAD: usize = 128 << 10;

pub(crate) async fn serve(guard: Arc<Guard>, stream: Stream) {
    let guard = &guard;
    let answer = |request| async move { Ok::<_, Infallible>(answer(guard, request).await) };
    let mut builder = http1::Builder::new();
    builder
        .max_buf_size(MAX_HEAD)
        .auto_date_header(false)
        .title_case_headers(true)
        .half_close(true);
    let _ = builder.serve_connection(TokioIo::new(stream), service_fn(answer)).await;
}

async fn answer(guard: &Arc<Guard>, request: Request<Incoming>) -> Reply {
    let (head, body) = request.into_parts();
    let (path, mut body) = (head.uri.path(), Some(body));
    let result = if let Some(rest) =
        path.strip_prefix("/data").filter(|it| it.is_empty() || it.starts_with('/'))
    {
        records::answer(guard, &head, rest, &mut body).await
    } else if let Some(rest) = path.strip_prefix("/call/") {
        Box::pin(call::relay(guard, &head, rest, &mut body)).await
    } else if path == "/whoami" && head.method == Method::GET {
        whoami(guard)
    } else {
        let routes = "the routes are GET /whoami, /data/ADDRESS and /call/APP/PATH";
        Ok(reply::error(StatusCode::NOT_FOUND, routes))
    };
    // Most clients send all of a body before they read, and would miss an answer that came sooner.
    if let Some(body) = body {
        bodies::discard(body).await;
    }
    result.unwrap_or_else(|fault| reply::fault(&fault))
}

fn whoami(guard: &Guard) -> Result<Reply, Fault> {
    let (whom, label) = guard.whoami()?;
    Ok(reply::json(
        StatusCode::OK,
        &json!({ "user": whom.user, "roles": whom.roles, "label": label }),
    ))
}
