//! The requests by which ppce finds out that an instance is ready: `ready`, `warm` and `after_copy`.

use std::time::Duration;

use errors::{Error, Kind};
use tokio::time::{sleep, timeout};

use crate::Machine;
use crate::warm::{self, AppResponse};

/// The pause between requests to an app that is not ready yet doubles from the first to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A `ready` request that takes longer is sent again, as the app may never have seen it.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

impl Machine {
    /// Like [`Machine::ready`], but fails once `limit` has passed.
    pub(crate) async fn ready_within(&self, limit: Duration, spare: bool) -> Result<(), Error> {
        let late = |_| {
            let message = format!("it was not ready within its `start_timeout` of {limit:?}");
            Err(Error::new(Kind::Timeout, message))
        };
        timeout(limit, self.ready(spare)).await.unwrap_or_else(late)
    }

    /// Returns when the instance can take requests and, if it is a spare, has been warmed. A copy needs
    /// neither check, as its template has passed both. The caller must apply a timeout.
    pub async fn ready(&self, spare: bool) -> Result<(), Error> {
        self.until_responding(spare).await?;
        self.check_home().await
    }

    async fn until_responding(&self, spare: bool) -> Result<(), Error> {
        let workload = &self.spec.workload;
        // Warming a rewound unikernel would cost more than its one request gains.
        let is_warmed = spare && !self.is_successor && !workload.warm.is_empty();
        self.until_listening(spare && !is_warmed && workload.ready.is_none()).await;
        if let Some(cloning) = workload.cloning().filter(|_| self.is_copy()) {
            return self.run_hooks(&cloning.after_copy).await;
        }
        if let Some(path) = &workload.ready {
            self.until_succeeds(path).await;
        }
        if is_warmed { self.warm().await.map(drop) } else { Ok(()) }
    }

    pub async fn is_healthy(&self) -> bool {
        warm::is_healthy(self.connect(), &self.spec.authority, self.health().path.as_deref()).await
    }

    /// Sends the `warm` requests, and returns the text of each response.
    ///
    /// A server that listens early may respond for a while that it is not ready, so such a request is
    /// repeated. The caller must apply a timeout.
    pub(crate) async fn warm(&self) -> Result<Vec<String>, Error> {
        let mut texts = Vec::new();
        for path in &self.spec.workload.warm {
            loop {
                let AppResponse { status, text } = self.request("warm", path).await?;
                let is_ready = !matches!(status.as_u16(), 502..=504);
                *self.not_ready.lock() = (!is_ready).then(|| {
                    format!("its `warm` request for {path} gets {status}; name a path in `warm` that works without a user, or none")
                });
                if is_ready {
                    texts.push(text);
                    break;
                }
                sleep(LONGEST_PAUSE).await;
            }
        }
        Ok(texts)
    }

    async fn until_succeeds(&self, path: &str) {
        let mut pause = FIRST_PAUSE;
        let mut outcome = "no response".to_owned();
        loop {
            *self.not_ready.lock() = Some(format!(
                "its `ready` request for {path} gets {outcome}; it must succeed without a user"
            ));
            outcome = match timeout(PROBE_TIMEOUT, self.request("ready", path)).await {
                Ok(Ok(response)) if response.is_success() => break,
                Ok(Ok(response)) => response.status.to_string(),
                Ok(Err(_)) | Err(_) => "no response".to_owned(),
            };
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        *self.not_ready.lock() = None;
    }

    /// Sends the `after_copy` requests. A copy must not serve if one of them fails.
    async fn run_hooks(&self, paths: &[String]) -> Result<(), Error> {
        for path in paths {
            let status = self.request("after_copy", path).await?.status;
            if !status.is_success() {
                let message = format!("its `after_copy` request for {path} failed: {status}");
                return Err(Error::new(Kind::Upstream, message));
            }
        }
        Ok(())
    }

    /// Requests `path`, which the configuration key `key` names.
    async fn request(&self, key: &str, path: &str) -> Result<AppResponse, Error> {
        let agent = if key == "ready" { "ppce-health" } else { "ppce-warm" };
        // The future is boxed, so that each instance's task does not reserve space for an HTTP client.
        let response =
            Box::pin(warm::request(self.connect(), agent, &self.spec.authority, path)).await;
        response.map_err(|why| {
            Error::new(Kind::Upstream, format!("its `{key}` request for {path} failed: {why}"))
        })
    }
}
