//! Periodic work that no request waits for.

use std::sync::Arc;
use std::time::Duration;

use config::format_size;
use errors::Error;
use privsep::cgroup::OomCounter;

use crate::dispatcher::Dispatcher;

const INTERVAL: Duration = Duration::from_millis(500);

impl Dispatcher {
    pub(crate) async fn run_maintenance(self: Arc<Self>) {
        let mut was_full = false;
        let mut oom_kills = OomCounter::of_host();
        loop {
            let disk = self.store.run(|store| {
                // A file system that cannot allocate ahead does without the reserve file.
                let _ = store.keep_reserve();
                store.disk()
            });
            if let Ok(disk) = disk.await {
                let is_full = disk.free_for_users() == 0;
                if is_full && !was_full {
                    let floor = format_size(disk.reserved());
                    let message = format!(
                        "the state's disk has less than {floor} free, so users' writes are refused"
                    );
                    let help = "`ppce home list` and `ppce user list` show who uses it";
                    tracing::warn!("{}", Error::unavailable(message).with_help(help));
                } else if was_full && !is_full {
                    tracing::info!("the state's disk has room again");
                }
                was_full = is_full;
            }
            let counted = OomCounter::of_host();
            if std::mem::replace(&mut oom_kills, counted) != counted {
                tokio::spawn(self.clone().find_oom_kills());
            }
            self.locks.release_unwritable();
            self.store_token_uses().await;
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// A use that cannot be stored is noted again a minute later.
    pub(crate) async fn store_token_uses(&self) {
        let uses = self.monitor.take_token_uses();
        if !uses.is_empty() {
            let _ = self.store.run(move |store| store.note_token_uses(&uses)).await;
        }
    }
}
