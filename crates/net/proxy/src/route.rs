//! Routes a request to an app, to the portal, or to the sign-in paths on an app's host.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use dispatcher::{Cause, Denied, GatewayConfig, RouteInfo, Routes};
use http::header::{AUTHORIZATION, STRICT_TRANSPORT_SECURITY};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use telemetry::RequestId;
use web::forward::add_request_id;
use web::{Endpoints, Problem, TextResponse};

use crate::access_log::AccessEntry;
use crate::client::ClientState;
use crate::connection::{Connection, Transport};
use crate::diagnostics::{CLIENT_CLOSED, Report};
use crate::exchange::{Exchange, RequestKind};
use crate::monitor_client::MonitorClient;
use crate::request_body::RequestBody;
use crate::response_body::{BodySource, ResponseBody};
use crate::state::is_portal;
use crate::{cors, path, redirect, sign_in, strict};

/// HSTS for a year. It leaves out subdomains, which may not all be served by ppce.
const HSTS: HeaderValue = HeaderValue::from_static("max-age=31536000");

/// The app that a request is for, and the path that the app is to receive.
struct AppMatch<'a> {
    app: &'a Arc<RouteInfo>,
    path: &'a str,
}

/// Responds to one request, under a new request id.
pub(crate) fn respond(
    connection: Arc<Connection>,
    request: Request<Incoming>,
    client: Arc<ClientState>,
    transport: Transport,
) -> impl Future<Output = Result<Response<ResponseBody>, Infallible>> {
    RequestId::scope(
        Some(RequestId::random()),
        respond_in_scope(connection, request, client, transport),
    )
}

async fn respond_in_scope(
    connection: Arc<Connection>,
    request: Request<Incoming>,
    client: Arc<ClientState>,
    transport: Transport,
) -> Result<Response<ResponseBody>, Infallible> {
    client.head.end();
    let (head, body) = request.into_parts();
    let body = RequestBody::new(body, &client);
    let mut response = match Endpoints::of(&head, connection.peer, transport == Transport::Tls) {
        None => bad_request(&head, "A request must name one host."),
        Some(_) if head.method == Method::CONNECT || !head.uri.path().starts_with('/') => {
            bad_request(&head, "A request must name a path.")
        }
        Some(mut endpoints) => {
            connection.monitor.apply_forwarded_headers(&mut endpoints, &head);
            let (config, apps) = connection.monitor.find(&endpoints.host).await;
            let mut access = None;
            if config.access_log {
                let begin = AccessEntry::begin(
                    &connection.monitor,
                    &config,
                    &head,
                    &endpoints,
                    apps.as_ref(),
                );
                access = Some(Box::pin(begin).await);
            }
            let mut response = match transport {
                Transport::NeedsTls(port) => {
                    let is_known_host = apps.is_some() || is_portal(&endpoints, &config);
                    Box::pin(redirect::respond(
                        &connection.monitor,
                        &head,
                        endpoints,
                        port,
                        is_known_host,
                    ))
                    .await
                    .map(BodySource::from)
                }
                _ => route(&connection, head, body, &client, endpoints, &config, apps).await,
            };
            if transport == Transport::Tls && config.hsts {
                response.headers_mut().insert(STRICT_TRANSPORT_SECURITY, HSTS);
            }
            if let Some(access) = &mut access {
                access.set_status(response.status().as_u16());
            }
            response
        }
    };
    add_request_id(response.headers_mut());
    Ok(response.map(|source| ResponseBody { source, client }))
}

async fn route(
    connection: &Connection,
    head: Parts,
    body: RequestBody,
    client: &Arc<ClientState>,
    endpoints: Endpoints,
    config: &GatewayConfig,
    apps: Option<Routes>,
) -> Response<BodySource> {
    let began = Instant::now();
    let uri = head.uri.clone();
    let path = path::normalize(uri.path());
    let is_internal =
        if apps.is_some() { path.starts_with("/.ppce/") } else { is_portal(&endpoints, config) };
    let mut candidates = apps.iter().filter(|_| !is_internal).flat_map(|apps| apps.iter());
    let found = candidates.find_map(|app| Some((app, path::strip_prefix(&path, &app.route.path)?)));
    let response = match found {
        None if is_internal => {
            Box::pin(connection.monitor.serve_internal(head, body.with_deadline(), endpoints)).await
        }
        None => {
            connection.monitor.report_request("", Cause::NoSuchApp, StatusCode::NOT_FOUND);
            Problem::from(Denied::NoSuchApp).to_response(&head).map(BodySource::from)
        }
        // The app's prefix without a trailing slash is redirected, because relative links
        // resolve only with the slash.
        Some((_, "")) => {
            let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
            web::redirect(StatusCode::TEMPORARY_REDIRECT, &format!("{path}/{query}"))
                .map(BodySource::from)
        }
        Some((app, rest)) => {
            let path = if app.route.strip_path { rest } else { &path };
            let unanswered = Unanswered { monitor: &connection.monitor, app: &app.name, began };
            let origins = &app.route.origins;
            let caller = (!origins.is_empty()).then(|| cors::listed_origin(&head, origins));
            let forwarded =
                to_app(connection, head, body, client, &endpoints, config, AppMatch { app, path })
                    .await;
            std::mem::forget(unanswered);
            let mut response = forwarded.unwrap_or_else(|response| response.map(BodySource::from));
            if let Some(caller) = caller {
                cors::apply(response.headers_mut(), origins, caller);
            }
            response
        }
    };
    let app = found.map_or("", |(app, _)| &app.name);
    connection.monitor.metrics().count(app, response.status().as_u16(), began.elapsed());
    response
}

/// Authenticates a request, and forwards it to its app. An `Err` is a response that ppce
/// generates instead.
async fn to_app(
    connection: &Connection,
    head: Parts,
    body: RequestBody,
    client: &Arc<ClientState>,
    endpoints: &Endpoints,
    config: &GatewayConfig,
    AppMatch { app, path }: AppMatch<'_>,
) -> Result<Response<BodySource>, TextResponse> {
    let reject = |problem: Problem| {
        // Only the proxy's own refusals are reported here. The monitor has already reported its
        // failures.
        match problem.status {
            StatusCode::FORBIDDEN if problem.code == Cause::ForeignOrigin.name() => {
                connection.monitor.report_request(&app.name, Cause::ForeignOrigin, problem.status);
            }
            StatusCode::FORBIDDEN | StatusCode::BAD_REQUEST => {
                connection.monitor.report_request(&app.name, Cause::BadRequest, problem.status);
            }
            _ => {}
        }
        problem.to_response(&head)
    };
    if app.route.strict {
        strict::check(&head).map_err(reject)?;
    }
    let origins = &app.route.origins;
    if !origins.is_empty() && cors::is_preflight(&head) {
        let is_listed = cors::listed_origin(&head, origins).is_some();
        return Err(if is_listed { cors::preflight(&head) } else { reject(Problem::foreign()) });
    }
    let presented =
        web::presented_credential(&connection.monitor, config, &head, endpoints, origins)
            .await
            .map_err(reject)?;
    let exchange =
        Exchange { connection, client, config, app, endpoints, presented: presented.as_ref() };
    if app.route.is_static(path)
        && let Some(response) = Box::pin(exchange.respond_from_cache(&head, path)).await
    {
        return Ok(response);
    }
    match exchange.open(path, RequestKind::of(&head, &body)).await {
        Err(Denied::Starting) => Err(web::starting(&app.name)),
        Ok((permit, sender)) => exchange.forward(permit, sender, head, path, body).await,
        Err(denied) => Err(denial_response(denied, &head, endpoints, app, config)),
    }
}

/// Counts and logs a request for an app if it is dropped before the app has responded.
struct Unanswered<'a> {
    monitor: &'a MonitorClient,
    app: &'a str,
    began: Instant,
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.monitor.metrics().count(self.app, CLIENT_CLOSED, self.began.elapsed());
        self.monitor.report(Report::Request {
            app: self.app.to_owned(),
            cause: Cause::ClientClosed,
            status: CLIENT_CLOSED,
            instance: None,
        });
    }
}

fn bad_request(head: &Parts, text: &str) -> Response<BodySource> {
    Problem::new(StatusCode::BAD_REQUEST, text).to_response(head).map(BodySource::from)
}

/// Builds the response to a denied request. A browser that lacks a valid session is redirected
/// instead of being shown an error.
fn denial_response(
    denied: Denied,
    head: &Parts,
    endpoints: &Endpoints,
    app: &RouteInfo,
    config: &GatewayConfig,
) -> TextResponse {
    let is_unauthenticated = matches!(denied, Denied::SignInNeeded | Denied::BadCredential);
    let has_token = head
        .headers
        .get_all(AUTHORIZATION)
        .iter()
        .any(|value| web::is_our_authorization(value, config));
    if !is_unauthenticated || has_token || !web::is_navigation(head) {
        return Problem::from(denied).to_response(head);
    }
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    if app.admits_visitors {
        sign_in::continue_as_visitor(head, endpoints, target)
    } else {
        sign_in::to_portal(head, endpoints, config, target)
    }
}
