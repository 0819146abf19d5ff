//! The fixed paths inside every sandbox.

/// The app's home directory. It is under ppce's own /ppce, so that no mount point is ever created
/// in a directory that an app has written to.
pub const HOME: &str = "/ppce/home";
/// The directories that an instance can write to, besides /data.
pub const SCRATCH_DIRS: [&str; 3] = ["/tmp", "/dev/shm", HOME];
/// The working directory of an app that has no `dir` setting.
pub(crate) const EMPTY: &str = "/ppce/empty";

/// Where the file server is mounted.
pub const DATA: &str = "/data";

/// A symlink to the files that ppce generates for the app.
pub(crate) const APP_FILES: &str = "/ppce/etc";

/// The certificate authorities that the app trusts, in PEM.
pub const CA_BUNDLE: &str = "/ppce/etc/ca-certificates.crt";

/// The same authorities as a Java KeyStore. Only an app with a `url` service has it.
pub const JAVA_TRUST_STORE: &str = "/ppce/etc/cacerts";

/// The directory in a persistent home that holds the directories in `keep`.
pub const KEPT: &str = ".ppce-keep";
