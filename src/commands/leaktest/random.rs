//! Finds values that an app draws anew for each request, and that two instances drew alike.
//!
//! The shared instance is another start of the app. So what both users get from their own instances,
//! and neither gets from it, is no fixed text: it was made as the app started, or was drawn twice.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Step;
use super::visit::Answer;

/// A shorter value could be the same by chance.
const SHORTEST: usize = 6;
/// For one with no digit, which could be a word.
const SHORTEST_OF_LETTERS: usize = 10;

#[derive(Default, Serialize)]
pub(super) struct Comparison {
    /// Values that differ between two users of the shared instance.
    pub compared: usize,
    /// Each step at which two users' instances gave the same such value, with the value.
    pub repeated: BTreeSet<String>,
    /// The steps that show a value from the app's start, which all copies have in common.
    pub from_the_start: BTreeSet<String>,
}

type Values<'a> = BTreeSet<&'a str>;

/// Each pair has the answers of two users, who have made the same requests.
pub(super) fn compare(steps: &[Step], own: [&[Answer]; 2], shared: [&[Answer]; 2]) -> Comparison {
    let [in_own, in_shared] = [own, shared].map(|pair| values(pair.into_iter().flatten()));
    let mut comparison = Comparison::default();
    for (index, step) in steps.iter().enumerate() {
        let [own, shared] = [own, shared]
            .map(|pair| pair.map(|all| Vec::from_iter(all.iter().filter(|it| it.step == index))));
        // A request that fails when shared has other text there.
        if !own[0].iter().map(|it| it.status).eq(shared[0].iter().map(|it| it.status)) {
            continue;
        }
        let [[hers, his], [hers_shared, his_shared]] =
            [&own, &shared].map(|pair| pair.each_ref().map(|it| values(it.iter().copied())));
        let changing = &hers_shared - &his_shared;
        comparison.compared += changing.len();

        let alike = &(&hers & &his) - &in_shared;
        let starts = &(&hers_shared & &his_shared) - &in_own;
        let mut repeated = Values::new();
        if count(&own[0], &alike) > count(&shared[0], &starts) {
            repeated = alike;
        } else if !alike.is_empty() {
            comparison.from_the_start.insert(step.to_string());
        }
        // With a fixed seed, each start draws the same, and only the shared one goes on to others.
        let seeded = &(&hers & &his) & &changing;
        repeated.extend(seeded.into_iter().filter(|it| it.contains(char::is_numeric)));
        repeated.retain(|value| !is_count(value, [&in_own, &in_shared]));
        comparison.repeated.extend(repeated.first().map(|value| format!("{step}: {value}")));
    }
    comparison
}

fn values<'a>(answers: impl Iterator<Item = &'a Answer>) -> Values<'a> {
    answers.flat_map(|answer| pieces(&answer.impersonal)).filter(|it| looks_random(it)).collect()
}

fn pieces(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
}

/// How many values these pieces make up. A UUID, or a stretch of Base64, is one.
fn count(answers: &[&Answer], wanted: &Values<'_>) -> usize {
    let ends = |c: char| !c.is_ascii_alphanumeric() && !"-_+/.".contains(c);
    let whole = answers.iter().flat_map(|answer| answer.impersonal.split(ends));
    whole.filter(|whole| pieces(whole).any(|it| wanted.contains(it))).collect::<Values<'_>>().len()
}

fn looks_random(piece: &str) -> bool {
    let unsayable =
        || piece.split(|c| "aeiouAEIOU".contains(c)).any(|consonants| consonants.len() > 3);
    match piece.contains(char::is_numeric) {
        true => piece.len() >= SHORTEST,
        false => piece.len() >= SHORTEST_OF_LETTERS && unsayable(),
    }
}

/// Each instance counts for itself, so such a number is bound to repeat.
fn is_count(value: &str, seen: [&Values<'_>; 2]) -> bool {
    let (stem, digits) = value.split_at(value.trim_end_matches(char::is_numeric).len());
    let beside = |by: i128| {
        let other = digits.parse::<i128>().ok().and_then(|number| number.checked_add(by));
        let other = other.map(|other| format!("{stem}{other:0width$}", width = digits.len()));
        other.is_some_and(|other| seen.iter().any(|values| values.contains(&*other)))
    };
    digits.starts_with("000") || beside(1) || beside(-1)
}
