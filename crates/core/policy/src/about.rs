//! Finds the person whom a request's path is about.
//!
//! Apps differ in how they read a path: some decode it before they split it, or twice; some ignore
//! letter case, empty segments or what follows a semicolon; some take a backslash for a slash. So a
//! path is first read in the loosest way. If it then names a person, the strictest reading must
//! agree.

use percent_encoding::percent_decode_str;

/// A path that still changes after this many rounds of decoding is refused.
const MAX_DECODINGS: usize = 4;

/// Stands for any one segment in a pattern.
const ANY: &str = "*";

/// A pattern such as `/teams/*/players/{person}`. It also matches every path under it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct About {
    /// The segments on either side of the person, with letter case folded.
    before: Vec<String>,
    after: Vec<String>,
}

/// Two apps could read the path as being about different people.
#[derive(Debug, PartialEq, Eq)]
pub struct AmbiguousPath;

impl About {
    /// A pattern with these segments before and after the person's name.
    pub fn new(before: &[&str], after: &[&str]) -> About {
        let folded =
            |segments: &[&str]| segments.iter().map(|segment| fold_case(segment)).collect();
        About { before: folded(before), after: folded(after) }
    }

    /// Returns the name of the person in `path`, which must be as the app will receive it.
    pub fn person(&self, path: &str) -> Result<Option<String>, AmbiguousPath> {
        let decoded = decode_fully(path)?;
        let loose: Vec<&str> = decoded
            .split(['/', '\\'])
            .map(strip_ignored)
            .filter(|segment| !segment.is_empty())
            .collect();
        // A URL parser takes what follows two slashes for a host, and starts the path after that.
        let has_host = matches!(decoded.as_bytes(), [_, b'/' | b'\\', ..]);
        if has_host || loose.iter().any(|segment| matches!(*segment, "." | "..")) {
            return Err(AmbiguousPath);
        }
        // From the first `*` on, readings that disagree on the number of segments could differ in
        // whether they match at all.
        let literal = self.before.split(|segment| segment == ANY).next().unwrap_or_default();
        if !starts_with(loose.iter().copied(), literal) {
            return Ok(None);
        }
        let length = self.before.len() + 1 + self.after.len();
        let sent = path.trim_end_matches('/').split('/').skip(1).take(length);
        let sent: Vec<String> = sent.map(decode).collect();
        if !sent.iter().eq(loose.iter().take(length)) {
            return Err(AmbiguousPath);
        }
        if !starts_with(loose.iter().copied(), &self.before) {
            return Ok(None);
        }
        // Routers commonly take "chart.json" for "chart".
        let mut rest = loose.iter().skip(self.before.len()).copied();
        let name = rest.next();
        let same = |wanted: &String| {
            let segment = rest.next().map(fold_case).unwrap_or_default();
            let more = segment.strip_prefix(&**wanted);
            wanted == ANY || more.is_some_and(|more| more.is_empty() || more.starts_with('.'))
        };
        Ok(name.filter(|_| self.after.iter().all(same)).map(str::to_owned))
    }
}

fn starts_with<'a>(mut segments: impl Iterator<Item = &'a str>, wanted: &[String]) -> bool {
    wanted.iter().all(|wanted| {
        segments.next().is_some_and(|segment| wanted == ANY || fold_case(segment) == *wanted)
    })
}

/// Strips from a segment what some apps ignore.
pub(crate) fn strip_ignored(segment: &str) -> &str {
    segment.split(|c: char| c == ';' || c.is_control()).next().unwrap_or_default().trim()
}

fn fold_case(text: &str) -> String {
    text.to_uppercase().to_lowercase()
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

pub(crate) fn decode_fully(path: &str) -> Result<String, AmbiguousPath> {
    let mut text = path.to_owned();
    for _ in 0..MAX_DECODINGS {
        let next = decode(&text);
        if next == text {
            return Ok(text);
        }
        text = next;
    }
    Err(AmbiguousPath)
}
