//! Words for what an instance has been refused, for its user and for the operator.

use audit::Entry;
use monitor::InstanceMonitor;
use policy::Refusal;
use serde::{Deserialize, Serialize};

/// One of an instance's recent refusals. It carries the instance's label.
#[derive(Debug, Serialize, Deserialize)]
pub struct RefusalInfo {
    /// In RFC 3339.
    pub time: String,
    pub action: String,
    pub target: Option<String>,
    pub reason: String,
}

impl RefusalInfo {
    pub(crate) fn of(monitor: &InstanceMonitor) -> Vec<RefusalInfo> {
        let info = |(_, entry): (Refusal, Entry)| RefusalInfo {
            time: entry.time,
            action: entry.action,
            target: entry.target,
            reason: entry.reason.unwrap_or_default(),
        };
        monitor.refusals().into_iter().map(info).collect()
    }
}

/// The instance's latest refusal that is due to a label, after a description of what was refused. Neither
/// has any text that the app has chosen.
pub(crate) fn by_label(monitor: &InstanceMonitor) -> Option<(String, Refusal)> {
    let is_by_label = |refusal: &Refusal| {
        matches!(
            refusal,
            Refusal::WouldLeak(_) | Refusal::NotCleared(_) | Refusal::NotClearedForPerson(_)
        )
    };
    let (refusal, entry) =
        monitor.refusals().into_iter().find(|(refusal, _)| is_by_label(refusal))?;
    let what = match (&*entry.action, entry.target) {
        ("connect", Some(service)) => format!("a connection to service {service:?}"),
        ("call" | "request", Some(app)) => format!("a call to app {app:?}"),
        ("get" | "look" | "list", _) => "a read".to_owned(),
        _ => "a write".to_owned(),
    };
    Some((what, refusal))
}

/// The server's log names no person, so a personal tag shows only its category there.
pub(crate) fn describe_for_log(refusal: &Refusal) -> String {
    match refusal {
        Refusal::WouldLeak(tag) if let Some((category, _)) = tag.split_once(':') => {
            Refusal::WouldLeak(format!("{category}:PERSON")).to_string()
        }
        Refusal::Undeclared { list, .. } => format!("it is not in the app's `{list}`"),
        other => other.to_string(),
    }
}
