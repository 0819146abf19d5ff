//! Egress: connections from an instance to the services that its app `uses`.

use std::sync::Arc;

use audit::Event;
use policy::{Label, Refusal, RequestRefusal, Scope, Tag};

use super::context::Operation;
use super::error::InstanceError;
use super::monitor::InstanceMonitor;
use super::service_permit::ServicePermit;

impl InstanceMonitor {
    /// Decides a connection to a service, and returns the permit once the audit entry is durable.
    pub async fn connect(
        self: &Arc<Self>,
        service: &str,
    ) -> Result<Arc<ServicePermit>, InstanceError> {
        if !self.is_bound()
            && let Some(permit) = self.connect_as_spare(service).await?
        {
            return Ok(permit);
        }
        let operation = Operation::new(Event::Connect, "connect", service);
        let (permit, pending) = self
            .decide(|context, state| {
                let settings = context.rules.config.services.get(service).ok_or(InstanceError::Ended)?;
                // An instance for one person may send that person's data to a service that is trusted with
                // it. The entry then gets those tags, so that it shows in the person's trail.
                let is_for_one_person = matches!(context.ceiling.scope, Scope::Person(..));
                let is_trusted_with =
                    |tag: &&Tag| matches!(tag, Tag::Personal { category, .. } if settings.policy.holds.contains(category));
                let personal = state.flow.label().tags().take_while(|_| is_for_one_person).filter(is_trusted_with);
                let label: Label = settings.policy.label.tags().chain(personal).cloned().collect();

                let effect = (state.flow)
                    .connect(&context.ceiling, &context.app.policy, service)
                    .map_err(|refusal| context.refuse(operation, &label, refusal))?;
                let pending = context.apply_allowed(state, operation, label, effect);
                let permit = Arc::new(ServicePermit::new(service, settings));
                state.services.push(permit.clone());
                Ok((permit, pending))
            })
            .await?;
        self.wait_durable(pending).await?;
        Ok(permit)
    }

    /// Audit-logs that a request or a TLS handshake was not sent to a service.
    pub async fn refuse_request(&self, service: &str, refusal: RequestRefusal) {
        if !self.is_bound() {
            return self.refuse_spare("send", service, Refusal::Request(refusal)).await;
        }
        let operation = Operation::new(Event::Connect, "send", service);
        let _refused: Result<(), _> = self
            .decide(|context, _| {
                context.rules.config.services.get(service).ok_or(InstanceError::Ended)?;
                Err(context.refuse(operation, &Label::default(), Refusal::Request(refusal)))
            })
            .await;
    }
}
