//! The two ends of a request: the host that it is addressed to, and the client that sent it.

use std::net::{IpAddr, Ipv4Addr};

use config::Proxies;
use http::header::HOST;
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderName, StatusCode};

use crate::forward::tokens;
use crate::problem::Problem;

/// The host that a request is for, and where it came from.
#[derive(Clone, Debug)]
pub struct Endpoints {
    /// The host name in lower case, without a port or a trailing dot.
    pub host: String,
    /// The port that the client used. Behind a port forward it differs from the server's port.
    pub port: Option<u16>,
    /// The client's address, as far as it can be trusted.
    pub peer: IpAddr,
    /// Whether the client uses TLS, either to ppce or to a trusted proxy.
    pub secure: bool,
}

impl Endpoints {
    /// Returns `None` unless the request names exactly one valid host.
    pub fn of(request: &Parts, peer: IpAddr, secure: bool) -> Option<Endpoints> {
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
        let (host, port) = split_authority(text)?;
        Some(Endpoints { host: host.to_ascii_lowercase(), port, peer: peer.to_canonical(), secure })
    }

    /// Takes the client's address and scheme from the `X-Forwarded-*` headers if the peer is a
    /// trusted proxy.
    ///
    /// Each proxy appends to `X-Forwarded-For`, so the list is read from the right. Everything to
    /// the left of the first address that is not a trusted proxy is the client's own claim.
    pub fn apply_forwarded_headers(&mut self, proxies: &Proxies, request: &Parts) {
        if !proxies.contains(self.peer) {
            return;
        }
        let header = |name| tokens(&request.headers, HeaderName::from_static(name));
        self.secure = header("x-forwarded-proto")
            .all(|scheme| scheme.eq_ignore_ascii_case("https") || scheme == "wss");
        for hop in header("x-forwarded-for").collect::<Vec<_>>().into_iter().rev() {
            let address = hop
                .parse()
                .or_else(|_| hop.parse::<std::net::SocketAddr>().map(|address| address.ip()));
            match address {
                Ok(address) if proxies.contains(self.peer) => self.peer = address.to_canonical(),
                _ => break,
            }
        }
    }

    /// Fails if the client's traffic can be read on the network. Check this before showing a
    /// password form too: by the time a submission is refused, the password has been sent.
    pub fn require_secure_transport(&self) -> Result<(), Problem> {
        let text = "Signing in over plain HTTP would show your password to the network. \
                    The operator must add [tls], or name the proxy at which TLS ends in `trusted_proxies`.";
        if self.secure || self.peer.is_loopback() {
            Ok(())
        } else {
            Err(Problem::new(StatusCode::FORBIDDEN, text))
        }
    }

    pub fn scheme(&self) -> &'static str {
        if self.secure { "https" } else { "http" }
    }

    /// Whether the host is an IP address and not a name.
    pub fn is_address(&self) -> bool {
        self.host.starts_with('[') || self.host.parse::<Ipv4Addr>().is_ok()
    }

    /// Returns the URL of `path` on `host`, with this request's scheme and port.
    pub fn url(&self, host: &str, path: &str) -> String {
        match self.port {
            Some(port) => format!("{}://{host}:{port}{path}", self.scheme()),
            None => format!("{}://{host}{path}", self.scheme()),
        }
    }

    /// Returns the rest of `url` if it is on this host and port, whatever its scheme.
    pub fn strip_origin<'a>(&self, url: &'a str) -> Option<&'a str> {
        let rest =
            ["http://", "https://", "//"].iter().find_map(|scheme| url.strip_prefix(scheme))?;
        let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (host, port) = split_authority(authority)?;
        let explicit = |port: Option<u16>| port.filter(|port| ![80, 443].contains(port));
        (host.eq_ignore_ascii_case(&self.host) && explicit(port) == explicit(self.port))
            .then_some(rest)
    }
}

pub fn split_authority(authority: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, Some(port.parse().ok()?)),
        _ => (authority, None),
    };
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_host_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-._[]:".contains(&byte);
    (!host.is_empty() && host.bytes().all(is_host_byte)).then_some((host, port))
}
