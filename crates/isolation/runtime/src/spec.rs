//! The resolved settings that a version shares with its instances and its template.

use std::sync::Arc;

use config::Workload;
use policy::{Label, Per};

use crate::Host;
use crate::connection::ServiceListeners;
use crate::server::ServerSpec;
use crate::template_slot::TemplateSlot;
use crate::unikernel::UnikernelSpec;

pub(crate) struct VersionSpec {
    pub host: Arc<Host>,
    pub app: String,
    pub template_slot: TemplateSlot,
    /// The `Host` of ppce's own requests.
    pub authority: String,
    pub workload: Workload,
    pub listeners: ServiceListeners,
    pub program: ProgramSpec,
    pub identity: InstanceIdentity,
}

/// The settings that are fixed in an instance when it starts, so that a change makes a new version.
#[derive(PartialEq)]
pub(crate) struct InstanceIdentity {
    /// Decides the instance's key.
    pub per: Per,
    pub label: Label,
    /// The clients of a `tcp` app can forge headers.
    pub is_tcp: bool,
    pub has_local_host: bool,
}

impl VersionSpec {
    /// Writes the files that ppce generates for a sandbox. This blocks.
    pub fn install(&self) -> Result<(), privsep::Error> {
        let ProgramSpec::Server(server) = &self.program else { return Ok(()) };
        let _turn = self.host.installing.lock();
        self.host.base.install_app_files(&server.files)
    }
}

#[derive(PartialEq)]
pub(crate) enum ProgramSpec {
    Server(Box<ServerSpec>),
    Unikernel(Box<UnikernelSpec>),
}
