//! Keeps the standard output and error of instances that have ended, with the label that it carries.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use monitor::InstanceMonitor;
use parking_lot::Mutex;
use policy::{Label, UserId};
use runtime::{Machine, Output};
use telemetry::InstanceId;
use tokio::time::Instant;

/// The number of instances whose output is kept. An instance that wrote nothing does not count.
const MAX_RECENT: usize = 1024;
/// The number of further instances of each app whose output is kept because they had a failure.
const MAX_FAILED: usize = 64;

/// The output of one instance, which may still be running.
#[derive(Clone)]
pub(crate) struct InstanceOutput {
    /// Has the instance's id, app and label. The label covers all output that was read before it was.
    pub monitor: Arc<InstanceMonitor>,
    pub user: Option<UserId>,
    pub output: Arc<Output>,
    pub has_ended: bool,
    pub was_out_of_memory: bool,
}

#[derive(Default)]
pub(crate) struct Outputs(Mutex<Kept>);

/// In each list, the oldest is first.
#[derive(Default)]
struct Kept {
    recent: VecDeque<InstanceOutput>,
    failed: HashMap<Arc<str>, VecDeque<InstanceOutput>>,
}

impl InstanceOutput {
    pub fn new(
        monitor: &Arc<InstanceMonitor>,
        user: Option<UserId>,
        machine: &Machine,
    ) -> InstanceOutput {
        InstanceOutput {
            monitor: monitor.clone(),
            user,
            output: machine.output().clone(),
            has_ended: machine.exit_code().is_some(),
            was_out_of_memory: machine.is_out_of_memory(),
        }
    }
}

impl Outputs {
    pub fn keep(&self, output: InstanceOutput) {
        if output.output.is_empty() {
            return;
        }
        let Kept { recent, failed } = &mut *self.0.lock();
        recent.push_back(output);
        let oldest = (recent.len() > MAX_RECENT).then(|| recent.pop_front()).flatten();
        if let Some(oldest) = oldest.filter(|oldest| oldest.output.has_failure()) {
            let list = failed.entry(oldest.monitor.app().clone()).or_default();
            list.drain(..list.len().saturating_sub(MAX_FAILED - 1));
            list.push_back(oldest);
        }
    }

    pub fn matching(&self, is_wanted: impl Fn(&InstanceMonitor) -> bool) -> Vec<InstanceOutput> {
        let kept = self.0.lock();
        let all = kept.failed.values().flatten().chain(&kept.recent);
        all.filter(|output| is_wanted(&output.monitor)).cloned().collect()
    }

    /// Drops all output that may hold data about a person.
    pub fn forget(&self, person: UserId) {
        let Kept { recent, failed } = &mut *self.0.lock();
        for list in failed.values_mut().chain([recent]) {
            list.retain(|output| !output.monitor.label().people().contains(&person));
        }
    }
}

/// The reads of output that have lately been audit-logged, by instance and reader.
#[derive(Default)]
pub(crate) struct LoggedReads(pub Mutex<HashMap<(InstanceId, String), (Label, Instant)>>);
