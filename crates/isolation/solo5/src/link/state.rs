//! The state that a link shares with its streams.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use super::stack::Stack;

pub(super) struct LinkState {
    pub(super) fd: Arc<AsyncFd<OwnedFd>>,
    pub(super) stack: Mutex<Stack>,
    /// Tells the driver that it has to wake sooner than it planned.
    pub(super) wake_driver: Notify,
}

impl LinkState {
    /// Runs `work` on the stack, and then sends any frames that have become due.
    pub fn with<T>(&self, work: impl FnOnce(&mut Stack) -> T) -> T {
        let mut stack = self.stack.lock();
        let result = work(&mut stack);
        if stack.flush(self.fd.get_ref()) {
            self.wake_driver.notify_one();
        }
        result
    }
}
