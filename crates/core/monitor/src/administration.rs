//! The handle with which the server creates the monitor, and with which operators and admins act on it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use audit::{Entry, Event};
use clock::Clock;
use config::Config;
use errors::Error;
use identity::UserDirectory;
use parking_lot::{Mutex, RwLock};
use policy::{Per, UserId};
use store::{Author, Digest};

use crate::credentials::CredentialCache;
use crate::instance::{Admitted, InstanceFactory, Registry};
use crate::placement::Placement;
use crate::rules::Rules;
use crate::state::{Current, Monitor};
use crate::storage::Storage;

/// The monitor's surroundings.
pub struct Environment {
    pub storage: Arc<dyn Storage>,
    pub placement: Arc<dyn Placement>,
    pub clock: Arc<dyn Clock>,
}

/// A command that the operator or a job runs in an instance of an app, with a user's rights.
pub struct CommandRequest<'a> {
    pub app: &'a str,
    pub user: &'a str,
    /// Who runs it. Each audit entry of the instance names them.
    pub operator: &'a str,
    /// Whether the instance takes the place of the user's own, and so has the user's home.
    pub with_home: bool,
}

/// The handle that changes what the monitor enforces, and from which the other handles are made.
#[derive(Clone)]
pub struct Administration {
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) instances: Arc<Registry>,
}

impl Administration {
    /// Creates a monitor. It admits nothing until [`Administration::install`] has given it apps.
    pub fn new(
        config: Arc<Config>,
        Environment { storage, placement, clock }: Environment,
    ) -> Administration {
        let rules = Rules::new(config, UserDirectory::new(clock.clone()));
        let monitor = Monitor {
            storage,
            placement,
            clock,
            current: RwLock::new(Current { rules, credentials: CredentialCache::default() }),
            revision: tokio::sync::Mutex::new(None),
            is_store_down: AtomicBool::new(false),
            token_uses: Mutex::default(),
        };
        Administration { monitor: Arc::new(monitor), instances: Arc::default() }
    }

    pub fn instance_factory(&self) -> InstanceFactory {
        InstanceFactory { monitor: self.monitor.clone(), registry: self.instances.clone() }
    }

    /// Calls `view` with the configuration and the users. Changes wait until it returns.
    pub fn view<T>(&self, view: impl FnOnce(&Config, &UserDirectory) -> T) -> T {
        let rules = &self.monitor.current.read().rules;
        view(&rules.config, &rules.people)
    }

    /// Calls `work` while no request is between its admission and the claim of its instance.
    pub fn without_admissions<T>(&self, work: impl FnOnce() -> T) -> T {
        let _exclusive = self.monitor.current.write();
        work()
    }

    /// Decides whether `user` may use an app, and calls `start` while that decision holds. This is how an
    /// operator starts a user's instance ahead of a request.
    pub fn admit_user<T>(
        &self,
        app: &str,
        user: &str,
        start: impl FnOnce(&Admitted<'_>) -> T,
    ) -> Result<T, Error> {
        self.admit_with(app, user, None, start)
    }

    /// Like [`Administration::admit_user`], for a command. `action` and `target` are in the audit log
    /// before `start` is called.
    pub async fn admit_command<T>(
        &self,
        request: &CommandRequest<'_>,
        (action, target): (&str, &str),
        start: impl FnOnce(&Admitted<'_>) -> T,
    ) -> Result<T, Error> {
        let entry =
            self.admit_with(request.app, request.user, Some(request), |admitted| Entry {
                operator: Some(request.operator.to_owned()),
                app: Some(request.app.to_owned()),
                people: admitted.user().iter().map(|user| user.id.0).collect(),
                ..Entry::new(Event::Manage, action).by(admitted.user()).on(target)
            })?;
        self.monitor.storage.record(vec![entry]).await?;
        self.admit_with(request.app, request.user, Some(request), start)
    }

    fn admit_with<T>(
        &self,
        app: &str,
        user: &str,
        command: Option<&CommandRequest<'_>>,
        start: impl FnOnce(&Admitted<'_>) -> T,
    ) -> Result<T, Error> {
        let rules = &self.monitor.current.read().rules;
        let user = rules.people.find(user)?;
        let app = rules.app(app).ok_or_else(|| rules.config.no_such_app(app))?;
        let is_fresh = command.is_some_and(|command| !command.with_home);
        let policy = policy::App {
            per: if is_fresh { Per::Request } else { app.policy.per },
            ..app.policy.clone()
        };
        let admission = rules.evaluator().admit(&policy, Some(user), None).map_err(|refusal| {
            Error::forbidden(format!("{:?} may not use app {:?}: {refusal}", user.name, app.name))
        })?;
        let mut admitted = Admitted::new(app, &admission, Some(user), rules.level_of(Some(user)));
        admitted.operator = command.map(|command| command.operator);
        Ok(start(&admitted))
    }

    /// Whether a user may add to the audit log today.
    pub fn has_log_share(&self, user: UserId) -> bool {
        self.monitor.has_log_share(&self.monitor.current.read().rules, || Author::User(user))
    }

    /// Whether the last attempt to read the store failed or is overdue.
    pub fn is_store_down(&self) -> bool {
        self.monitor.is_store_down.load(Relaxed)
    }

    /// Takes the tokens that have been used since the last call, each with the time.
    pub fn take_token_uses(&self) -> Vec<(Digest, i64)> {
        self.monitor.token_uses.lock().drain().collect()
    }
}
