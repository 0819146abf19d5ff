//! What the names in a configuration may look like.

use std::collections::BTreeMap;

use crate::Invalid;

/// An app's name is part of its host name.
pub(crate) fn app(name: &str) -> Result<(), Invalid> {
    if is_dns_label(name) {
        return Ok(());
    }
    let message = format!("{name:?} cannot be an app's name, which is part of its host name");
    let help = "use up to 63 small letters, digits and inner hyphens";
    Err(Invalid { key: Vec::new(), message, help: Some(help.to_owned()) })
}

pub(crate) fn host(key: &str, text: &str) -> Result<String, Invalid> {
    let host = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let numeric = host.rsplit('.').all(|part| part.bytes().all(|b| b.is_ascii_digit()));
    if host.len() <= 253 && host.split('.').all(is_dns_label) && !numeric {
        return Ok(host);
    }
    Err(Invalid::new(key, format!("{text:?} is not a host name"))
        .help("write a name such as \"apps.example.org\", with no scheme, port or path"))
}

/// A level, compartment, category or purpose. The colon is kept for personal tags.
pub(crate) fn tag(key: &str, name: &str) -> Result<(), Invalid> {
    let plain = |c: char| c.is_alphanumeric() || "-_. ".contains(c);
    if (1..=64).contains(&name.len()) && name.chars().all(plain) && name.trim() == name {
        return Ok(());
    }
    Err(Invalid::new(key, format!("{name:?} cannot be a name"))
        .help("use up to 64 letters, digits, hyphens and underscores"))
}

/// A collection, service or release, whose name stands in paths.
pub(crate) fn plain(name: &str) -> Result<(), Invalid> {
    let plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    if (1..=64).contains(&name.len()) && name.chars().all(plain) && !name.starts_with('.') {
        return Ok(());
    }
    let help = "use up to 64 letters, digits, hyphens and underscores".to_owned();
    Err(Invalid {
        key: Vec::new(),
        message: format!("{name:?} cannot be a name"),
        help: Some(help),
    })
}

/// The entry of a table that `key` refers to.
pub(crate) fn declared<'a, T>(
    key: &str,
    what: &str,
    name: &str,
    table: &'a BTreeMap<String, T>,
) -> Result<&'a T, Invalid> {
    table.get(name).ok_or_else(|| {
        Invalid::unknown(key, what, name, &table.keys().map(String::as_str).collect::<Vec<_>>())
    })
}

/// A header that an operator may have ppce set.
pub(crate) fn header(key: &str, text: &str) -> Result<String, Invalid> {
    const TAKEN: [&str; 10] = [
        "host",
        "cookie",
        "connection",
        "upgrade",
        "expect",
        "te",
        "origin",
        "transfer-encoding",
        "content-length",
        "content-type",
    ];
    let name = text.to_ascii_lowercase();
    let plain = |b: u8| b.is_ascii_alphanumeric() || b == b'-' || b == b'_';
    let taken = TAKEN.contains(&&*name) || name.starts_with("x-ppce-");
    if (1..=128).contains(&name.len()) && name.bytes().all(plain) && !taken {
        return Ok(name);
    }
    Err(Invalid::new(key, format!("{text:?} cannot carry the user's name"))
        .help("use a header that has no other meaning, such as \"X-Remote-User\""))
}

fn is_dns_label(text: &str) -> bool {
    let plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(plain) && text.trim_matches('-') == text
}
