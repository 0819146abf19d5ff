//! Plays two trial users through an app, shared and as configured, and looks for the first in what
//! the second gets.

mod random;
mod report;
mod stage;
mod step;

use std::collections::BTreeSet;

use config::{App, AppSpec, Config};
use identity::{Fields, Secret};
use labels::{Allow, Rule};
use sandbox::Findings;
use store::Store;

use super::apps::add_registered;
use crate::Error;
use crate::cli::Leaktest;
use report::{Report, Run};
use stage::{Stage, Visit};
pub use step::Step;

/// A trial user. Her name is a marker too.
struct Player {
    name: String,
    marker: String,
}

/// The first plants, the second looks, and the third does nothing. If the third's name turns up,
/// names come from a list of people that the second may see, and show no leak.
struct Cast([Player; 3]);

// The places of the words that are looked for.
const MARKER: usize = 0;
const NAME: usize = 1;
const BYSTANDER: usize = 2;

/// Exits with 0 only if the test was complete, and found no leak as configured.
pub async fn leaktest(mut config: Config, asked: Leaktest) -> Result<u8, Error> {
    if config.state.exists() {
        let store = Store::open(&config.state)?;
        add_registered(&mut config, &store)?;
    }
    let unknown = || Error::usage(monitor::Error::not_registered(&asked.app, &config));
    let app = config.apps.get(&asked.app).ok_or_else(unknown)?;
    let steps = if asked.paths.is_empty() { vec![Step::default()] } else { asked.paths };
    let (cast, fields) = (Cast::new()?, rights(&config, app, asked.roles));

    // Instances that are held for the search count against the caps.
    let open = AppSpec {
        allow: None,
        max_instances: Some(1_000_000),
        max_per_user: Some(1_000_000),
        ..app.spec.clone()
    };
    let (per, off) = (Some("class".to_owned()), Some(false));
    let one = AppSpec {
        per,
        clone: off,
        home: off,
        writes: None,
        spares: None,
        max_spares: None,
        ..open.clone()
    };
    let [mut terminate, mut interrupt, mut hangup] = crate::server::signals()?;
    let own = Stage::new(&config, &app.name, open, &cast, &fields).await?;
    let shared = Stage::new(&config, &app.name, one, &cast, &fields).await?;
    let interrupted = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {}, _ = hangup.recv() => {} }
    };
    let played = tokio::select! {
        played = play(app, &steps, &cast, &own, &shared) => played,
        () = interrupted => Err(Error::failed("the test was interrupted")),
    };
    tokio::join!(own.close(), shared.close());
    let report = played?;
    if asked.format.json {
        say!("{}", serde_json::to_string_pretty(&[&report])?)?;
    } else {
        say!("{report}")?;
    }
    Ok(u8::from(!report.passed()))
}

async fn play(
    app: &App,
    steps: &[Step],
    cast: &Cast,
    own: &Stage,
    shared: &Stage,
) -> Result<Report, Error> {
    // The shared run comes between, so that a clock that is the same for both users is so there too.
    let hers = own.visit(steps, cast, 0).await?;
    let (hers_shared, his_shared) =
        (shared.visit(steps, cast, 0).await?, shared.visit(steps, cast, 1).await?);
    let his = own.visit(steps, cast, 1).await?;
    let random = random::compare(steps, &hers, &his, &hers_shared);
    let run = |stage: &Stage, first: &Visit, second: &Visit| {
        let search = |visit: &Visit| stage.search(visit, &cast.words());
        judge(steps, cast, [first, second], search(first).and_then(|it| Ok([it, search(second)?])))
    };
    Ok(Report::new(
        app,
        steps,
        run(shared, &hers_shared, &his_shared),
        run(own, &hers, &his),
        random,
    ))
}

fn judge(
    steps: &[Step],
    cast: &Cast,
    visits: [&Visit; 2],
    searched: std::io::Result<[Vec<Findings>; 2]>,
) -> Run {
    let ([first, second], words, mut run) = (visits, cast.words(), Run::default());
    for (step, answer) in
        steps.iter().cycle().zip(&first.answers).chain(steps.iter().cycle().zip(&second.answers))
    {
        if answer.status >= 400 {
            run.problems.insert(format!("{step} was answered with status {}", answer.status));
        }
    }
    let shown = |word: usize| second.answers.iter().map(move |it| it.text.contains(words[word]));
    let searched = searched.inspect_err(|error| {
        _ = run.problems.insert(format!("an instance could not be searched: {error}"))
    });
    let [hers, his] = searched.unwrap_or_default();
    let holds = |found: &Findings, word| {
        found.in_memory.contains(&word) || found.in_files.iter().any(|it| it.0 == word)
    };
    run.names_are_listed =
        shown(BYSTANDER).any(|it| it) || his.iter().any(|it| holds(it, BYSTANDER));
    let telling: &[usize] = if run.names_are_listed { &[MARKER] } else { &[MARKER, NAME] };

    let leaking = telling.iter().flat_map(|word| steps.iter().cycle().zip(shown(*word)));
    run.in_answers =
        leaking.filter(|(_, shown)| *shown).map(|(step, _)| step.to_string()).collect();
    run.in_memory = his.iter().any(|it| telling.iter().any(|word| it.in_memory.contains(word)));
    let files = his.iter().flat_map(|it| &it.in_files).filter(|(word, _)| telling.contains(word));
    run.in_files = files.map(|(_, file)| file.clone()).collect();
    (run.answers, run.instances) = (second.answers.len(), his.len());
    run.memory_bytes = his.iter().map(|it| it.memory_bytes).sum();
    run.files = his.iter().map(|it| it.files).sum();
    // A search that cannot find her in her own instance shows nothing by not finding her in his.
    if !hers.is_empty() && !hers.iter().any(|it| telling.iter().any(|word| holds(it, *word))) {
        run.problems
            .insert("the marker was not found even in the first user's own instance".to_owned());
    }
    run
}

/// The highest level, and each role that opens the app or its label.
fn rights(config: &Config, app: &App, asked: Vec<String>) -> Fields {
    let label = app.policy.label.names(|_| String::new());
    let for_label = label.iter().filter_map(|name| config.policy.compartments.get(name)).flatten();
    let allowed = if let Allow::Rules(rules) = &app.policy.allow { &rules[..] } else { &[] };
    let role = |rule: &Rule| if let Rule::Role(role) = rule { Some(role.clone()) } else { None };
    let roles: BTreeSet<String> =
        allowed.iter().chain(for_label).filter_map(role).chain(asked).collect();
    Fields { level: config.policy.levels.last().cloned(), roles: Some(roles), password: None }
}

impl Cast {
    fn new() -> Result<Cast, Error> {
        // Small letters and digits come through any escaping, and any change of case, as they are.
        let word = |start: &str| -> Result<String, Error> {
            let secret = Secret::new()?.expose().to_ascii_lowercase();
            Ok(start
                .chars()
                .chain(secret.chars().rev().filter(char::is_ascii_alphanumeric).take(14))
                .collect())
        };
        let player = || Ok::<_, Error>(Player { name: word("trial")?, marker: word("mark")? });
        Ok(Cast([player()?, player()?, player()?]))
    }

    fn words(&self) -> [&str; 3] {
        [&self.0[0].marker, &self.0[0].name, &self.0[2].name]
    }
}
