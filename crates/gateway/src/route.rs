//! Finds whom a request is for: the portal, an app, or the gateway's own sign-in steps.

use std::net::SocketAddr;
use std::sync::Arc;

use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use monitor::{Denied, Site};
use web::{Answer, Place, Problem};

use crate::body::{Download, Source, Upload};
use crate::client::Client;
use crate::relay::{self, Exchange};
use crate::{Gateway, path};

impl Gateway {
    pub(crate) async fn answer(
        &self,
        request: Request<Incoming>,
        client: Arc<Client>,
        peer: SocketAddr,
    ) -> Response<Download> {
        client.head.end();
        let (head, body) = request.into_parts();
        let response = self.route(head, Upload::new(body, &client), &client, peer).await;
        response
            .unwrap_or_else(|own| own.map(Source::from))
            .map(|source| Download { source, client })
    }

    /// An error is an answer that ppce gives itself.
    async fn route(
        &self,
        mut head: Parts,
        body: Upload,
        client: &Arc<Client>,
        peer: SocketAddr,
    ) -> Result<Response<Source>, Answer> {
        let wrong = |text| Problem::new(StatusCode::BAD_REQUEST, text).answer(&head);
        let place = Place::of(&head, peer).ok_or_else(|| wrong("A request must name one host."))?;
        if head.method == Method::CONNECT || !head.uri.path().starts_with('/') {
            return Err(wrong("A request must name a path."));
        }
        let site = self.monitor.site();
        let apps = site.on_host(&place.host);
        if apps.is_empty() && (place.host == site.config.domain || place.is_address()) {
            head.extensions.insert(place);
            return Ok((self.portal)(Request::from_parts(head, body)).await.map(Source::Own));
        }

        let uri = head.uri.clone();
        let path = path::normalize(uri.path());
        if !apps.is_empty() && path.starts_with("/.ppce/") {
            return Err(Box::pin(self.own_path(&head, &path, &place, &site)).await);
        }
        let found = apps.iter().find_map(|app| Some((app, path::under(&path, &app.route.path)?)));
        let (app, rest) = found.ok_or_else(|| Problem::from(Denied::NoSuchApp).answer(&head))?;
        if rest.is_empty() {
            // Relative links only resolve under the slash.
            let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
            return Err(web::redirect(StatusCode::TEMPORARY_REDIRECT, &format!("{path}/{query}")));
        }

        let shown =
            web::credential(&self.monitor, &head, &place).await.map_err(|it| it.answer(&head))?;
        let exchange =
            Exchange { monitor: &self.monitor, client, place: &place, shown: shown.as_ref() };
        let path = if app.route.strip_path { rest } else { &path };
        let (permit, line) =
            match exchange.open(app, path, relay::is_repeatable(&head, &body)).await {
                Ok(opened) => opened,
                Err(denied) => return Err(refuse(denied, &head, &place, app, &site)),
            };
        exchange.relay(permit, line, head, path, body).await
    }
}

fn refuse(denied: Denied, head: &Parts, place: &Place, app: &config::App, site: &Site) -> Answer {
    let unknown = matches!(denied, Denied::SignInNeeded | Denied::BadCredential);
    let has_token = head
        .headers
        .get_all(http::header::AUTHORIZATION)
        .iter()
        .any(|it| web::token_in(it).is_some());
    if !unknown || has_token || !web::is_navigation(head) {
        return Problem::from(denied).answer(head);
    }
    let here = head.uri.path_and_query().map_or("/", |it| it.as_str());
    if app.policy.allow == labels::Allow::Anyone {
        crate::enter::go_on_as_visitor(head, place, here)
    } else {
        crate::enter::to_portal(head, place, site, here)
    }
}
