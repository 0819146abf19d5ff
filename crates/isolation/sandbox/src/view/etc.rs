//! The /etc of every sandbox: a copy of what programs need in order to run, and nothing about the
//! host's accounts, network or services.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use privsep::Ids;
use snapshot::hooks;

use crate::paths::{APP_FILES, CA_BUNDLE, HOME};

/// Where programs look for certificate authorities, and where the host's list is moved to.
const BUNDLE: &str = "ssl/certs/ca-certificates.crt";
pub(super) const HOST_BUNDLE: &str = "ssl/certs/host-certificates.crt";

/// Debian has PHP keep its sessions under /var, which a sandbox lacks.
const PHP_SETTINGS: &[u8] = b"session.save_path = /tmp\nsession.gc_probability = 1\n";

/// Jupyter would move a deleted file to a trash directory at the top of /data, where an app cannot make one.
const JUPYTER_SETTINGS: &[u8] =
    br#"{"FileContentsManager": {"delete_to_trash": false, "always_delete_dir": true}}"#;

const COPIED: [&str; 21] = [
    "R",
    "alternatives",
    "bash.bashrc",
    "crypto-policies",
    "fonts",
    "inputrc",
    "ld.so.cache",
    "localtime",
    "magic",
    "matplotlibrc",
    "mime.types",
    "os-release",
    "perl",
    "php",
    "profile",
    "protocols",
    "services",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
    "timezone",
];
const COPIED_PREFIXES: [&str; 2] = ["python3", "java"];

pub(super) fn write(etc: &Path, ids: &Ids, hidden: &[PathBuf]) -> io::Result<()> {
    match fs::remove_dir_all(etc) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    make_directory(etc)?;
    make_directory(&etc.join("ssl"))?;
    let names =
        fs::read_dir("/etc")?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let versioned =
        names.filter(|name| COPIED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
    for name in versioned.chain(COPIED.map(String::from)) {
        copy(&Path::new("/etc").join(&name), &etc.join(name), hidden)?;
    }
    let Ids { uid, gid, .. } = ids;
    for (name, text) in [
        ("passwd", format!("root:x:0:0::/:/bin/false\napp:x:{uid}:{gid}::{HOME}:/bin/sh\n")),
        ("group", format!("root:x:0:\napp:x:{gid}:\n")),
        ("hostname", "ppce\n".to_owned()),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".to_owned()),
    ] {
        write_file(&etc.join(name), text.as_bytes())?;
    }
    symlink(Path::new(APP_FILES).join("hosts"), etc.join("hosts"))?;
    if etc.join("ssl/certs").symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
        let _ = fs::rename(etc.join(BUNDLE), etc.join(HOST_BUNDLE));
        symlink(CA_BUNDLE, etc.join(BUNDLE))?;
    }
    for server in subdirectories(&etc.join("php")).flat_map(|version| subdirectories(&version)) {
        for settings in subdirectories(&server).filter(|path| path.ends_with("conf.d")) {
            write_file(&settings.join("00-ppce.ini"), PHP_SETTINGS)?;
        }
    }
    ["ppce", "ppce/apps", "ppce/python", "ppce/node", "ppce/jupyter"]
        .iter()
        .try_for_each(|name| make_directory(&etc.join(name)))?;
    write_file(&etc.join("ppce/jupyter/jupyter_config.json"), JUPYTER_SETTINGS)?;
    hooks::FILES.iter().try_for_each(|(name, bytes)| write_file(&etc.join(name), bytes))
}

/// Lists the directories in `path`, and follows no symlink out of the copy.
fn subdirectories(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = (!path.is_symlink())
        .then(|| fs::read_dir(path).ok())
        .flatten()
        .into_iter()
        .flatten()
        .flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

pub(super) fn write_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::write(path, bytes)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}

/// Copies a file or a directory tree, leaving out whatever is hidden or not world-readable.
fn copy(from: &Path, to: &Path, hidden: &[PathBuf]) -> io::Result<()> {
    let Ok(metadata) = fs::symlink_metadata(from) else { return Ok(()) };
    if metadata.mode() & 0o004 == 0 || hidden.iter().any(|hidden| from.starts_with(hidden)) {
        Ok(())
    } else if metadata.is_symlink() {
        symlink(from.read_link()?, to)
    } else if metadata.is_dir() {
        make_directory(to)?;
        fs::read_dir(from)?
            .flatten()
            .try_for_each(|entry| copy(&entry.path(), &to.join(entry.file_name()), hidden))
    } else if metadata.is_file() {
        fs::copy(from, to).map(drop)
    } else {
        Ok(())
    }
}

pub(super) fn make_directory(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}
