//! Plans the view that all sandboxes have in common, and what an app on the host adds to it.

use std::borrow::Cow;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use privsep::{Context, Error, Ids};

use super::command::Dependencies;
use super::mount_steps::Planner;
use super::{AppFiles, ImageRoot, MountAction, MountStep, RootSpec, ViewPlan, etc, symlinks};
use crate::paths::{APP_FILES, EMPTY};

pub(super) const SYSTEM_DIRS: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];

/// What every sandbox sees: the system's programs and libraries, and a small /etc.
#[derive(Debug)]
pub struct BaseView {
    /// The paths that no sandbox may see, with symlinks resolved.
    hidden: Vec<PathBuf>,
    /// Further such paths, which a reload has named. They are not hidden under the system directories.
    hidden_later: Mutex<Vec<PathBuf>>,
    pub(super) etc: PathBuf,
    root_spec: RootSpec,
}

/// The settings that decide what an app on the host's system sees.
pub struct ViewRequest<'a> {
    pub program: &'a str,
    pub dir: Option<&'a Path>,
    pub mounts: &'a [PathBuf],
    /// The `PATH` on which programs are looked up.
    pub search_path: OsString,
    pub files: bool,
}

impl BaseView {
    /// Plans the base view. It keeps its working files in `scratch`, which must be under one of the
    /// `hidden` paths.
    pub fn new(scratch: &Path, hidden: &[&Path]) -> Result<BaseView, Error> {
        let hidden: Vec<PathBuf> = hidden.iter().flat_map(|path| symlinks::aliases(path)).collect();
        let scratch = symlinks::resolve(scratch).real;
        let mut planner = Planner::new(&hidden)?;
        for path in SYSTEM_DIRS.map(Path::new).into_iter().filter(|path| path.exists()) {
            planner.show(path)?;
        }
        let etc = scratch.join("etc");
        let mut steps = planner.steps;
        steps.push(MountStep::etc(&etc, Vec::new()));
        Ok(BaseView {
            hidden,
            hidden_later: Mutex::default(),
            etc,
            root_spec: RootSpec { stage: scratch.join("stage"), steps, image: None },
        })
    }

    /// Leaves `paths` out of each view that is planned from now on, in place of those of the last call.
    pub fn hide(&self, paths: &[PathBuf]) {
        let aliases = paths.iter().flat_map(|path| symlinks::aliases(path));
        *self.hidden_later.lock() = aliases.filter(|path| !self.hidden.contains(path)).collect();
    }

    pub(super) fn hidden(&self) -> Vec<PathBuf> {
        [&self.hidden[..], &self.hidden_later.lock()].concat()
    }

    /// Writes the working files. Sandboxes can be created from then on.
    pub fn install(&self, ids: &Ids) -> Result<(), Error> {
        let write = || {
            fs::create_dir_all(&self.root_spec.stage)?;
            etc::write(&self.etc, ids, &self.hidden)
        };
        write().context(format_args!("write {}", self.etc.display()))
    }

    /// Has the plan's sandboxes see `files`. Call [`BaseView::install_app_files`] before one starts.
    pub fn add_app_files(&self, plan: &mut ViewPlan, files: &AppFiles) {
        let mut add = |target: &str, action| {
            plan.steps.push(MountStep { target: target.into(), action, optional: false })
        };
        add(APP_FILES, MountAction::Link(Path::new("/etc").join(files.directory())));
        if plan.image.is_some() && files.has_hosts() {
            add("/etc/hosts", MountAction::Relink(Path::new(APP_FILES).join("hosts")));
        }
    }

    /// Call this after [`BaseView::install`], and for one app at a time.
    pub fn install_app_files(&self, files: &AppFiles) -> Result<(), Error> {
        files.write(&self.etc).context(format_args!("write to {}", self.etc.display()))
    }

    /// Fails if the file `secret` would be visible under one of the `visible` paths or, unless the
    /// app `has_image`, under a system directory.
    ///
    /// The system directories were planned at startup, and a symlink may later point to a path that is not hidden.
    pub fn check_secret(
        &self,
        secret: &Path,
        visible: &[PathBuf],
        has_image: bool,
    ) -> Result<(), Error> {
        let symlinks::Resolved { real, links } = symlinks::resolve(secret);
        let is_hidden =
            |hidden: &PathBuf| real.starts_with(hidden) && (real != *hidden || links.is_empty());
        let system = SYSTEM_DIRS.iter().map(Path::new).filter(|_| !has_image);
        let system = system.filter(|_| !self.hidden.iter().any(is_hidden));
        let is_hidden_now = self.hidden().iter().any(is_hidden);
        let own = visible.iter().map(PathBuf::as_path).filter(|_| !is_hidden_now);
        let Some(around) = own.chain(system).find(|dir| real.starts_with(dir)) else {
            return Ok(());
        };
        let (why, help) = if links.is_empty() {
            (
                "can be hidden there only when ppce starts",
                "move it to the state directory, or restart ppce",
            )
        } else {
            (
                "leads there through a link, so its successor would show",
                "move it to a directory that no app sees",
            )
        };
        let around = around.display();
        let secret = secret.display();
        Err(Error::new(format!("the app sees {around}, and the secret {secret} {why}")).help(help))
    }

    /// Plans the view of an app that runs on the host's system. An error comes with the name of the
    /// setting that caused it.
    pub fn plan(&self, request: &ViewRequest<'_>) -> Result<ViewPlan, (&'static str, Error)> {
        let mut dependencies = Dependencies::default();
        let dir = self.add_all(request.dir, request.mounts, &mut dependencies)?;
        let plan = || {
            let program =
                dependencies.add_program(request.program, dir.as_deref(), &request.search_path)?;
            let visible = dependencies.outermost(&SYSTEM_DIRS);
            visible.iter().try_for_each(|path| self.check(path))?;
            let steps = self.steps(&visible, &dependencies)?;
            let dir = dir.unwrap_or_else(|| EMPTY.into());
            let environment = dependencies.environment();
            Ok(ViewPlan {
                program,
                dir,
                visible,
                environment,
                image: None,
                image_home: None,
                kept: Vec::new(),
                has_data: request.files,
                steps,
            })
        };
        plan().map_err(|error| ("command", error))
    }

    pub(crate) fn root_spec(&self, image: Option<&ImageRoot>) -> Cow<'_, RootSpec> {
        let Some(image) = image.cloned() else { return Cow::Borrowed(&self.root_spec) };
        Cow::Owned(RootSpec {
            stage: self.root_spec.stage.clone(),
            steps: Vec::new(),
            image: Some(image),
        })
    }

    /// Adds `dir` and `mounts` to `dependencies`, and returns `dir` with its symlinks resolved.
    pub(super) fn add_all(
        &self,
        dir: Option<&Path>,
        mounts: &[PathBuf],
        dependencies: &mut Dependencies,
    ) -> Result<Option<PathBuf>, (&'static str, Error)> {
        let dir = dir.map(|dir| {
            let real = self.add(dir, dependencies)?;
            let not_directory = || Error::new(format!("{} is not a directory", dir.display()));
            real.is_dir()
                .then_some(real)
                .ok_or_else(|| not_directory().help("name the directory around it"))
        });
        let dir = dir.transpose().map_err(|error| ("dir", error))?;
        for path in mounts {
            self.add(path, dependencies).map_err(|error| ("mounts", error))?;
        }
        Ok(dir)
    }

    fn add(&self, path: &Path, dependencies: &mut Dependencies) -> Result<PathBuf, Error> {
        let help = "name a path on the host, whole or relative to the configuration file";
        let metadata = fs::metadata(path).context(format_args!("find {}", path.display()));
        let metadata = metadata.map_err(|error| error.help(help))?;
        if !metadata.is_dir() && !metadata.is_file() {
            return Err(Error::new(format!(
                "{} is neither a file nor a directory",
                path.display()
            ))
            .help("a socket, pipe or device would join instances to each other; remove it"));
        }
        let real = dependencies.add(path);
        self.check(&real).map(|()| real)
    }

    pub(super) fn check(&self, path: &Path) -> Result<(), Error> {
        let shown = path.display();
        if self.hidden().iter().any(|hidden| path.starts_with(hidden)) {
            return Err(Error::new(format!("{shown} is ppce's own, which no app may see"))
                .help("keep the app's files outside the state directory"));
        }
        let own = ["/proc", "/sys", "/dev", "/ppce"].iter().any(|own| path.starts_with(own));
        if own || ["/", "/tmp", "/etc"].iter().any(|own| path == Path::new(own)) {
            return Err(Error::new(format!(
                "an app cannot be shown {shown}, as each instance has its own"
            ))
            .help("give the app a directory that holds only what it needs"));
        }
        Ok(())
    }

    fn steps(
        &self,
        visible: &[PathBuf],
        dependencies: &Dependencies,
    ) -> Result<Vec<MountStep>, Error> {
        let hidden = self.hidden();
        let mut planner = Planner::new(&hidden)?;
        visible.iter().try_for_each(|path| planner.show(path))?;
        let covered = |link: &Path| {
            visible.iter().any(|path| link.starts_with(path))
                || SYSTEM_DIRS.iter().any(|path| link.starts_with(path))
                || self.check(link).is_err()
        };
        for (link, to) in dependencies.links.iter().filter(|(link, _)| !covered(link)) {
            planner.steps.push(MountStep {
                target: link.clone(),
                action: MountAction::Link(to.clone()),
                optional: false,
            });
        }
        Ok(planner.finish(&self.etc))
    }
}
