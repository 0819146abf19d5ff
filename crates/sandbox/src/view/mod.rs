//! Works out, in the server, what a sandbox sees of the host's files.
//!
//! Host folders appear through an overlay per instance and not through a bind mount. An overlay
//! has inodes of its own, so a Unix socket under it accepts no connection and a lock taken under
//! it is seen by no other instance. Its top layer also hides names, whatever replaces them later.

mod command;
mod etc;
mod mount_table;
mod paths;
mod steps;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use mount_table::mount_table;
pub(crate) use steps::{Action, Layer, Step};

use crate::protocol::Prepare;
use crate::{Context, Error, Ids};
use command::Needs;
use steps::Planner;

/// Under a name of ppce's own, so that no mount point is ever made in a folder that an app wrote.
pub const HOME: &str = "/ppce/home";
/// The folders that an instance can write to, besides /data.
pub const SCRATCH: [&str; 3] = ["/tmp", "/dev/shm", HOME];
/// The working folder of an app without `dir`.
pub(crate) const EMPTY: &str = "/ppce/empty";
const SYSTEM: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];

/// What every sandbox sees: the system's programs and libraries, and a small /etc.
#[derive(Debug)]
pub struct Base {
    /// What no sandbox may see, with links resolved.
    hidden: Vec<PathBuf>,
    etc: PathBuf,
    prepare: Prepare,
}

/// What an app's settings ask to see.
pub struct Wish<'a> {
    pub program: &'a str,
    pub dir: Option<&'a Path>,
    pub mounts: &'a [PathBuf],
    /// The `PATH` on which programs are looked for.
    pub search: OsString,
}

/// What one app sees besides the base.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub program: PathBuf,
    pub dir: PathBuf,
    /// The files and folders that it sees, for people to read.
    pub visible: Vec<PathBuf>,
    /// Variables that the program needs in order to find its parts, `PATH` among them.
    pub environment: Vec<(String, OsString)>,
    pub(crate) steps: Vec<Step>,
}

impl Base {
    /// Plans a base that keeps its working files in `scratch`, which must be under one of `hidden`.
    pub fn new(scratch: &Path, hidden: &[&Path]) -> Result<Base, Error> {
        let hidden: Vec<PathBuf> = hidden.iter().flat_map(|path| paths::aliases(path)).collect();
        let scratch = paths::resolve(scratch).real;
        let mut planner = Planner::new(&hidden)?;
        for path in SYSTEM.map(Path::new).into_iter().filter(|path| path.exists()) {
            planner.show(path)?;
        }
        let (etc, mut steps) = (scratch.join("etc"), planner.steps);
        steps.push(Step::etc(&etc, Vec::new()));
        Ok(Base { hidden, etc, prepare: Prepare { stage: scratch.join("stage"), steps } })
    }

    /// Writes the working files. Sandboxes can be made from then on.
    pub fn install(&self, ids: &Ids) -> Result<(), Error> {
        let write = || {
            fs::create_dir_all(&self.prepare.stage)?;
            etc::write(&self.etc, ids, &self.hidden)
        };
        write().context(format_args!("write {}", self.etc.display()))
    }

    /// On failure, also names the setting that is at fault.
    pub fn plan(&self, wish: &Wish<'_>) -> Result<Plan, (&'static str, Error)> {
        let mut needs = Needs::default();
        let dir = wish.dir.map(|dir| {
            let real = self.add(dir, &mut needs)?;
            let not_folder = || Error::new(format!("{} is not a folder", dir.display()));
            real.is_dir()
                .then_some(real)
                .ok_or_else(|| not_folder().help("name the folder around it"))
        });
        let dir = dir.transpose().map_err(|error| ("dir", error))?;
        for path in wish.mounts {
            self.add(path, &mut needs).map_err(|error| ("mounts", error))?;
        }
        let plan = || {
            let program = needs.program(wish.program, dir.as_deref(), &wish.search)?;
            let visible = needs.outermost(&SYSTEM);
            visible.iter().try_for_each(|path| self.check(path))?;
            let steps = self.steps(&visible, &needs)?;
            let (dir, environment) = (dir.unwrap_or_else(|| EMPTY.into()), needs.environment());
            Ok(Plan { program, dir, visible, environment, steps })
        };
        plan().map_err(|error| ("command", error))
    }

    pub(crate) fn prepare(&self) -> &Prepare {
        &self.prepare
    }

    fn add(&self, path: &Path, needs: &mut Needs) -> Result<PathBuf, Error> {
        let kind = fs::metadata(path).context(format_args!("find {}", path.display()));
        let kind =
            kind.map_err(|error| error.help("paths are relative to the configuration file"))?;
        if !kind.is_dir() && !kind.is_file() {
            return Err(Error::new(format!("{} is neither a file nor a folder", path.display()))
                .help("a socket, pipe or device would join instances to each other; remove it"));
        }
        let real = needs.add(path);
        self.check(&real).map(|()| real)
    }

    fn check(&self, path: &Path) -> Result<(), Error> {
        let shown = path.display();
        if self.hidden.iter().any(|hidden| path.starts_with(hidden)) {
            return Err(Error::new(format!("{shown} is ppce's own, which no app may see"))
                .help("keep the app's files outside the state folder"));
        }
        let own = ["/proc", "/sys", "/dev", "/ppce"].iter().any(|own| path.starts_with(own));
        if own || ["/", "/tmp", "/etc"].iter().any(|own| path == Path::new(own)) {
            return Err(Error::new(format!(
                "an app cannot be shown {shown}, as each instance has its own"
            ))
            .help("give the app a folder that holds only what it needs"));
        }
        Ok(())
    }

    fn steps(&self, visible: &[PathBuf], needs: &Needs) -> Result<Vec<Step>, Error> {
        let mut planner = Planner::new(&self.hidden)?;
        visible.iter().try_for_each(|path| planner.show(path))?;
        let covered = |link: &Path| {
            visible.iter().any(|path| link.starts_with(path))
                || SYSTEM.iter().any(|path| link.starts_with(path))
                || self.check(link).is_err()
        };
        for (link, to) in needs.links.iter().filter(|(link, _)| !covered(link)) {
            planner.steps.push(Step {
                target: link.clone(),
                action: Action::Link(to.clone()),
                found: false,
            });
        }
        Ok(planner.finish(&self.etc))
    }
}
