//! The ways in which a request to a service with a `url` can fail, and the error that the app gets for each.

use std::time::Duration;

use http::StatusCode;
use monitor::InstanceError;
use policy::{Refusal, RequestRefusal};

use crate::client::InstanceClient;
use crate::helper::protocol::ServiceFailure;
use crate::response::ApiError;

/// Why a request got no response from the service.
pub(super) enum Failure {
    Refused(RequestRefusal),
    Ppce(ApiError),
    Certificate(String),
    /// The connection has failed, for this reason.
    Closed(String),
    TimedOut(Duration),
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Failure {
        Failure::Ppce(error)
    }
}

impl From<RequestRefusal> for Failure {
    fn from(refusal: RequestRefusal) -> Failure {
        Failure::Refused(refusal)
    }
}

impl Failure {
    /// Also tells the operator, unless the failure has been reported where it arose.
    pub fn into_error(self, client: &InstanceClient, name: &str) -> ApiError {
        let (failure, status, code, detail) = match self {
            Failure::Refused(refusal) => {
                return InstanceError::from(Refusal::Request(refusal)).into();
            }
            Failure::Ppce(error) => return error,
            Failure::Certificate(why) => {
                (ServiceFailure::Certificate, StatusCode::BAD_GATEWAY, "bad_certificate", why)
            }
            Failure::Closed(why) => {
                (ServiceFailure::Closed, StatusCode::BAD_GATEWAY, "upstream_failed", why)
            }
            Failure::TimedOut(limit) => (
                ServiceFailure::TimedOut,
                StatusCode::GATEWAY_TIMEOUT,
                "timeout",
                format!("ppce waited for {limit:?}"),
            ),
        };
        client.report(name, failure);
        ApiError::new(status, code, format!("service {name:?} {}: {detail}", failure.text()))
    }
}
