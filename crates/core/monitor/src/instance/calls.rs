//! Calls from an instance to another app. The callee belongs to the caller, and shares its label.

use std::cell::Cell;
use std::sync::Arc;

use audit::Event;
use config::App;
use policy::{InstanceKey, Label, Refusal};

use super::context::{Context, Operation, Principal};
use super::error::InstanceError;
use super::monitor::{Binding, InstanceMonitor, OpenCall};
use super::state::State;

/// The length of the longest chain of calls.
pub const MAX_CALL_DEPTH: usize = 8;
/// The number of instances that one instance may have called at a time, directly or not.
const MAX_CALLEES: usize = 64;

/// A call that the policy has allowed, and for which the runtime is to find an instance.
pub struct CallTicket<'a> {
    caller: &'a InstanceMonitor,
    binding: &'a Binding,
    app: &'a App,
    callee_count: usize,
    new_callee: Cell<Option<Arc<InstanceMonitor>>>,
}

/// The right to make one call. While it is held, the callee is ended if the user's roles or level change.
pub struct CallPermit {
    app: Arc<App>,
    call: Arc<OpenCall>,
}

impl CallTicket<'_> {
    pub fn app(&self) -> &App {
        self.app
    }

    /// The key of the first instance in the chain, against which a callee counts.
    pub fn key(&self) -> &InstanceKey {
        &self.binding.chain.key
    }

    /// Fails if the caller may not have one more callee.
    pub fn check_capacity(&self) -> Result<(), InstanceError> {
        if self.callee_count >= MAX_CALLEES {
            let why = format!("an instance has at most {MAX_CALLEES} callees at a time");
            return Err(InstanceError::Unavailable(why));
        }
        Ok(())
    }

    /// Makes an unbound instance a callee of the caller.
    pub fn bind(&self, callee: &Arc<InstanceMonitor>) {
        let mut callers = self.binding.callers.clone();
        callers.push((self.caller.id, self.caller.app.clone()));
        if callee.set_binding(Binding { chain: self.binding.chain.clone(), callers }) {
            self.new_callee.set(Some(callee.clone()));
        }
    }
}

impl CallPermit {
    pub fn app(&self) -> &App {
        &self.app
    }

    /// The identity to tell the callee in the request's headers.
    pub fn principal(&self) -> &Principal {
        &self.call.principal
    }
}

impl InstanceMonitor {
    /// Decides a call to `app`, which will receive `path`.
    ///
    /// `find_callee` returns an earlier callee, or binds a new one. It runs under the monitor's locks.
    pub async fn call<T>(
        &self,
        app: &str,
        path: &str,
        find_callee: impl FnOnce(&CallTicket<'_>) -> Result<(Arc<InstanceMonitor>, T), InstanceError>,
    ) -> Result<(CallPermit, T), InstanceError> {
        let call = Operation::new(Event::Call, "call", app);
        let (permit, pending) = self
            .decide(|context, state| {
                if !context.app.policy.calls.contains(app) {
                    let refusal = Refusal::Undeclared { list: "calls", name: app.to_owned() };
                    return Err(context.refuse(call, &Label::default(), refusal));
                }
                let callee_app = context.rules.app(app).filter(|app| !app.keeps_home());
                let callee_app = callee_app.ok_or(InstanceError::NoSuchApp)?;
                let binding = self.check_chain(app)?;
                let subject = (context.rules.subject_of(callee_app, path))
                    .map_err(|_| InstanceError::Invalid("the path is ambiguous".into()))?;
                // A path that names a person is a read of that person's data through the callee.
                let (logged_in, operation) = match subject {
                    Some(_) => (
                        Context { app: callee_app, ..*context },
                        Operation::new(Event::Read, "request", app),
                    ),
                    None => (*context, call),
                };
                let label = callee_app.policy.label_about(subject.as_ref());
                let (caller, callee) = (&context.app.policy, (app, &callee_app.policy));
                let effect = (state.flow.call(&context.ceiling, caller, callee, subject.as_ref()))
                    .map_err(|refusal| logged_in.refuse(operation, &label, refusal))?;
                let mut pending = logged_in.apply_allowed(state, operation, label, effect);
                if subject.is_some() {
                    pending.entries.push(context.entry(call));
                }

                let ticket = CallTicket {
                    caller: self,
                    binding,
                    app: callee_app,
                    callee_count: state.callee_count,
                    new_callee: Cell::new(None),
                };
                let found = find_callee(&ticket);
                match ticket.new_callee.take() {
                    Some(callee) => self.add_callee(state, &callee),
                    // Only the first call to each callee is logged as a call.
                    None if found.is_ok() => {
                        pending.entries.retain(|entry| entry.event != Event::Call)
                    }
                    None => {}
                }
                let permit = found.and_then(|(callee, value)| {
                    Ok((self.open_call(context, callee_app, callee)?, value))
                });
                Ok((permit, pending))
            })
            .await?;
        // The label has risen, so the entries are written even if there is no callee.
        self.wait_durable(pending).await?;
        permit
    }

    /// Whether the decision on a call to `app` depends on the call's path.
    pub fn needs_path_to_call(&self, app: &str) -> bool {
        let needs_path = self.with(|context, _| {
            let has_about = context.rules.app(app).is_some_and(|app| app.has_about());
            Ok(has_about && context.app.policy.calls.contains(app))
        });
        needs_path.unwrap_or(false)
    }

    /// Refuses a call that would make a cycle, or too long a chain.
    fn check_chain(&self, app: &str) -> Result<&Binding, InstanceError> {
        let binding = self.binding.get().ok_or(InstanceError::Unclaimed)?;
        if *self.app == *app || binding.callers.iter().any(|(_, caller)| **caller == *app) {
            return Err(InstanceError::Loop(format!(
                "app {app:?} is already in this chain of calls"
            )));
        }
        if binding.callers.len() >= MAX_CALL_DEPTH {
            return Err(InstanceError::Loop(format!("calls go at most {MAX_CALL_DEPTH} deep")));
        }
        Ok(binding)
    }

    fn add_callee(&self, state: &mut State, callee: &Arc<InstanceMonitor>) {
        state.callee_count += 1;
        state.adopt(&mut callee.spare_permits.lock());
        let mut callees = self.callees.lock();
        callees.retain(|callee| callee.strong_count() > 0);
        callees.push(Arc::downgrade(callee));
    }

    fn open_call(
        &self,
        context: &Context<'_>,
        app: &Arc<App>,
        callee: Arc<InstanceMonitor>,
    ) -> Result<CallPermit, InstanceError> {
        // The runtime has chosen this instance, and is not trusted to have chosen the right one.
        if callee.caller() != Some(self.id) || *callee.app != app.name {
            return Err(Refusal::NotAllowed.into());
        }
        let call = Arc::new(OpenCall { callee, principal: context.principal() });
        let mut open_calls = self.open_calls.lock();
        open_calls.retain(|call| call.strong_count() > 0);
        open_calls.push(Arc::downgrade(&call));
        Ok(CallPermit { app: app.clone(), call })
    }
}
