//! Validates the host and path at which an app is served.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::error::Invalid;
use crate::http_service::Url;
use crate::spec::AppSpec;
use crate::{names, tcp, values};

/// Where an app is served, and how its requests and responses are rewritten.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub host: String,
    /// Empty, or a prefix such as `/a`, with no slash at its end.
    pub path: String,
    pub strip_path: bool,
    pub share_origin: bool,
    /// The address of an app that does not speak HTTP. Its host is then only a name in DNS.
    pub tcp: Option<SocketAddr>,
    /// The name of a further header that carries the user's name, in lower case.
    pub user_header: Option<String>,
    /// Whether the app's pages may only load from, and send to, their own origin.
    pub strict: bool,
    /// The origins whose pages may call the app and frame it, as browsers write them.
    pub origins: Vec<String>,
    /// With `local_host`, the loopback address and port that the app is given as its `Host`.
    pub local_host: Option<String>,
    /// The paths in `static`, as the app receives them.
    pub static_paths: Vec<String>,
}

impl Route {
    pub(crate) fn new(name: &str, spec: &AppSpec, domain: &str) -> Result<Route, Invalid> {
        let host = match &spec.host {
            Some(host) => names::host("host", host)?,
            None => format!("{name}.{domain}"),
        };
        if host == domain {
            return Err(Invalid::new("host", format!("{host:?} is the portal's host")).help(
                "an app's pages could act as any user there; choose another, or leave it out",
            ));
        }
        let text = spec.path.as_deref().unwrap_or_default();
        let path = text.strip_suffix('/').unwrap_or(text);
        let plain = |part: &str| {
            !matches!(part, "" | "." | ".." | ".ppce")
                && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._~".contains(&b))
        };
        if !path.is_empty()
            && !path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(plain))
        {
            return Err(Invalid::new("path", format!("{text:?} cannot be an app's path"))
                .help("write a path such as \"/reports\", of letters, digits and - . _ ~"));
        }
        let strict = names::is_second("browser", spec.browser.as_deref(), ["standard", "strict"])?;
        let origins = spec.origins.iter().flatten().map(|text| origin(text));
        let origins: Vec<String> = origins.collect::<Result<_, _>>()?;
        if strict && !origins.is_empty() {
            return Err(Invalid::new(
                "origins",
                "`browser = \"strict\"` keeps the app's data within its own origin",
            )
            .help("remove one of the two"));
        }
        let local_host = format!("127.0.0.1:{}", spec.port.unwrap_or(8000));
        let strip_path = spec.strip_path.unwrap_or(true);
        Ok(Route {
            host,
            path: path.to_owned(),
            strip_path,
            static_paths: static_paths(spec, if strip_path { "" } else { path })?,
            share_origin: spec.share_origin.unwrap_or(false),
            tcp: tcp::address(spec)?,
            user_header: (spec.user_header.as_deref())
                .map(|header| names::header("user_header", header))
                .transpose()?,
            strict,
            origins,
            local_host: (spec.local_host == Some(true)).then_some(local_host),
        })
    }

    /// Whether a path, as the app would receive it, is under `static`.
    pub fn is_static(&self, path: &str) -> bool {
        self.static_paths.iter().any(|listed| {
            path == listed || listed.ends_with('/') && path.starts_with(listed.as_str())
        })
    }

    /// The `Host` of the requests that ppce itself sends to the app.
    pub fn inner_host(&self) -> &str {
        self.local_host.as_ref().unwrap_or(&self.host)
    }
}

fn static_paths(spec: &AppSpec, prefix: &str) -> Result<Vec<String>, Invalid> {
    let listed = values::paths("static", spec.static_paths.clone().unwrap_or_default())?;
    let is_not_plain = |path: &str| {
        path.contains(['*', '?', '#']) || path.split('/').any(|it| matches!(it, "." | ".."))
    };
    if !listed.is_empty() && spec.backends.is_some() {
        return Err(Invalid::new("static", "ppce starts no instance of an app with `backends`")
            .help("remove it"));
    } else if let Some(path) = listed.iter().find(|path| is_not_plain(path)) {
        return Err(Invalid::new("static", format!("{path:?} is not a plain path"))
            .help("write a directory such as \"/static/\", or a file such as \"/favicon.ico\""));
    } else if listed.iter().any(|path| path == "/") {
        return Err(Invalid::new("static", "with \"/\", no page would be the user's own")
            .help("list the directories of the assets, such as \"/static/\""));
    }
    Ok(listed.iter().map(|path| format!("{prefix}{path}")).collect())
}

fn origin(text: &str) -> Result<String, Invalid> {
    let url = Url::parse(text).ok().filter(|url| url.path.is_empty()).ok_or_else(|| {
        Invalid::new("origins", format!("{text:?} is not an origin"))
            .help("list each one with its scheme and no path, as in \"https://spa.example.org\"")
    })?;
    let is_local =
        names::is_loopback(&url.endpoint) || names::host_of(&url.endpoint).ends_with(".localhost");
    if !url.is_tls && !is_local {
        return Err(Invalid::new(
            "origins",
            format!("anybody on the network could forge the pages of {text:?}"),
        )
        .help("start it with https://"));
    }
    Ok(format!("{}://{}", if url.is_tls { "https" } else { "http" }, url.authority()))
}
