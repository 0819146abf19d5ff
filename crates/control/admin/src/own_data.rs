//! What each user can do about their own credentials and data, and emergency access to another's.

use std::io::Write;

use audit::Actor;
use errors::Error;
use monitor::Authenticated;
use policy::UserId;
pub use store::{SessionInfo, Token};

use crate::handle::PortalHandle;

/// The ways in which a user can sign in.
pub struct SignInMethods {
    pub has_password: bool,
    pub has_provider: bool,
}

const MAX_ROW_BYTES: usize = 64 << 20;

impl PortalHandle {
    pub async fn sessions_of(&self, user: UserId) -> Result<Vec<SessionInfo>, Error> {
        Ok(self.store().search(move |store| store.sessions(user)).await?)
    }

    pub async fn tokens_of(&self, user: UserId) -> Result<Vec<Token>, Error> {
        Ok(self.store().search(move |store| store.tokens(Some(user))).await?)
    }

    pub async fn sign_in_methods(&self, user: UserId) -> Result<SignInMethods, Error> {
        let store::SignInMethods { has_password, has_provider } =
            self.store().search(move |store| store.sign_in_methods(user)).await?;
        Ok(SignInMethods { has_password, has_provider })
    }

    /// Audit-logs a user's download of their own records and rows, and returns a function that writes them as JSON
    /// Lines. That function blocks, and covers only the collections that the user is cleared for.
    pub async fn download(
        &self,
        caller: &Authenticated,
    ) -> Result<impl FnOnce(&mut dyn Write) -> Result<(), Error> + use<>, Error> {
        let proofs = self.monitor().authorize_download(caller).await?;
        let rows = self.own_rows(caller).await?;
        let store = self.store().blocking().clone();
        let name = caller.user.name.clone();
        Ok(move |mut to: &mut dyn Write| {
            proofs.iter().try_for_each(|proof| {
                store.each_record(proof, |key, record| {
                    Ok::<_, Error>(store::write_json_line(
                        &mut to,
                        proof.address().collection,
                        Some(&name),
                        &key,
                        record,
                    )?)
                })
            })?;
            Ok(to.write_all(rows.as_bytes())?)
        })
    }

    /// The rows are held in memory, so that a slow reader keeps no connection to a database.
    async fn own_rows(&self, caller: &Authenticated) -> Result<String, Error> {
        /// Each download takes a connection beside those of the pool.
        static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let mut rows = String::new();
        for (database, tables) in self.monitor().authorize_row_download(caller).await? {
            let add = |line: &str| {
                rows.extend([line, "\n"]);
                (rows.len() <= MAX_ROW_BYTES).then_some(()).ok_or_else(|| {
                    Error::conflict(
                        "your rows take more than 64 MiB; ask the operator to export them",
                    )
                })
            };
            let export = async {
                let _turn = TURN.lock().await;
                let owner = databases::Owner::connect(&database).await?;
                owner
                    .check_links(&identity::Accounts {
                        store: self.store().blocking().clone(),
                        by: Actor::System,
                    })
                    .await?;
                owner.verify().await?;
                owner.export((caller.user.id, &caller.user.name), Some(&tables), add).await
            };
            let slow = |_| Error::unavailable("a database does not answer");
            tokio::time::timeout(database.timeout, export).await.map_err(slow)??;
        }
        Ok(rows)
    }

    /// Opens a person's data to the caller in an emergency. Returns until when, in milliseconds since 1970.
    pub async fn open_emergency(
        &self,
        caller: &Authenticated,
        person: &str,
        reason: String,
    ) -> Result<i64, Error> {
        let user = &caller.user;
        identity::check_emergency_share(self.store().blocking(), user.id)?;
        let emergency = self.monitor().authorize_emergency(caller, person).await?;
        let until = emergency.until;
        self.editor(Actor::User(user.clone()))
            .open_emergency(user.clone(), emergency, reason)
            .await?;
        Ok(until)
    }
}
