//! `ppce bench` and `ppce plan`.

use std::fs;
use std::io::{self, IsTerminal};

use benchmark::{BenchRun, Options, PlanTarget, Progress};
use config::Config;
use errors::{Context, Error, Kind};
use measure::ReportLayout;
use serde::Serialize;

use crate::cli::{BenchArgs, PlanArgs};
use crate::registered_apps::app_under_test;
use crate::{operator, print};

pub async fn bench(config: Config, args: &BenchArgs) -> Result<(), Error> {
    let report = benchmark::bench(prepare(config, args)?).await?;
    publish("bench", args, &report, &report.layout())
}

pub async fn plan(config: Config, args: &PlanArgs) -> Result<(), Error> {
    let target = PlanTarget {
        users: args.users,
        rate: args.rate,
        cores: args.cores,
        memory_bytes: args.memory,
    };
    let report = benchmark::plan(prepare(config, &args.bench)?, target).await?;
    publish("plan", &args.bench, &report, &report.layout())
}

/// Checks the arguments, including that the reports can be written, before anything is measured.
fn prepare(config: Config, args: &BenchArgs) -> Result<BenchRun, Error> {
    let tested = app_under_test(config, &args.app, args.roles.clone())?;
    fs::create_dir_all(&args.out).and_then(|()| tempfile::tempfile_in(&args.out)).map_err(
        |error| {
            Error::wrap(Kind::Invalid, error)
                .prefixed(format_args!("cannot write to {}", args.out.display()))
                .with_help("name another directory with --out")
        },
    )?;
    for service in &tested.app.policy.uses {
        errln!("warning: the load reaches the real service {service:?}");
    }
    let options = Options {
        request: args.path.clone(),
        step_duration: args.duration,
        connections: args.connections.into(),
    };
    // A measurement stops many instances, and the line for each would bury its progress.
    telemetry::log::only_warnings();
    let mut bar = print::progress_bar("measuring");
    BenchRun::new(
        tested,
        options,
        operator::launch(),
        move |Progress { done, total, description }| {
            if io::stderr().is_terminal() {
                bar(done, total);
            } else {
                errln!("[{}/{total}] {description}", done + 1);
            }
        },
    )
}

/// Prints the report before it writes the files, so that a full disk does not lose the result.
fn publish(
    command: &str,
    args: &BenchArgs,
    report: &impl Serialize,
    layout: &ReportLayout,
) -> Result<(), Error> {
    let json = print::pretty_json(&[report])?;
    if args.format.json {
        outln!("{json}")?;
    } else {
        outln!("{}", layout.text())?;
    }
    let html = layout.html().map_err(|error| Error::wrap(Kind::Internal, error))?;
    for (extension, text) in [("json", json + "\n"), ("html", html)] {
        let file = args.out.join(format!("{command}-{}.{extension}", args.app));
        fs::write(&file, text).context(format_args!("cannot write {}", file.display()))?;
        errln!("wrote {}", file.display());
    }
    Ok(())
}
