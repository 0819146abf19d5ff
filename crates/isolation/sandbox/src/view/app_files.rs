//! The files that ppce generates for one app: its host names, its resource limits and whom it trusts.
//!
//! They are written once, into a directory under the shared /etc that is named for their contents. A
//! sandbox then needs only one symlink, [`APP_FILES`], to have them all.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use privsep::Limits;

use super::etc::{HOST_BUNDLE, make_directory, write_file};
use crate::paths::{APP_FILES, CA_BUNDLE, JAVA_TRUST_STORE};

const CPU_PERIOD_MICROS: u64 = 100_000;
const LOCAL_HOSTS: &str = "127.0.0.1 localhost ppce\n::1 localhost\n";

/// The files, by their paths in the directory.
#[derive(Hash, PartialEq)]
pub struct AppFiles(BTreeMap<PathBuf, Vec<u8>>);

impl AppFiles {
    pub fn new<'a>(limits: Limits, hosts: impl IntoIterator<Item = (IpAddr, &'a str)>) -> AppFiles {
        let named: String = hosts.into_iter().map(|(ip, name)| format!("{ip} {name}\n")).collect();
        let quota =
            limits.millicores.map(|millicores| u64::from(millicores) * CPU_PERIOD_MICROS / 1000);
        let or = |value: Option<u64>, none: &str| {
            value.map_or(none.to_owned(), |value| value.to_string())
        };
        let unlimited = i64::MAX.to_string();
        // Runtimes look for their limits in the files of either version of cgroups.
        let mut files = vec![
            ("hosts", LOCAL_HOSTS.to_owned() + &named),
            ("cgroup/cgroup.controllers", "cpu memory".to_owned()),
            ("cgroup/cpu.max", format!("{} {CPU_PERIOD_MICROS}", or(quota, "max"))),
            ("cgroup/memory.high", "max".to_owned()),
            ("cgroup/memory.max", or(limits.memory, "max")),
            ("cgroup/cpu.cfs_period_us", CPU_PERIOD_MICROS.to_string()),
            ("cgroup/cpu.cfs_quota_us", or(quota, "-1")),
            ("cgroup/memory.limit_in_bytes", or(limits.memory, &unlimited)),
            ("cgroup/memory.soft_limit_in_bytes", unlimited),
        ];
        if let Some(cores) = AppFiles::cores(limits) {
            files.push(("devices/system/cpu/online", format!("0-{}", cores - 1)));
        }
        let entry =
            |(name, text): (&str, String)| (name.into(), format!("{}\n", text.trim_end()).into());
        AppFiles(files.into_iter().map(entry).collect())
    }

    /// The number of processors that a runtime should count on, if the app has a CPU limit.
    pub fn cores(limits: Limits) -> Option<u32> {
        let all = rustix::thread::sched_getaffinity(None).map_or(u32::MAX, |set| set.count());
        limits.millicores.map(|millicores| millicores.div_ceil(1000).clamp(1, all))
    }

    /// Adds the files [`CA_BUNDLE`] and [`JAVA_TRUST_STORE`].
    pub fn add_trust_stores(&mut self, pem: Vec<u8>, jks: Vec<u8>) {
        self.0
            .extend([(own_name(CA_BUNDLE).into(), pem), (own_name(JAVA_TRUST_STORE).into(), jks)]);
    }

    /// Whether the app knows any host but its own.
    pub(super) fn has_hosts(&self) -> bool {
        self.0[Path::new("hosts")] != LOCAL_HOSTS.as_bytes()
    }

    /// The directory, relative to /etc.
    pub(super) fn directory(&self) -> PathBuf {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        format!("ppce/apps/{:016x}", hasher.finish()).into()
    }

    /// Writes the directory, unless it is there. It appears whole or not at all.
    pub(super) fn write(&self, etc: &Path) -> io::Result<()> {
        let directory = etc.join(self.directory());
        if directory.exists() {
            return Ok(());
        }
        let partial = directory.with_extension("partial");
        let _ = fs::remove_dir_all(&partial);
        for (name, bytes) in &self.0 {
            let parents: Vec<&Path> = name.ancestors().skip(1).collect();
            let missing = parents
                .iter()
                .rev()
                .map(|parent| partial.join(parent))
                .filter(|path| !path.exists());
            missing.into_iter().try_for_each(|path| make_directory(&path))?;
            write_file(&partial.join(name), bytes)?;
        }
        if !self.0.contains_key(own_name(CA_BUNDLE)) {
            std::os::unix::fs::symlink(
                Path::new("/etc").join(HOST_BUNDLE),
                partial.join(own_name(CA_BUNDLE)),
            )?;
        }
        fs::rename(partial, directory)
    }
}

fn own_name(path: &str) -> &Path {
    Path::new(path).strip_prefix(APP_FILES).unwrap_or(Path::new(path))
}
