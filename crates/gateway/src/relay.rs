//! Carries one request to its instance, and the answer back.

use std::sync::Arc;

use config::App;
use http::header::TRANSFER_ENCODING;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use labels::UserId;
use monitor::{Denied, FailureKind, Id, Monitor, Permit, Stream, Way};
use web::{Answer, Place, Problem, Shown};

use crate::body::{Source, Upload};
use crate::client::Client;
use crate::connection::MAX_HEAD;
use crate::outbound::Browser;
use crate::tunnel::Tunnel;
use crate::{inbound, outbound};

/// A connection to an instance that may carry another request by the same user.
pub(crate) struct Upstream {
    sender: SendRequest<Upload>,
    instance: Id,
    user: Option<UserId>,
}

pub(crate) struct Exchange<'a> {
    pub monitor: &'a Monitor,
    pub client: &'a Arc<Client>,
    pub place: &'a Place,
    pub shown: Option<&'a Shown>,
}

/// A connection that is ready for a request.
pub(crate) struct Line {
    sender: SendRequest<Upload>,
    /// It was not made for this request, so the other end may have closed it by now.
    aged: bool,
}

/// A failure, with the request if it is safe to send again.
type Unanswered = Option<Box<Request<Upload>>>;

impl Exchange<'_> {
    pub async fn open(
        &self,
        app: &App,
        path: &str,
        repeatable: bool,
    ) -> Result<(Permit, Line), Denied> {
        let kept = self.client.upstream.lock().take().filter(|kept| kept.sender.is_ready());
        let serves = |permit: &Permit| {
            kept.as_ref()
                .is_some_and(|it| (it.instance, it.user) == (permit.instance(), user(permit)))
        };
        let (credential, cut) = (self.shown.map(|shown| &shown.credential), self.client.clone());
        let (permit, way) =
            self.monitor.open(credential, (&app.name, path), cut, repeatable, serves).await?;
        let aged = !matches!(way, Way::New(_));
        let sender = match way {
            Way::Own => kept.map(|kept| kept.sender),
            Way::New(stream) | Way::Waiting(stream) => speak_http(stream).await,
        };
        Ok((permit, Line { sender: sender.ok_or(Denied::Start(FailureKind::Failed))?, aged }))
    }

    pub async fn relay(
        &self,
        mut permit: Permit,
        mut line: Line,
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
        let mut response = loop {
            // Only an aged line gives the request back, and the next is new: this goes round once.
            request = match line.send(request).await {
                Ok(response) => break response,
                Err(again) => *again.ok_or_else(|| failed("The app failed to answer."))?,
            };
            let reopened = Box::pin(self.open(permit.app(), path, false)).await;
            (permit, line) =
                reopened.map_err(|denied| Problem::from(denied).answer_as(navigation))?;
        };

        permit.answered();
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
        // Also if the instance is for this request only: closing now would go ahead of the answer.
        *self.client.upstream.lock() = Some(Upstream {
            sender: line.sender,
            instance: permit.instance(),
            user: user(&permit),
        });
        let source =
            if body.size_hint().exact().is_some() || head.headers.contains_key(TRANSFER_ENCODING) {
                Source::Instance { body, _permit: permit }
            } else {
                Source::Unframed {
                    body: Some(body),
                    crashed: Box::pin(async move { permit.has_crashed().await }),
                }
            };
        Ok(Response::from_parts(head, source))
    }
}

/// Whether a request may be sent a second time if it gets no answer.
pub(crate) fn is_repeatable(head: &Parts, body: &Upload) -> bool {
    head.method.is_safe() && body.is_end_stream()
}

async fn speak_http(stream: Stream) -> Option<SendRequest<Upload>> {
    let mut builder = http1::Builder::new();
    builder.max_buf_size(MAX_HEAD).preserve_header_case(true).title_case_headers(true);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.ok()?;
    tokio::spawn(connection.with_upgrades());
    Some(sender)
}

impl Line {
    async fn send(&mut self, request: Request<Upload>) -> Result<Response<Incoming>, Unanswered> {
        if !self.aged {
            return self.sender.send_request(request).await.map_err(|_| None);
        }
        let (head, body) = request.into_parts();
        // The copy leaves out how the names of headers were spelled, which is a second map to clone.
        let copy = is_repeatable(&head, &body).then(|| {
            let mut copy = Request::new(Upload::default());
            (*copy.method_mut(), *copy.uri_mut()) = (head.method.clone(), head.uri.clone());
            *copy.headers_mut() = head.headers.clone();
            copy
        });
        let answer = self.sender.try_send_request(Request::from_parts(head, body)).await;
        answer.map_err(|mut error| error.take_message().or(copy).map(Box::new))
    }
}

fn user(permit: &Permit) -> Option<UserId> {
    permit.identity().map(|identity| identity.user.id)
}
