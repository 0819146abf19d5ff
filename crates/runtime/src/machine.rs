use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sandbox::{Exit, Process};
use scheduler::{Ending, FailureKind, Id};

use crate::output::Output;
use crate::version::{Kind, Recipe, failure_kind};
use crate::{Stream, server, unikernel, warm};

/// What one instance runs on.
pub struct Machine {
    id: Id,
    recipe: Arc<Recipe>,
    body: Body,
    output: Output,
    asked_to_end: AtomicBool,
}

pub(crate) enum Body {
    Server(server::Running),
    Unikernel(unikernel::Running),
}

impl Machine {
    pub(crate) fn new(id: Id, recipe: Arc<Recipe>, body: Body) -> Machine {
        Machine { id, output: recipe.host.logs.open(id), recipe, body, asked_to_end: false.into() }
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

    fn process(&self) -> &Process {
        match &self.body {
            Body::Server(running) => running.sandbox.process(),
            Body::Unikernel(running) => &running.process,
        }
    }
}

impl scheduler::Machine for Machine {
    async fn run(&self) -> Ending {
        let exit = match &self.body {
            Body::Server(running) => running.run(&self.output).await,
            Body::Unikernel(running) => running.run(&self.output).await,
        };
        let name = match &self.recipe.kind {
            Kind::Server(recipe) => recipe.name(),
            Kind::Unikernel(_) => "the unikernel",
        };
        let (text, failure) = match &exit {
            Exit::Failed(error) => (error.to_string(), Some(failure_kind(error))),
            _ => (format!("{name} {exit}"), (exit.code() != 0).then_some(FailureKind::Failed)),
        };
        let note = (!self.asked_to_end.load(Ordering::Relaxed)).then_some(&*text);
        self.recipe.host.logs.close(self.id, note);
        Ending { text, failure }
    }

    async fn ready(&self, spare: bool) -> Result<(), String> {
        match &self.body {
            Body::Server(running) => running.ready().await,
            Body::Unikernel(running) => {
                running.ready(spare && self.recipe.workload.warm.is_empty()).await
            }
        }
        for path in self.recipe.workload.warm.iter().filter(|_| spare) {
            // Boxed, so that each instance's task does not carry room for an HTTP client.
            let warmed = Box::pin(warm::request(self, &self.recipe.authority, path)).await;
            warmed.map_err(|error| format!("its `warm` request for {path} failed: {error}"))?;
        }
        Ok(())
    }

    async fn terminate(&self) {
        self.asked_to_end.store(true, Ordering::Relaxed);
        match &self.body {
            Body::Server(running) => running.sandbox.terminate().await,
            // Solo5 has no way to ask a guest to end.
            Body::Unikernel(running) => running.process.kill(),
        }
    }

    fn kill(&self) {
        self.process().kill();
    }

    fn diagnosis(&self) -> String {
        let (output, help) = match (&self.recipe.kind, &self.body) {
            (Kind::Server(recipe), Body::Server(running)) => {
                (!recipe.keeps_home(), recipe.help(running, &self.recipe.host))
            }
            (Kind::Unikernel(recipe), _) => (true, recipe.help()),
            (Kind::Server(_), Body::Unikernel(_)) => return String::new(),
        };
        let output = match self.output.tail() {
            Some(tail) if output => format!("\n  its last output: {tail}"),
            // It has had a user's home to read from the start.
            Some(_) => {
                format!("\n  its output may hold a user's data: see `ppce logs {}`", self.id)
            }
            None => String::new(),
        };
        format!("{output}\n  help: {help}")
    }
}
