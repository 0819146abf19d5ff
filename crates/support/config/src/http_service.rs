//! The settings of a service with a `url`, to which ppce itself speaks HTTP.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use policy::HttpRules;

use crate::context::Context;
use crate::error::Invalid;
use crate::spec::ServiceSpec;
use crate::value::Value;
use crate::{names, units};

const USUAL_METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
const WEBDAV_METHODS: [&str; 9] =
    ["PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH"];
/// The headers that say where a request goes and where it ends.
const MANAGED_HEADERS: [&str; 7] =
    ["host", "connection", "content-length", "transfer-encoding", "upgrade", "te", "expect"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpService {
    pub is_tls: bool,
    /// The value of the `Host` header.
    pub authority: String,
    pub rules: HttpRules,
    /// The headers that ppce adds, by their names in lower case.
    pub headers: BTreeMap<String, Value>,
    /// The certificate authorities for this service, in place of the system's.
    pub ca: Option<PathBuf>,
    /// How long the service may take to begin a response.
    pub timeout: Duration,
}

/// An `http` or `https` URL without a query.
pub(crate) struct Url {
    pub is_tls: bool,
    /// The host and the port, normalized.
    pub endpoint: String,
    pub port: u16,
    /// Empty, or a path with no slash at its end.
    pub path: String,
}

impl Url {
    pub fn parse(text: &str) -> Result<Url, Invalid> {
        // The message does not repeat the URL, which may hold a password.
        let wrong = |why: &str, help: &str| Invalid::new("url", why).help(help);
        let example = "write one such as \"https://api.example.org/v2\"";
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let is_tls = match &*scheme.to_ascii_lowercase() {
            "https" => true,
            "http" => false,
            _ => return Err(wrong("it does not start with https:// or http://", example)),
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if authority.contains('@') {
            return Err(wrong(
                "it has a user name or a password",
                "put the credential in `headers`",
            ));
        }
        let path = path.trim_end_matches('/');
        let rules = HttpRules { methods: ["GET".to_owned()].into(), path: String::new() };
        let is_plain = path.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#*".contains(&byte));
        if !is_plain || rules.check("GET", &format!("{path}/")).is_err() {
            return Err(wrong("it has more than a plain path after its host", example));
        }
        let usual = format!("{authority}:{}", if is_tls { 443 } else { 80 });
        let (endpoint, port) = (names::endpoint("url", authority))
            .or_else(|_| names::endpoint("url", &usual))
            .map_err(|_| wrong("it has no valid host and port", example))?;
        Ok(Url { is_tls, endpoint, port, path: path.to_owned() })
    }

    /// The host, with the port unless that is the scheme's default.
    pub fn authority(&self) -> &str {
        self.endpoint
            .strip_suffix(if self.is_tls { ":443" } else { ":80" })
            .unwrap_or(&self.endpoint)
    }
}

impl HttpService {
    /// `address` is where ppce will connect. Returns None for a service without a `url`.
    pub(crate) fn new(
        url: Option<Url>,
        spec: &ServiceSpec,
        address: &str,
        context: &Context<'_>,
    ) -> Result<Option<HttpService>, Invalid> {
        let keys = [
            ("headers", !spec.headers.is_empty()),
            ("methods", spec.methods.is_some()),
            ("ca", spec.ca.is_some()),
            ("timeout", spec.timeout.is_some()),
        ];
        let Some(url) = url else {
            return keys.iter().find(|(_, is_set)| *is_set).map_or(Ok(None), |(key, _)| {
                Err(Invalid::new(key, "only a service with a `url` takes it")
                    .help("add url = \"https://HOST/PATH\", or remove it"))
            });
        };
        if !url.is_tls && spec.ca.is_some() {
            return Err(
                Invalid::new("ca", "the `url` has no TLS").help("start the `url` with https://")
            );
        }
        if !url.is_tls && !spec.headers.is_empty() && !names::is_loopback(address) {
            return Err(Invalid::new("url", "the `headers` would cross the network in the clear")
                .help("start it with https://"));
        }
        let mut headers = BTreeMap::new();
        for (name, value) in &spec.headers {
            let value = Value::new(value, context);
            let invalid =
                |why: &str, help: &str| Invalid::new(name, why).help(help).under("headers");
            let lower = name.to_ascii_lowercase();
            if !names::is_header(name) || MANAGED_HEADERS.contains(&&*lower) {
                return Err(invalid(
                    "ppce cannot add this header",
                    "name one such as \"Authorization\"",
                ));
            } else if value.written().contains(char::is_control) {
                return Err(invalid("its value has a control character", "write it on one line"));
            } else if headers.insert(lower, value).is_some() {
                return Err(invalid("the header is listed twice", "letter case does not count"));
            }
        }
        Ok(Some(HttpService {
            is_tls: url.is_tls,
            authority: url.authority().to_owned(),
            rules: HttpRules { methods: methods(spec.methods.as_deref())?, path: url.path },
            headers,
            ca: spec.ca.as_deref().map(|path| context.path(path)),
            timeout: units::duration("timeout", spec.timeout.as_ref(), 60)?,
        }))
    }

    /// The name or the IP address that the service's certificate must have.
    pub fn host(&self) -> &str {
        names::host_of(&self.authority)
    }
}

fn methods(written: Option<&[String]>) -> Result<BTreeSet<String>, Invalid> {
    let Some(written) = written else { return Ok(USUAL_METHODS.map(str::to_owned).into()) };
    if written.is_empty() {
        return Err(
            Invalid::new("methods", "it is empty").help("list some, as in [\"GET\", \"POST\"]")
        );
    }
    let known = [&USUAL_METHODS[..], &WEBDAV_METHODS].concat();
    let check = |text: &String| match text.trim().to_ascii_uppercase() {
        method if known.contains(&&*method) => Ok(method),
        method if method == "TRACE" || method == "CONNECT" => Err(Invalid::new(
            "methods",
            format!("{method} would get around ppce's checks, or show the app the credential"),
        )
        .help("remove it")),
        _ => Err(Invalid::unknown("methods", "method", text, &known)),
    };
    written.iter().map(check).collect()
}
