//! Unmodified Linux servers, each instance in a sandbox.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;

use config::{Invalid, Server};
use labels::UserId;
use sandbox::{Error, Exit, HOME, Heard, Limits, Run, Sandbox, Wish};
use tokio::sync::{SetOnce, oneshot};

use crate::Host;
use crate::host::invalid;
use crate::output::Output;

#[derive(PartialEq)]
pub(crate) struct Recipe {
    run: Run,
    name: String,
    keeps_home: bool,
}

pub(crate) struct Running {
    pub sandbox: Sandbox,
    listening: SetOnce<()>,
    other_port: OnceLock<u16>,
}

impl Recipe {
    pub fn new(host: &Host, server: &Server, limits: Limits) -> Result<Recipe, Invalid> {
        let fill = |text: &String| OsString::from(text.replace("{port}", &server.port.to_string()));
        let search =
            server.env.get("PATH").map(OsString::from).or_else(|| std::env::var_os("PATH"));
        let name = server.command[0].clone();
        let wish = Wish {
            program: &name,
            dir: server.dir.as_deref(),
            mounts: &server.mounts,
            search: search.unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into()),
        };
        let plan = host.base.plan(&wish).map_err(|(key, error)| invalid(key, error))?;

        // Nothing comes from the server's own environment, which may hold secrets.
        let port = server.port.to_string();
        let fixed = [
            ("HOME", HOME),
            ("USER", "app"),
            ("LANG", "C.UTF-8"),
            ("PORT", &port),
            ("PYTHONUNBUFFERED", "1"),
        ];
        let mut variables: BTreeMap<&str, OsString> =
            fixed.map(|(name, it)| (name, it.into())).into();
        variables.extend(plan.environment.iter().map(|(name, value)| (&**name, value.clone())));
        variables.extend(server.env.iter().map(|(name, value)| (&**name, fill(value))));
        let assignment =
            |(name, value)| [OsString::from(name), "=".into(), value].into_iter().collect();
        let environment = variables.into_iter().map(assignment).collect();

        // Interpreters find their libraries from the first word, so that is the full path.
        let arguments =
            [plan.program.clone().into()].into_iter().chain(server.command[1..].iter().map(fill));
        let run = Run {
            arguments: arguments.collect(),
            environment,
            plan,
            port: server.port,
            home: None,
            scratch: server.scratch,
            limits: Limits { processes: Some(server.processes), ..limits },
        };
        Ok(Recipe { run, name, keeps_home: server.home })
    }

    pub async fn launch(
        &self,
        host: &Host,
        app: &str,
        user: Option<UserId>,
    ) -> Result<Running, Error> {
        let home = user.filter(|_| self.keeps_home).map(|user| host.home(app, user)).transpose()?;
        let sandbox = host.sandbox()?;
        match home {
            None => sandbox.run(&self.run).await?,
            home => sandbox.run(&Run { home, ..self.run.clone() }).await?,
        }
        Ok(Running { sandbox, listening: SetOnce::new(), other_port: OnceLock::new() })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn keeps_home(&self) -> bool {
        self.keeps_home
    }

    pub fn visible(&self) -> &[PathBuf] {
        &self.run.plan.visible
    }

    pub fn help(&self, running: &Running, host: &Host) -> String {
        let port = self.run.port;
        if let Some(other) = running.other_port.get() {
            return format!(
                "it listens on port {other} and not on {port}; give it {{port}}, or set `port = {other}`"
            );
        }
        let seen: String =
            self.visible().iter().map(|path| format!(", {}", path.display())).collect();
        let user = if host.ids.switch { ", as a user who reads only what all may" } else { "" };
        format!(
            "it must listen on {{port}} or $PORT; it sees /usr{seen}{user}, and writes only to /tmp \
             and $HOME; add other folders to `mounts`"
        )
    }
}

impl Running {
    pub async fn ready(&self) {
        self.listening.wait().await;
    }

    pub async fn run(&self, output: &Output) -> Exit {
        let (sender, pipe) = oneshot::channel();
        let listen = async {
            let mut sender = Some(sender);
            loop {
                match self.sandbox.hear().await {
                    Heard::Prepared => {}
                    Heard::Output(pipe) => _ = sender.take().map(|sender| sender.send(pipe)),
                    Heard::Listening => _ = self.listening.set(()),
                    Heard::ListeningElsewhere(port) => _ = self.other_port.set(port),
                    Heard::Ended(exit) => return exit,
                }
            }
        };
        let collect = async {
            if let Ok(pipe) = pipe.await {
                output.collect(pipe).await;
            }
        };
        tokio::join!(listen, collect).0
    }
}
