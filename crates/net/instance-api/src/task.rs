//! Tasks that last no longer than their instance.

use dispatcher::InstanceHandle;

/// Runs `work` in a task that is cancelled when the instance ends.
pub(crate) fn spawn<F: Future + Send + 'static>(
    instance: InstanceHandle,
    work: impl FnOnce(InstanceHandle) -> F,
) {
    let work = work(instance.clone());
    tokio::spawn(async move {
        tokio::select! {
        biased;
        () = instance.monitor().until_gone() => {}
        _ = work => {}
        }
    });
}
