//! Decides which HTTP requests a service with a `url` may be sent.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use crate::about::{decode_fully, strip_ignored};

/// The methods that a service may be sent, and the path that all its requests must be under.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HttpRules {
    pub methods: BTreeSet<String>,
    /// Empty, or a prefix such as `/v2`, with no slash at its end.
    pub path: String,
}

/// Why a request or a TLS handshake may not go to a service, whatever the instance's label is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RequestRefusal {
    Method,
    MethodOverride,
    Path,
    AmbiguousPath,
    ServerName,
}

impl HttpRules {
    /// Whether the service can only be read. It then cannot store what it is sent.
    pub fn is_read_only(&self) -> bool {
        self.methods.iter().all(|method| method == "GET" || method == "HEAD")
    }

    /// Decides a request. `path` is as it will be sent, without the query.
    pub fn check(&self, method: &str, path: &str) -> Result<(), RequestRefusal> {
        if !self.methods.contains(method) {
            return Err(RequestRefusal::Method);
        }
        // Servers differ in how they read a path, so no reading of it may climb out of the prefix.
        let decoded = decode_fully(path).map_err(|_| RequestRefusal::AmbiguousPath)?;
        let decoded: String = decoded.nfkc().collect();
        let is_dots = |segment: &str| {
            segment.starts_with('.') && segment.chars().all(|c| c == '.' || c == ' ')
        };
        if !path.starts_with('/')
            || decoded.starts_with("//")
            || decoded.contains(['\\', char::REPLACEMENT_CHARACTER])
            || decoded.contains(char::is_control)
            || decoded.to_lowercase().contains("%u00")
            || decoded.split(['/', '?', '#']).map(strip_ignored).any(is_dots)
        {
            return Err(RequestRefusal::AmbiguousPath);
        }
        HttpRules::is_under(path, &self.path).then_some(()).ok_or(RequestRefusal::Path)
    }

    pub fn is_under(path: &str, prefix: &str) -> bool {
        path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

impl fmt::Display for RequestRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            RequestRefusal::Method => "the method is not among the service's `methods`",
            RequestRefusal::MethodOverride => "the request overrides its method",
            RequestRefusal::Path => "the path is not under the service's `url`",
            RequestRefusal::AmbiguousPath => "the path could be read as leaving the `url`",
            RequestRefusal::ServerName => "the TLS handshake is for another host",
        })
    }
}

impl std::error::Error for RequestRefusal {}
