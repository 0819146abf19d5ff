//! The life of an instance monitor: it is created with its instance, bound to an admission, checked again
//! after each change of rights, and ended.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};

use audit::Entry;
use config::App;
use parking_lot::Mutex;
use policy::{Admission, Ceiling, InstanceKey, Label, Refusal, User};
use telemetry::InstanceId;
use tokio::sync::SetOnce;

use super::backlog::Deferral;
use super::context::{Context, Principal};
use super::error::InstanceError;
use super::service_permit::ServicePermit;
use super::state::State;
use crate::rules::Rules;
use crate::state::Monitor;

/// The only authority that an instance has. It holds the instance's label.
pub struct InstanceMonitor {
    pub(super) monitor: Arc<Monitor>,
    registry: Arc<Registry>,
    control: Box<dyn InstanceControl>,
    pub(super) id: InstanceId,
    pub(super) app: Arc<str>,
    /// A spare or a template has no binding, and is refused all data and calls.
    pub(super) binding: OnceLock<Binding>,
    /// The only key that it may be bound to, if it runs in a process that has served that key before.
    reserved_for: OnceLock<InstanceKey>,
    /// The connections to services that it has made until then. Take this lock after the state's.
    pub(super) spare_permits: Mutex<Vec<Arc<ServicePermit>>>,
    pub(super) has_had_request: AtomicBool,
    pub(super) deferral: Deferral,
    /// Once this is set the instance is refused everything, though it may run for a moment yet.
    ended: SetOnce<()>,
    gone: SetOnce<()>,
    /// The instances that this one has called.
    pub(super) callees: Mutex<Vec<Weak<InstanceMonitor>>>,
    pub(super) open_calls: Mutex<Vec<Weak<OpenCall>>>,
}

/// The runtime's side of one instance.
pub trait InstanceControl: Send + Sync {
    /// Takes the instance out of service at once, and ends its processes within a moment.
    fn stop(&self, reason: EndReason);
}

/// Why the monitor ends an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndReason {
    /// A change of rights or of the policy no longer allows it.
    Revoked,
    /// It holds data of a person who is being erased.
    Erased,
    /// The instance that called it has ended.
    CallerEnded,
}

/// An admission that is current. It exists only while the monitor's lock is held.
pub struct Admitted<'a> {
    app: &'a App,
    admission: &'a Admission,
    user: Option<&'a User>,
    level: &'a str,
    /// The operator or the job that runs a command in the user's name.
    pub(crate) operator: Option<&'a str>,
}

/// The runtime's handle on the monitor. It creates the monitor of each new instance.
#[derive(Clone)]
pub struct InstanceFactory {
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) registry: Arc<Registry>,
}

/// The instances that are bound or have used a service, and are not yet gone. Revocation goes through this list.
#[derive(Default)]
pub(crate) struct Registry(Mutex<HashMap<InstanceId, Weak<InstanceMonitor>>>);

/// Whom an instance was claimed for.
pub(super) struct Binding {
    pub chain: Arc<Chain>,
    /// The instances through which this one was called, from the first on, each with its app.
    pub callers: Vec<(InstanceId, Arc<str>)>,
}

/// What an instance shares with all instances that it calls.
pub(super) struct Chain {
    pub key: InstanceKey,
    pub operator: Option<String>,
    pub state: Mutex<State>,
}

/// A call in progress, with the identity that its callee was told in the request's headers.
pub(super) struct OpenCall {
    pub callee: Arc<InstanceMonitor>,
    pub principal: Principal,
}

impl<'a> Admitted<'a> {
    pub(crate) fn new(
        app: &'a App,
        admission: &'a Admission,
        user: Option<&'a User>,
        level: &'a str,
    ) -> Admitted<'a> {
        Admitted { app, admission, user, level, operator: None }
    }

    pub fn app(&self) -> &'a App {
        self.app
    }

    pub fn admission(&self) -> &'a Admission {
        self.admission
    }

    /// None for an anonymous visitor.
    pub fn user(&self) -> Option<&'a User> {
        self.user
    }

    pub fn level(&self) -> &'a str {
        self.level
    }
}

impl InstanceFactory {
    pub fn create(
        &self,
        id: InstanceId,
        app: Arc<str>,
        control: Box<dyn InstanceControl>,
    ) -> Arc<InstanceMonitor> {
        Arc::new(InstanceMonitor {
            monitor: self.monitor.clone(),
            registry: self.registry.clone(),
            control,
            id,
            app,
            binding: OnceLock::new(),
            reserved_for: OnceLock::new(),
            spare_permits: Mutex::default(),
            has_had_request: AtomicBool::new(false),
            deferral: Deferral::default(),
            ended: SetOnce::new(),
            gone: SetOnce::new(),
            callees: Mutex::default(),
            open_calls: Mutex::default(),
        })
    }
}

impl Registry {
    pub fn all(&self) -> Vec<Arc<InstanceMonitor>> {
        let mut instances = self.0.lock();
        instances.retain(|_, instance| instance.strong_count() > 0);
        instances.values().filter_map(Weak::upgrade).collect()
    }
}

impl InstanceMonitor {
    pub fn id(&self) -> InstanceId {
        self.id
    }

    pub fn app(&self) -> &Arc<str> {
        &self.app
    }

    /// Binds the instance to an admission's key, for the rest of its life. A second call does nothing.
    pub fn bind(self: &Arc<Self>, admitted: &Admitted<'_>) {
        let admission = admitted.admission;
        let mut state = State::new(admission);
        let mut spare_permits = self.spare_permits.lock();
        state.adopt(&mut spare_permits);
        let operator = admitted.operator.map(str::to_owned);
        let chain = Chain { key: admission.key().clone(), operator, state: Mutex::new(state) };
        self.set_binding(Binding { chain: Arc::new(chain), callers: Vec::new() });
    }

    /// Decides whether `successor` may run in this instance's process, once that has been rewound. It may
    /// if this instance is gone, and both serve one request of the same signed-in user.
    pub fn pass_on_to(&self, successor: &InstanceMonitor) -> bool {
        let key = self.binding.get().map(|binding| &binding.chain.key);
        let Some(key @ InstanceKey::Fresh(Some(_))) = key else { return false };
        // `bind` holds this lock too.
        let _unchanging = successor.spare_permits.lock();
        self.gone.initialized()
            && self.app == successor.app
            && successor.reserved_for.get_or_init(|| key.clone()) == key
            && successor.binding.get().is_none_or(|binding| binding.chain.key == *key)
    }

    pub fn is_bound(&self) -> bool {
        self.binding.get().is_some()
    }

    pub fn label(&self) -> Label {
        self.with_state(|state| state.flow.label().clone()).unwrap_or_default()
    }

    /// Whether anything but a request has reached the instance. Its output may then hold personal data.
    pub fn has_had_data(&self) -> bool {
        self.with_state(|state| state.has_had_data).unwrap_or(false)
    }

    /// What the instance has lately been refused, newest first. It carries the instance's label.
    pub fn refusals(&self) -> Vec<(Refusal, Entry)> {
        self.with_state(|state| state.refusals.clone().into()).unwrap_or_default()
    }

    pub fn has_ended(&self) -> bool {
        self.ended.initialized()
    }

    /// The instance that called this one, if one did.
    pub fn caller(&self) -> Option<InstanceId> {
        self.binding.get()?.callers.last().map(|(id, _)| *id)
    }

    /// Whom the instance serves, and the names of its tags.
    pub fn whoami(&self) -> Result<(Principal, Vec<String>), InstanceError> {
        match self.with(|context, state| {
            Ok((context.principal(), context.rules.tag_names(state.flow.label())))
        }) {
            Err(InstanceError::Unclaimed) => Ok(Default::default()),
            result => result,
        }
    }

    /// Refuses the instance everything from now on, and ends all instances that it has called.
    pub fn end(&self) {
        if self.ended.set(()).is_err() {
            return;
        }
        self.spare_permits.lock().drain(..).for_each(|permit| permit.revoke());
        self.with_state(|state| match self.caller() {
            Some(_) => state.callee_count -= 1,
            None => {
                state.has_ended = true;
                state.close_services(|_| true);
            }
        });
        let callees = std::mem::take(&mut *self.callees.lock());
        for callee in callees.iter().filter_map(Weak::upgrade) {
            callee.revoke(EndReason::CallerEnded);
        }
    }

    /// The runtime calls this when nothing is left of the instance.
    pub fn mark_gone(&self) {
        self.end();
        self.registry.0.lock().remove(&self.id);
        let _ = self.gone.set(());
    }

    pub async fn until_gone(&self) {
        self.gone.wait().await;
    }

    /// Cuts the instance off from data at once, and has the runtime end it.
    pub(crate) fn revoke(&self, reason: EndReason) {
        self.control.stop(reason);
        self.end();
    }

    /// Whether the instance may go on running under `rules`.
    ///
    /// It also closes each connection to a service whose settings have changed, and ends each callee that
    /// is serving a call under other roles or another level than the user has now.
    pub(crate) fn recheck(&self, rules: &Rules, homes_set_aside: &[i64]) -> bool {
        self.recheck_spare(rules);
        if !self.is_bound() {
            return true;
        }
        let checked = self.with_rules(rules, |context, state| {
            state.close_services(|permit| !permit.is_current(&rules.config));
            state.flow.recheck(&context.ceiling, &context.app.policy)?;
            match &state.home {
                Some(home) if homes_set_aside.contains(&home.id) => Err(InstanceError::Ended),
                _ => Ok(context.principal()),
            }
        });
        let Ok(principal) = checked else { return false };
        let calls: Vec<_> = self.open_calls.lock().iter().filter_map(Weak::upgrade).collect();
        for call in calls.iter().filter(|call| call.principal != principal) {
            call.callee.revoke(EndReason::Revoked);
        }
        true
    }

    /// Returns false if the instance is bound already, or is reserved for another key.
    pub(super) fn set_binding(self: &Arc<Self>, binding: Binding) -> bool {
        let is_allowed = self.reserved_for.get().is_none_or(|key| *key == binding.chain.key);
        let is_first = is_allowed && self.binding.set(binding).is_ok();
        if is_first {
            self.register();
        }
        is_first
    }

    /// Has each later change of rights or of the policy check this instance.
    pub(super) fn register(self: &Arc<Self>) {
        self.registry.0.lock().insert(self.id, Arc::downgrade(self));
    }

    /// Locks the state without a check. Returns None if the instance is not bound.
    pub(super) fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.binding.get().map(|binding| work(&mut binding.chain.state.lock()))
    }

    /// Locks the current rules and the state, unless the instance is unbound or has ended.
    pub(super) fn with<T>(
        &self,
        work: impl FnOnce(&Context<'_>, &mut State) -> Result<T, InstanceError>,
    ) -> Result<T, InstanceError> {
        self.with_rules(&self.monitor.current.read().rules, work)
    }

    /// Does the same as [`InstanceMonitor::with`] for a caller that has locked the rules already.
    pub(super) fn with_rules<T>(
        &self,
        rules: &Rules,
        work: impl FnOnce(&Context<'_>, &mut State) -> Result<T, InstanceError>,
    ) -> Result<T, InstanceError> {
        let Binding { chain, callers } = self.binding.get().ok_or(InstanceError::Unclaimed)?;
        let app = rules.app(&self.app).ok_or(InstanceError::Ended)?;
        // The purpose of a whole chain of calls is that of the app that the user has opened.
        let first_app = match callers.first() {
            Some((_, name)) => rules.app(name).ok_or(InstanceError::Ended)?,
            None => app,
        };
        let user = chain.key.user().and_then(|id| rules.people.user(id));
        let scope = chain.key.scope(user).ok_or(InstanceError::Ended)?;
        let policy = &rules.config.policy;
        if !policy
            .fits_under(policy.effective_level(scope.level()), self.monitor.placement.ceiling())
        {
            return Err(InstanceError::Ended);
        }
        let mut state = chain.state.lock();
        if state.has_ended || self.has_ended() {
            return Err(InstanceError::Ended);
        }
        let ceiling = Ceiling {
            evaluator: rules.evaluator(),
            scope,
            purpose: first_app.policy.purpose.as_deref(),
        };
        let context = Context {
            rules,
            instance: self.id,
            app,
            ceiling,
            user,
            operator: chain.operator.as_deref(),
            request: state.requests.only(),
        };
        work(&context, &mut state)
    }
}
