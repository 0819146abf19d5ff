//! Keeps the connections to each service within its `max_connections`.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use monitor::InstanceError;
use parking_lot::Mutex;
use scheduler::{Instance, State};
use tokio::time::{Instant, sleep};

use crate::app_version::AppVersion;

/// How long a connection may wait at `max_connections`.
const MAX_WAIT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A connection must have been silent for this long before it gives way to another.
const MIN_IDLE_TIME: Duration = Duration::from_secs(1);

/// For each service that has `max_connections`, its connections from this node.
#[derive(Default)]
pub(crate) struct ServiceSlots(Mutex<HashMap<String, Vec<Weak<Slot>>>>);

pub(crate) struct Slot {
    instance: Weak<Instance<AppVersion>>,
    pub socket: OnceLock<OwnedFd>,
}

impl ServiceSlots {
    pub async fn take(
        &self,
        service: &str,
        limit: u32,
        instance: &Weak<Instance<AppVersion>>,
    ) -> Result<Arc<Slot>, InstanceError> {
        let deadline = Instant::now() + MAX_WAIT;
        let slot = Arc::new(Slot { instance: instance.clone(), socket: OnceLock::new() });
        while !self.try_add(service, limit as usize, &slot) {
            if Instant::now() >= deadline {
                return Err(InstanceError::Unavailable(format!(
                    "service {service:?} is at its `max_connections` of {limit}"
                )));
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(slot)
    }

    /// At the limit, this closes the connection that has been idle longest, if there is one.
    fn try_add(&self, service: &str, limit: usize, new: &Arc<Slot>) -> bool {
        let mut all = self.0.lock();
        let slots = all.entry(service.to_owned()).or_default();
        slots.retain(|slot| slot.strong_count() > 0);
        if slots.len() >= limit {
            let idle = slots
                .iter()
                .enumerate()
                .filter_map(|(index, slot)| Some((slot.upgrade()?.idle_time()?, index)));
            let evicted = idle.max().and_then(|(_, index)| slots.swap_remove(index).upgrade());
            if let Some(socket) = evicted.as_ref().and_then(|slot| slot.socket.get()) {
                let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
            }
        }
        let has_room = slots.len() < limit;
        slots.extend(has_room.then(|| Arc::downgrade(new)));
        has_room
    }
}

impl Slot {
    /// Returns None if the instance is serving a request, or may be waiting for the service.
    fn idle_time(&self) -> Option<Duration> {
        let is_busy = self
            .instance
            .upgrade()
            .is_some_and(|instance| !matches!(instance.state(), State::Idle | State::Spare));
        let socket = self.socket.get().filter(|_| !is_busy)?;
        privsep::syscall::tcp_idle_time(socket.as_fd()).filter(|time| *time >= MIN_IDLE_TIME)
    }
}
