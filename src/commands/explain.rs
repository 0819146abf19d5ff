//! `ppce explain`.

use config::Config;
use errors::Error;
use http::Method;

use crate::cli::ExplainArgs;
use crate::control::ControlClient;
use crate::operator;
use crate::registered_apps::add_registered;

/// Returns the exit status, which is 0 if the access is allowed and 1 if it is not.
pub async fn run(mut config: Config, args: &ExplainArgs) -> Result<u8, Error> {
    let ExplainArgs { user, address, app, write } = args;
    let accounts = operator::accounts(&config)?;
    add_registered(&mut config, &accounts.store)?;
    let id = accounts.find(user)?.id;
    // The labels that the user's instances and homes already carry also decide what is allowed.
    let mut held = match ControlClient::connect_if_running(&config).await? {
        Some(control) => control.call(Method::GET, &format!("/control/held/{}", id.0), &()).await?,
        None => Vec::new(),
    };
    held.extend(admin::home_labels(&accounts.store, id)?);
    let question = admin::Explain { user, address, app: app.as_deref(), write: *write };
    let people = question.load_people(&config, &accounts, &held)?;
    let explanation = admin::explain(&config, &people, &held, &question)?;
    outln!("{}", explanation.verdict)?;
    for reason in &explanation.reasons {
        outln!("  {reason}")?;
    }
    Ok(u8::from(!explanation.allowed))
}
