use axum::Json;
use axum::extract::rejection::JsonRejection;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use monitor::{Error, FailureKind};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use web::Problem;

/// A problem as the API gives it.
pub(crate) struct Fault(pub Problem);

/// What failed, why, and what to do next.
#[derive(Deserialize, Serialize, ToSchema)]
#[schema(as = Error)]
pub struct FaultBody {
    pub error: String,
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let mut response =
            (self.0.status, Json(FaultBody { error: self.0.text.clone() })).into_response();
        self.0.add_headers(&mut response);
        response
    }
}

impl From<Problem> for Fault {
    fn from(problem: Problem) -> Fault {
        Fault(problem)
    }
}

impl From<JsonRejection> for Fault {
    fn from(rejection: JsonRejection) -> Fault {
        let status = match rejection.status() {
            StatusCode::UNPROCESSABLE_ENTITY => StatusCode::BAD_REQUEST,
            other => other,
        };
        Fault(Problem::new(status, rejection.body_text()))
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        let status = match error {
            Error::Identity(error) => return Fault(error.into()),
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Conflict(_) => StatusCode::CONFLICT,
            Error::Refused(_) => StatusCode::FORBIDDEN,
            Error::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Error::Start(ref failure) => match failure.kind {
                FailureKind::Failed => StatusCode::BAD_GATEWAY,
                FailureKind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
                FailureKind::Exhausted => StatusCode::SERVICE_UNAVAILABLE,
            },
        };
        Fault(Problem::new(status, error.to_string()))
    }
}
