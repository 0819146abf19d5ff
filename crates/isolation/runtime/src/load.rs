//! Turns an app's settings into a [`Version`], after checking that this host can run it.

use std::sync::Arc;

use config::{App, Invalid, Program};
use privsep::Error;
use solo5::Target;

use crate::error::invalid;
use crate::{Host, Version, unikernel};

impl Host {
    /// Resolves an app, and checks that this host can provide all the isolation that the app needs.
    pub async fn load(self: &Arc<Self>, app: &App) -> Result<Version, Invalid> {
        let host = self.clone();
        let copy = app.clone();
        let version = tasks::blocking(move || host.resolve(&copy)).await?;
        let at = |key| move |error| invalid(key, error).within("apps", &app.name);
        if let Program::Server(server) = &app.workload.program {
            self.probe_sandbox().await.map_err(at("command"))?;
            let spec = version.spec();
            tasks::blocking(move || spec.install()).await.map_err(at("command"))?;
            if server.files {
                sandbox::check_fuse().map_err(at("files"))?;
            }
            if server.cloning.is_some() {
                snapshot::check_cloning().map_err(at("clone"))?;
            }
        }
        if version.is_vm() {
            let key = if app.spec.isolation.is_some() { "isolation" } else { "unikernel" };
            self.probe_vm().await.map_err(at(key))?;
        }
        Ok(version)
    }

    /// Checks that this host allows tenders, by booting a built-in unikernel.
    pub async fn probe_tender(&self) -> Result<(), Error> {
        unikernel::probe(self, Target::Spt).await
    }

    /// Checks that this host allows virtual machines, by booting a built-in unikernel in one.
    pub async fn probe_vm(&self) -> Result<(), Error> {
        self.vm_probe.get_or_try_init(|| unikernel::probe(self, Target::Hvt)).await.copied()
    }

    /// Reads what an app needs from the disk, and checks it against this host. This blocks.
    fn resolve(self: &Arc<Self>, app: &App) -> Result<Version, Invalid> {
        let version = Version::new(self, app).map_err(|error| error.within("apps", &app.name))?;
        let secrets = self.secrets.lock().clone();
        let Some(visible) = version.visible() else { return Ok(version) };
        let visible = [visible, &version.copied_directories()].concat();
        for secret in &secrets {
            let checked = self.base.check_secret(secret, &visible, version.has_image());
            checked.map_err(|error| invalid("dir", error).within("apps", &app.name))?;
        }
        Ok(version)
    }
}
