//! Validates the `about` setting, which says where a path names a person.

use policy::About;

use crate::error::Invalid;
use crate::route::Route;
use crate::spec::AboutSpec;

const PERSON: &str = "{person}";
const ALIAS: &str = "{alias}";

/// The paths that are about a person, and the category of what they show.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AboutPattern {
    /// The pattern as it is written.
    pub path: String,
    pub category: String,
    pub matcher: About,
    /// Whether the path names the person by an alias only, and never by a user's name.
    pub needs_alias: bool,
}

impl AboutPattern {
    pub(crate) fn new(spec: &AboutSpec, route: &Route) -> Result<AboutPattern, Invalid> {
        let AboutSpec { path, category } = spec.clone();
        Ok(AboutPattern {
            matcher: parse(&path, route)?,
            needs_alias: path.contains(ALIAS),
            path,
            category,
        })
    }
}

/// Parses a pattern such as `/players/{person}`, for an app that is served at `route`.
fn parse(pattern: &str, route: &Route) -> Result<About, Invalid> {
    let wrong = |why: &str, help: String| {
        Invalid::new("about", format!("the path {pattern:?} {why}")).help(help)
    };
    let segments: Vec<&str> = pattern.trim_end_matches('/').split('/').skip(1).collect();
    let literal = |segment: &&str| {
        !matches!(*segment, "" | "." | "..")
            && !segment.contains(|c: char| {
                c.is_control() || c.is_whitespace() || "%\\;?#{}*<>".contains(c)
            })
    };
    let halves: Vec<&[&str]> =
        segments.split(|segment| [PERSON, ALIAS].contains(segment)).collect();
    let is_plain = pattern.starts_with('/')
        && halves.concat().iter().all(|segment| *segment == "*" || literal(segment));
    let (before, after) = match halves[..] {
        [before, after] if is_plain => (before, after),
        _ => {
            let help = "write plain segments, * for any one segment, and one {person} or {alias}, as in \"/teams/*/players/{person}\"";
            return Err(wrong("is not a pattern", help.to_owned()));
        }
    };
    // A pattern that can never match would leave every path unchecked.
    let prefixed = pattern.starts_with(&format!("{}/", route.path));
    if !route.path.is_empty() && prefixed == route.strip_path {
        let with = if route.strip_path { "without" } else { "with" };
        return Err(wrong(
            "is not as the app receives it",
            format!("write it {with} {} in front", route.path),
        ));
    }
    Ok(About::new(before, after))
}
