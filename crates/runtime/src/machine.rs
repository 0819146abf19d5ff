use std::fmt::Display;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use sandbox::{Exit, Process, Sandbox};
use scheduler::{Ending, FailureKind};

use crate::output::Output;
use crate::version::{Kind, Recipe, failure_kind};
use crate::{Stream, server, unikernel, warm};

/// What one instance runs on.
pub struct Machine {
    recipe: Arc<Recipe>,
    body: Body,
    output: Output,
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
}

pub(crate) enum Body {
    Server(server::Running),
    Unikernel(unikernel::Running),
}

impl Machine {
    pub(crate) fn new(recipe: Arc<Recipe>, body: Body) -> Machine {
        Machine {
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
            Body::Unikernel(running) => running.connect().await.map(Stream::Link),
        }
    }

    /// A connection that a spare made ahead of time. Unlike a new one, it does not show that the
    /// instance is still alive.
    pub fn take_waiting(&self) -> Option<Stream> {
        match &self.body {
            Body::Server(_) => None,
            Body::Unikernel(running) => running.take_waiting().map(Stream::Link),
        }
    }

    /// Tells a connection that the app has closed from one that its death has. A dead unikernel's
    /// connections are reset, so there the question does not arise.
    pub async fn has_crashed(&self) -> bool {
        match &self.body {
            Body::Server(running) => running.sandbox.has_crashed().await,
            Body::Unikernel(_) => false,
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
                running.run(&self.output, connected, |it| answer(Knock::Files(it))).await
            }
            Body::Unikernel(running) => running.run(&self.output, connected).await,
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

    pub(crate) async fn warm(&self) -> Result<(), String> {
        self.request("warm", &self.recipe.workload.warm).await
    }

    async fn request(&self, key: &str, paths: &[String]) -> Result<(), String> {
        for path in paths {
            // Boxed, so that each instance's task does not carry room for an HTTP client.
            let status = Box::pin(warm::request(self, &self.recipe.authority, path)).await;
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
