//! Keeps a slow start going while its user's browser shows a progress page and repeats the request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use policy::{Admission, InstanceKey, UserId};
use scheduler::Lease;
use tokio::time::Instant;

use crate::app_version::AppVersion;
use crate::denied::Denied;

/// How long a page waits for a start before it shows progress.
pub(crate) const PROGRESS_DELAY: Duration = Duration::from_millis(1500);
/// How long the browser has to come back.
const RETURN_TIMEOUT: Duration = Duration::from_secs(10);

/// Holds at most one start for each user of an app, and so no more than there were requests.
#[derive(Default)]
pub(crate) struct PendingStarts(Arc<Mutex<ByAppAndUser>>);

type ByAppAndUser = HashMap<(String, Option<UserId>), PendingStart>;

struct PendingStart {
    admission: Admission,
    lease: Lease<AppVersion>,
    parked: Instant,
}

/// What a request finds whose user has been shown progress. This time the request waits for the start.
pub(crate) enum Resumed {
    /// The instance is for one request, so the pool would not find it again.
    Instance(Lease<AppVersion>),
    ClaimAgain,
    /// The start has failed meanwhile.
    Failed(Denied),
}

impl PendingStarts {
    pub fn park(
        &self,
        app: &str,
        user: Option<UserId>,
        admission: Admission,
        lease: Lease<AppVersion>,
    ) {
        let starts = self.0.clone();
        let key = (app.to_owned(), user);
        let parked = Instant::now();
        starts.lock().insert(key.clone(), PendingStart { admission, lease, parked });
        tokio::spawn(async move {
            tokio::time::sleep(RETURN_TIMEOUT).await;
            let mut starts = starts.lock();
            if starts.get(&key).is_some_and(|start| start.parked == parked) {
                starts.remove(&key);
            }
        });
    }

    /// Returns None unless a request with the same admission has been shown progress.
    pub fn resume(
        &self,
        app: &str,
        user: Option<UserId>,
        admission: &Admission,
    ) -> Option<Resumed> {
        let start = self.0.lock().remove(&(app.to_owned(), user));
        let lease = start.filter(|start| start.admission == *admission)?.lease;
        let is_single_use = matches!(admission.key(), InstanceKey::Fresh(_));
        Some(match lease.failure() {
            Some(kind) if !lease.is_untried() => {
                Resumed::Failed(Denied::of_failed(&lease.context().monitor, kind))
            }
            None if is_single_use && !lease.context().monitor.has_ended() => {
                Resumed::Instance(lease)
            }
            _ => Resumed::ClaimAgain,
        })
    }
}
