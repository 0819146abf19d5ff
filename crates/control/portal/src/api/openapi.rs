//! The OpenAPI document, which is generated from the handlers and their types.

use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{Modify, OpenApi};

use super::{
    activity, apps, backends, credentials, instances, log, me, nodes, policy, releases, rights,
    trail, users,
};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "ppce",
        version = "1",
        description = "The routes under /api/v1/me act on the caller's own data. /api/v1/audit needs the role auditor, and all other routes need the role admin. \
            Each route responds with 401 without a valid credential, and with 403 without the role.",
        license(name = "Apache-2.0", identifier = "Apache-2.0"),
    ),
    paths(
        me::show, me::apps, me::instances, me::stop, me::endings,
        credentials::sessions, credentials::end_session, credentials::change_password,
        credentials::tokens, credentials::post_token, credentials::revoke_token,
        trail::list, trail::export, rights::access, rights::data,
        rights::consents, rights::give, rights::withdraw, rights::emergencies, rights::emergency,
        apps::list, apps::add, apps::show, apps::remove, apps::restart, apps::reload,
        backends::list, backends::register, backends::drain,
        instances::list, instances::start, instances::show, instances::stop, activity::list,
        nodes::list, nodes::drain, nodes::resume,
        users::list, users::add, users::show, users::change, users::remove,
        users::relations, users::relate, users::unrelate,
        policy::show, policy::explain, releases::list,
        log::search, log::export, log::head, log::verify,
    ),
    modifiers(&BearerScheme),
    security(("token" = [])),
)]
pub(super) struct ApiDoc;

struct BearerScheme;

impl Modify for BearerScheme {
    fn modify(&self, document: &mut utoipa::openapi::OpenApi) {
        let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        document.components.get_or_insert_default().add_security_scheme("token", scheme);
    }
}
