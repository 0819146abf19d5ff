use std::fmt::Display;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use config::Health;
use sandbox::{Door, Exit, Process, Sandbox};
use scheduler::{Ending, FailureKind};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::aide::Aide;
use crate::output::Output;
use crate::version::{Kind, Recipe, failure_kind};
use crate::{Stream, server, unikernel, warm};

/// An aide that takes no connection for this long is replaced.
const AIDE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

/// What one instance runs on.
pub struct Machine {
    recipe: Arc<Recipe>,
    body: Body,
    output: Output,
    is_apart: bool,
    /// That of a sandbox, from when it first connects to ppce.
    aide: tokio::sync::Mutex<Option<Aide>>,
    asked_to_end: AtomicBool,
    /// How it ended, if that was not at ppce's request.
    last_note: OnceLock<String>,
}

/// A connection that an instance has made to ppce.
pub enum Knock {
    Api(Stream),
    /// With the service's name.
    Service(String, Stream),
    /// From its file server.
    Files(OwnedFd),
    /// From its aide, which has the others.
    Aide(OwnedFd),
}

pub(crate) enum Body {
    Server(server::Running),
    Unikernel(unikernel::Running),
}

impl Machine {
    pub(crate) fn new(recipe: Arc<Recipe>, body: Body, is_apart: bool) -> Machine {
        Machine {
            is_apart,
            aide: tokio::sync::Mutex::default(),
            output: Output::default(),
            recipe,
            body,
            asked_to_end: false.into(),
            last_note: OnceLock::new(),
        }
    }

    pub fn pid(&self) -> Option<u32> {
        self.process().pid()
    }

    /// A new connection to the app. It succeeds only if the instance is still alive.
    pub async fn connect(&self) -> io::Result<Stream> {
        match &self.body {
            Body::Server(running) => running.connect().await.map(Stream::Socket),
            Body::Unikernel(running) => running.connect().await,
        }
    }

    /// A connection that a spare made ahead of time. Unlike a new one, it does not show that the
    /// instance is still alive.
    pub fn take_waiting(&self) -> Option<Stream> {
        match &self.body {
            Body::Server(_) => None,
            Body::Unikernel(running) => running.take_waiting(),
        }
    }

    /// Tells a connection that the app has closed from one that its death has.
    pub async fn has_crashed(&self) -> bool {
        match &self.body {
            Body::Server(running) => running.sandbox.has_crashed().await,
            Body::Unikernel(running) => running.has_crashed().await,
        }
    }

    /// What it has written. That may hold a user's data.
    pub fn output(&self) -> Vec<u8> {
        [self.output.bytes(), self.last_note.get().cloned().unwrap_or_default().into()].concat()
    }

    /// Does the instance's background work, and returns when nothing is left of it.
    pub async fn run(&self, answer: impl Fn(Knock)) -> Ending {
        let connected = |port, stream| {
            answer(match self.recipe.workload.services.get(&port) {
                Some(service) => Knock::Service(service.clone(), stream),
                None => Knock::Api(stream),
            });
        };
        let exit = match &self.body {
            Body::Server(running) => {
                let knocked = async |door, socket: OwnedFd| match door {
                    Door::Files => answer(Knock::Files(socket)),
                    Door::Port(port) if self.is_apart => {
                        Box::pin(self.pass_to_aide(port, socket, &answer)).await
                    }
                    Door::Port(port) => {
                        _ = TcpStream::from_std(socket.into())
                            .map(|it| connected(port, Stream::Socket(it)));
                    }
                };
                running.run(&self.output, knocked).await
            }
            Body::Unikernel(running) => running.run(&self.output, connected, &answer).await,
        };
        let name = match &self.recipe.kind {
            Kind::Server(recipe) => recipe.name(),
            Kind::Unikernel(_) => "the unikernel",
        };
        let (text, failure) = match &exit {
            Exit::Failed(error) => (error.to_string(), Some(failure_kind(error))),
            _ => (format!("{name} {exit}"), (exit.code() != 0).then_some(FailureKind::Failed)),
        };
        if !self.asked_to_end.load(Ordering::Relaxed) {
            let _ = self.last_note.set(format!("[ppce: {text}]\n"));
        }
        Ending { text, failure }
    }

    /// Returns when it takes connections and, if it is a spare, has been warmed. A copy was
    /// warmed as a template.
    pub async fn ready(&self, spare: bool) -> Result<(), String> {
        match &self.body {
            Body::Server(running) => running.ready().await,
            Body::Unikernel(running) => {
                running.ready(spare && self.recipe.workload.warm.is_empty()).await
            }
        }
        match self.recipe.workload.cloning().filter(|_| self.is_copy()) {
            Some(cloning) => self.request("after_copy", &cloning.after_copy).await,
            None if spare => self.warm().await,
            None => Ok(()),
        }
    }

    pub fn health(&self) -> &Health {
        &self.recipe.workload.health
    }

    pub async fn is_well(&self) -> bool {
        warm::is_well(self.connect(), &self.recipe.authority, self.health().path.as_deref()).await
    }

    async fn pass_to_aide(&self, port: u16, socket: OwnedFd, answer: &impl Fn(Knock)) {
        let mut aide = self.aide.lock().await;
        if aide.as_ref().is_none_or(Aide::has_died) {
            let started = Aide::start(&self.recipe.host, &self.recipe.workload.services, None);
            *aide = started.ok().map(|(aide, channel)| (aide, answer(Knock::Aide(channel))).0);
        }
        if let Some(serving) = &*aide
            && timeout(AIDE_TIMEOUT, serving.pass(port, socket)).await.is_err()
        {
            *aide = None;
        }
    }

    pub(crate) async fn warm(&self) -> Result<(), String> {
        self.request("warm", &self.recipe.workload.warm).await
    }

    async fn request(&self, key: &str, paths: &[String]) -> Result<(), String> {
        for path in paths {
            // Boxed, so that each instance's task does not carry room for an HTTP client.
            let status =
                Box::pin(warm::request(self.connect(), "ppce-warm", &self.recipe.authority, path))
                    .await;
            let failed =
                |why: &dyn Display| format!("its `{key}` request for {path} failed: {why}");
            // A copy whose own hook has failed must not serve.
            match status.map_err(|error| failed(&error))? {
                status if key == "after_copy" && !status.is_success() => {
                    return Err(failed(&status));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn sandbox(&self) -> Option<&Sandbox> {
        match &self.body {
            Body::Server(running) => Some(&running.sandbox),
            Body::Unikernel(_) => None,
        }
    }

    fn is_copy(&self) -> bool {
        matches!(&self.body, Body::Server(running) if running.is_copy)
    }

    pub async fn terminate(&self) {
        self.asked_to_end.store(true, Ordering::Relaxed);
        match &self.body {
            Body::Server(_)
                if self.recipe.workload.cloning().is_some_and(|it| it.ends_abruptly) =>
            {
                self.kill()
            }
            Body::Server(running) => running.sandbox.terminate().await,
            // Solo5 has no way to ask a guest to end.
            Body::Unikernel(running) => running.process.kill(),
        }
    }

    pub fn kill(&self) {
        self.process().kill();
    }

    /// Lines to add to the message about a failed start. They hold what it has written.
    pub fn diagnosis(&self) -> String {
        let output = self.output.tail().map(|tail| format!("\n  its last output: {tail}"));
        format!("{}\n  help: {}", output.unwrap_or_default(), self.help())
    }

    fn help(&self) -> String {
        match (&self.recipe.kind, &self.body) {
            (Kind::Server(recipe), Body::Server(running)) => {
                recipe.help(running, &self.recipe.host)
            }
            (Kind::Unikernel(recipe), _) => recipe.help(),
            (Kind::Server(_), Body::Unikernel(_)) => String::new(),
        }
    }

    fn process(&self) -> &Process {
        match &self.body {
            Body::Server(running) => running.sandbox.process(),
            Body::Unikernel(running) => &running.process,
        }
    }
}
