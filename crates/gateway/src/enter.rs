//! How a browser that is signed in at the portal gets a cookie for an app's host.
//!
//! 1. The app's host marks the browser with a cookie, and sends it to the portal.
//! 2. The portal sends it back with a single-use pass for that host and that mark.
//! 3. The app's host turns the pass into its own session cookie.

use http::StatusCode;
use http::request::Parts;
use identity::Secret;
use monitor::Site;
use web::cookies::{self, BROWSER, Last, SESSION};
use web::{Answer, ENTER, MAX_NEXT, Place, Problem, redirect};

use crate::Gateway;

impl Gateway {
    /// Answers a path under `/.ppce/`, which no app ever sees.
    pub(crate) async fn own_path(
        &self,
        head: &Parts,
        path: &str,
        place: &Place,
        site: &Site,
    ) -> Answer {
        let query = head.uri.query().unwrap_or_default().as_bytes();
        let field =
            |name| form_urlencoded::parse(query).find(|(key, _)| key == name).map(|it| it.1);
        let result = match path {
            ENTER => self.enter(head, place, &field("code").unwrap_or_default()).await,
            "/.ppce/login" => {
                Ok(to_portal(head, place, site, &field("next").unwrap_or("/".into())))
            }
            "/.ppce/logout" => {
                Ok(redirect(StatusCode::SEE_OTHER, &place.url(&site.config.domain, "/logout")))
            }
            _ => Err(Problem::new(StatusCode::NOT_FOUND, "There is nothing at this address.")),
        };
        result.unwrap_or_else(|problem| problem.answer(head))
    }

    async fn enter(&self, head: &Parts, place: &Place, code: &str) -> Result<Answer, Problem> {
        let wrong = |text| Problem::new(StatusCode::BAD_REQUEST, text);
        let sessions = self.monitor.sessions();
        let pass = sessions.redeem(code, &place.host);
        let pass = pass.ok_or_else(|| {
            wrong("This sign-in has been used or has expired. Open the app again.")
        })?;
        let marks: Vec<String> =
            cookies::values(&head.headers, BROWSER).map(Secret::fingerprint).collect();
        if marks.is_empty() {
            return Err(wrong("Signing in needs cookies. Allow them, and open the app again."));
        }
        // Wherever this answer sets no session, the next request starts the three steps again.
        let mut answer = redirect(StatusCode::SEE_OTHER, &place.url(&place.host, &pass.next));
        if !marks.contains(&pass.browser) {
            return Ok(answer);
        }
        match cookies::last(&head.headers, pass.user) {
            Last::Same => {}
            Last::Unknown => cookies::clear_origin(&mut answer, &head.headers),
            Last::Other => {
                let next: String = form_urlencoded::byte_serialize(pass.next.as_bytes()).collect();
                let mut again =
                    redirect(StatusCode::SEE_OTHER, &format!("/.ppce/login?next={next}"));
                cookies::clear_site(&mut again, &head.headers);
                return Ok(again);
            }
        }
        cookies::sign_in(&mut answer, &sessions.enter(&pass).await?);
        Ok(answer)
    }
}

pub(crate) fn to_portal(head: &Parts, place: &Place, site: &Site, next: &str) -> Answer {
    // Tabs that sign in at the same time share one mark.
    let known = cookies::values(&head.headers, BROWSER).last().filter(|mark| mark.len() == 64);
    let mark = match known.and_then(|mark| str::from_utf8(mark).ok()) {
        Some(mark) => mark.to_owned(),
        None => match Secret::new() {
            Ok(secret) => secret.expose().to_owned(),
            Err(error) => return Problem::from(error).answer(head),
        },
    };
    let query = form_urlencoded::Serializer::new(String::new())
        .append_pair("app", &place.host)
        .append_pair("next", if next.len() <= MAX_NEXT { next } else { "/" })
        .append_pair("browser", &Secret::fingerprint(mark.as_bytes()))
        .finish();
    let mut answer = redirect(
        StatusCode::SEE_OTHER,
        &place.url(&site.config.domain, &format!("/login?{query}")),
    );
    cookies::set(&mut answer, BROWSER, &mark, None);
    answer
}

/// For a browser whose session has ended, at an app that is open to anyone.
pub(crate) fn go_on_as_visitor(head: &Parts, place: &Place, next: &str) -> Answer {
    let mut answer = redirect(StatusCode::SEE_OTHER, &place.url(&place.host, next));
    cookies::clear_origin(&mut answer, &head.headers);
    cookies::expire(&mut answer, SESSION);
    answer
}
