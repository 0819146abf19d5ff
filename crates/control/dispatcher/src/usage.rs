//! Measures the memory, CPU time and disk space that instances use, and reports those that run out of memory.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use policy::InstanceKey;
use scheduler::Instance;
use telemetry::InstanceId;
use tokio::time::{Instant, timeout};

use crate::app_version::AppVersion;
use crate::dispatcher::Dispatcher;
use crate::meter::Resources;
use crate::node::Call;

/// A figure that is younger than this is not measured again.
const FRESH: Duration = Duration::from_millis(500);
const CONCURRENT_MEASUREMENTS: usize = 4;
const CONCURRENT_OOM_CHECKS: usize = 64;

impl Dispatcher {
    /// Brings the figures of the instances on all nodes up to date, for at most `budget`.
    pub async fn measure_instances(&self, budget: Duration) {
        let call = Call::Measure(budget);
        tokio::join!(self.measure_local_instances(budget), self.notify_all(&call));
    }

    /// The oldest figures come first, so that repeated calls reach every instance.
    pub async fn measure_local_instances(&self, budget: Duration) {
        let mut instances = self.scheduler.instances();
        instances.retain(|instance| {
            instance.context().meter.measured().is_none_or(|time| time.elapsed() >= FRESH)
        });
        instances.sort_by_cached_key(|instance| instance.context().meter.measured());
        let measuring =
            stream::iter(instances).for_each_concurrent(CONCURRENT_MEASUREMENTS, measure);
        let _ = timeout(budget, measuring).await;
    }

    /// Has each sandbox check whether the kernel has killed one of its processes.
    pub(crate) async fn find_oom_kills(self: Arc<Self>) {
        let check = async |instance: Arc<Instance<AppVersion>>| {
            if let Some(running) = instance.machine() {
                running.machine.measure_usage().await;
            }
        };
        stream::iter(self.scheduler.instances())
            .for_each_concurrent(CONCURRENT_OOM_CHECKS, check)
            .await;
    }

    /// Whether an instance on any node has just had a process killed for lack of memory.
    pub(crate) async fn is_out_of_memory(&self, app: &str, instance: InstanceId) -> bool {
        if let Some(answer) = self.is_local_out_of_memory(app, instance).await {
            return answer;
        }
        self.gather(&Call::OutOfMemory { app: app.to_owned(), instance }).await.contains(&true)
    }

    /// Returns None if the instance has not run on this node.
    pub(crate) async fn is_local_out_of_memory(&self, app: &str, id: InstanceId) -> Option<bool> {
        let Some(instance) = self.running_instance(app, id) else {
            return Some(
                self.services
                    .outputs
                    .matching(|monitor| monitor.id() == id)
                    .pop()?
                    .was_out_of_memory,
            );
        };
        let machine = &instance.machine()?.machine;
        machine.measure_usage().await;
        Some(
            machine.oom_kills() > 0
                && (machine.is_out_of_memory() || machine.exit_code().is_some()),
        )
    }
}

async fn measure(instance: Arc<Instance<AppVersion>>) {
    let Some(machine) = instance.machine().map(|running| &running.machine) else { return };
    let Some(pid) = machine.pid() else { return };
    let processes = tasks::blocking(move || (sandbox::memory(pid), sandbox::cpu_time(pid)));
    let ((memory, cpu_time), usage) = tokio::join!(processes, machine.measure_usage());
    let context = instance.context();
    let disk = usage.scratch + context.file_limit.home_size();
    let is_single_use = matches!(instance.owner(), Some(InstanceKey::Fresh(_)));
    context.meter.record(
        instance.app(),
        Resources { memory, cpu_time, disk, is_single_use },
        Instant::now(),
    );
}
