//! Keeps a template for an app with `clone = true`, and makes copies of it.

mod make;

use std::sync::Arc;
use std::time::Duration;

use config::Lifetimes;
use sandbox::{Error, Template};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::server::{self, Running};
use crate::version::Recipe;
use crate::{Host, Knock, log};

/// Templates that one start may find dead or outdated before it fails.
const MAX_TRIES: usize = 3;
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Serves the connections that the original and its trial copies make to ppce.
pub(crate) type Answer = Box<dyn Fn(Knock) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Templates(watch::Sender<Slot>);

#[derive(Clone, Default)]
enum Slot {
    /// Starts wait.
    #[default]
    Wanted,
    Ready(Arc<Template>),
    /// Starts fail, until one that comes after this time has it tried again.
    Failed(Error, Instant),
}

impl Templates {
    /// No further copy is made of the present one.
    pub fn discard(&self) {
        self.0.send_replace(Slot::Wanted);
    }

    /// Nothing has reached a copy that fails here, so it is made again from a new template.
    pub async fn copy(
        &self,
        recipe: &server::Recipe,
        host: &Host,
        awaited: bool,
    ) -> Result<Running, Error> {
        let mut tries = 0;
        loop {
            let template = tokio::select! {
                biased;
                _ = host.closing.wait() => Err(Error::new("ppce is stopping")),
                template = self.current() => template,
            }?;
            tries += 1;
            match recipe.copy(host, &template, awaited).await {
                Err(error) if !error.exhausted && tries < MAX_TRIES => {
                    self.0.send_if_modified(|slot| {
                        let same =
                            matches!(slot, Slot::Ready(current) if Arc::ptr_eq(current, &template));
                        if same {
                            log(format_args!(
                                "a template of {} is replaced: {}",
                                recipe.name(),
                                error.message
                            ));
                            *slot = Slot::Wanted;
                        }
                        same
                    })
                }
                result => return result,
            };
        }
    }

    async fn current(&self) -> Result<Arc<Template>, Error> {
        self.0.send_if_modified(|slot| {
            let due = matches!(slot, Slot::Failed(_, until) if *until <= Instant::now());
            if due {
                *slot = Slot::Wanted;
            }
            due
        });
        let mut changes = self.0.subscribe();
        loop {
            match &*changes.borrow_and_update() {
                Slot::Ready(template) => return Ok(template.clone()),
                Slot::Failed(error, _) => return Err(error.clone()),
                Slot::Wanted => {}
            }
            let _ = changes.changed().await;
        }
    }

    async fn wanted(&self) {
        let _ = self.0.subscribe().wait_for(|slot| matches!(slot, Slot::Wanted)).await;
    }
}

/// Makes a template, and another whenever that has died, is discarded or is `max_age` old. An old
/// one serves until its successor is there.
pub(crate) async fn keep(recipe: Arc<Recipe>, lifetimes: Lifetimes, answer: Answer) {
    let (Recipe { app, host, templates, .. }, mut wait) = (&*recipe, FIRST_WAIT);
    let keep = async {
        loop {
            match make::template(&recipe, lifetimes.start_timeout, &answer).await.map(Arc::new) {
                Ok(template) => {
                    wait = FIRST_WAIT;
                    templates.0.send_replace(Slot::Ready(template.clone()));
                    tokio::select! {
                        () = template.died() => {
                            log(format_args!("the template of app {app:?} has died, and is replaced"));
                            templates.discard();
                        }
                        () = templates.wanted() => {}
                        () = sleep(lifetimes.max_age) => {}
                    }
                }
                Err(error) => {
                    log(format_args!("error: app {app:?} has no template: {error}"));
                    templates.0.send_replace(Slot::Failed(error, Instant::now() + wait));
                    wait = LONGEST_WAIT.min(2 * wait);
                    templates.wanted().await;
                }
            }
        }
    };
    tokio::select! {
        _ = host.closing.wait() => templates.discard(),
        () = keep => {}
    }
}
