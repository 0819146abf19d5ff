//! A fair queue for requests that each need a new instance.
//!
//! Only a few instances of an app start at a time. The other requests wait here, where they hold no
//! memory of an instance, and their senders take turns.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// A start that takes longer is likely to be waiting for something other than a core, so it gives its slot
/// to the next request.
pub(crate) const MAX_SLOT_TIME: Duration = Duration::from_secs(1);
const MAX_WAITING_PER_SENDER: usize = 1024;

pub(crate) const STARTS_PER_CORE: usize = 4;

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

#[derive(Clone)]
pub(crate) struct StartQueue(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    slots: usize,
    slots_in_use: usize,
    /// The senders who are waiting, in the order of their turns.
    order: VecDeque<u64>,
    waiting: HashMap<u64, VecDeque<oneshot::Sender<StartSlot>>>,
}

/// The right to start one instance. Dropping it passes the slot to the next request.
pub(crate) struct StartSlot(Option<StartQueue>);

pub(crate) enum Joined {
    Now(StartSlot),
    Later(oneshot::Receiver<StartSlot>),
    /// The sender has too many requests waiting.
    TooMany,
}

impl StartQueue {
    pub fn per_core(slots: usize) -> StartQueue {
        StartQueue(Arc::new(Mutex::new(State { slots: slots * *CORES, ..State::default() })))
    }

    pub fn is_in_use(&self) -> bool {
        self.0.lock().slots_in_use > 0
    }

    pub fn join(&self, sender: u64) -> Joined {
        let State { slots, slots_in_use, order, waiting } = &mut *self.0.lock();
        if *slots_in_use < *slots {
            *slots_in_use += 1;
            return Joined::Now(StartSlot(Some(self.clone())));
        }
        let requests = waiting.entry(sender).or_insert_with(|| {
            order.push_back(sender);
            VecDeque::new()
        });
        if requests.len() >= MAX_WAITING_PER_SENDER {
            return Joined::TooMany;
        }
        let (give, slot) = oneshot::channel();
        requests.push_back(give);
        Joined::Later(slot)
    }
}

impl State {
    /// Takes the request whose turn is next. If there is none, the slot becomes free.
    fn next(&mut self) -> Option<oneshot::Sender<StartSlot>> {
        let Some(sender) = self.order.pop_front() else {
            self.slots_in_use -= 1;
            return None;
        };
        let mut requests = self.waiting.remove(&sender)?;
        let next = requests.pop_front();
        if !requests.is_empty() {
            self.order.push_back(sender);
            self.waiting.insert(sender, requests);
        }
        next
    }
}

impl Drop for StartSlot {
    fn drop(&mut self) {
        while let Some(queue) = self.0.take() {
            let next = queue.0.lock().next();
            // If that request has been cancelled, the slot comes back and goes to the one after it.
            if let Some(Err(mut returned)) = next.map(|next| next.send(StartSlot(Some(queue)))) {
                self.0 = returned.0.take();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn senders_take_turns_and_a_cancelled_request_is_skipped() {
        let queue = StartQueue::per_core(1);
        let mut busy = Vec::from_iter((0..*CORES).map(|_| queue.join(0)));
        let wait = |sender| match queue.join(sender) {
            Joined::Later(slot) => (sender, slot),
            _ => panic!("it did not have to wait"),
        };
        let mut waiting = Vec::from([1, 1, 1, 2, 3].map(wait));
        waiting.remove(3);
        busy.pop();
        let mut served = Vec::new();
        while let Some((index, slot)) = waiting
            .iter_mut()
            .enumerate()
            .find_map(|(index, (_, slot))| Some((index, slot.try_recv().ok()?)))
        {
            served.push(waiting.remove(index).0);
            drop(slot);
        }
        assert_eq!(served, [1, 3, 1, 1]);
        assert!(matches!(queue.join(4), Joined::Now(_)));
    }
}
