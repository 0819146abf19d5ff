//! Connections to services, which last only while the label allows.

use std::sync::Arc;

use audit::Event;
use config::{Config, Service};
use labels::{Label, Tag};
use tokio::sync::SetOnce;

use super::step::Act;
use super::{Fault, Guard, Now, State};

/// The right to one connection. Whoever relays must ask [`Line::is_cut`] after taking bytes from the
/// instance and before sending them on: data that may not go there reaches it only after the cut.
pub struct Line {
    pub(super) service: String,
    settings: Service,
    cut: SetOnce<()>,
}

impl Line {
    pub fn address(&self) -> &str {
        &self.settings.address
    }

    pub fn is_cut(&self) -> bool {
        self.cut.initialized()
    }

    pub async fn until_cut(&self) {
        self.cut.wait().await;
    }

    pub(super) fn is_current(&self, config: &Config) -> bool {
        config.services.get(&self.service) == Some(&self.settings)
    }
}

impl State {
    /// Also forgets those that are no longer in use.
    pub(super) fn cut_lines(&mut self, doomed: impl Fn(&Line) -> bool) {
        let over = |line: &mut Arc<Line>| doomed(line) || Arc::strong_count(line) == 1;
        self.lines.extract_if(.., over).for_each(|line| _ = line.cut.set(()));
    }
}

impl Guard {
    pub async fn connect(&self, service: &str) -> Result<Arc<Line>, Fault> {
        let decide = |now: &Now<'_>, state: &mut State| {
            let settings = now.current.site.config.services.get(service).ok_or(Fault::Ended)?;
            // What it holds of people goes to a service that is trusted with it, which they may see.
            let is_held = |tag: &&Tag| matches!(tag, Tag::Personal { category, .. } if settings.policy.holds.contains(category));
            let one_person = matches!(now.ceiling.scope, labels::Scope::Person(..));
            let held = state.flow.label().tags().take_while(|_| one_person).filter(is_held);
            let label: Label = settings.policy.label.tags().chain(held).cloned().collect();
            let decision = state.flow.connect(&now.ceiling, &now.app.policy, service);
            let step = now.follow(
                state,
                Act { event: Event::Connect, action: "connect", target: service },
                label,
                decision,
            );
            Ok(step.map(|step| {
                let line = Arc::new(Line {
                    service: service.to_owned(),
                    settings: settings.clone(),
                    cut: SetOnce::new(),
                });
                state.lines.push(line.clone());
                (line, step)
            }))
        };
        let (line, step) = self.decide(decide).await?;
        self.settle(step).await.map(|()| line)
    }
}
