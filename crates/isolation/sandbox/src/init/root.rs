//! Assembles a sandbox's root file system. One tmpfs, called the stage, holds the root's own
//! directories, the top layers of its overlays, and everything that the app may write.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use privsep::launcher::NAMESPACE_HELP;
use privsep::{Context, Error, Ids};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, mknodat, openat2};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};

use crate::AppSpec;
use crate::paths::{EMPTY, HOME, KEPT};
use crate::view::{LayerEntry, MountAction, MountStep, RootSpec};

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
pub(crate) const NOSUID_NODEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const MAX_TERMINALS: u32 = 64;

/// A root under construction. Until it is entered, the process's working directory is the stage.
pub(super) struct Root {
    /// How many entries the mount steps have created in the stage. Each is named by its number.
    stage_entries: usize,
    pub writable: bool,
}

impl Root {
    /// Assembles the part of the root that is the same for every app. None of these mounts
    /// propagates to the host, because the mount namespace belongs to a new user namespace.
    pub fn assemble(root_spec: &RootSpec, ids: &Ids) -> Result<Root, Error> {
        let writable = root_spec.image.as_ref().is_some_and(|image| image.writable);
        let mut root = Root { stage_entries: 0, writable };
        let mut stage = || {
            mount(
                "tmpfs",
                &root_spec.stage,
                "tmpfs",
                NOSUID_NODEV,
                c"mode=755,size=1g,nr_inodes=1m",
            )?;
            std::env::set_current_dir(&root_spec.stage)?;
            fs::create_dir("root")?;
            match &root_spec.image {
                Some(image) => root.writable_overlay(&image.path, Path::new("root"), ids)?,
                None => mount_bind("root", "root")?,
            }
            fs::create_dir_all(staged_path(EMPTY))
        };
        stage().context("mount its root").map_err(|error| error.help(NAMESPACE_HELP))?;
        make_scratch_dirs(ids, writable).context("make /tmp")?;
        make_dev().context("make /dev")?;
        mount_proc().context("mount /proc").map_err(|error| {
            error.help("a container must leave /proc unmasked; see `ppce doctor`")
        })?;
        root_spec.steps.iter().try_for_each(|step| root.apply_step(step, ids))?;
        Ok(root)
    }

    /// Adds the files and the home of one app, and limits the size of its scratch space.
    pub fn add_app_view(&mut self, spec: &AppSpec, ids: &Ids) -> Result<(), Error> {
        spec.plan.steps.iter().try_for_each(|step| self.apply_step(step, ids))?;
        spec.home.iter().try_for_each(|home| mount_home(home, spec)).context("mount its home")?;
        if spec.late_home.is_some() {
            let mut paths = spec.plan.home_paths().map(staged_path);
            paths.try_for_each(fs::create_dir_all).context("make its home")?;
        }
        let limit = || {
            let stage = rustix::fs::statvfs(".")?;
            let size = (stage.f_blocks - stage.f_bfree) * stage.f_bsize + spec.scratch;
            let files = stage.f_files - stage.f_ffree + spec.scratch / 4096;
            mount_remount(".", NOSUID_NODEV, format!("size={size},nr_inodes={files}"))
        };
        limit().context("limit /tmp")
    }

    /// Pivots this process into the root, and unmounts the host's file system.
    pub fn enter(self) -> Result<(), Error> {
        let enter = || {
            if !self.writable {
                mount_remount("root", MountFlags::BIND | MountFlags::RDONLY | NOSUID_NODEV, "")?;
            }
            rustix::process::chdir("root")?;
            rustix::process::pivot_root(".", ".")?;
            unmount(".", UnmountFlags::DETACH)
        };
        enter().context("enter its root")
    }

    fn apply_step(
        &mut self,
        MountStep { target, action, optional }: &MountStep,
        ids: &Ids,
    ) -> Result<(), Error> {
        let result = match action {
            MountAction::Overlay { source, mode, layer } => {
                self.overlay(source, &staged_path(target), *mode, layer)
            }
            MountAction::Writable(copy) => {
                let source = &copy.path;
                self.writable_overlay(source, &staged_path(target), ids)
            }
            MountAction::Relink(to) => {
                fs::remove_file(staged_path(target)).and_then(|()| symlink(to, staged_path(target)))
            }
            MountAction::File => self.file(target),
            MountAction::Copy => self.copy(target),
            MountAction::Directory(mode) => {
                create_with_parents(&staged_path(target), |at| make_directory(at, *mode))
            }
            MountAction::Link(to) => {
                create_with_parents(&staged_path(target), |at| symlink(to, at))
            }
        };
        match result.as_ref().map_err(io::Error::kind) {
            Err(io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) if *optional => Ok(()),
            _ => result.context(format_args!("show it {}", target.display())),
        }
    }

    fn overlay(
        &mut self,
        source: &Path,
        at: &Path,
        mode: u32,
        layer: &[(PathBuf, LayerEntry)],
    ) -> io::Result<()> {
        // The source is passed by descriptor, because a path could contain the commas and colons
        // that separate mount options.
        let source = open_no_symlinks(source, OFlags::PATH | OFlags::DIRECTORY)?;
        let top = self.next_stage_name();
        fs::DirBuilder::new().mode(mode).create(&top)?;
        for (path, entry) in layer {
            create_with_parents(&top.join(path), |at| match entry {
                // A character device 0:0 is an overlayfs whiteout, which hides the name in lower
                // layers.
                LayerEntry::Hidden => {
                    Ok(mknodat(CWD, at, FileType::CharacterDevice, Mode::empty(), 0)?)
                }
                LayerEntry::Directory(mode) => make_directory(at, *mode),
                LayerEntry::File => make_empty_file(at),
                LayerEntry::Link(to) => symlink(to, at),
            })?;
        }
        fs::create_dir_all(at)?;
        let layers = format!("lowerdir={}:/proc/self/fd/{}", top.display(), source.as_raw_fd());
        Ok(mount(
            "overlay",
            at,
            "overlay",
            MountFlags::RDONLY | NOSUID_NODEV,
            &*CString::new(layers)?,
        )?)
    }

    /// Mounts a directory under a writable layer. Changes go to the stage, and never to the directory.
    fn writable_overlay(&mut self, source: &Path, at: &Path, ids: &Ids) -> io::Result<()> {
        let lower = open_no_symlinks(source, OFlags::PATH | OFlags::DIRECTORY)?;
        let upper = self.next_stage_name();
        let work = self.next_stage_name();
        [&upper, &work].into_iter().try_for_each(fs::create_dir)?;
        std::os::unix::fs::chown(&upper, Some(ids.uid), Some(ids.gid))?;
        fs::create_dir_all(at)?;
        let (upper, work) = (upper.display(), work.display());
        let layers = format!(
            "lowerdir=/proc/self/fd/{},upperdir={upper},workdir={work},userxattr",
            lower.as_raw_fd()
        );
        Ok(mount("overlay", at, "overlay", NOSUID_NODEV, &*CString::new(layers)?)?)
    }

    fn file(&mut self, path: &Path) -> io::Result<()> {
        let (directory, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let view = self.next_stage_name();
        self.overlay(directory, &view, 0o700, &[])?;
        bind_file(&view.join(name), &staged_path(path))
    }

    fn copy(&mut self, path: &Path) -> io::Result<()> {
        let mut source = File::from(open_no_symlinks(path, OFlags::NONBLOCK)?);
        let copy = self.next_stage_name();
        let mut file = File::create(&copy)?;
        io::copy(&mut source, &mut file)?;
        file.set_permissions(Permissions::from_mode(source.metadata()?.mode() & 0o555))?;
        bind_file(&copy, &staged_path(path))?;
        add_mount_flags(&staged_path(path), MountFlags::RDONLY | NOSUID_NODEV)
    }

    fn next_stage_name(&mut self) -> PathBuf {
        self.stage_entries += 1;
        self.stage_entries.to_string().into()
    }
}

/// Mounts a persistent home, and the directories that are kept in it.
fn mount_home(home: &Path, spec: &AppSpec) -> io::Result<()> {
    let bind = |source: &Path, target: &Path| {
        fs::create_dir_all(staged_path(target))?;
        mount_bind(source, staged_path(target))?;
        add_mount_flags(&staged_path(target), NOSUID_NODEV)
    };
    for kept in &spec.plan.kept {
        // The app has written to the home, and may have left a symlink to the host's files.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let home = rustix::fs::open(home, flags, Mode::empty())?;
        let source = openat2(
            home,
            Path::new(KEPT).join(&kept.name),
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?;
        bind(Path::new(&format!("/proc/self/fd/{}", source.as_raw_fd())), &kept.target)?;
    }
    spec.plan.home_paths().try_for_each(|target| bind(home, target))
}

/// Creates the scratch directories. A `writable` root keeps the /tmp of its image, with the files
/// that the image has there.
fn make_scratch_dirs(ids: &Ids, writable: bool) -> io::Result<()> {
    for (name, target, mode) in
        [("tmp", "/tmp", 0o1777), ("shm", "/dev/shm", 0o1777), ("home", HOME, 0o700)]
            .into_iter()
            .skip(writable.into())
    {
        make_directory(Path::new(name), mode)?;
        fs::create_dir_all(staged_path(target))?;
        mount_bind(name, staged_path(target))?;
    }
    std::os::unix::fs::chown("home", Some(ids.uid), Some(ids.gid))
}

fn make_dev() -> io::Result<()> {
    let dev = staged_path("/dev");
    for name in DEVICES {
        bind_file(&Path::new("/dev").join(name), &dev.join(name))?;
    }
    fs::create_dir(dev.join("pts"))?;
    let options = CString::new(format!("newinstance,ptmxmode=666,mode=600,max={MAX_TERMINALS}"))?;
    mount("devpts", dev.join("pts"), "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, &*options)?;
    [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "fd/0"),
        ("stdout", "fd/1"),
        ("stderr", "fd/2"),
    ]
    .into_iter()
    .try_for_each(|(name, to)| symlink(to, dev.join(name)))
}

fn mount_proc() -> io::Result<()> {
    fs::create_dir(staged_path("/proc"))?;
    let flags = NOSUID_NODEV | MountFlags::NOEXEC | MountFlags::RDONLY;
    Ok(mount("proc", staged_path("/proc"), "proc", flags, None)?)
}

/// Translates a path in the sandbox to its location while the root is being assembled.
pub(super) fn staged_path(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    Path::new("root").join(path.strip_prefix("/").unwrap_or(path))
}

/// Opens a path that had no symlinks when it was planned, and fails if it has one now.
fn open_no_symlinks(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// Calls `make` to create an entry, and creates its parent directories if necessary. An entry that
/// already exists is not an error.
fn create_with_parents(at: &Path, make: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    match make(at) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            at.parent().map_or(Ok(()), fs::create_dir_all)?;
            make(at)
        }
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

fn make_directory(at: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir(at)?;
    fs::set_permissions(at, Permissions::from_mode(mode))
}

fn make_empty_file(at: &Path) -> io::Result<()> {
    Ok(mknodat(CWD, at, FileType::RegularFile, Mode::empty(), 0)?)
}

fn bind_file(source: &Path, at: &Path) -> io::Result<()> {
    create_with_parents(at, make_empty_file)?;
    Ok(mount_bind(source, at)?)
}

/// Adds flags to a bind mount. The flags that the mount inherited from the host are locked, so they
/// must be repeated.
pub(crate) fn add_mount_flags(at: &Path, flags: MountFlags) -> io::Result<()> {
    let no_exec = rustix::fs::statvfs(at)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    let locked = if no_exec { MountFlags::NOEXEC } else { MountFlags::empty() };
    Ok(mount_remount(at, MountFlags::BIND | flags | locked, "")?)
}
