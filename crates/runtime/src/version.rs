use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;

use config::{App, Invalid, Program, Workload};
use labels::{Label, Per};
use sandbox::{Cgroups, Limits};
use scheduler::{Ending, FailureKind};

use crate::machine::Body;
use crate::{Host, Machine, server, unikernel};

/// One version of one app, ready to be started any number of times.
pub struct Version(pub(crate) Arc<Recipe>);

/// What differs between the instances of a version.
#[derive(Default)]
pub struct Launch<'a> {
    /// Whether a request is waiting for it.
    pub awaited: bool,
    /// A folder on the host to keep `$HOME` in.
    pub home: Option<PathBuf>,
    /// None, or a standard input and output for a sandbox.
    pub streams: &'a [BorrowedFd<'a>],
}

pub(crate) struct Recipe {
    pub host: Arc<Host>,
    /// The host name that `warm` requests are sent to.
    pub authority: String,
    pub workload: Workload,
    pub kind: Kind,
    /// An instance keeps the key and label that it was born with, so these make a version too.
    birth: (Per, Label),
}

#[derive(PartialEq)]
pub(crate) enum Kind {
    Server(server::Recipe),
    Unikernel(unikernel::Recipe),
}

impl Version {
    pub(crate) fn new(host: &Arc<Host>, app: &App) -> Result<Version, Invalid> {
        let workload = app.workload.clone();
        let limits = Limits {
            memory: Some(workload.memory.value),
            millicores: workload.cpu.map(|cores| (cores * 1000.0).round() as u32),
            processes: None,
        };
        let need = |key: &str, written: bool| {
            let message =
                format!("this host gives ppce no {key} cgroup, so the limit cannot be enforced");
            let lacking =
                Invalid::new(key, message).help(format!("{}; or remove the key", Cgroups::REMEDY));
            if written && !host.cgroups.has(key) { Err(lacking) } else { Ok(()) }
        };
        need("cpu", workload.cpu.is_some())?;
        let kind = match &workload.program {
            Program::Server(server) => {
                need("memory", workload.memory.written)?;
                Kind::Server(server::Recipe::new(host, server, &workload, limits)?)
            }
            Program::Unikernel(unikernel) => {
                Kind::Unikernel(unikernel::Recipe::new(host, unikernel, &workload, limits)?)
            }
        };
        Ok(Version(Arc::new(Recipe {
            host: host.clone(),
            authority: app.route.host.clone(),
            workload,
            kind,
            birth: (app.policy.per, app.policy.label.clone()),
        })))
    }

    /// Whether instances of the other could stand in for this one's.
    pub fn same_as(&self, other: &Version) -> bool {
        let (this, other) = (&self.0, &other.0);
        this.workload == other.workload && this.kind == other.kind && this.birth == other.birth
    }

    /// The host's files and folders that a sandbox sees besides the system's. None for a unikernel.
    pub fn visible(&self) -> Option<&[PathBuf]> {
        match &self.0.kind {
            Kind::Server(recipe) => Some(recipe.visible()),
            Kind::Unikernel(_) => None,
        }
    }

    pub async fn launch(&self, launch: Launch<'_>) -> Result<Machine, Ending> {
        let Recipe { host, kind, .. } = &*self.0;
        let body = match kind {
            Kind::Server(recipe) => recipe.launch(host, launch).await.map(Body::Server),
            Kind::Unikernel(recipe) => recipe.launch(host).await.map(Body::Unikernel),
        };
        match body {
            Ok(body) => Ok(Machine::new(self.0.clone(), body)),
            Err(error) => {
                Err(Ending { failure: Some(failure_kind(&error)), text: error.to_string() })
            }
        }
    }
}

pub(crate) fn failure_kind(error: &sandbox::Error) -> FailureKind {
    if error.exhausted { FailureKind::Exhausted } else { FailureKind::Failed }
}
