//! Finds values that an app draws anew for each request, and that two instances drew alike.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Step;
use super::stage::Visit;

/// A shorter value could be the same by chance, or be a count.
const SHORTEST: usize = 6;

#[derive(Default, Serialize)]
pub(super) struct Comparison {
    /// Values that change from one request to the next.
    pub compared: usize,
    /// The steps at which one of them was the same in two users' instances.
    pub repeated: BTreeSet<String>,
    /// The steps that show a value from the app's start, which all copies have in common.
    pub from_the_start: BTreeSet<String>,
}

/// `shared` is a visit to an instance of another start, which shows what changes and what does not.
pub(super) fn compare(steps: &[Step], hers: &Visit, his: &Visit, shared: &Visit) -> Comparison {
    let mut comparison = Comparison::default();
    for (index, step) in steps.iter().enumerate() {
        let once = [hers, his, shared].map(|visit| words(&visit.answers[index].text));
        let ([hers, his, first], again) = (once, words(&shared.answers[steps.len() + index].text));
        for ((hers, his), (first, again)) in hers.zip(his).zip(first.zip(again)) {
            let looks_random =
                hers.len() >= SHORTEST && (hers.len() >= 16 || hers.contains(char::is_numeric));
            if looks_random && first != again {
                comparison.compared += 1;
                comparison.repeated.extend((hers == his).then(|| step.to_string()));
            } else if looks_random && hers == his && hers != first {
                comparison.from_the_start.insert(step.to_string());
            }
        }
    }
    comparison
}

/// A number, a UUID or a piece of Base64 is one word.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_+/.".contains(c))
        .filter(|word| !word.is_empty())
}
