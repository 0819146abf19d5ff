//! The results of planning, which the server sends to a sandbox's init process.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::tree::Tree;
use super::{ImageRoot, MountAction, MountStep};

/// The part of a sandbox's root that does not depend on the app's command or mounts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RootSpec {
    /// An empty directory on the host, over which each sandbox mounts the tmpfs that holds its
    /// root.
    pub stage: PathBuf,
    pub steps: Vec<MountStep>,
    pub image: Option<ImageRoot>,
}

/// What one app sees in addition to the base view.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewPlan {
    pub program: PathBuf,
    pub dir: PathBuf,
    /// The host files and directories that the app sees, for display to the operator.
    pub visible: Vec<PathBuf>,
    /// The environment variables that the program needs in order to find its parts, including
    /// `PATH`.
    pub environment: Vec<(String, OsString)>,
    pub image: Option<ImageRoot>,
    /// The home directory of the image's user. A persistent home is mounted there too.
    pub image_home: Option<PathBuf>,
    pub kept: Vec<KeptDirectory>,
    /// Whether the app has /data.
    pub has_data: bool,
    pub(crate) steps: Vec<MountStep>,
}

/// A directory that is stored in each user's home.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeptDirectory {
    /// Where the app sees it.
    pub target: PathBuf,
    /// Its name in the home's [`KEPT`](crate::KEPT) directory.
    pub name: String,
    /// What it starts with.
    pub seed: Tree,
}

impl ViewPlan {
    /// The paths at which a persistent home is mounted.
    pub(crate) fn home_paths(&self) -> impl Iterator<Item = &std::path::Path> {
        self.image_home.as_deref().into_iter().chain([crate::paths::HOME.as_ref()])
    }

    /// The directories that the app may write to, besides those that every app may.
    pub(crate) fn writable_directories(&self) -> impl Iterator<Item = &PathBuf> {
        let layers =
            self.steps.iter().filter(|step| matches!(step.action, MountAction::Writable(_)));
        layers.map(|step| &step.target)
    }
}
