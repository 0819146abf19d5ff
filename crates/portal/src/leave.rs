//! Leads a browser past each app's host that it has been signed in at, after a sign-out or a change of
//! user. A browser keeps pages for Back and Forward in memory, whatever their headers say, until their
//! own host changes a cookie or clears its cache.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use http::StatusCode;
use http::request::Parts;
use identity::{Pass, Secret};
use labels::UserId;
use monitor::Monitor;
use web::cookies::{HOSTS, Jar, ONWARD};
use web::{Answer, LEAVE, LEAVE_NEXT, Place, Problem, redirect};

use crate::sign_out::DONE;

/// The length of a host's fingerprint. A list of them fits in a cookie, and can name no other site.
const DIGITS: usize = 8;
const MAX_HOSTS: usize = 250;

/// The hosts at which a browser has been signed in, oldest first.
#[derive(Default)]
pub(crate) struct Hosts(Vec<String>);

impl Hosts {
    pub fn parse(text: Option<&str>) -> Hosts {
        let sound =
            |it: &&str| it.len() == DIGITS && it.bytes().all(|byte| byte.is_ascii_hexdigit());
        Hosts(
            text.unwrap_or_default()
                .split('.')
                .filter(sound)
                .take(MAX_HOSTS)
                .map(str::to_owned)
                .collect(),
        )
    }

    pub fn of(jar: Jar<'_>) -> Hosts {
        Hosts::parse(jar.get(HOSTS))
    }

    pub fn text(&self) -> String {
        self.0.join(".")
    }

    pub fn with(mut self, host: &str) -> Hosts {
        let new = fingerprint(host);
        self.0.retain(|it| *it != new);
        self.0.push(new);
        self.0.drain(..self.0.len().saturating_sub(MAX_HOSTS));
        self
    }

    /// Leads to each of them, and then to `to`, which is kept on the server so that no link can choose it.
    pub async fn leave(
        &self,
        monitor: &Monitor,
        (head, place): (&Parts, &Place),
        user: UserId,
        to: &str,
    ) -> Answer {
        let straight = redirect(StatusCode::SEE_OTHER, to);
        if self.0.is_empty() || !web::is_browser(head) {
            return straight;
        }
        let (host, life) = (place.host.clone(), monitor.site().config.session);
        let pass = Pass { user, session: 0, host, browser: String::new(), next: to.to_owned() };
        // Her session has ended or begun already, so a failure here must not stop her.
        let Ok(code) = monitor.sessions().issue(pass, life).await else { return straight };
        let (mut answer, jar) =
            (redirect(StatusCode::SEE_OTHER, LEAVE_NEXT), Jar::of(&head.headers, place));
        jar.keep(&mut answer, HOSTS, &self.text());
        jar.keep(&mut answer, ONWARD, code.expose());
        answer
    }
}

/// Whether the browser has not come back from one of the hosts, as when a service worker there has
/// answered in place of ppce.
pub(crate) fn is_unfinished(jar: Jar<'_>) -> bool {
    jar.get(ONWARD).is_some()
}

/// Sends the browser to the next host, or else on to where it was going.
pub(crate) async fn next(
    State(monitor): State<Arc<Monitor>>,
    Extension(place): Extension<Place>,
    head: Parts,
) -> Answer {
    let (jar, site) = (Jar::of(&head.headers, &place), monitor.site());
    let Some(code) = jar.get(ONWARD) else { return redirect(StatusCode::SEE_OTHER, "/") };
    let mut hosts = Hosts::of(jar);
    while let Some(wanted) = hosts.0.pop() {
        let mut all = site.config.apps.values().map(|app| &app.route.host);
        if let Some(host) = all.find(|host| fingerprint(host) == wanted) {
            let mut answer = redirect(StatusCode::SEE_OTHER, &place.url(host, LEAVE));
            jar.keep(&mut answer, HOSTS, &hosts.text());
            return answer;
        }
    }
    let mut answer = match monitor.sessions().redeem(code, &place.host).await {
        Ok(pass) => redirect(StatusCode::SEE_OTHER, pass.as_ref().map_or(DONE, |it| &it.next)),
        Err(error) => Problem::from(error).answer(&head),
    };
    [HOSTS, ONWARD].into_iter().for_each(|name| jar.keep(&mut answer, name, ""));
    answer
}

fn fingerprint(host: &str) -> String {
    Secret::fingerprint(host.as_bytes())[..DIGITS].to_owned()
}
