use std::sync::Arc;

use http::StatusCode;
use http::request::Parts;
use identity::Identity;
use monitor::{Denied, Monitor};
use web::{Answer, Place, Problem};

/// Who sent a request. None if it shows no credential that is valid.
pub(crate) async fn caller(
    monitor: &Monitor,
    head: &Parts,
    place: &Place,
) -> Result<Option<Arc<Identity>>, Problem> {
    let Some(shown) = web::credential(monitor, head, place).await? else { return Ok(None) };
    match monitor.identify(&shown.credential).await {
        Ok(identity) => Ok(Some(identity)),
        Err(Denied::BadCredential) => Ok(None),
        Err(denied) => Err(denied.into()),
    }
}

/// Sends a browser that came by the server's address on to the portal's name, where its cookie is.
pub(crate) fn to_domain(monitor: &Monitor, head: &Parts, place: &Place) -> Option<Answer> {
    let here = head.uri.path_and_query().map_or("/", |it| it.as_str());
    (place.is_address() && web::is_navigation(head)).then(|| {
        web::redirect(StatusCode::SEE_OTHER, &place.url(&monitor.site().config.domain, here))
    })
}
