//! Validates the names, hosts, addresses and keywords in a configuration.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::error::Invalid;

pub(crate) const ENDPOINT: &str = "write a host and a port, such as \"db.example.org:5432\"";

/// Validates an app's name, which is part of its host name.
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

/// Validates the name of a level, compartment, category or purpose. The colon is reserved for
/// personal tags.
pub(crate) fn tag(key: &str, name: &str) -> Result<(), Invalid> {
    let plain = |c: char| c.is_alphanumeric() || "-_. ".contains(c);
    if (1..=64).contains(&name.len()) && name.chars().all(plain) && name.trim() == name {
        return Ok(());
    }
    Err(Invalid::new(key, format!("{name:?} cannot be a name"))
        .help("use up to 64 letters, digits, hyphens and underscores"))
}

/// Validates the name of a collection, service or release, which appears in paths.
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

/// Looks up the `name` that `key` refers to, or suggests a similar one.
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

/// Whether `text` is the second of the two words that `key` can have. The first is the default.
pub(crate) fn is_second(
    key: &str,
    text: Option<&str>,
    known: [&'static str; 2],
) -> Result<bool, Invalid> {
    one_of(key, text, [false, true], |second| known[usize::from(second)])
}

/// Returns the value among `known` that `text` names. The first is the default.
pub(crate) fn one_of<T: Copy, const N: usize>(
    key: &str,
    text: Option<&str>,
    known: [T; N],
    name: impl Fn(T) -> &'static str,
) -> Result<T, Invalid> {
    let text = text.unwrap_or(name(known[0]));
    let found = known.into_iter().find(|value| name(*value).eq_ignore_ascii_case(text));
    found.ok_or_else(|| Invalid::unknown(key, "value", text, &known.map(name)))
}

/// Parses a host or an IP address with a port. Returns its normalized text, and the port.
pub(crate) fn endpoint(key: &str, text: &str) -> Result<(String, u16), Invalid> {
    let numeric = text
        .parse::<SocketAddr>()
        .ok()
        .map(|address| SocketAddr::new(address.ip().to_canonical(), address.port()));
    let named = || {
        let (name, port) = text.rsplit_once(':')?;
        let name = host(key, name).ok()?;
        let port = port.parse().ok()?;
        Some((format!("{name}:{port}"), port))
    };
    let found = numeric.map(|address| (address.to_string(), address.port())).or_else(named);
    found
        .filter(|(_, port)| *port != 0)
        .ok_or_else(|| Invalid::new(key, format!("{text:?} is not an address")).help(ENDPOINT))
}

/// The host of an authority, without its port or the brackets of an IPv6 address.
pub(crate) fn host_of(authority: &str) -> &str {
    let host = match authority.rsplit_once(':') {
        Some((host, _)) if !authority.ends_with(']') => host,
        _ => authority,
    };
    host.trim_matches(['[', ']'])
}

/// Validates a URL that ppce sends secrets to, or takes keys from.
pub(crate) fn url(key: &str, text: &str) -> Result<String, Invalid> {
    if is_safe_url(text) {
        return Ok(text.to_owned());
    }
    Err(Invalid::new(key, format!("{text:?} is not an HTTPS address"))
        .help("start it with https://; only an address on this machine may have http://"))
}

/// Whether nobody on the network can read or change what is exchanged with `url`.
pub fn is_safe_url(url: &str) -> bool {
    let Some((scheme, rest)) = url.split_once("://") else { return false };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let is_plain = !authority.is_empty()
        && !authority.contains(['@', '\\'])
        && url.bytes().all(|byte| byte.is_ascii_graphic());
    is_plain && (scheme == "https" || scheme == "http" && is_loopback(authority))
}

/// Whether a host, with or without a port, is this machine.
pub fn is_loopback(authority: &str) -> bool {
    let host = host_of(authority);
    host == "localhost"
        || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Returns the host, unless an instance has that name or address for itself.
pub(crate) fn unless_local(host: String) -> Option<String> {
    let ip = host.parse::<std::net::IpAddr>();
    let is_local =
        host == "localhost" || ip.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified());
    (!is_local).then_some(host)
}

pub(crate) fn is_header(name: &str) -> bool {
    let plain = |b: u8| b.is_ascii_alphanumeric() || b == b'-' || b == b'_';
    (1..=128).contains(&name.len()) && name.bytes().all(plain)
}

/// Validates the name of a header in which ppce is to send the user's name.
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
    let taken = TAKEN.contains(&&*name) || name.starts_with("x-ppce-");
    if is_header(&name) && !taken {
        return Ok(name);
    }
    Err(Invalid::new(key, format!("{text:?} cannot carry the user's name"))
        .help("use a header that has no other meaning, such as \"X-Remote-User\""))
}

pub(crate) fn is_dns_label(text: &str) -> bool {
    let plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(plain) && text.trim_matches('-') == text
}
