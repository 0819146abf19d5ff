use std::net::{Ipv4Addr, SocketAddr};

use http::header::HOST;
use http::request::Parts;
use http::uri::Authority;

/// The host that a request is for, and where it came from.
#[derive(Clone, Debug)]
pub struct Place {
    /// In small letters, with no port or final dot.
    pub host: String,
    /// As the client knows it, which a port forward may make another than the server's.
    pub port: Option<u16>,
    pub peer: SocketAddr,
}

impl Place {
    /// None unless the request names exactly one proper host.
    pub fn of(request: &Parts, peer: SocketAddr) -> Option<Place> {
        let mut headers = request.headers.get_all(HOST).iter();
        let text = match (
            request.uri.authority().map(Authority::as_str),
            headers.next(),
            headers.next(),
        ) {
            (Some(absolute), _, None) => absolute,
            (None, Some(header), None) => header.to_str().ok()?,
            _ => return None,
        };
        let (host, port) = split(text)?;
        Some(Place { host: host.to_ascii_lowercase(), port, peer })
    }

    /// Whether the host is an address and not a name.
    pub fn is_address(&self) -> bool {
        self.host.starts_with('[') || self.host.parse::<Ipv4Addr>().is_ok()
    }

    /// The URL of `path` on `host`, through the same port.
    pub fn url(&self, host: &str, path: &str) -> String {
        match self.port {
            Some(port) => format!("http://{host}:{port}{path}"),
            None => format!("http://{host}{path}"),
        }
    }

    /// If `url` is on this host and port, the rest of it.
    pub fn within<'a>(&self, url: &'a str) -> Option<&'a str> {
        let rest = ["http://", "https://", "//"].iter().find_map(|it| url.strip_prefix(it))?;
        let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (host, port) = split(authority)?;
        let explicit = |port: Option<u16>| port.filter(|port| ![80, 443].contains(port));
        (host.eq_ignore_ascii_case(&self.host) && explicit(port) == explicit(self.port))
            .then_some(rest)
    }
}

fn split(authority: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, Some(port.parse().ok()?)),
        _ => (authority, None),
    };
    let host = host.strip_suffix('.').unwrap_or(host);
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._[]:".contains(&byte);
    (!host.is_empty() && host.bytes().all(plain)).then_some((host, port))
}
