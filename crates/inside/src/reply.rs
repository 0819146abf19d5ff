//! The instance API's own answers.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use monitor::Fault;
use serde_json::{Value, json};
use store::Conflict;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Reply = Response<UnsyncBoxBody<Bytes, BoxError>>;

pub(crate) fn bytes(status: StatusCode, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()).map_err(BoxError::from).boxed_unsync());
    *reply.status_mut() = status;
    reply
}

pub(crate) fn json(status: StatusCode, value: &Value) -> Reply {
    let mut reply = bytes(status, value.to_string());
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

pub(crate) fn error(status: StatusCode, why: &str) -> Reply {
    json(status, &json!({ "error": why }))
}

pub(crate) fn fault(fault: &Fault) -> Reply {
    let status = match fault {
        Fault::Refused(_) | Fault::Unclaimed | Fault::Ended => StatusCode::FORBIDDEN,
        Fault::Conflict(Conflict::Missing) | Fault::NoSuchApp => StatusCode::NOT_FOUND,
        Fault::Conflict(Conflict::Exists | Conflict::Changed) => StatusCode::PRECONDITION_FAILED,
        Fault::Conflict(_) => StatusCode::CONFLICT,
        Fault::Invalid(_) => StatusCode::BAD_REQUEST,
        Fault::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Fault::Loop(_) => StatusCode::LOOP_DETECTED,
        Fault::Unreachable(_) => StatusCode::BAD_GATEWAY,
        Fault::DiskFull(_) | Fault::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
    };
    let mut reply = error(status, &fault.to_string());
    if status == StatusCode::SERVICE_UNAVAILABLE {
        reply.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    reply
}
