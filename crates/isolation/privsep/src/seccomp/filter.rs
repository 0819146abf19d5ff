//! A filter as data: the rule for each system call.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allow,
    Kill,
    Fail(i32),
    /// Suspends the call, and notifies the process that holds the filter's listener.
    Notify,
    /// Stops the thread for its tracer. Unlike with `Notify`, no signal can interrupt the wait.
    Trace,
}

/// A condition on one system call argument. The first field is the argument's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The argument equals this `int`. Only the low 32 bits are compared, as the kernel ignores the
    /// rest.
    Int(u8, i32),
    /// None of these bits is set in the low 32 bits of the argument.
    BitsClear(u8, u32),
    /// The low 32 bits of the argument are between these two values, or equal to either.
    Within(u8, u32, u32),
    Equals(u8, u64),
    AtMost(u8, u64),
}

/// The rule for one system call. The call is allowed if all the conditions of any one case hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rule {
    pub(super) cases: Vec<Vec<Condition>>,
    pub(super) otherwise: Action,
}

#[derive(Clone, Debug)]
pub struct Filter {
    pub(super) calls: BTreeMap<u32, Rule>,
    pub(super) default_action: Action,
}

impl Filter {
    /// Creates a filter that applies `default_action` to each call without a rule. A call of
    /// another ABI always kills the process.
    pub fn new(default_action: Action) -> Filter {
        Filter { calls: BTreeMap::new(), default_action }
    }

    /// Sets the action for a call whose arguments match no case from [`Filter::allow_if`].
    pub fn set(&mut self, call: i64, action: Action) {
        self.rule(call).otherwise = action;
    }

    pub fn allow_if(&mut self, call: i64, conditions: &[Condition]) {
        self.rule(call).cases.push(conditions.to_vec());
    }

    fn rule(&mut self, call: i64) -> &mut Rule {
        let otherwise = self.default_action;
        self.calls.entry(call as u32).or_insert(Rule { cases: Vec::new(), otherwise })
    }
}
