//! What all apps share: the launchers, and the prepared sandboxes and tenders.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use config::{App, Config, Program};
use parking_lot::Mutex;
use privsep::{Cgroups, Context, Error, Helper, HelperRole, Ids, Launcher};
use sandbox::{BaseView, DirectoryCopies, ImageRoot, Sandbox, SandboxEvent};
use solo5::Tender;
use tokio::sync::{OnceCell, SetOnce};

use crate::trust::Authorities;
use crate::{Builtins, Prepared};

/// The argument that makes the ppce binary run [`sandbox::launcher_main`].
pub const SANDBOX_LAUNCHER: &str = "__sandboxes";
/// The argument that makes the ppce binary run [`solo5::launcher_main`].
pub const TENDER_LAUNCHER: &str = "__tenders";
/// The argument that makes the ppce binary run [`privsep::helper_main`].
pub const HELPER_LAUNCHER: &str = "__helpers";
/// The argument that makes the ppce binary run [`snapshot::template_main`].
pub const TEMPLATE: &str = "__template";

/// The resources of this machine from which instances are made.
pub struct Host {
    pub(crate) builtins: Builtins,
    pub(crate) cgroups: Cgroups,
    pub(crate) ids: Ids,
    pub(crate) base: BaseView,
    sandbox_launcher: Launcher,
    tender_launcher: Launcher,
    helper_launcher: Launcher,
    private_relay: bool,
    /// The key and password files that the current configuration names.
    pub(crate) secrets: Mutex<Vec<PathBuf>>,
    pub(crate) images: oci::Cache,
    pub(crate) authorities: Authorities,
    pub(crate) copies: DirectoryCopies,
    /// Lets one app at a time write its generated files.
    pub(crate) installing: Mutex<()>,
    sandboxes: Prepared<(Sandbox, OwnedFd)>,
    tenders: Prepared<Tender>,
    instance_helpers: Prepared<Helper>,
    /// Set once a sandbox has been seen to work.
    sandbox_probe: OnceCell<()>,
    /// Set once a virtual machine has been seen to work.
    pub(crate) vm_probe: OnceCell<()>,
    /// Set when the server is stopping, which ends all templates.
    pub(crate) closing: SetOnce<()>,
}

impl Host {
    /// Creates a host without starting a process or writing a file.
    ///
    /// Sandboxes will keep their working files in `scratch`. They will never see that directory,
    /// ppce's state or configuration, or any path in `hidden`.
    pub fn new(
        config: &Config,
        scratch: &Path,
        hidden: &[PathBuf],
        builtins: Builtins,
    ) -> Result<Arc<Host>, Error> {
        let ids = Ids::for_instances(config.inspectable).context("pick a user id")?;
        let cgroups = Cgroups::claim();
        let more = hidden.iter().map(PathBuf::as_path).chain([scratch]);
        let hidden: Vec<&Path> = config.own_paths().chain(more).collect();
        Ok(Arc::new(Host {
            builtins,
            base: BaseView::new(scratch, &hidden)?,
            sandbox_launcher: Launcher::new(SANDBOX_LAUNCHER, ids.clone(), cgroups.clone()),
            tender_launcher: Launcher::new(TENDER_LAUNCHER, ids.clone(), cgroups.clone()),
            helper_launcher: Launcher::new(HELPER_LAUNCHER, ids.clone(), Cgroups::default()),
            private_relay: config.private_relay,
            secrets: Mutex::new(secrets(config)),
            images: oci::Cache::new(&config.state, ids.file_owner()),
            authorities: Authorities::default(),
            copies: DirectoryCopies::default(),
            installing: Mutex::default(),
            instance_helpers: Prepared::default(),
            sandboxes: Prepared::default(),
            tenders: Prepared::default(),
            sandbox_probe: OnceCell::new(),
            vm_probe: OnceCell::new(),
            closing: SetOnce::new(),
            cgroups,
            ids,
        }))
    }

    /// Checks that this host allows sandboxes, by creating an empty one.
    pub async fn probe_sandbox(self: &Arc<Self>) -> Result<(), Error> {
        let probe = async || {
            if sandbox::landlock_version().is_none() {
                return Err(Error::new("this kernel has no Landlock, which each sandbox needs")
                    .help("use Linux 6.1 or later, with landlock in the boot parameter lsm="));
            }
            let host = self.clone();
            tasks::blocking(move || host.base.install(&host.ids)).await?;
            self.prepare_sandbox().await.map(drop)
        };
        self.sandbox_probe.get_or_try_init(probe).await.copied()
    }

    /// Keeps `count` empty sandboxes, tenders and instance helpers ready, of the kinds that `apps`
    /// use.
    pub fn keep_prepared<'a>(self: &Arc<Self>, count: usize, apps: impl Iterator<Item = &'a App>) {
        let mut sandboxes = 0;
        let mut tenders = 0;
        for app in apps {
            match app.workload.program {
                _ if app.workload.image().is_some() => {}
                Program::Server(_) => sandboxes = count,
                Program::Unikernel(_) => tenders = count,
                Program::Backends(_) => {}
            }
        }
        let host = self.clone();
        self.sandboxes.keep(sandboxes, move || {
            let host = host.clone();
            async move { host.prepare_sandbox().await.ok() }
        });
        let host = self.clone();
        self.tenders.keep(tenders, move || {
            std::future::ready(Tender::spawn(&host.tender_launcher, false).ok())
        });
        let host = self.clone();
        let instance_helpers = if self.private_relay { tenders.max(sandboxes) } else { 0 };
        self.instance_helpers.keep(instance_helpers, move || {
            std::future::ready(host.helper(HelperRole::InstanceHelper).ok())
        });
    }

    pub fn helper(&self, role: HelperRole) -> Result<Helper, Error> {
        Helper::spawn(&self.helper_launcher, role)
    }

    /// Takes a live helper from `prepared`, or else spawns one.
    pub fn take_helper(
        &self,
        prepared: &Prepared<Helper>,
        role: HelperRole,
    ) -> Result<Helper, Error> {
        prepared.take(|helper| !helper.process.has_exited()).map_or_else(|| self.helper(role), Ok)
    }

    /// Hides the secret files that `config` names from each app that is loaded from now on, or else refuses the app.
    pub fn protect_secrets(&self, config: &Config) {
        let secrets = secrets(config);
        self.base.hide(&secrets);
        *self.secrets.lock() = secrets;
    }

    pub fn images(&self) -> &oci::Cache {
        &self.images
    }

    pub fn cgroups(&self) -> &Cgroups {
        &self.cgroups
    }

    pub fn ids(&self) -> &Ids {
        &self.ids
    }

    /// Ends all templates, and fails the starts that wait for one.
    pub fn end_templates(&self) {
        let _ = self.closing.set(());
    }

    /// Waits until the launchers have cleaned up. All instances must be gone and dropped first.
    pub async fn close(self: &Arc<Self>) {
        self.keep_prepared(0, [].into_iter());
        tokio::join!(
            self.sandbox_launcher.close(),
            self.tender_launcher.close(),
            self.helper_launcher.close()
        );
    }

    /// Returns a prepared sandbox with its output pipe, or else a new sandbox whose pipe will
    /// arrive later. Prepared sandboxes have the host's root file system, so an `image` always
    /// needs a new one.
    pub(crate) fn sandbox(
        &self,
        image: Option<&ImageRoot>,
    ) -> Result<(Sandbox, Option<OwnedFd>), Error> {
        let is_alive = |(sandbox, _): &(Sandbox, _)| !sandbox.process().has_exited();
        match image.is_none().then(|| self.sandboxes.take(is_alive)).flatten() {
            Some((sandbox, output)) => Ok((sandbox, Some(output))),
            None => Ok((Sandbox::prepare(&self.sandbox_launcher, &self.base, image)?, None)),
        }
    }

    pub(crate) fn instance_helper(&self) -> Result<Helper, Error> {
        self.take_helper(&self.instance_helpers, HelperRole::InstanceHelper)
    }

    pub(crate) fn tender(&self, needs_cgroup: bool) -> Result<Tender, Error> {
        let prepared =
            (!needs_cgroup).then(|| self.tenders.take(|tender| !tender.process.has_exited()));
        prepared.flatten().map_or_else(|| Tender::spawn(&self.tender_launcher, needs_cgroup), Ok)
    }

    async fn prepare_sandbox(&self) -> Result<(Sandbox, OwnedFd), Error> {
        let sandbox = Sandbox::prepare(&self.sandbox_launcher, &self.base, None)?;
        match sandbox.next_event().await {
            SandboxEvent::Prepared(output) => Ok((sandbox, output)),
            SandboxEvent::Ended(privsep::Exit::Failed(error)) => Err(error),
            SandboxEvent::Ended(exit) => Err(Error::new(format!("an empty sandbox {exit}"))),
            _ => Err(Error::new("an empty sandbox spoke out of turn")),
        }
    }
}

fn secrets(config: &Config) -> Vec<PathBuf> {
    config.secret_files().into_iter().map(Path::to_owned).collect()
}
