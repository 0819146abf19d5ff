//! Limits how many short requests one user has under way at a server with `rewind`.
//!
//! Each further request would need a new copy, which costs ten times as much as a rewind. A burst would
//! so slow down the rewinds, and cause yet more copies.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use policy::UserId;
use tokio::sync::oneshot;

use crate::start_queue::{Joined, StartQueue, StartSlot};

const TURNS_PER_CORE: usize = 2;
/// A request that takes longer is not worth waiting for.
const MAX_TURN: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct Turns(Mutex<HashMap<UserId, StartQueue>>);

/// Dropping this ends the turn.
pub(crate) type Turn = oneshot::Sender<()>;

impl Turns {
    pub fn join(&self, user: UserId) -> Joined {
        let mut queues = self.0.lock();
        if queues.len() == queues.capacity() {
            queues.retain(|_, queue| queue.is_in_use());
        }
        queues.entry(user).or_insert_with(|| StartQueue::per_core(TURNS_PER_CORE)).join(0)
    }
}

/// Call this when the request has reached its instance.
pub(crate) fn begin(slot: StartSlot) -> Turn {
    let (turn, ended) = oneshot::channel();
    tokio::spawn(async move {
        let _ = tokio::time::timeout(MAX_TURN, ended).await;
        drop(slot);
    });
    turn
}
