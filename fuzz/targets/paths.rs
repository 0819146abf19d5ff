//! Fuzzes the parsing of record addresses and request paths. Whichever way an app's router reads a path,
//! it must not find a different person in it than the one for whom ppce has checked access.

#![no_main]

use std::path::{Component, Path};
use std::sync::LazyLock;

use config::Config;
use percent_encoding::percent_decode_str;

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    Config::parse("ppce.toml".as_ref(), include_str!("../clinic.toml").to_owned()).unwrap()
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let part = identity::escape(text);
    assert!(!part.contains('/') && !matches!(&*part, "." | ".."));
    assert_eq!(identity::unescape(&part), text);

    if let Ok(address) = import::Address::parse(text, &CONFIG.policy)
        && let Ok(key) = address.record_key()
    {
        assert!(
            Path::new(key.as_str()).components().all(|part| matches!(part, Component::Normal(_)))
        );
        let person = address.person.as_deref();
        let written = import::Address::format(&address.collection, person, key.as_str());
        let again = import::Address::parse(&written, &CONFIG.policy).unwrap();
        assert_eq!((again.person.as_deref(), again.key.as_ref()), (person, Some(key)));
    }

    let path = proxy::fuzz::normalize(&format!("/{text}"));
    assert_eq!(proxy::fuzz::normalize(&path), path);
    let Ok(checked) = CONFIG.apps["app"].about[0].matcher.person(&path) else { return };
    for quirks in 0..64 {
        let routed = person_seen_by_router(&path, quirks);
        assert!(routed.is_none() || routed == checked, "{quirks:06b}: {routed:?}, not {checked:?}");
    }
});

// The ways in which some real routers read a path.
const DECODES_BEFORE_SPLITTING: u8 = 1 << 0;
const SPLITS_AT_BACKSLASH: u8 = 1 << 1;
const STRIPS_PARAMETERS: u8 = 1 << 2;
const DECODES_AFTER_SPLITTING: u8 = 1 << 3;
const SKIPS_EMPTY_AND_DOT: u8 = 1 << 4;
const RESOLVES_DOT_DOT: u8 = 1 << 5;

/// Returns the person that a router with these quirks finds at `/players/{person}`.
fn person_seen_by_router(path: &str, quirks: u8) -> Option<String> {
    let has = |quirk: u8| quirks & quirk != 0;
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let path = if has(DECODES_BEFORE_SPLITTING) { decode(path) } else { path.to_owned() };
    let mut segments = Vec::new();
    for segment in path.split(|c| c == '/' || c == '\\' && has(SPLITS_AT_BACKSLASH)).skip(1) {
        let bare = segment.split(|c| c == ';' && has(STRIPS_PARAMETERS)).next()?;
        // Every router decodes at least once. One with both quirks decodes twice.
        let segment = if has(DECODES_AFTER_SPLITTING) || !has(DECODES_BEFORE_SPLITTING) {
            decode(bare)
        } else {
            bare.to_owned()
        };
        match &*segment {
            "" | "." if has(SKIPS_EMPTY_AND_DOT) => {}
            ".." if has(RESOLVES_DOT_DOT) => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    let [first, person, ..] = &segments[..] else { return None };
    (first.eq_ignore_ascii_case("players") && !person.is_empty()).then(|| person.clone())
}
