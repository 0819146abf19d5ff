//! Starts an app once, warms it, freezes it, and tries copies of it.

use std::sync::Arc;
use std::time::Duration;

use config::format_size;
use sandbox::{Error, Template};
use tokio::time::{Instant, timeout};

use super::Answer;
use crate::host::TEMPLATE;
use crate::machine::Body;
use crate::server::{self, Running};
use crate::version::{Kind, Recipe};
use crate::{Launch, Machine, log};

/// A runtime compiles and specialises only the code that it has run often.
const MAX_ROUNDS: usize = 200;
const REHEARSAL: Duration = Duration::from_millis(400);
const MAX_FREEZES: usize = 3;
const TIMED_COPIES: usize = 3;
/// A freeze is slow if its best copy takes longer than this many times the original, and the slack.
const SLOW: u32 = 4;
const SLACK: Duration = Duration::from_millis(2);
/// For a freeze, on top of `start_timeout`.
const GRACE: Duration = Duration::from_secs(30);

struct Maker<'a> {
    recipe: &'a Arc<Recipe>,
    server: &'a server::Recipe,
    limit: Duration,
    answer: &'a Answer,
}

/// `limit` is the app's `start_timeout`.
pub(super) async fn template(
    recipe: &Arc<Recipe>,
    limit: Duration,
    answer: &Answer,
) -> Result<Template, Error> {
    let Kind::Server(server) = &recipe.kind else {
        return Err(Error::new("it is no Linux server"));
    };
    let (maker, began) = (Maker { recipe, server, limit, answer }, Instant::now());
    let running = server.launch(&recipe.host, Launch::default()).await?;
    let (template, freezes) =
        maker.attend(running, "", async |it| maker.best_freeze(it).await).await?;
    let again = if freezes > 1 { format!(", after {freezes} freezes") } else { String::new() };
    log(format_args!(
        "app {:?} has a template of {} in {:.1?}{again}",
        recipe.app,
        format_size(template.bytes.next_multiple_of(1 << 20)),
        began.elapsed()
    ));
    Ok(template)
}

impl Maker<'_> {
    /// A freeze just before a collection or a compilation repeats that in each copy.
    async fn best_freeze(&self, original: &Machine) -> Result<(Template, usize), Error> {
        let (mut best, mut freezes) =
            (Err::<(Duration, Template), _>(Error::new("it was not frozen")), 0);
        while freezes < MAX_FREEZES {
            freezes += 1;
            let usual = self.bounded(rehearse(original)).await?;
            let frozen =
                self.bounded(sandbox_of(original)?.freeze(self.server.needs_hooks())).await;
            let frozen = frozen.map_err(|it| Error {
                message: format!("it cannot be cloned: {}", it.message),
                ..it
            })?;
            let template = match Template::load(TEMPLATE, &self.recipe.host.ids, frozen).await {
                Ok(template) => template,
                Err(error) => {
                    best = best.or(Err(error));
                    continue;
                }
            };
            let took = self.try_out(&template).await?;
            if !best.as_ref().is_ok_and(|(least, _)| *least < took) {
                best = Ok((took, template));
            }
            if took <= SLOW * usual + SLACK {
                break;
            }
        }
        best.map(|(_, template)| (template, freezes))
    }

    /// Teaches it which pages to touch, and says how long its quickest copy then takes.
    async fn try_out(&self, template: &Template) -> Result<Duration, Error> {
        const WHO: &str = "a trial copy failed: ";
        let copy = async || {
            let made = self.server.copy(&self.recipe.host, template, false).await;
            made.map_err(|it| Error { message: format!("{WHO}{}", it.message), ..it })
        };
        let study = async |trial: &Machine| {
            self.bounded(round(trial)).await?;
            self.bounded(sandbox_of(trial)?.study()).await
        };
        template.learn(self.attend(copy().await?, WHO, study).await?).await?;
        let mut least = Duration::MAX;
        for _ in 0..TIMED_COPIES {
            least = least.min(
                self.attend(copy().await?, WHO, async |it| self.bounded(round(it)).await).await?,
            );
        }
        Ok(least)
    }

    /// Runs an instance that no request can find, for as long as `work` takes once it is ready.
    async fn attend<T>(
        &self,
        running: Running,
        who: &str,
        work: impl AsyncFnOnce(&Machine) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let machine = Machine::new(self.recipe.clone(), Body::Server(running));
        let failed = |why: String| Error::new(format!("{who}{why}{}", machine.diagnosis()));
        let work = async {
            let late = format!("it was not ready within its `start_timeout` of {:?}", self.limit);
            timeout(self.limit, machine.ready(true)).await.unwrap_or(Err(late)).map_err(failed)?;
            work(&machine).await
        };
        tokio::select! {
            biased;
            ending = machine.run(self.answer) => Err(failed(ending.text)),
            result = work => result,
        }
    }

    async fn bounded<T>(&self, step: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let stuck =
            || Error::new("it has stopped answering").help("see that its `warm` paths answer");
        timeout(self.limit + GRACE, step).await.unwrap_or_else(|_| Err(stuck()))
    }
}

/// Repeats the `warm` requests, and says how long they take at best.
async fn rehearse(original: &Machine) -> Result<Duration, Error> {
    let (deadline, mut least) = (Instant::now() + REHEARSAL, Duration::MAX);
    for _ in 0..MAX_ROUNDS {
        least = least.min(round(original).await?);
        if Instant::now() >= deadline {
            break;
        }
    }
    Ok(least)
}

async fn round(machine: &Machine) -> Result<Duration, Error> {
    let began = Instant::now();
    machine.warm().await.map_err(|why| Error::new(why + &machine.diagnosis()))?;
    Ok(began.elapsed())
}

fn sandbox_of(machine: &Machine) -> Result<&sandbox::Sandbox, Error> {
    machine.sandbox().ok_or_else(|| Error::new("it is no Linux server"))
}
