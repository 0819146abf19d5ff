//! The mutable state of an instance, which it shares with all instances that it calls.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use audit::Entry;
use policy::{Admission, Flow, Label, Refusal};
use store::RecordSet;
use telemetry::{InstanceId, RequestId};
use tokio::time::Instant;

use super::audience::Audience;
use super::logged_rows::LoggedRows;
use super::service_permit::ServicePermit;

const MAX_REFUSALS: usize = 10;

pub(super) struct State {
    /// Holds the label.
    pub flow: Flow,
    /// Whether anything but a request has reached the instance.
    pub has_had_data: bool,
    /// Whether the first instance of the chain has ended, or has lost its right to run.
    pub has_ended: bool,
    pub services: Vec<Arc<ServicePermit>>,
    pub home: Option<OpenHome>,
    pub audience: Audience,
    /// When a look-up by each instance in each directory was last audit-logged.
    pub logged_look_ups: HashMap<(InstanceId, RecordSet), Instant>,
    pub logged_rows: LoggedRows,
    /// The number of instances that the first one has called, directly or not, and that still run.
    pub callee_count: usize,
    pub requests: RequestSet,
    /// The latest distinct refusals, newest first, each with its audit entry.
    pub refusals: VecDeque<(Refusal, Entry)>,
}

/// The persistent home directory of an instance.
pub(super) struct OpenHome {
    pub id: i64,
    /// The label that the store is known to have for it.
    pub durable_label: Label,
}

/// The open requests of an instance, in constant space: when one is left, the XOR of the ids is its id.
#[derive(Default)]
pub(super) struct RequestSet {
    count: usize,
    ids: u64,
}

impl State {
    pub fn new(admission: &Admission) -> State {
        State {
            flow: Flow::new(admission),
            has_had_data: false,
            has_ended: false,
            services: Vec::new(),
            home: None,
            audience: Audience::default(),
            logged_look_ups: HashMap::new(),
            logged_rows: LoggedRows::default(),
            callee_count: 0,
            requests: RequestSet::default(),
            refusals: VecDeque::new(),
        }
    }

    /// Takes over the connections that an instance made as a spare, and closes those that its label rules out.
    pub fn adopt(&mut self, permits: &mut Vec<Arc<ServicePermit>>) {
        for permit in permits.drain(..) {
            if self.flow.keep_connection(&permit.service, &permit.settings.policy) {
                self.services.push(permit);
            } else {
                permit.revoke();
            }
        }
    }

    pub fn note_refusal(&mut self, refusal: &Refusal, entries: &[Entry]) {
        let Some(entry) = entries.first() else { return };
        self.refusals.retain(|(old, its)| old != refusal || its.target != entry.target);
        self.refusals.truncate(MAX_REFUSALS - 1);
        self.refusals.push_front((refusal.clone(), entry.clone()));
    }

    /// Closes the connections to services that `must_close` picks, and forgets those that nobody holds.
    pub fn close_services(&mut self, must_close: impl Fn(&ServicePermit) -> bool) {
        let is_over =
            |permit: &mut Arc<ServicePermit>| must_close(permit) || Arc::strong_count(permit) == 1;
        for permit in self.services.extract_if(.., is_over) {
            permit.revoke();
        }
    }
}

impl RequestSet {
    pub fn insert(&mut self, id: Option<RequestId>) {
        self.count += 1;
        self.ids ^= id.map_or(0, |id| id.0);
    }

    pub fn remove(&mut self, id: Option<RequestId>) {
        self.count -= 1;
        self.ids ^= id.map_or(0, |id| id.0);
    }

    /// The id of the request, if there is exactly one and it has an id.
    pub fn only(&self) -> Option<RequestId> {
        (self.count == 1 && self.ids != 0).then_some(RequestId(self.ids))
    }
}
