//! The `ppce` command. The same binary also runs as the launchers and helpers that the server starts.

#![forbid(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("ppce runs on Linux on x86-64 only");

#[macro_use]
mod print;

mod builtins;
mod cli;
mod commands;
mod control;
mod input;
mod inspector;
mod operator;
mod registered_apps;

use std::pin::Pin;
use std::process::ExitCode;

use clap::Parser;
use errors::{Error, Kind};
use privsep::HelperRole;
use privsep::channel::Channel;
use runtime::{HELPER_LAUNCHER, SANDBOX_LAUNCHER, TEMPLATE, TENDER_LAUNCHER};

const MAX_BLOCKING_THREADS: usize = 64;

#[global_allocator]
static ALLOCATOR: privsep::Allocator = privsep::Allocator;

fn main() -> ExitCode {
    // A launcher is recognised before anything is initialised, because it must stay small and have only
    // one thread.
    let launched = |result: Result<(), privsep::Error>| result.map(|()| 0).map_err(Error::from);
    let result = match std::env::args_os().nth(1).as_ref().and_then(|word| word.to_str()) {
        Some(SANDBOX_LAUNCHER) => launched(sandbox::launcher_main(datafs::SERVER)),
        Some(TEMPLATE) => launched(snapshot::template_main()),
        Some(sandbox::HOME_MOUNT) => launched(sandbox::home_mount_main()),
        Some(TENDER_LAUNCHER) => launched(solo5::launcher_main()),
        Some(HELPER_LAUNCHER) => {
            proxy::prepare_relays();
            sql_parser::prepare();
            launched(privsep::helper_main(run_helper))
        }
        _ => run_command(cli::Cli::parse()),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        if telemetry::log::is_json() {
            tracing::error!("{error}");
        } else {
            errln!("error: {error}");
        }
        // Wrong usage or configuration has an exit status of its own.
        if error.kind() == Kind::Invalid { 2 } else { 1 }
    }))
}

fn run_helper(role: HelperRole, channel: Channel) -> Pin<Box<dyn Future<Output = ()>>> {
    match role {
        HelperRole::Relay => Box::pin(async { _ = proxy::relay_main(channel).await }),
        HelperRole::InstanceHelper => Box::pin(instance_api::instance_helper_main(channel)),
        HelperRole::Signer => Box::pin(tls::signer_main(channel)),
        HelperRole::SqlParser => Box::pin(sql_parser::parser_main(channel)),
    }
}

fn run_command(cli: cli::Cli) -> Result<u8, Error> {
    telemetry::log::init();
    // This event loop has one thread. The gateway starts another for each further core.
    let runtime = tasks::event_loop(MAX_BLOCKING_THREADS)?;
    let result = runtime.block_on(commands::dispatch(cli));
    runtime.shutdown_background();
    result
}
