//! Which reads of rows an instance has lately been audit-logged for.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use policy::{Label, Tag};
use telemetry::InstanceId;
use tokio::time::Instant;

/// An app reads the same rows many times for each page. So for up to this long, one audit entry stands
/// for all of an instance's reads of one kind, in one table, of one person.
const WINDOW: Duration = Duration::from_secs(60);

/// The instance that reads, the table as `DATABASE.TABLE`, and the action in the log.
pub(super) type Kind = (InstanceId, String, &'static str);

#[derive(Default)]
pub(super) struct LoggedRows {
    since: Option<Instant>,
    tags: HashMap<Kind, HashSet<Tag>>,
}

impl LoggedRows {
    /// The part of `label` that needs an entry. It is empty, or has all the levels and compartments.
    pub fn missing(&mut self, kind: &Kind, label: &Label) -> Label {
        if self.since.is_none_or(|since| since.elapsed() >= WINDOW) {
            *self = LoggedRows { since: Some(Instant::now()), tags: HashMap::new() };
        }
        let is_new = |tag: &&Tag| !self.tags.get(kind).is_some_and(|logged| logged.contains(tag));
        if !label.tags().any(|tag| is_new(&tag)) {
            return Label::default();
        }
        label.tags().filter(|tag| tag.person().is_none() || is_new(tag)).cloned().collect()
    }

    /// Call this only once the entries are durable, so that no other read can overtake them.
    pub fn confirm(&mut self, kind: Kind, label: &Label) {
        self.tags.entry(kind).or_default().extend(label.tags().cloned());
    }
}
