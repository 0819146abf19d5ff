//! Operations that run in the server process, whether the request came directly or through an
//! instance helper.

use dispatcher::InstanceHandle;
use monitor::InstanceError;
use runtime::Stream;

use crate::address::DataPath;
use crate::callee::{Callee, CalleeInfo};
use crate::helper::protocol::ServiceFailure;

pub(crate) fn report(instance: &InstanceHandle, service: &str, failure: ServiceFailure) {
    if instance.knows_service(service) && tasks::may_log("service_failed") {
        tracing::error!(
            app = &**instance.monitor().app(),
            "service {service:?} {}",
            failure.text()
        );
    }
}

/// Lists the names under a path that come after `after`. `limit` does not apply to the list of
/// collections.
pub(crate) async fn names(
    instance: &InstanceHandle,
    target: DataPath,
    after: Option<String>,
    limit: usize,
) -> Result<Vec<String>, InstanceError> {
    let (location, under) = match target {
        DataPath::Collections => {
            return Ok(instance
                .monitor()
                .collections()?
                .into_iter()
                .filter(|name| Some(name) > after.as_ref())
                .collect());
        }
        DataPath::People(collection) => {
            return instance.monitor().people(&collection, after, limit).await;
        }
        DataPath::Directory(location) => (location, None),
        DataPath::Key(location, under) => (location, Some(under)),
    };
    let keys = instance.monitor().keys(&location, under, after.unwrap_or_default(), limit).await?;
    Ok(keys.into_iter().map(|(key, _)| key).collect())
}

/// Has a call admitted, and connects to the callee. `path` may be `None` unless the callee has
/// `about`.
pub(crate) async fn call(
    instance: &InstanceHandle,
    app: &str,
    path: Option<&str>,
) -> Result<(Callee, Stream), InstanceError> {
    let callee = instance.call(app, path.unwrap_or("/")).await?;
    if path.is_none() && callee.app().has_about() {
        return Err(InstanceError::Unavailable(format!("app {app:?} has just been changed")));
    }
    let stream = callee.connect().await?;
    let info = CalleeInfo {
        route: callee.app().route.clone(),
        principal: callee.principal().clone(),
        instance: callee.instance(),
    };
    Ok((Callee { info, counts: callee.counts.clone(), _guard: Box::new(callee) }, stream))
}
