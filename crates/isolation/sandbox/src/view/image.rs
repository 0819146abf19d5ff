//! Plans what a sandbox sees when its root is a container image.

use std::path::{Path, PathBuf};

use privsep::Error;
use rustix::fs::FileType;

use super::command::Dependencies;
use super::mount_steps::{Planner, WORLD_READABLE};
use super::{BaseView, ImageRoot, MountAction, MountStep, ViewPlan};
use crate::paths::{DATA, HOME};

const SYSTEM_DIRECTORIES: [&str; 10] =
    ["/bin", "/dev", "/etc", "/lib", "/ppce", "/proc", "/sbin", "/tmp", "/usr/bin", "/usr/sbin"];

/// The settings of an app and of its image that decide what the app sees.
pub struct ImageViewRequest<'a> {
    pub root: ImageRoot,
    pub program: &'a str,
    /// The `PATH` on which the program is looked up.
    pub search_path: &'a str,
    /// The image's own working directory, which is used unless `dir` is set.
    pub working_dir: &'a Path,
    /// The home directory of the image's user, if the app has persistent homes.
    pub home: Option<&'a Path>,
    pub dir: Option<&'a Path>,
    pub mounts: &'a [PathBuf],
    pub files: bool,
}

impl BaseView {
    /// Plans the view of an app that runs on a container image. An error comes with the name of the
    /// setting that caused it.
    pub fn plan_image(
        &self,
        request: ImageViewRequest<'_>,
    ) -> Result<ViewPlan, (&'static str, Error)> {
        let mut dependencies = Dependencies::default();
        let root = &request.root;
        let dir = self.add_all(request.dir, request.mounts, &mut dependencies)?;
        let visible = dependencies.outermost(&[]);
        let hidden = self.hidden();
        let mut planner = Planner::new(&hidden).map_err(|error| ("image", error))?;
        let show = |path: &PathBuf| root.check_no_symlink(path).and_then(|()| planner.show(path));
        visible.iter().try_for_each(show).map_err(|error| ("mounts", error))?;
        if request.files {
            root.check_no_symlink(Path::new(DATA)).map_err(|error| ("files", error))?;
        }
        let mut steps = planner.steps;
        let mut add = |target: &Path, action| {
            steps.push(MountStep { target: target.to_owned(), action, optional: false })
        };
        let source = self.etc.join("ppce");
        add(
            Path::new("/etc/ppce"),
            MountAction::Overlay { source, mode: WORLD_READABLE, layer: Vec::new() },
        );
        let is_shown = |path: &Path| visible.iter().any(|shown| path.starts_with(shown));
        if dir.is_none()
            && !is_shown(request.working_dir)
            && root.stat_inside(request.working_dir).is_none()
        {
            root.check_no_symlink(request.working_dir).map_err(|error| ("image", error))?;
            add(request.working_dir, MountAction::Directory(0o777));
        }
        let dir = dir.unwrap_or_else(|| request.working_dir.to_owned());

        let search_dirs = if request.program.contains('/') { "." } else { request.search_path };
        let runs = |path: &PathBuf| {
            let found =
                if is_shown(path) { rustix::fs::stat(path).ok() } else { root.stat_inside(path) };
            found.is_some_and(|stat| {
                FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_mode & 0o111 != 0
            })
        };
        let program = search_dirs
            .split(':')
            .map(|search_dir| dir.join(search_dir).join(request.program).components().collect())
            .find(runs);
        let program = program.ok_or_else(|| {
            let error = Error::new(format!("the image has no program {:?}", request.program));
            (
                "image",
                error.help(format!(
                    "it is looked for in {}; `command` can name another",
                    request.search_path
                )),
            )
        })?;
        // System accounts have homes such as / and /usr/sbin, which are not a place for a user's
        // files.
        let is_personal = |home: &&Path| {
            let is_usual = home.starts_with("/root")
                || home.parent().is_some_and(|parent| parent.starts_with("/home"));
            let is_system = home.parent().is_none()
                || SYSTEM_DIRECTORIES.iter().any(|dir| home.starts_with(dir));
            home.is_absolute() && (is_usual || request.working_dir.starts_with(home) && !is_system)
        };
        let image_home =
            request.home.filter(is_personal).map(|home| home.components().collect::<PathBuf>());
        if let Some(home) = &image_home {
            root.check_no_symlink(home).map_err(|error| ("home", error))?;
            let taken = visible
                .iter()
                .map(PathBuf::as_path)
                .chain(request.files.then_some(Path::new(DATA)));
            if let Some(other) =
                taken.into_iter().find(|other| other.starts_with(home) || home.starts_with(other))
            {
                let error = Error::new(format!(
                    "the image's home is {}, and the app also sees {}",
                    home.display(),
                    other.display()
                ));
                return Err((
                    "home",
                    error.help(format!("move that, or set `env = {{ HOME = \"{HOME}\" }}`")),
                ));
            }
        }
        Ok(ViewPlan {
            program,
            dir,
            visible,
            environment: Vec::new(),
            image: Some(request.root),
            image_home,
            kept: Vec::new(),
            has_data: request.files,
            steps,
        })
    }
}
