use config::Config;

use super::check::Inspector;
use super::data::Desk;
use crate::Error;

pub async fn run(config: &Config, name: &str) -> Result<(), Error> {
    let release = config.releases.get(name).ok_or_else(|| {
        let help = match config::nearest(name, config.releases.keys().map(String::as_str)) {
            Some(near) => format!("did you mean {near:?}?"),
            None => "`ppce check` shows the releases".to_owned(),
        };
        Error::usage(format!("there is no release {name:?}\n  help: {help}"))
    })?;
    let (desk, inspector) = (Desk::new(config)?, Inspector::new(config, &[])?);
    desk.adopt_policy().await?;
    let address =
        release::run(desk.accounts.store, &inspector.host, config, release, desk.accounts.by).await;
    say!(
        "{}",
        address.map_err(|error| Error::failed(format!("release {name:?} did not run: {error}")))?
    )
}
