//! How many clients a node takes, and whether it has room for one more.

use rustix::process::{Resource, getrlimit};
use tokio::sync::OwnedSemaphorePermit;

use crate::Monitor;
use crate::site::Host;

/// Each may hold a second descriptor to an instance, and instances need theirs.
pub fn max_connections() -> u32 {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 3).clamp(16, 1 << 20) as u32
}

/// Such clients may stay silent for hours, so they leave half of the places to HTTP.
pub(crate) fn max_over_tcp() -> usize {
    max_connections() as usize / 2
}

impl Monitor {
    /// None if the apps with `tcp` have all the connections that they may.
    pub fn place_over_tcp(&self) -> Option<OwnedSemaphorePermit> {
        self.over_tcp.clone().try_acquire_owned().ok()
    }

    /// For when a connection could not even be accepted.
    pub fn note_shortage(&self) {
        self.scheduler.shortage.note();
    }

    /// Whether the name has apps, and none of them could serve somebody new.
    pub fn is_full(&self, host: &Host) -> bool {
        let has_place = |is_tcp: bool| !is_tcp || self.over_tcp.available_permits() > 0;
        let mut pools = host.pools().map(|(app, pool)| (app.route.tcp.is_some(), pool));
        host.has_apps() && !pools.any(|(is_tcp, pool)| has_place(is_tcp) && pool.has_room(is_tcp))
    }
}
