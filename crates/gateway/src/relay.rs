//! Carries one request to its instance, and the answer back.

use std::sync::Arc;

use config::App;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use labels::UserId;
use monitor::{Denied, Id, Monitor, Permit, Stream};
use web::{Answer, Place, Problem, Shown};

use crate::body::{Source, Upload};
use crate::client::Client;
use crate::connection::MAX_HEAD;
use crate::outbound::Browser;
use crate::{inbound, outbound};

const TUNNEL_BUFFER: usize = 16 << 10;

/// A connection to an instance that may carry another request by the same user.
pub(crate) struct Upstream {
    sender: SendRequest<Upload>,
    instance: Id,
    user: Option<UserId>,
}

/// A WebSocket that both sides have agreed on. Its bytes pass unread.
pub(crate) struct Tunnel {
    client: OnUpgrade,
    instance: OnUpgrade,
    _permit: Permit,
}

pub(crate) struct Exchange<'a> {
    pub monitor: &'a Monitor,
    pub client: &'a Arc<Client>,
    pub place: &'a Place,
    pub shown: Option<&'a Shown>,
}

/// The way to an instance.
pub(crate) enum Way {
    New(Stream),
    Kept(SendRequest<Upload>),
}

/// A failure, with the request if it is safe to send again.
type Unanswered = Option<Box<Request<Upload>>>;

impl Exchange<'_> {
    pub async fn open(&self, app: &App) -> Result<(Permit, Way), Denied> {
        let kept = self.client.upstream.lock().take().filter(|kept| !kept.sender.is_closed());
        let serves = |permit: &Permit| {
            kept.as_ref()
                .is_some_and(|it| (it.instance, it.user) == (permit.instance(), user(permit)))
        };
        let credential = self.shown.map(|shown| &shown.credential);
        match (self.monitor.open(credential, &app.name, self.client.clone(), serves).await?, kept) {
            ((permit, Some(stream)), _) => Ok((permit, Way::New(stream))),
            ((permit, None), Some(kept)) => Ok((permit, Way::Kept(kept.sender))),
            ((_, None), None) => Err(Denied::Start(monitor::FailureKind::Failed)),
        }
    }

    pub async fn relay(
        &self,
        mut permit: Permit,
        mut way: Way,
        mut head: Parts,
        path: &str,
        body: Upload,
    ) -> Result<Response<Source>, Answer> {
        let navigation = web::is_navigation(&head);
        let failed = |text| Problem::new(StatusCode::BAD_GATEWAY, text).answer_as(navigation);
        let browser = match self.shown {
            Some(Shown { ambient: true, .. }) if navigation => Browser::Page,
            Some(Shown { ambient: true, .. }) => Browser::Part,
            _ => Browser::Unconcerned,
        };
        let upgrade =
            head.extensions.remove::<OnUpgrade>().filter(|_| inbound::is_websocket(&head.headers));
        inbound::rewrite(&mut head, path, self.place, &permit, upgrade.is_some()).map_err(
            |_| {
                Problem::new(StatusCode::BAD_REQUEST, "The request is malformed.")
                    .answer_as(navigation)
            },
        )?;

        let mut request = Request::from_parts(head, body);
        let (sender, mut response) = loop {
            // An app may close a kept connection just as it is used. There is no other to keep now,
            // so this goes round at most once.
            request = match send(way, request).await {
                Ok(answered) => break answered,
                Err(again) => *again.ok_or_else(|| failed("The app failed to answer."))?,
            };
            let reopened = Box::pin(self.open(permit.app())).await;
            (permit, way) =
                reopened.map_err(|denied| Problem::from(denied).answer_as(navigation))?;
        };

        let instance = response.extensions_mut().remove::<OnUpgrade>();
        let (mut head, body) = response.into_parts();
        outbound::rewrite(&mut head, self.place, &permit, browser)
            .map_err(|_| failed("The app's answer is malformed."))?;
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            let (client, instance) = upgrade
                .zip(instance)
                .ok_or_else(|| failed("The app switched protocols unasked."))?;
            *self.client.tunnel.lock() = Some(Tunnel { client, instance, _permit: permit });
            return Ok(Response::from_parts(head, String::new().into()));
        }
        if !permit.is_single_use() {
            *self.client.upstream.lock() =
                Some(Upstream { sender, instance: permit.instance(), user: user(&permit) });
        }
        Ok(Response::from_parts(head, Source::Instance { body, _permit: permit }))
    }
}

impl Tunnel {
    pub async fn run(self) {
        if let (Ok(client), Ok(instance)) = tokio::join!(self.client, self.instance) {
            let (mut client, mut instance) = (TokioIo::new(client), TokioIo::new(instance));
            let _ = tokio::io::copy_bidirectional_with_sizes(
                &mut client,
                &mut instance,
                TUNNEL_BUFFER,
                TUNNEL_BUFFER,
            )
            .await;
        }
    }
}

async fn send(
    way: Way,
    request: Request<Upload>,
) -> Result<(SendRequest<Upload>, Response<Incoming>), Unanswered> {
    match way {
        Way::New(stream) => {
            let mut builder = http1::Builder::new();
            builder.max_buf_size(MAX_HEAD).preserve_header_case(true).title_case_headers(true);
            let (mut sender, connection) =
                builder.handshake(TokioIo::new(stream)).await.map_err(|_| None)?;
            let response = sender.send_request(request);
            tokio::spawn(connection.with_upgrades());
            Ok((sender, response.await.map_err(|_| None)?))
        }
        Way::Kept(mut sender) => {
            let (head, body) = request.into_parts();
            let copy = (head.method.is_safe() && body.is_end_stream()).then(|| head.clone());
            let copy = || copy.map(|head| Request::from_parts(head, Upload::default()));
            let request = Request::from_parts(head, body);
            if sender.ready().await.is_err() {
                return Err(Some(request.into()));
            }
            match sender.try_send_request(request).await {
                Ok(response) => Ok((sender, response)),
                Err(mut error) => Err(error.take_message().or_else(copy).map(Box::new)),
            }
        }
    }
}

fn user(permit: &Permit) -> Option<UserId> {
    permit.identity().map(|identity| identity.user.id)
}
