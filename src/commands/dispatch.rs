//! Loads the configuration, and calls the command that the arguments name.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use config::Config;
use errors::Error;
use server::InheritedSockets;

use super::{
    apps, audit_log, backup, benchmark, boot, check, data, db, demo, doctor, exec, explain, homes,
    images, init, instances, leaktest, logs, manual, nodes, relations, releases, run, serve,
    tokens, users,
};
use crate::cli::{Cli, Command, ReleaseCommand};

/// Runs a command, and returns its exit status.
pub async fn dispatch(cli: Cli) -> Result<u8, Error> {
    let config = || load_config(&cli.config);
    match cli.command {
        Command::Demo(args) => demo::run(args.listen).await?,
        Command::Run { per, clone, listen, command } => {
            run::run(&per, clone, listen.listen, &command, &cli.config).await?
        }
        Command::Init => init::run(&cli.config)?,
        Command::Check { start } => check::run(config()?, start).await?,
        Command::Doctor(format) => return doctor::run(format.json).await,
        Command::Serve(args) => {
            let inherited = InheritedSockets::from_env()?;
            serve::serve(inherited, config()?, args.listen).await?
        }
        Command::Reload => serve::reload(&config()?).await?,
        Command::User(command) => users::run(&config()?, command).await?,
        Command::Token(command) => tokens::run(&config()?, command).await?,
        Command::Relation(command) => relations::relation(&config()?, command).await?,
        Command::Consent(command) => relations::consent(&config()?, command).await?,
        Command::Emergency(command) => relations::emergency(&config()?, command).await?,
        Command::Data(command) => data::run(&config()?, command).await?,
        Command::Db(command) => return db::run(&config()?, command).await,
        Command::Home(command) => homes::run(config()?, command).await?,
        Command::Explain(args) => return explain::run(config()?, &args).await,
        Command::Release(ReleaseCommand::Run { name }) => releases::run(&config()?, &name).await?,
        Command::Audit(command) => audit_log::run(&cli.config, command).await?,
        Command::Backup { file } => backup::backup(&config()?, &file).await?,
        Command::Restore { file, replace } => backup::restore(&config()?, &file, replace)?,
        Command::App(command) => apps::run(config()?, command).await?,
        Command::Image(command) => images::run(config()?, command)?,
        Command::Completions { shell } => manual::completions(shell)?,
        Command::Manual => manual::page()?,
        Command::Ps { apps, format } => instances::list(&config()?, apps, format.json).await?,
        Command::Node(command) => nodes::run(&config()?, command).await?,
        Command::Start { app, user } => instances::start(&config()?, app, user).await?,
        Command::Stop { id, drain } => instances::stop(&config()?, &id, drain).await?,
        Command::Restart { app, wait, force } => {
            instances::restart(&config()?, &app, &wait, force).await?
        }
        Command::Exec(args) => return exec::run(&config()?, args).await,
        Command::Logs(args) => logs::run(&config()?, args).await?,
        Command::Leaktest(args) => return leaktest::run(config()?, args).await,
        Command::Bench(args) => benchmark::bench(config()?, &args).await?,
        Command::Plan(args) => benchmark::plan(config()?, &args).await?,
        Command::Boot(args) => return boot::run(&args).await,
    }
    Ok(0)
}

/// Loads the configuration. Root is refused if the state directory belongs to another user, because that
/// user's server could not open the files that root would create there.
fn load_config(file: &Path) -> Result<Config, Error> {
    let config = Config::load(file)?;
    match std::fs::metadata(&config.state).map(|metadata| metadata.uid()) {
        Ok(owner @ 1..) if rustix::process::geteuid().is_root() => {
            let state = config.state.display();
            Err(Error::invalid(format!("{state} belongs to user {owner}, and not to root"))
                .with_help(format!("run this as that user: sudo -u '#{owner}' ppce …")))
        }
        _ => Ok(config),
    }
}
