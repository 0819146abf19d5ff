use config::Config;
use identity::Directory;

use crate::Error;
use crate::cli::Explain;

/// Exits with 0 if she may, and 1 if not.
pub fn explain(
    mut config: Config,
    Explain { user, address, app, write }: &Explain,
) -> Result<u8, Error> {
    let store = super::accounts(&config)?.store;
    super::apps::add_registered(&mut config, &store)?;
    let asked = monitor::Explain { user, address, app: app.as_deref(), write: *write };
    let explanation = monitor::explain(&config, &Directory::load(&store)?, &asked)?;
    say!("{}", explanation.verdict)?;
    explanation.reasons.iter().try_for_each(|reason| say!("  {reason}"))?;
    Ok((!explanation.allowed).into())
}
