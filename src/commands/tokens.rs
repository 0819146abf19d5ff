use config::Config;
use serde::Serialize;

use crate::cli::TokenCommand;
use crate::control::Control;
use crate::{Error, print};

#[derive(Serialize)]
struct Row {
    id: String,
    user: String,
    /// RFC 3339.
    created: String,
}

pub async fn run(config: &Config, command: TokenCommand) -> Result<(), Error> {
    let accounts = super::accounts(config)?;
    match command {
        TokenCommand::Create { user } => say!("{}", accounts.create_token(&user)?.expose()),
        TokenCommand::List { user, format } => {
            let rows = accounts.tokens(user.as_deref())?.into_iter().map(|token| Row {
                id: token.id,
                user: token.user,
                created: store::time(token.created),
            });
            let cells = |row: &Row| [row.id.clone(), row.user.clone(), row.created.clone()];
            print::list(&rows.collect::<Vec<_>>(), format.json, ["ID", "USER", "CREATED"], cells)
        }
        TokenCommand::Revoke { id } => {
            accounts.revoke_token(&id)?;
            Control::sync(config).await
        }
    }
}
