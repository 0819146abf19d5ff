//! Builds the instance API's responses, and maps errors to statuses and codes.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use monitor::InstanceError;
use policy::Refusal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use store::Conflict;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type ApiResponse = Response<UnsyncBoxBody<Bytes, BoxError>>;

/// An error as it is reported to the instance. It can be sent from the server to an instance
/// helper.
#[derive(Serialize, Deserialize)]
pub(crate) struct ApiError {
    status: u16,
    pub code: String,
    pub message: String,
}

pub(crate) fn bytes(status: StatusCode, body: impl Into<Bytes>) -> ApiResponse {
    let mut response = Response::new(Full::new(body.into()).map_err(BoxError::from).boxed_unsync());
    *response.status_mut() = status;
    response
}

pub(crate) fn json(status: StatusCode, value: &Value) -> ApiResponse {
    let mut response = bytes(status, value.to_string());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// `code` is a stable name for the error, which programs can match on.
pub(crate) fn error(status: StatusCode, code: &str, message: &str) -> ApiResponse {
    json(status, &json!({ "error": message, "code": code }))
}

impl From<InstanceError> for ApiError {
    /// Also logs a 502 or a 503. Their messages hold no text that the instance has chosen.
    fn from(error: InstanceError) -> ApiError {
        let status = status(&error).as_u16();
        let code = code(&error);
        if matches!(status, 502 | 503) && tasks::may_log(code) {
            tracing::warn!(status, reason = code, "instance API request failed: {error}");
        }
        ApiError::unlogged(error)
    }
}

impl From<Conflict> for ApiError {
    fn from(conflict: Conflict) -> ApiError {
        InstanceError::from(conflict).into()
    }
}

impl ApiError {
    pub fn new(status: StatusCode, code: &str, message: String) -> ApiError {
        ApiError { status: status.as_u16(), code: code.to_owned(), message }
    }

    /// For an error that has been logged already.
    pub fn unlogged(error: InstanceError) -> ApiError {
        ApiError::new(status(&error), code(&error), error.to_string())
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub fn invalid(message: &str) -> ApiError {
        InstanceError::Invalid(message.to_owned()).into()
    }

    pub fn unavailable(error: impl ToString) -> ApiError {
        InstanceError::Unavailable(error.to_string()).into()
    }

    pub fn to_response(&self) -> ApiResponse {
        let status = self.status();
        let mut response = error(status, &self.code, &self.message);
        if status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

fn code(error: &InstanceError) -> &'static str {
    match error {
        InstanceError::Refused(Refusal::WouldLeak(_)) => "would_leak",
        InstanceError::Refused(Refusal::NeedsUser) => "no_user_yet",
        InstanceError::Refused(_) => "forbidden",
        InstanceError::Unclaimed => "no_user_yet",
        InstanceError::Ended => "instance_ended",
        InstanceError::Conflict(Conflict::Missing) => "not_found",
        InstanceError::Conflict(Conflict::Exists | Conflict::Changed) => "precondition_failed",
        InstanceError::Conflict(_) => "conflict",
        InstanceError::Invalid(_) => "invalid_request",
        InstanceError::NoSuchApp => "no_such_app",
        InstanceError::TooLarge => "too_large",
        InstanceError::OverQuota => "over_quota",
        InstanceError::Loop(_) => "call_loop",
        InstanceError::Unreachable(_) => "upstream_failed",
        InstanceError::DiskFull(_) => "disk_full",
        InstanceError::Unavailable(_) => "unavailable",
    }
}

fn status(error: &InstanceError) -> StatusCode {
    match error {
        InstanceError::Refused(_) | InstanceError::Unclaimed | InstanceError::Ended => {
            StatusCode::FORBIDDEN
        }
        InstanceError::Conflict(Conflict::Missing) | InstanceError::NoSuchApp => {
            StatusCode::NOT_FOUND
        }
        InstanceError::Conflict(Conflict::Exists | Conflict::Changed) => {
            StatusCode::PRECONDITION_FAILED
        }
        InstanceError::Conflict(_) => StatusCode::CONFLICT,
        InstanceError::Invalid(_) => StatusCode::BAD_REQUEST,
        InstanceError::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        InstanceError::OverQuota => StatusCode::INSUFFICIENT_STORAGE,
        InstanceError::Loop(_) => StatusCode::LOOP_DETECTED,
        InstanceError::Unreachable(_) => StatusCode::BAD_GATEWAY,
        InstanceError::DiskFull(_) | InstanceError::Unavailable(_) => {
            StatusCode::SERVICE_UNAVAILABLE
        }
    }
}
