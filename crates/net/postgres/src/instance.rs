//! What the sessions of one instance share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::budget::Budget;
use crate::server::Canceller;

/// The process id and the key that a client has been told. They are not those of any server connection.
pub(crate) type CancelKey = (i32, i32);
/// Has the means to cancel a statement while the session has a server connection.
pub(crate) type CancelSlot = Mutex<Option<Arc<Canceller>>>;

/// An instance can cancel only its own statements, and its sessions share a limit on memory.
#[derive(Default)]
pub struct InstanceSessions {
    pub(crate) budget: Budget,
    slots: Mutex<Vec<(CancelKey, Weak<CancelSlot>)>>,
}

impl InstanceSessions {
    pub(crate) fn register(&self, key: CancelKey) -> Arc<CancelSlot> {
        let slot = Arc::default();
        let mut slots = self.slots.lock();
        slots.retain(|(_, slot)| slot.strong_count() > 0);
        slots.push((key, Arc::downgrade(&slot)));
        slot
    }

    pub(crate) async fn cancel(&self, key: CancelKey) {
        let slot = self
            .slots
            .lock()
            .iter()
            .filter(|(own, _)| *own == key)
            .find_map(|(_, slot)| slot.upgrade());
        // The mark is set under the slot's lock, which the session takes before it gives the connection back.
        let canceller = slot.and_then(|slot| {
            let held = slot.lock();
            held.clone().inspect(|canceller| canceller.was_used.store(true, Relaxed))
        });
        if let Some(canceller) = canceller {
            canceller.cancel().await;
        }
    }
}
