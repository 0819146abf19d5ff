//! Gives a spare or a copy its user's persistent home.

use std::path::PathBuf;

use errors::Error;

use crate::Machine;
use crate::error::failed_ending;
use crate::machine::RunningProgram;
use crate::server::RunningServer;
use crate::spec::ProgramSpec;

impl Machine {
    /// Whether it was started without the persistent home that it is to have.
    pub fn awaits_home(&self) -> bool {
        self.awaiting_home().is_some()
    }

    /// Call this once, on an instance that is ready and [awaits a home](Machine::awaits_home).
    pub async fn attach_home(&self, home: PathBuf) -> Result<(), Error> {
        let (Some(running), ProgramSpec::Server(spec)) = (self.awaiting_home(), &self.spec.program)
        else {
            return Err(Error::internal("it awaits no home"));
        };
        let attached = spec.attach_home(&self.spec.host, running, home).await;
        attached.map_err(|error| failed_ending(error).cause)
    }

    /// Fails if the app awaits a home, and could not be given one.
    pub(crate) async fn check_home(&self) -> Result<(), Error> {
        let Some(running) = self.awaiting_home() else { return Ok(()) };
        Box::pin(running.sandbox.check_home()).await.map_err(|error| failed_ending(error).cause)
    }

    fn awaiting_home(&self) -> Option<&RunningServer> {
        match &self.running_program {
            RunningProgram::Server(running) if running.awaits_home => Some(running),
            _ => None,
        }
    }
}
