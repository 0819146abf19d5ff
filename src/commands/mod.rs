mod apps;
mod backup;
mod boot;
mod check;
mod data;
mod demo;
mod doctor;
mod explain;
mod facts;
mod homes;
mod imports;
mod init;
mod instances;
mod leaktest;
mod log;
mod releases;
mod rights;
mod run;
mod tokens;
mod trial;
mod users;

use std::sync::Arc;

use audit::Actor;
use config::Config;
use http::Method;
use identity::Accounts;
use portal::api::Reloaded;
use store::Store;

pub use leaktest::Step;

use crate::Error;
use crate::cli::{Cli, Command, ReleaseCommand};
use crate::control::Control;
use crate::server::{self, Hangup, Server};

/// Returns the status to exit with.
pub async fn run(cli: Cli) -> Result<u8, Error> {
    let config = || Config::load(&cli.config);
    match cli.command {
        Command::Demo(listen) => demo::demo(listen.listen).await?,
        Command::Run { per, clone, listen, command } => {
            run::run(&per, clone, listen.listen, &command, &cli.config).await?
        }
        Command::Init => init::init(&cli.config)?,
        Command::Check => check::check(config()?).await?,
        Command::Doctor(format) => return doctor::doctor(format.json).await,
        Command::Serve(listen) => {
            let config = config()?;
            let listener = server::listen(listen.listen.unwrap_or(config.listen))?;
            Server::start(config, listener, &[]).await?.run(Hangup::Reload).await?;
        }
        Command::Reload => {
            let control = Control::connect(&config()?).await?;
            let reloaded: Reloaded = control.ask(Method::POST, "/api/v1/reload", &()).await?;
            reloaded.warnings.iter().for_each(|warning| note!("warning: {warning}"));
            note!("reloaded");
        }
        Command::User(command) => users::run(&config()?, command).await?,
        Command::Token(command) => tokens::run(&config()?, command).await?,
        Command::Relation(command) => facts::relation(&config()?, command).await?,
        Command::Consent(command) => facts::consent(&config()?, command).await?,
        Command::Emergency(command) => facts::emergency(&config()?, command).await?,
        Command::Data(command) => data::run(&config()?, command).await?,
        Command::Home(command) => homes::run(config()?, command).await?,
        Command::Explain(asked) => return explain::explain(config()?, &asked),
        Command::Release(ReleaseCommand::Run { name }) => releases::run(&config()?, &name).await?,
        Command::Audit(command) => log::run(&cli.config, command).await?,
        Command::Backup { file } => backup::backup(&config()?, &file).await?,
        Command::Restore { file, replace } => backup::restore(&config()?, &file, replace)?,
        Command::App(command) => apps::run(config()?, command).await?,
        Command::Ps(format) => instances::list(&config()?, format.json).await?,
        Command::Start { app, user } => instances::start(&config()?, app, user).await?,
        Command::Stop { id } => instances::stop(&config()?, &id).await?,
        Command::Logs { id } => instances::logs(&config()?, &id).await?,
        Command::Leaktest(asked) => return leaktest::leaktest(config()?, asked).await,
        Command::Boot(boot) => return boot::boot(&boot).await,
    }
    Ok(0)
}

fn accounts(config: &Config) -> Result<Accounts, Error> {
    Ok(Accounts { store: Arc::new(Store::open(&config.state)?), by: operator() })
}

fn operator() -> Actor {
    Actor::Operator(crate::control::account())
}
