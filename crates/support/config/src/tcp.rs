//! The `tcp` setting, for apps that do not speak HTTP.

use std::net::SocketAddr;

use crate::error::Invalid;
use crate::listen;
use crate::spec::{AppSpec, Text};

pub(crate) fn address(spec: &AppSpec) -> Result<Option<SocketAddr>, Invalid> {
    let Some(Text(text)) = &spec.tcp else { return Ok(None) };
    let has_any = |list: &Option<Vec<String>>| list.as_ref().is_some_and(|list| !list.is_empty());
    let for_http = [
        ("path", spec.path.is_some()),
        ("strip_path", spec.strip_path.is_some()),
        ("share_origin", spec.share_origin.is_some()),
        ("user_header", spec.user_header.is_some()),
        ("browser", spec.browser.is_some()),
        ("about", spec.about.is_some()),
        ("health", spec.health.is_some()),
        ("ready", spec.ready.is_some()),
        ("origins", spec.origins.is_some()),
        ("local_host", spec.local_host.is_some()),
        ("warm", has_any(&spec.warm)),
        ("static", has_any(&spec.static_paths)),
        ("after_copy", has_any(&spec.after_copy)),
    ];
    if let Some((key, _)) = for_http.into_iter().find(|(_, set)| *set) {
        return Err(Invalid::new(key, "it needs HTTP, and the app has `tcp`").help("remove it"));
    }
    let address = listen::address("tcp", text);
    address.map(Some).map_err(|invalid| invalid.help("\"0.0.0.0:6379\" is every IPv4 address"))
}
