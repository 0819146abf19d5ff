use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::mount_table;
use crate::{Context, Error};

/// Up to this size, copying a file is quicker than mounting it.
const COPY_UP_TO: u64 = 128 << 10;

/// One step in assembling a root. Paths hold no links, and mean the same inside as outside.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Step {
    /// A folder of the host, under a top layer that adds or hides entries.
    Overlay {
        source: PathBuf,
        target: PathBuf,
        layer: Vec<(PathBuf, Layer)>,
    },
    /// One file, picked from an overlay of the folder around it.
    File {
        target: PathBuf,
    },
    Copy {
        target: PathBuf,
    },
    Folder {
        target: PathBuf,
    },
    Link {
        target: PathBuf,
        to: PathBuf,
    },
}

/// An entry of a top layer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Layer {
    Hidden,
    /// With this mode. It merges with the folder below it.
    Folder(u32),
    /// Something to mount a file on.
    File,
    Link(PathBuf),
}

pub(super) struct Planner<'a> {
    hidden: &'a [PathBuf],
    mount_points: Vec<PathBuf>,
    pub steps: Vec<Step>,
}

impl<'a> Planner<'a> {
    pub fn new(hidden: &'a [PathBuf]) -> Result<Planner<'a>, Error> {
        let mounts = mount_table().context("read the mount table")?;
        let mount_points = mounts.into_iter().map(|mount| mount.point).collect();
        Ok(Planner { hidden, mount_points, steps: Vec::new() })
    }

    /// Adds the steps that show `path`, less what is hidden.
    pub fn show(&mut self, path: &Path) -> Result<(), Error> {
        if self.hidden.iter().any(|hidden| hidden == path) {
            return Ok(());
        }
        let reading = || format!("read {}", path.display());
        let (kind, target) = (fs::symlink_metadata(path).context(reading())?, path.to_owned());
        if kind.is_symlink() {
            self.steps.push(Step::Link { target, to: path.read_link().context(reading())? });
        } else if kind.is_file() {
            let copy =
                kind.len() <= COPY_UP_TO || path.parent().is_none_or(|up| self.has_mounts(up));
            self.steps.push(if copy { Step::Copy { target } } else { Step::File { target } });
        } else if kind.is_dir() && self.has_mounts(path) {
            // Without privilege, an overlay is refused where it would uncover what a mount covers.
            self.steps.push(Step::Folder { target });
            let entries = fs::read_dir(path).context(reading())?.map(|entry| Ok(entry?.path()));
            let mut entries = entries.collect::<std::io::Result<Vec<_>>>().context(reading())?;
            entries.sort();
            entries.iter().try_for_each(|entry| self.show(entry))?;
        } else if kind.is_dir() {
            let layer = self.hiding(path);
            self.steps.push(Step::Overlay { source: target.clone(), target, layer });
        }
        Ok(())
    }

    /// The steps. The base's /etc is read-only, so mount points in it need a layer on top of it.
    pub fn finish(mut self, etc: &Path) -> Vec<Step> {
        let mut layer = Vec::new();
        self.steps.retain(|step| {
            let (target, entry) = match step {
                Step::Overlay { target, .. } | Step::Folder { target } => {
                    (target, Layer::Folder(0o755))
                }
                Step::File { target } | Step::Copy { target } => (target, Layer::File),
                Step::Link { target, to } => (target, Layer::Link(to.clone())),
            };
            let Ok(within) = target.strip_prefix("/etc") else { return true };
            layer.push((within.to_owned(), entry));
            !matches!(step, Step::Link { .. })
        });
        if !layer.is_empty() {
            self.steps
                .insert(0, Step::Overlay { source: etc.to_owned(), target: "/etc".into(), layer });
        }
        self.steps
    }

    fn has_mounts(&self, folder: &Path) -> bool {
        self.mount_points.iter().any(|point| point != folder && point.starts_with(folder))
    }

    fn hiding(&self, folder: &Path) -> Vec<(PathBuf, Layer)> {
        let outermost =
            |path: &&PathBuf| !self.hidden.iter().any(|it| it != *path && path.starts_with(it));
        let mut layer = Vec::new();
        for within in
            self.hidden.iter().filter(outermost).filter_map(|it| it.strip_prefix(folder).ok())
        {
            let mut way = PathBuf::new();
            for part in within.parent().into_iter().flat_map(Path::components) {
                way.push(part);
                let mode = fs::metadata(folder.join(&way)).map_or(0o700, |it| it.mode() & 0o777);
                layer.push((way.clone(), Layer::Folder(mode | 0o700)));
            }
            layer.push((within.to_owned(), Layer::Hidden));
        }
        layer
    }
}
