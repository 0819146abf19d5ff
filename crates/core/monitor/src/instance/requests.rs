//! What an admitted request does to the instance that receives it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use audit::Event;
use policy::{InstanceKey, Refusal, UserId};
use telemetry::RequestId;

use super::context::{Context, Operation};
use super::error::InstanceError;
use super::monitor::{Admitted, Chain, InstanceMonitor};
use super::outcome::PendingAudit;
use crate::rules::{Rules, patterns_about};

/// Counts a request as open at its instance until it is dropped.
pub(crate) struct OpenRequest {
    chain: Arc<Chain>,
    id: Option<RequestId>,
    /// The user, if the instance serves a class.
    member: Option<UserId>,
}

impl InstanceMonitor {
    /// Takes an admitted request. A path that names a person raises the label, and counts as a read.
    pub(crate) fn receive(
        &self,
        rules: &Rules,
        admitted: &Admitted<'_>,
        id: Option<RequestId>,
    ) -> Result<(OpenRequest, Option<PendingAudit>), InstanceError> {
        let admission = admitted.admission();
        let binding = self.binding.get().ok_or(InstanceError::Unclaimed)?;
        // The scheduler has chosen this instance, and is not trusted to have chosen the right one.
        if binding.chain.key != *admission.key()
            || *self.app != admitted.app().name
            || self.caller().is_some()
        {
            return Err(Refusal::NotAllowed.into());
        }
        let user = admitted.user();
        let member =
            user.map(|user| user.id).filter(|_| matches!(admission.key(), InstanceKey::Class(_)));
        let is_first =
            !self.has_had_request.load(Relaxed) && !self.has_had_request.swap(true, Relaxed);
        let names_person = admission.label().tags().any(|tag| tag.person().is_some());
        let open_request = || OpenRequest { chain: binding.chain.clone(), id, member };

        // Most requests change nothing and need no entry.
        if !is_first && !names_person && member.is_none() {
            binding.chain.state.lock().requests.insert(id);
            return Ok((open_request(), None));
        }
        let pending = self.with_rules(rules, |context, state| {
            let effect = state.flow.request(&context.ceiling, admission)?;
            state.close_services(|permit| effect.disconnect.contains(&permit.service));
            state.requests.insert(id);
            // These entries belong to this request, and not to one that was open already.
            let context = &Context { request: id, ..*context };
            // The instance of a class has no user of its own, but this request has one.
            let as_user = Context { user, ..*context };
            let is_new_user = match member {
                Some(member) => state.audience.enter(member),
                None => is_first && user.is_some(),
            };
            if is_new_user {
                let mut entry = as_user.entry(Operation {
                    event: Event::Use,
                    action: "first request",
                    target: None,
                });
                entry.tags = rules.tag_names(&context.app.policy.label);
                self.monitor.storage.note(entry);
            }
            let mut pending = PendingAudit::default();
            if names_person {
                let patterns = patterns_about(context.app, admission.label());
                let entry = as_user.entry(Operation::new(Event::Read, "request", &patterns));
                pending.entries = as_user.tagged(entry, admission.label());
                pending.label = admission.label().clone();
            }
            pending.disclosures =
                state.audience.disclose(context, &pending.label, &mut pending.entries);
            Ok(pending)
        })?;
        Ok((open_request(), Some(pending).filter(|pending| !pending.entries.is_empty())))
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut state = self.chain.state.lock();
        state.requests.remove(self.id);
        if let Some(member) = self.member {
            state.audience.leave(member);
        }
    }
}
