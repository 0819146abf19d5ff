//! Descriptions of instances, which nodes also send to each other.

use identity::UserDirectory;
use policy::{InstanceKey, UserId};
use scheduler::{Instance, State};
use serde::{Deserialize, Serialize};
use telemetry::InstanceId;

use crate::app_version::AppVersion;
use crate::callees::CallTotals;
use crate::meter::Resources;
use crate::refusals::RefusalInfo;

#[derive(Debug, Serialize, Deserialize)]
pub struct InstanceInfo {
    pub id: InstanceId,
    pub node: String,
    pub app: String,
    pub state: State,
    pub user: Option<String>,
    pub label: Vec<String>,
    pub pid: Option<u32>,
    pub caller: Option<InstanceId>,
    pub calls: Vec<CallTotals>,
    #[serde(default)]
    pub is_over_quota: bool,
    /// None until the instance has been measured.
    #[serde(default)]
    pub resources: Option<Resources>,
    #[serde(default)]
    pub oom_kills: u64,
    #[serde(default)]
    pub refusals: Vec<RefusalInfo>,
}

/// The label that one of a user's instances, or one of their homes, has already.
#[derive(Serialize, Deserialize)]
pub struct HeldLabel {
    pub app: String,
    /// The id of the person whom the instance is for, under `per = "person"`.
    pub person: Option<i64>,
    pub is_home: bool,
    /// The label as [`store::encode_label`] writes it.
    pub label: String,
}

impl InstanceInfo {
    pub(crate) fn new(
        instance: &Instance<AppVersion>,
        people: &UserDirectory,
        node: &str,
    ) -> InstanceInfo {
        let context = instance.context();
        InstanceInfo {
            id: instance.id(),
            node: node.to_owned(),
            app: instance.app().to_owned(),
            state: instance.state(),
            user: instance.owner().and_then(InstanceKey::user).map(|id| people.name_of(id)),
            label: context.monitor.label().names(|id| people.name_of(id)),
            pid: instance.machine().and_then(|running| running.machine.pid()),
            caller: context.monitor.caller(),
            calls: context.callees.totals(),
            is_over_quota: context.file_limit.get().is_some(),
            resources: context.meter.resources(),
            oom_kills: instance.machine().map_or(0, |running| running.machine.oom_kills()),
            refusals: RefusalInfo::of(&context.monitor),
        }
    }
}

impl HeldLabel {
    /// Returns None unless a later request of `user` could reach this instance.
    pub(crate) fn of(instance: &Instance<AppVersion>, user: UserId) -> Option<HeldLabel> {
        let monitor = &instance.context().monitor;
        let person = match instance.owner()? {
            InstanceKey::User(owner) if *owner == user => None,
            InstanceKey::Person(owner, person) if *owner == user => person.map(|person| person.0),
            _ => return None,
        };
        // A callee has its caller's label, and an instance that is ending takes no request.
        if monitor.caller().is_some() || instance.state() == State::Ending {
            return None;
        }
        Some(HeldLabel {
            app: instance.app().to_owned(),
            person,
            is_home: false,
            label: store::encode_label(&monitor.label()),
        })
    }
}
