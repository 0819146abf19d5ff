//! One HTTP connection from ppce to a service with a `url`.

use std::error::Error;
use std::sync::{Arc, Weak};
use std::time::Duration;

use egress::{ClientTls, RequestSettings};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use policy::RequestRefusal;
use runtime::Duplex;
use tokio::io::BufReader;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::TlsConnector;

use super::failure::Failure;
use super::request::OutgoingBody;
use crate::client::{InstanceClient, ServiceGuard};

/// The size of the buffers on a connection. Smaller ones would cost a download more system calls.
pub(super) const BUFFER: usize = 256 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct UpstreamConnection {
    service: String,
    sender: SendRequest<OutgoingBody>,
    /// The task that drives the connection holds this for as long as the connection is open.
    guard: Weak<ServiceGuard>,
    was_idle: bool,
}

impl UpstreamConnection {
    pub async fn open(
        client: &InstanceClient,
        service: &str,
    ) -> Result<UpstreamConnection, Failure> {
        let (guard, mut stream) = client.connect(service).await?;
        if let Some(tls) = guard.tls().await? {
            stream = handshake(&tls, stream).await?;
        }
        let mut builder = Builder::new();
        builder.max_buf_size(BUFFER).preserve_header_case(true).title_case_headers(true);
        let (sender, connection) =
            builder.handshake(TokioIo::new(stream)).await.map_err(|error| closed(&error))?;
        let guard = Arc::new(guard);
        let upstream = UpstreamConnection {
            service: service.to_owned(),
            sender,
            guard: Arc::downgrade(&guard),
            was_idle: false,
        };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = guard.until_revoked() => {}
                _ = connection => {}
            }
        });
        Ok(upstream)
    }

    pub fn is_usable_for(&self, service: &str) -> bool {
        self.service == service && !self.sender.is_closed()
    }

    /// Whether it has carried no request since the last call.
    pub fn has_stayed_idle(&mut self) -> bool {
        let is_idle = self.sender.is_ready();
        std::mem::replace(&mut self.was_idle, is_idle) && is_idle
    }

    pub async fn settings(&self) -> Result<Arc<RequestSettings>, Failure> {
        let guard = self
            .guard
            .upgrade()
            .ok_or_else(|| Failure::Closed("it closed the connection".to_owned()))?;
        Ok(guard.settings().await?)
    }

    /// `limit` counts from the last part of the request that was sent. An error comes with the body if no
    /// part of the request was sent.
    pub async fn send(
        &mut self,
        request: Request<OutgoingBody>,
        limit: Duration,
    ) -> Result<Response<Incoming>, (Failure, Option<OutgoingBody>)> {
        self.was_idle = false;
        let progress = request.body().progress();
        let began = Instant::now();
        let sending = async {
            if let Err(error) = self.sender.ready().await {
                return Err((closed(&error), Some(request.into_body())));
            }
            self.sender.try_send_request(request).await.map_err(|mut error| {
                let unsent = error.take_message().map(Request::into_body);
                let refusal =
                    error.error().source().and_then(|cause| cause.downcast_ref::<RequestRefusal>());
                (
                    refusal.map_or_else(
                        || closed(error.error()),
                        |refusal| Failure::Refused(*refusal),
                    ),
                    unsent,
                )
            })
        };
        let stalled = async {
            let deadline =
                || progress.as_ref().map_or(began, |time| began.max(*time.lock())) + limit;
            while Instant::now() < deadline() {
                sleep_until(deadline()).await;
            }
        };
        tokio::select! {
            biased;
            result = sending => result,
            () = stalled => Err((Failure::TimedOut(limit), None)),
        }
    }
}

async fn handshake(tls: &ClientTls, stream: Box<dyn Duplex>) -> Result<Box<dyn Duplex>, Failure> {
    let settings = tls.config().zip(tls.server_name());
    let (config, name) = settings
        .ok_or_else(|| Failure::Certificate("no certificate can have its host name".to_owned()))?;
    // By itself, rustls reads one record at a time.
    let connecting =
        TlsConnector::from(config).connect(name, BufReader::with_capacity(BUFFER, stream));
    match timeout(HANDSHAKE_TIMEOUT, connecting)
        .await
        .map_err(|_| Failure::TimedOut(HANDSHAKE_TIMEOUT))?
    {
        Ok(stream) => Ok(Box::new(stream)),
        Err(error) => Err(match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
                Failure::Certificate(
                    "it is from an unknown authority, whose PEM file `ca` can name".to_owned(),
                )
            }
            Some(rustls::Error::InvalidCertificate(why)) => {
                Failure::Certificate(http_client::quote(&why.to_string()))
            }
            _ => Failure::Closed(format!("the TLS handshake failed: {error}")),
        }),
    }
}

fn closed(error: &hyper::Error) -> Failure {
    Failure::Closed(
        error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}")),
    )
}
