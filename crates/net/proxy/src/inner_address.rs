//! Recognises a redirect to the address that an app has inside its instance, which no client can reach.

use dispatcher::RouteInfo;
use web::Endpoints;

/// What an instance's own address is called in a sandbox, and in a unikernel.
const OWN_HOSTS: [&str; 7] =
    ["127.0.0.1", "localhost", "[::1]", "0.0.0.0", "[::]", "ppce", "10.0.0.2"];

pub(crate) struct InnerAddress<'a> {
    pub app: &'a RouteInfo,
    /// The address of the backend, if the response is from one.
    pub backend: Option<&'a str>,
    pub endpoints: &'a Endpoints,
    /// The portal's host.
    pub domain: &'a str,
}

impl InnerAddress<'_> {
    /// Returns the public URL for `url` if that is at the inner address. A redirect to another port on
    /// loopback is left alone, because it may be meant for a program on the user's own machine.
    pub fn to_public(&self, url: &str) -> Option<String> {
        let schemes = [("http://", 80), ("https://", 443), ("//", 80)];
        let (rest, usual_port) =
            schemes.iter().find_map(|(scheme, port)| Some((url.strip_prefix(scheme)?, *port)))?;
        let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (host, port) = web::split_authority(authority)?;
        let host = host.to_ascii_lowercase();
        let port = port.unwrap_or(usual_port);
        let Endpoints { host: public_host, port: public_port, .. } = self.endpoints;
        let is_public_port = Some(port) == *public_port;
        // A server may also join the public host with the port that it listens on.
        let is_own_host = OWN_HOSTS.contains(&&*host) && !(host == self.domain && is_public_port)
            || host == *public_host && !is_public_port;
        let address = format!("{host}:{port}");
        let is_inner = is_own_host && Some(port) == self.app.inner_port
            || [self.backend, self.app.route.local_host.as_deref()].contains(&Some(&address));
        let slash = if rest.starts_with('/') { "" } else { "/" };
        is_inner.then(|| self.endpoints.url(public_host, &format!("{slash}{rest}")))
    }
}
