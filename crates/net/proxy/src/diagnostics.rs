//! Logs and counts failed requests and handshakes, and writes the access log.
//!
//! A private relay has no log of its own, and sends these reports to the server. Apart from the
//! access log, which is off by default, they therefore hold no text that a relay could choose.
//! A relay does choose the ids of its requests.

use std::io;
use std::net::IpAddr;

use dispatcher::{Cause, ProxyHandle};
use policy::UserId;
use rustls::AlertDescription;
use serde::{Deserialize, Serialize};
use telemetry::InstanceId;
use telemetry::log::ACCESS;
use telemetry::metrics::METRICS;

/// The status that is logged for a request whose connection closes before its response, as in nginx.
pub(crate) const CLIENT_CLOSED: u16 = 499;

/// Each text in the access log is cut to this many bytes.
const MAX_TEXT: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// The proxy itself has refused a request, or could not deliver it.
    Request {
        app: String,
        cause: Cause,
        status: u16,
        instance: Option<InstanceId>,
    },
    /// An app has responded with a status of 500 or more.
    ServerError {
        app: String,
        instance: InstanceId,
    },
    Handshake(HandshakeFailure),
    Access(AccessLine),
}

/// Why a TLS handshake with a client has failed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum HandshakeFailure {
    /// The client has sent the alert with this code.
    Alert(u8),
    Incompatible,
    Malformed,
    Closed,
    TimedOut,
    NoCertificate,
    SigningFailed,
}

/// An entry of the access log. It is complete once the head of the response is known.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AccessLine {
    pub client: IpAddr,
    pub user_id: Option<i64>,
    pub method: String,
    pub host: String,
    /// The path without the query, which can hold a sign-in code.
    pub path: String,
    pub status: u16,
    pub microseconds: u64,
}

impl Report {
    pub fn write(self, proxy_handle: &ProxyHandle) {
        match self {
            Report::Request { app, cause, status, instance } => {
                proxy_handle.report(&app, cause, status, instance)
            }
            Report::ServerError { app, instance } => proxy_handle.note_server_error(&app, instance),
            Report::Handshake(failure) => failure.write(),
            // A relay may not write to the access log while that is off.
            Report::Access(line) if proxy_handle.snapshot().gateway.access_log => {
                line.write(proxy_handle)
            }
            Report::Access(_) => {}
        }
    }
}

impl HandshakeFailure {
    pub fn of(error: &io::Error) -> HandshakeFailure {
        match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            None => HandshakeFailure::Closed,
            Some(rustls::Error::AlertReceived(alert)) => HandshakeFailure::Alert(u8::from(*alert)),
            Some(rustls::Error::PeerIncompatible(_) | rustls::Error::NoApplicationProtocol) => {
                HandshakeFailure::Incompatible
            }
            Some(rustls::Error::General(_) | rustls::Error::Other(_)) => {
                HandshakeFailure::SigningFailed
            }
            Some(_) => HandshakeFailure::Malformed,
        }
    }

    fn write(self) {
        use AlertDescription::{
            BadCertificate, CertificateExpired, CertificateRevoked, CertificateUnknown, UnknownCA,
            UnsupportedCertificate,
        };
        let alert = if let HandshakeFailure::Alert(code) = self {
            Some(AlertDescription::from(code))
        } else {
            None
        };
        let is_about_certificate = matches!(
            alert,
            Some(
                BadCertificate
                    | CertificateExpired
                    | CertificateRevoked
                    | CertificateUnknown
                    | UnknownCA
                    | UnsupportedCertificate
            )
        );
        let (reason, text) = match self {
            HandshakeFailure::Alert(_) if is_about_certificate => {
                ("certificate_rejected", "the client does not accept the certificate")
            }
            HandshakeFailure::Alert(_) => ("client_alert", "the client has aborted it"),
            HandshakeFailure::Incompatible => (
                "incompatible",
                "the client has no TLS version, cipher or protocol in common with ppce",
            ),
            HandshakeFailure::Malformed => ("malformed", "the client's messages are not valid TLS"),
            HandshakeFailure::Closed => (
                "closed",
                "the client closed the connection, as some do when they distrust the certificate",
            ),
            HandshakeFailure::TimedOut => ("timeout", "the client did not finish it in time"),
            HandshakeFailure::NoCertificate => ("no_certificate", "ppce has no certificate yet"),
            HandshakeFailure::SigningFailed => {
                ("signing_failed", "ppce could not sign with the certificate's key")
            }
        };
        METRICS.count_handshake_failure(reason);
        if tasks::may_log(reason) {
            // Any client on the network can cause this, so it is not a warning.
            tracing::info!(
                reason,
                alert = alert.map(tracing::field::debug),
                "TLS handshake failed: {text}"
            );
        }
    }
}

impl AccessLine {
    fn write(&self, proxy_handle: &ProxyHandle) {
        let user = self.user_id.map(|id| proxy_handle.name_of(UserId(id)));
        tracing::info!(
            target: ACCESS,
            client = %self.client,
            user,
            method = clip(&self.method),
            host = clip(&self.host),
            path = clip(&self.path),
            status = self.status,
            duration_ms = self.microseconds as f64 / 1e3,
            "access"
        );
    }
}

/// Classifies the error of a request that was sent to an app and got no response.
pub(crate) fn cause_of(error: &hyper::Error) -> Cause {
    let cause = std::error::Error::source(error).and_then(|it| it.downcast_ref::<std::io::Error>());
    if cause.and_then(|it| it.get_ref()).is_some_and(|it| it.is::<dispatcher::OutputWithheld>()) {
        Cause::AuditLogDown
    } else if error.is_parse_too_large() {
        Cause::ResponseHeadTooLarge
    } else if error.is_parse() {
        Cause::InvalidResponse
    } else if error.is_user() {
        Cause::RequestBodyFailed
    } else {
        Cause::UpstreamClosed
    }
}

pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT)]
}
