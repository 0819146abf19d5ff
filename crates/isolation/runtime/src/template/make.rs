//! Builds a template: starts an app once, warms it, freezes it, and tests copies of it.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use config::format_size;
use privsep::Error;
use sandbox::FreezeOptions;
use snapshot::Template;
use tokio::time::{Instant, timeout};

use crate::connection::ConnectionHandler;
use crate::error::to_sandbox;
use crate::host::TEMPLATE;
use crate::machine::RunningProgram;
use crate::server::{RunningServer, ServerSpec};
use crate::spec::{ProgramSpec, VersionSpec};
use crate::{Launch, Machine, random};

/// The limit on warm-up rounds before each freeze. A language runtime compiles and specialises only
/// code that has run often, but many more rounds would grow its heap with garbage, and each copy
/// pays for those page tables.
const MAX_ROUNDS: usize = 40;
const MAX_WARM_UP_TIME: Duration = Duration::from_millis(250);
/// The limits for an app with `rewind`. Its copies serve many requests, so the speed of its code matters more
/// than the size of its heap.
const MAX_ROUNDS_FOR_REWIND: usize = 4000;
const MAX_WARM_UP_TIME_FOR_REWIND: Duration = Duration::from_secs(1);
/// How many times the app is frozen, to find the freeze that gives the fastest copies.
const FREEZES: RangeInclusive<usize> = 2..=5;
const TIMED_COPIES: usize = 2;
/// A freeze is slow if its best copy takes longer than `SLOW_FACTOR` times the original, plus
/// `SLOW_MARGIN`.
const SLOW_FACTOR: u32 = 4;
const SLOW_MARGIN: Duration = Duration::from_millis(2);
/// The time that a step such as a freeze may take on top of `start_timeout`.
const STEP_MARGIN: Duration = Duration::from_secs(30);

struct TemplateBuilder<'a> {
    spec: &'a Arc<VersionSpec>,
    server: &'a ServerSpec,
    start_timeout: Duration,
    handler: &'a ConnectionHandler,
}

/// The result of sending each `warm` request once.
struct WarmRound {
    took: Duration,
    responses: Vec<String>,
}

/// A template whose copies have been timed.
struct MeasuredTemplate {
    template: Template,
    /// Roughly how long a copy takes to fault in its working set, which it does ahead of time.
    prefault_time: Duration,
    /// How long the `warm` requests take after that.
    response_time: Duration,
}

pub(super) async fn template(
    spec: &Arc<VersionSpec>,
    start_timeout: Duration,
    handler: &ConnectionHandler,
) -> Result<Template, Error> {
    let ProgramSpec::Server(server) = &spec.program else {
        return Err(Error::new("it is no Linux server"));
    };
    let builder = TemplateBuilder { spec, server, start_timeout, handler };
    let began = Instant::now();
    let running = server.launch(&spec.host, Launch::default()).await?;
    let (template, freezes) = builder
        .with_instance(running, "", async |original| builder.best_freeze(original).await)
        .await?;
    tracing::info!(
        "app {:?} has a template of {} after {:.1?}, the best of {freezes} freezes",
        spec.app,
        format_size(template.bytes.next_multiple_of(1 << 20)),
        began.elapsed()
    );
    Ok(template)
}

impl MeasuredTemplate {
    fn cost(&self) -> Duration {
        self.prefault_time + self.response_time
    }
}

impl TemplateBuilder<'_> {
    /// Freezes the app several times, and returns the fastest template and the number of freezes.
    ///
    /// If a freeze comes just before a garbage collection or a compilation, each copy repeats that
    /// work. When another thread does the work, only a second freeze reveals it.
    async fn best_freeze(&self, original: &Machine) -> Result<(Template, usize), Error> {
        let mut best = Err::<MeasuredTemplate, _>(Error::new("it was not frozen"));
        let mut freezes = 0;
        while freezes < *FREEZES.end() {
            freezes += 1;
            let baseline = self.with_timeout(warm_up(original)).await?;
            let freeze = sandbox_of(original)?.freeze(FreezeOptions {
                needs_hooks: self.server.needs_hooks(),
                is_rewindable: self.spec.workload.rewinds,
                databases: self.databases(),
            });
            let frozen = self.with_timeout(freeze).await;
            let frozen = frozen.map_err(prefix("it cannot be cloned: "))?;
            best = match Template::load(TEMPLATE, &self.server.ids(&self.spec.host), frozen).await {
                Ok(template) => {
                    let new = self.measure(template).await?;
                    Ok(best.ok().filter(|old| old.cost() < new.cost()).unwrap_or(new))
                }
                Err(error) => best.or(Err(error)),
            };
            let quick = best
                .as_ref()
                .is_ok_and(|best| best.response_time <= SLOW_FACTOR * baseline + SLOW_MARGIN);
            if quick && FREEZES.contains(&freezes) {
                break;
            }
        }
        best.map(|best| (best.template, freezes))
    }

    fn databases(&self) -> Vec<SocketAddr> {
        let endpoints = self.spec.workload.services.iter();
        endpoints
            .filter(|(_, endpoint)| !endpoint.databases().is_empty())
            .map(|(address, _)| *address)
            .collect()
    }

    /// Records the template's working set, and then times its copies and compares their responses.
    async fn measure(&self, template: Template) -> Result<MeasuredTemplate, Error> {
        const TRIAL_FAILED: &str = "a trial copy failed: ";
        let copy = async || {
            self.server.copy(&self.spec.host, &template, false).await.map_err(prefix(TRIAL_FAILED))
        };
        let study = async |trial: &Machine| {
            let first = self.with_timeout(warm_round(trial)).await?;
            let studied = self.with_timeout(sandbox_of(trial)?.measure_working_set()).await?;
            Ok((studied, [first, self.with_timeout(warm_round(trial)).await?]))
        };
        let ((prefault_time, working_set), rounds) =
            self.with_instance(copy().await?, TRIAL_FAILED, study).await?;
        template.set_working_set(working_set).await?;
        // A timestamp could be the same in two copies that run together, so each copy finishes both
        // its rounds before the next one starts.
        let twice = async |trial: &Machine| {
            Ok([
                self.with_timeout(warm_round(trial)).await?,
                self.with_timeout(warm_round(trial)).await?,
            ])
        };
        let mut response_time = Duration::MAX;
        let mut copies = vec![rounds];
        for _ in 0..TIMED_COPIES {
            let rounds = self.with_instance(copy().await?, TRIAL_FAILED, twice).await?;
            response_time = response_time.min(rounds[0].took);
            copies.push(rounds);
        }
        self.refuse_repeated_values(&copies)?;
        Ok(MeasuredTemplate { template, prefault_time, response_time })
    }

    /// Fails if all copies respond with the same random-looking value. Such a value may be a
    /// session id, which two users would then share.
    fn refuse_repeated_values(&self, copies: &[[WarmRound; 2]]) -> Result<(), Error> {
        let workload = &self.spec.workload;
        if workload.cloning().is_some_and(|cloning| cloning.accepts_repeated_random) {
            return Ok(());
        }
        for (index, path) in workload.warm.iter().enumerate() {
            let responses: Vec<_> = copies
                .iter()
                .map(|rounds| rounds.each_ref().map(|warm_round| &*warm_round.responses[index]))
                .collect();
            if let Some(value) = random::repeated(&responses) {
                let help = "the app drew it, or what it is made from, before the freeze; draw that again in an \
                    after-copy hook, or turn `clone` off; if it may repeat, set `accept_repeated_random = true`";
                let cause = format!(
                    "every copy responds to {path} with the same random-looking value, {value:.200}"
                );
                return Err(Error::new(cause).help(help));
            }
        }
        Ok(())
    }

    /// Runs `work` on an instance that no request can find, once the instance is ready. If the
    /// instance fails, the error starts with `error_prefix`.
    async fn with_instance<T>(
        &self,
        running: RunningServer,
        error_prefix: &str,
        work: impl AsyncFnOnce(&Machine) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let private_relay = false;
        let machine =
            Machine::new(self.spec.clone(), RunningProgram::Server(running), private_relay);
        let failed = |cause| prefix(error_prefix)(diagnose(&machine, cause));
        let work = async {
            machine.ready_within(self.start_timeout, true).await.map_err(failed)?;
            work(&machine).await
        };
        tokio::select! {
            biased;
            ending = machine.run(self.handler) => Err(failed(ending.cause)),
            result = work => result,
        }
    }

    async fn with_timeout<T>(
        &self,
        step: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let stuck =
            || Error::new("it has stopped answering").help("see that its `warm` paths answer");
        timeout(self.start_timeout + STEP_MARGIN, step).await.unwrap_or_else(|_| Err(stuck()))
    }
}

/// Repeats the `warm` requests, and returns the time of the fastest round.
async fn warm_up(original: &Machine) -> Result<Duration, Error> {
    let (rounds, time) = if original.spec.workload.rewinds {
        (MAX_ROUNDS_FOR_REWIND, MAX_WARM_UP_TIME_FOR_REWIND)
    } else {
        (MAX_ROUNDS, MAX_WARM_UP_TIME)
    };
    let deadline = Instant::now() + time;
    let mut least = Duration::MAX;
    for _ in 0..rounds {
        least = least.min(warm_round(original).await?.took);
        if Instant::now() >= deadline {
            break;
        }
    }
    Ok(least)
}

async fn warm_round(machine: &Machine) -> Result<WarmRound, Error> {
    let began = Instant::now();
    let responses = machine.warm().await.map_err(|cause| diagnose(machine, cause))?;
    Ok(WarmRound { took: began.elapsed(), responses })
}

fn diagnose(machine: &Machine, cause: errors::Error) -> Error {
    let has_user = false;
    to_sandbox(machine.diagnosis(has_user).add_to(cause))
}

fn prefix(words: &str) -> impl Fn(Error) -> Error {
    move |error| Error { message: format!("{words}{}", error.message), ..error }
}

fn sandbox_of(machine: &Machine) -> Result<&sandbox::Sandbox, Error> {
    machine.sandbox().ok_or_else(|| Error::new("it is no Linux server"))
}
