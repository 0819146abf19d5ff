//! The connections that a spare or a template makes to services, before it has a user.

use std::sync::Arc;

use audit::{Entry, Event};
use policy::Refusal;
use store::Author;

use super::error::InstanceError;
use super::monitor::InstanceMonitor;
use super::service_permit::ServicePermit;
use crate::rules::Rules;

impl InstanceMonitor {
    /// Decides a connection of an instance that is not bound. Returns None if it is bound by now.
    pub(super) async fn connect_as_spare(
        self: &Arc<Self>,
        service: &str,
    ) -> Result<Option<Arc<ServicePermit>>, InstanceError> {
        self.until_serving().await?;
        let (permit, entry) = {
            let rules = &self.monitor.current.read().rules;
            let mut permits = self.spare_permits.lock();
            if self.is_bound() {
                return Ok(None);
            }
            let settings = self.decide_for_spare(rules, service)?;
            self.check_log_share(rules, || Author::App(self.app.to_string()))?;
            let permit = Arc::new(ServicePermit::new(service, settings));
            permits.retain(|permit| Arc::strong_count(permit) > 1);
            permits.push(permit.clone());
            self.register();
            let entry = Entry {
                app: Some(self.app.to_string()),
                instance: Some(self.id.to_string()),
                tags: rules.tag_names(&settings.policy.label),
                ..Entry::new(Event::Connect, "connect").on(service)
            };
            (permit, entry)
        };
        self.monitor.storage.record(vec![entry]).await?;
        Ok(Some(permit))
    }

    /// Closes each connection of a spare that `rules` no longer allow.
    pub(super) fn recheck_spare(&self, rules: &Rules) {
        for permit in self.spare_permits.lock().iter() {
            if !permit.is_current(&rules.config)
                || self.decide_for_spare(rules, &permit.service).is_err()
            {
                permit.revoke();
            }
        }
    }

    fn decide_for_spare<'a>(
        &self,
        rules: &'a Rules,
        service: &str,
    ) -> Result<&'a config::Service, InstanceError> {
        let app = rules.app(&self.app).filter(|_| !self.has_ended()).ok_or(InstanceError::Ended)?;
        let settings = rules.config.services.get(service).filter(|settings| {
            app.policy.uses.contains(service) && settings.policy.admits_spares_of(&app.policy)
        });
        Ok(settings.ok_or(Refusal::NeedsUser)?)
    }
}
