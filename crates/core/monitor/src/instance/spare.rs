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
        let mut entry = self.spare_entry(Event::Connect, "connect", service);
        let decision = {
            let rules = &self.monitor.current.read().rules;
            let mut permits = self.spare_permits.lock();
            if self.is_bound() {
                return Ok(None);
            }
            self.check_log_share(rules, || Author::App(self.app.to_string()))?;
            self.decide_for_spare(rules, service)?.map(|settings| {
                let permit = Arc::new(ServicePermit::new(service, settings));
                permits.retain(|permit| Arc::strong_count(permit) > 1);
                permits.push(permit.clone());
                self.register();
                entry.tags = rules.tag_names(&settings.policy.label);
                permit
            })
        };
        let Some(permit) = decision else {
            self.refuse_spare("connect", service, Refusal::NeedsUser).await;
            return Err(Refusal::NeedsUser.into());
        };
        self.monitor.storage.record(vec![entry]).await?;
        Ok(Some(permit))
    }

    pub(super) async fn refuse_spare(&self, action: &str, service: &str, refusal: Refusal) {
        let entry = self.spare_entry(Event::Refused, action, service).because(refusal);
        if self.monitor.current.read().rules.config.services.contains_key(service) {
            self.monitor.storage.record_refusal(vec![entry]).await;
        }
    }

    fn spare_entry(&self, event: Event, action: &str, service: &str) -> Entry {
        let (app, instance) = (Some(self.app.to_string()), Some(self.id.to_string()));
        Entry { app, instance, ..Entry::new(event, action).on(service) }
    }

    /// Closes each connection of a spare that `rules` no longer allow.
    pub(super) fn recheck_spare(&self, rules: &Rules) {
        for permit in self.spare_permits.lock().iter() {
            let is_allowed = matches!(self.decide_for_spare(rules, &permit.service), Ok(Some(_)));
            if !is_allowed || !permit.is_current(&rules.config) {
                permit.revoke();
            }
        }
    }

    fn decide_for_spare<'a>(
        &self,
        rules: &'a Rules,
        service: &str,
    ) -> Result<Option<&'a config::Service>, InstanceError> {
        let app = rules.app(&self.app).filter(|_| !self.has_ended()).ok_or(InstanceError::Ended)?;
        let settings =
            rules.config.services.get(service).filter(|_| app.policy.uses.contains(service));
        Ok(settings.filter(|settings| settings.policy.admits_spares_of(&app.policy)))
    }
}
