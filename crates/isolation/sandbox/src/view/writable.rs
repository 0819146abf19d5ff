//! Plans the directories that an app may write to: its `dir` with `writable`, and those in `keep`.

use std::collections::HashMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use privsep::{Context, Error, Ids};

use super::base::SYSTEM_DIRS;
use super::mount_steps::{DirectoryCopy, WORLD_READABLE, directory_mode};
use super::plan::KeptDirectory;
use super::tree::Tree;
use super::{BaseView, LayerEntry, MountAction, MountStep, ViewPlan, symlinks};
use crate::paths::DATA;

/// The copies of directories that are in use, by their fingerprints.
///
/// An overlay lets a user change only the files that the user could change in its lower layer. So the
/// lower layer is a copy that belongs to the instances' user, as the files of an image do.
#[derive(Debug, Default)]
pub struct DirectoryCopies(Mutex<HashMap<u64, Weak<TemporaryDirectory>>>);

/// A directory among the sandboxes' working files. Dropping this deletes it.
#[derive(Debug)]
pub struct TemporaryDirectory(pub PathBuf);

/// Its name says nothing about the settings that it was made for.
impl PartialEq for TemporaryDirectory {
    fn eq(&self, _: &TemporaryDirectory) -> bool {
        true
    }
}

impl Drop for TemporaryDirectory {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        let _ = std::thread::Builder::new().spawn(|| fs::remove_dir_all(path));
    }
}

impl DirectoryCopies {
    /// Gives each instance a layer of its own over the plan's working directory. This blocks, and copies
    /// the directory if it has changed. The result must be kept for as long as the plan is used.
    pub fn make_writable(
        &self,
        base: &BaseView,
        plan: &mut ViewPlan,
        ids: &Ids,
    ) -> Result<Arc<TemporaryDirectory>, Error> {
        let tree = base.tree(&plan.dir, ids);
        let copy = || {
            let fingerprint = tree.fingerprint()?;
            let mut copies = self.0.lock();
            copies.retain(|_, copy| copy.strong_count() > 0);
            if let Some(copy) = copies.get(&fingerprint).and_then(Weak::upgrade) {
                return Ok(copy);
            }
            let copy = Arc::new(base.temporary_directory());
            fs::create_dir_all(&copy.0)?;
            tree.copy_into(&copy.0, ids)?;
            copies.insert(fingerprint, Arc::downgrade(&copy));
            std::io::Result::Ok(copy)
        };
        let copy = copy().context(format_args!("copy {}", plan.dir.display()))?;
        plan.steps.retain(|step| !step.target.starts_with(&plan.dir));
        let action =
            MountAction::Writable(DirectoryCopy { path: copy.0.clone(), omitted: tree.hidden });
        plan.steps.push(MountStep { target: plan.dir.clone(), action, optional: false });
        Ok(copy)
    }
}

impl BaseView {
    /// Has each user's home hold the directory `written`, which may be relative to the working directory.
    pub fn keep(&self, plan: &mut ViewPlan, written: &Path, ids: &Ids) -> Result<(), Error> {
        let refuse = |why: &str, help: &str| {
            Err(Error::new(format!("{} {why}", written.display())).help(help))
        };
        if written.components().any(|part| part == Component::ParentDir) {
            return refuse("has .. in it", "give its whole path");
        }
        let whole: PathBuf = plan.dir.join(written).components().collect();
        let is_shown = plan.visible.iter().any(|path| whole.starts_with(path));
        let (target, seed) = match &plan.image {
            Some(image) if !is_shown => {
                image.check_no_symlink(&whole)?;
                let path = symlinks::resolve(&image.path)
                    .real
                    .join(whole.strip_prefix("/").unwrap_or(&whole));
                (whole, Tree { path, hidden: Vec::new(), is_foreign: false })
            }
            _ => {
                let real = symlinks::resolve(&whole).real;
                let is_reachable = is_shown || SYSTEM_DIRS.iter().any(|dir| whole.starts_with(dir));
                let target = if is_reachable { real.clone() } else { whole };
                plan.image.iter().try_for_each(|image| image.check_no_symlink(&target))?;
                self.check(&real)?;
                let seed = self.tree(&real, ids);
                (target, seed)
            }
        };
        if plan.image.is_none() && written.is_relative() && plan.dir.starts_with("/ppce") {
            return refuse(
                "is relative to `dir`, which is not set",
                "add dir = \".\", or give a whole path",
            );
        }
        self.check(&target)?;
        let taken = plan.kept.iter().map(|kept| &*kept.target).chain(plan.image_home.as_deref());
        let mut taken = taken.chain(plan.has_data.then_some(Path::new(DATA)));
        if let Some(other) =
            taken.find(|other| other.starts_with(&target) || target.starts_with(other))
        {
            return refuse(
                &format!("overlaps {}", other.display()),
                "that directory is kept already; name only one of them",
            );
        }
        if seed.path.exists() && !seed.path.is_dir() {
            return refuse("is not a directory", "name the directory that it is in");
        }
        let is_in_base =
            plan.image.is_none() && SYSTEM_DIRS.iter().any(|dir| target.starts_with(dir));
        if is_in_base && !seed.path.exists()
            || plan.image.is_none() && target.starts_with("/etc") && !is_shown
        {
            return refuse(
                "is in a system directory, and the app does not see it",
                "create it, or add it to `mounts`",
            );
        }
        add_mount_point(plan, &target);
        // The name follows the setting and not the host, so that a new `dir` finds what was kept.
        let plain: PathBuf =
            written.components().filter(|part| *part != Component::CurDir).collect();
        let name =
            format!("dir-{}", plain.to_string_lossy().replace('%', "%25").replace('/', "%2F"));
        plan.kept.push(KeptDirectory { target, name, seed });
        Ok(())
    }

    /// Names a directory that does not exist yet, and that no sandbox sees.
    pub fn temporary_directory(&self) -> TemporaryDirectory {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        TemporaryDirectory(
            self.etc.with_file_name(format!("files-{}", COUNT.fetch_add(1, Relaxed))),
        )
    }

    fn tree(&self, path: &Path, ids: &Ids) -> Tree {
        let hidden = self.hidden().into_iter().filter(|hidden| hidden.starts_with(path)).collect();
        Tree { path: path.to_owned(), hidden, is_foreign: ids.switch }
    }
}

/// A read-only overlay cannot take a new directory later, so it gets one in its top layer.
fn add_mount_point(plan: &mut ViewPlan, target: &Path) {
    let Some(step) = plan.steps.iter_mut().rfind(|step| target.starts_with(&step.target)) else {
        return;
    };
    if let (MountAction::Overlay { layer, .. }, Ok(within)) =
        (&mut step.action, target.strip_prefix(&step.target))
    {
        let mut parts: Vec<&Path> =
            within.ancestors().filter(|part| !part.as_os_str().is_empty()).collect();
        parts.reverse();
        for part in parts {
            let path = step.target.join(part);
            let mode = if path.exists() { directory_mode(&path) } else { WORLD_READABLE };
            layer.push((part.to_owned(), LayerEntry::Directory(mode)));
        }
    }
}
