//! Holds an app's current template, and makes copies of it.

use std::sync::{Arc, Weak};

use privsep::Error;
use snapshot::Template;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::Host;
use crate::server::{RunningServer, ServerSpec};

/// How many dead or outdated templates one start may try before it fails.
const MAX_TRIES: usize = 3;

/// The state that the task which builds templates shares with the starts that copy them.
#[derive(Default)]
pub(crate) struct TemplateSlot {
    pub state: watch::Sender<SlotState>,
    /// The result of the latest attempt to build a template, since the last call of `expect_new`.
    pub outcome: watch::Sender<Option<Result<(), errors::Error>>>,
}

#[derive(Clone, Default)]
pub(crate) enum SlotState {
    /// A template is needed, and starts wait for it.
    #[default]
    Wanted,
    Ready(Arc<Template>),
    /// Starts fail with this error. The first start after this instant triggers another attempt.
    Failed(Error, Instant),
}

impl TemplateSlot {
    /// Announces that a new template is about to be built. The current one, if any, serves
    /// meanwhile.
    pub fn expect_new(&self) {
        self.outcome.send_replace(None);
        self.want_if(|state| matches!(state, SlotState::Failed(..)));
    }

    pub async fn until_outcome(&self) {
        let _ = self.outcome.subscribe().wait_for(Option::is_some).await;
    }

    /// Returns why the last attempt to build a template failed, if it did.
    pub fn failure(&self) -> Option<errors::Error> {
        self.outcome.borrow().clone()?.err()
    }

    /// Starts a copy of the current template. No request has reached a copy that fails here, so it
    /// is safe to try again with a new template.
    pub async fn copy(
        &self,
        app: &str,
        host: &Host,
        server: &ServerSpec,
        awaited: bool,
    ) -> Result<RunningServer, Error> {
        let mut tries = 0;
        loop {
            let template = tokio::select! {
                biased;
                _ = host.closing.wait() => Err(Error::new("ppce is stopping")),
                template = self.current() => template,
            }?;
            tries += 1;
            match server.copy(host, &template, awaited).await {
                Err(error) if !error.exhausted && tries < MAX_TRIES => {
                    self.discard(app, &template, &error.message)
                }
                result => return result.map(|copy| copy.of(&template)),
            }
        }
    }

    async fn current(&self) -> Result<Arc<Template>, Error> {
        self.want_if(
            |state| matches!(state, SlotState::Failed(_, until) if *until <= Instant::now()),
        );
        let mut changes = self.state.subscribe();
        loop {
            match &*changes.borrow_and_update() {
                SlotState::Ready(template) => return Ok(template.clone()),
                SlotState::Failed(error, _) => return Err(error.clone()),
                SlotState::Wanted => {}
            }
            let _ = changes.changed().await;
        }
    }

    pub fn ready(&self) -> Option<Arc<Template>> {
        if let SlotState::Ready(template) = &*self.state.borrow() {
            Some(template.clone())
        } else {
            None
        }
    }

    pub fn holds(&self, template: &Weak<Template>) -> bool {
        matches!(&*self.state.borrow(), SlotState::Ready(current) if Arc::as_ptr(current) == template.as_ptr())
    }

    pub fn discard(&self, app: &str, template: &Arc<Template>, why: &str) {
        if self.want_if(
            |state| matches!(state, SlotState::Ready(current) if Arc::ptr_eq(current, template)),
        ) {
            tracing::info!("the template of app {app:?} is replaced: {why}");
        }
    }

    /// Asks for a new template if `is_due` accepts the current state, and returns whether it did.
    pub fn want_if(&self, is_due: impl FnOnce(&SlotState) -> bool) -> bool {
        self.state.send_if_modified(|state| {
            let is_due = is_due(state);
            if is_due {
                *state = SlotState::Wanted;
            }
            is_due
        })
    }

    pub async fn wanted(&self) {
        let _ = self.state.subscribe().wait_for(|state| matches!(state, SlotState::Wanted)).await;
    }
}
