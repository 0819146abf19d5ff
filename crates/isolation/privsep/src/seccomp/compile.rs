//! Compiles a filter to classic BPF.

use libc::{
    BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, sock_filter,
};

use super::filter::Rule;
use super::{Action, Condition, Filter, Program};

const AUDIT_ARCH: u32 = 0xc000_003e;
/// Calls of the x32 ABI have this bit set.
const FIRST_FOREIGN_CALL: u32 = 0x4000_0000;

// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

impl Filter {
    pub fn compile(&self) -> Program {
        let unconditional = |otherwise| Rule { cases: Vec::new(), otherwise };
        let default_action = unconditional(self.default_action);
        let foreign = unconditional(Action::Kill);
        // Each range runs from its call number up to the first number of the next range.
        let mut ranges = vec![(0, &default_action)];
        for (call, rule) in &self.calls {
            ranges.pop_if(|(first, _)| first == call);
            ranges.extend([(*call, rule), (call + 1, &default_action)]);
        }
        ranges.push((FIRST_FOREIGN_CALL, &foreign));
        ranges.dedup_by(|next, before| next.1 == before.1);

        let mut code = vec![
            load(ARCH),
            jump(BPF_JEQ, AUDIT_ARCH, 1, 0),
            return_action(Action::Kill),
            load(NUMBER),
        ];
        code.extend(compile_search(&ranges));
        Program(code)
    }
}

fn compile_search(ranges: &[(u32, &Rule)]) -> Vec<sock_filter> {
    let (low, high) = ranges.split_at(ranges.len() / 2);
    if low.is_empty() {
        return compile_rule(high[0].1);
    }
    let below = compile_search(low);
    let mut code = match u8::try_from(below.len()) {
        Ok(skip) => vec![jump(BPF_JGE, high[0].0, skip, 0)],
        Err(_) => vec![jump(BPF_JGE, high[0].0, 0, 1), jump(BPF_JA, below.len() as u32, 0, 0)],
    };
    code.extend(below);
    code.extend(compile_search(high));
    code
}

fn compile_rule(rule: &Rule) -> Vec<sock_filter> {
    let mut code = Vec::new();
    for conditions in &rule.cases {
        // A case is built backwards, so that each condition knows the distance to the next case.
        let mut case = vec![return_action(Action::Allow)];
        for condition in conditions.iter().rev() {
            case.splice(..0, compile_condition(*condition, case.len() as u8));
        }
        code.extend(case);
    }
    code.push(return_action(rule.otherwise));
    code
}

/// Emits code that falls through if the condition holds, and otherwise skips `rest` further
/// instructions.
fn compile_condition(condition: Condition, rest: u8) -> Vec<sock_filter> {
    let low = |argument: u8| load(ARGUMENTS + 8 * u32::from(argument));
    let high = |argument: u8| load(ARGUMENTS + 8 * u32::from(argument) + 4);
    match condition {
        Condition::Int(n, value) => vec![low(n), jump(BPF_JEQ, value.cast_unsigned(), 0, rest)],
        Condition::BitsClear(n, bits) => vec![low(n), jump(BPF_JSET, bits, rest, 0)],
        Condition::Within(n, first, last) => {
            vec![low(n), jump(BPF_JGE, first, 0, rest + 1), jump(BPF_JGT, last, rest, 0)]
        }
        Condition::Equals(n, value) => vec![
            high(n),
            jump(BPF_JEQ, (value >> 32) as u32, 0, rest + 2),
            low(n),
            jump(BPF_JEQ, value as u32, 0, rest),
        ],
        Condition::AtMost(n, value) => vec![
            high(n),
            jump(BPF_JGT, (value >> 32) as u32, rest + 3, 0),
            jump(BPF_JEQ, (value >> 32) as u32, 0, 2),
            low(n),
            jump(BPF_JGT, value as u32, rest, 0),
        ],
    }
}

fn load(offset: u32) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_ABS) as u16, jt: 0, jf: 0, k: offset }
}

fn jump(kind: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | kind) as u16, jt, jf, k }
}

fn return_action(action: Action) -> sock_filter {
    let k = match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Kill => libc::SECCOMP_RET_KILL_PROCESS,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(),
        Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
        Action::Trace => libc::SECCOMP_RET_TRACE,
    };
    sock_filter { code: BPF_RET as u16, jt: 0, jf: 0, k }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Runs classic BPF as the kernel does.
    fn run(program: &Program, arch: u32, call: u32, arguments: &[u64]) -> u32 {
        let mut words = vec![call, arch, 0, 0];
        words.extend(
            arguments.iter().flat_map(|argument| [*argument as u32, (argument >> 32) as u32]),
        );
        let mut at = 0;
        let mut a = 0;
        loop {
            let sock_filter { code, jt, jf, k } = program.0[at];
            let branch = |taken: bool| usize::from(if taken { jt } else { jf });
            at += 1 + match u32::from(code) {
                BPF_RET => return k,
                code if code == BPF_LD | BPF_ABS => {
                    a = words[k as usize / 4];
                    0
                }
                code => match code & !BPF_JMP {
                    BPF_JA => k as usize,
                    BPF_JEQ => branch(a == k),
                    BPF_JGE => branch(a >= k),
                    BPF_JGT => branch(a > k),
                    BPF_JSET => branch(a & k != 0),
                    other => panic!("unknown instruction {other}"),
                },
            };
        }
    }

    fn holds(condition: &Condition, arguments: &[u64]) -> bool {
        match *condition {
            Condition::Int(n, value) => arguments[usize::from(n)] as i32 == value,
            Condition::BitsClear(n, bits) => arguments[usize::from(n)] as u32 & bits == 0,
            Condition::Within(n, first, last) => {
                (first..=last).contains(&(arguments[usize::from(n)] as u32))
            }
            Condition::Equals(n, value) => arguments[usize::from(n)] == value,
            Condition::AtMost(n, value) => arguments[usize::from(n)] <= value,
        }
    }

    fn value() -> impl Strategy<Value = u64> {
        (0..3u64, 0..3u64).prop_map(|(high, low)| high << 32 | low)
    }

    fn rule() -> impl Strategy<Value = Rule> {
        let condition = (0..5, 0..3u8, value()).prop_map(|(kind, n, value)| match kind {
            0 => Condition::Int(n, value as i32),
            1 => Condition::BitsClear(n, value as u32),
            2 => Condition::Equals(n, value),
            3 => Condition::Within(n, (value >> 32) as u32, value as u32),
            _ => Condition::AtMost(n, value),
        });
        let action = select(vec![Action::Allow, Action::Kill, Action::Fail(1)]);
        (vec(vec(condition, 1..4), 0..3), action)
            .prop_map(|(cases, otherwise)| Rule { cases, otherwise })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_program_does_what_its_filter_says(
            calls in btree_map(0..100u32, rule(), 0..80), arguments in vec(value(), 3),
        ) {
            let filter = Filter { calls, default_action: Action::Notify };
            let program = filter.compile();
            for call in 0..102 {
                let expected = filter.calls.get(&call).map_or(filter.default_action, |rule| {
                    let mut cases = rule.cases.iter();
                    let is_met = |condition| holds(condition, &arguments);
                    let allowed = cases.any(|case| case.iter().all(is_met));
                    if allowed { Action::Allow } else { rule.otherwise }
                });
                prop_assert_eq!(run(&program, AUDIT_ARCH, call, &arguments), return_action(expected).k);
                let kill = return_action(Action::Kill).k;
                prop_assert_eq!(run(&program, AUDIT_ARCH, FIRST_FOREIGN_CALL | call, &arguments), kill);
                prop_assert_eq!(run(&program, 0x4000_0003, call, &arguments), kill);
            }
        }
    }
}
