//! Turns the paths that a sandbox may see into the mounts and entries that make up its root.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use privsep::mount_table::mount_table;
use privsep::{Context, Error};
use serde::{Deserialize, Serialize};

/// Up to this size, copying a file is quicker than mounting it.
const COPY_UP_TO: u64 = 128 << 10;
pub(super) const WORLD_READABLE: u32 = 0o755;

/// One step in assembling a root. Its paths contain no symlinks, and are the same in the sandbox as
/// on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MountStep {
    pub target: PathBuf,
    pub action: MountAction,
    /// Whether the path was found by listing a directory, and not requested. It is then no error if
    /// the path has disappeared or is unreadable.
    pub optional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum MountAction {
    /// Mounts a host directory as an overlay. The top layer has this mode, and adds or hides
    /// entries.
    Overlay {
        source: PathBuf,
        mode: u32,
        layer: Vec<(PathBuf, LayerEntry)>,
    },
    /// Mounts a copy of a host directory under a writable layer, which counts as scratch space.
    Writable(DirectoryCopy),
    /// Bind-mounts one file from an overlay of its parent directory.
    File,
    /// Copies one file into the stage, and mounts the copy read-only.
    Copy,
    /// Creates an empty directory with this mode.
    Directory(u32),
    Link(PathBuf),
    /// Like `Link`, but replaces a file that is there.
    Relink(PathBuf),
}

/// An entry in the top layer of an overlay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum LayerEntry {
    Hidden,
    /// A directory with this mode, which merges with the directory in the layer below.
    Directory(u32),
    /// An empty file that serves as a mount point.
    File,
    Link(PathBuf),
}

/// Why a path is being added to the view.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    /// The app's settings or its command need the path.
    Requested,
    /// The path was found by listing a requested directory.
    Listed,
}

pub(super) struct Planner<'a> {
    hidden: &'a [PathBuf],
    mount_points: Vec<PathBuf>,
    pub steps: Vec<MountStep>,
}

#[derive(Clone, Debug, Eq, Serialize, Deserialize)]
pub struct DirectoryCopy {
    pub path: PathBuf,
    /// The secrets that it was made without.
    pub omitted: Vec<PathBuf>,
}

/// A newer copy counts as the same, so that a reload does not deploy the code that happens to be in the directory.
impl PartialEq for DirectoryCopy {
    fn eq(&self, other: &DirectoryCopy) -> bool {
        self.omitted == other.omitted
    }
}

impl MountStep {
    /// Returns the step that mounts the sandboxes' own /etc, which is at `source` on the host.
    pub fn etc(source: &Path, layer: Vec<(PathBuf, LayerEntry)>) -> MountStep {
        let action =
            MountAction::Overlay { source: source.to_owned(), mode: WORLD_READABLE, layer };
        MountStep { target: "/etc".into(), action, optional: false }
    }
}

impl<'a> Planner<'a> {
    pub fn new(hidden: &'a [PathBuf]) -> Result<Planner<'a>, Error> {
        let mounts = mount_table().context("read the mount table")?;
        let mount_points = mounts.into_iter().map(|mount| mount.point).collect();
        Ok(Planner { hidden, mount_points, steps: Vec::new() })
    }

    /// Adds the steps that make `path` visible, except for its hidden parts. A requested directory
    /// can be entered whatever its mode on the host, but everything in it keeps its own mode.
    pub fn show(&mut self, path: &Path) -> Result<(), Error> {
        self.add(path, Origin::Requested).context(format_args!("read {}", path.display()))
    }

    /// Returns the steps. The base view's /etc is read-only, so any mount points in it are added
    /// through another overlay.
    pub fn finish(mut self, etc: &Path) -> Vec<MountStep> {
        let mut layer = Vec::new();
        self.steps.retain(|MountStep { target, action, .. }| {
            let Ok(within) = target.strip_prefix("/etc") else { return true };
            let entry = match action {
                MountAction::Overlay { mode, .. } | MountAction::Directory(mode) => {
                    LayerEntry::Directory(*mode)
                }
                MountAction::File | MountAction::Copy => LayerEntry::File,
                MountAction::Writable(_) => LayerEntry::Directory(WORLD_READABLE),
                MountAction::Link(to) | MountAction::Relink(to) => LayerEntry::Link(to.clone()),
            };
            layer.push((within.to_owned(), entry));
            !matches!(action, MountAction::Link(_))
        });
        if !layer.is_empty() {
            self.steps.insert(0, MountStep::etc(etc, layer));
        }
        self.steps
    }

    fn add(&mut self, path: &Path, origin: Origin) -> std::io::Result<()> {
        let optional = origin == Origin::Listed;
        if self.hidden.iter().any(|hidden| hidden == path) {
            return Ok(());
        }
        let metadata = fs::symlink_metadata(path)?;
        let mode = if optional { directory_mode(path) } else { WORLD_READABLE };
        // Without privileges, the kernel refuses an overlay that would reveal what a mount covers.
        // A directory with mounts below it is therefore added entry by entry.
        let split = metadata.is_dir() && self.has_mounts(path);
        let action = if metadata.is_symlink() {
            MountAction::Link(path.read_link()?)
        } else if metadata.is_file() {
            let copy =
                metadata.len() <= COPY_UP_TO || path.parent().is_none_or(|up| self.has_mounts(up));
            if copy { MountAction::Copy } else { MountAction::File }
        } else if split {
            MountAction::Directory(mode)
        } else if metadata.is_dir() {
            MountAction::Overlay { source: path.to_owned(), mode, layer: self.hiding_layer(path) }
        } else {
            return Ok(());
        };
        self.steps.push(MountStep { target: path.to_owned(), action, optional });
        if split {
            let mut entries: Vec<PathBuf> =
                fs::read_dir(path)?.flatten().map(|entry| entry.path()).collect();
            entries.sort();
            // An entry that cannot be read is left out.
            for entry in &entries {
                let _ = self.add(entry, Origin::Listed);
            }
        }
        Ok(())
    }

    fn has_mounts(&self, directory: &Path) -> bool {
        self.mount_points.iter().any(|point| point != directory && point.starts_with(directory))
    }

    fn hiding_layer(&self, directory: &Path) -> Vec<(PathBuf, LayerEntry)> {
        let outermost = |path: &&PathBuf| {
            !self.hidden.iter().any(|hidden| hidden != *path && path.starts_with(hidden))
        };
        let mut layer = Vec::new();
        for within in self
            .hidden
            .iter()
            .filter(outermost)
            .filter_map(|hidden| hidden.strip_prefix(directory).ok())
        {
            let mut partial_path = PathBuf::new();
            for part in within.parent().into_iter().flat_map(Path::components) {
                partial_path.push(part);
                layer.push((
                    partial_path.clone(),
                    LayerEntry::Directory(directory_mode(&directory.join(&partial_path))),
                ));
            }
            layer.push((within.to_owned(), LayerEntry::Hidden));
        }
        layer
    }
}

/// Returns the mode for the directory that stands in for `path`. The owner gets all rights, because
/// the init process must be able to fill the directory.
pub(super) fn directory_mode(path: &Path) -> u32 {
    fs::metadata(path).map_or(0, |metadata| metadata.mode() & 0o077) | 0o700
}
