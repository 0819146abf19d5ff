//! The command that a Linux server runs, with its environment and its view of the file system.

use std::ffi::OsString;

use config::{Invalid, Server, Value};
use sandbox::{ViewPlan, ViewRequest};

use crate::Host;
use crate::error::invalid;

/// A server's command, as resolved from the app's settings and its image, if it has one.
pub(crate) struct ResolvedCommand {
    pub plan: ViewPlan,
    /// The program and its arguments. This is never empty.
    pub command: Vec<String>,
    pub port: u16,
    pub variables: Vec<(String, OsString)>,
    pub image: Option<oci::Unpacked>,
}

/// Replaces `{port}` in `text`. Use this only on the operator's text, because a script in an image
/// may contain `${port}`.
pub(crate) fn expand_port(text: &str, port: u16) -> String {
    text.replace("{port}", &port.to_string())
}

impl ResolvedCommand {
    /// Resolves the command of an app that has no image, and so runs from the host's files.
    pub fn on_host(host: &Host, server: &Server) -> Result<ResolvedCommand, Invalid> {
        let search = server
            .env
            .get("PATH")
            .and_then(Value::text)
            .map(OsString::from)
            .or_else(|| std::env::var_os("PATH"));
        let request = ViewRequest {
            program: &server.command[0],
            dir: server.dir.as_deref(),
            mounts: &server.mounts,
            files: server.files,
            search_path: search.unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into()),
        };
        let plan = host.base.plan(&request).map_err(|(key, error)| invalid(key, error))?;
        let variables = plan.environment.clone();
        Ok(ResolvedCommand {
            plan,
            command: server.command.iter().map(|word| expand_port(word, server.port)).collect(),
            port: server.port,
            variables,
            image: None,
        })
    }
}
