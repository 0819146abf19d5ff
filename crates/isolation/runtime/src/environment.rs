//! Builds an app's environment: its own variables and secrets, and those that tell runtimes their limits
//! and whom to trust.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use config::{API_PORT, Invalid, Server, ServiceEndpoints, Value};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use privsep::Limits;
use snapshot::hooks;

use crate::command::expand_port;
use sandbox::{AppFiles, CA_BUNDLE, HOME, JAVA_TRUST_STORE};

/// OpenSSL, Go and uv read the first. The others are for programs that bring their own authorities.
const CA_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
];
const IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');
/// `nproc` and the numerical libraries read the first.
const CORE_VARIABLES: [&str; 3] = ["OMP_NUM_THREADS", "GOMAXPROCS", "PYTHON_CPU_COUNT"];

/// Returns each variable as `NAME=value`. `resolved` has those of the app's image or its program.
///
/// Nothing comes from the server's own environment, which may hold secrets.
pub(crate) fn build(
    server: &Server,
    resolved: &[(String, OsString)],
    endpoints: &ServiceEndpoints,
    port: u16,
    limits: Limits,
    has_trust_stores: bool,
) -> Result<Vec<OsString>, Invalid> {
    let databases = database_variables(endpoints);
    let defaults =
        [("HOME", HOME), ("USER", "app"), ("LANG", "C.UTF-8"), ("PYTHONUNBUFFERED", "1")];
    let mut variables: BTreeMap<&str, OsString> =
        defaults.map(|(name, value)| (name, value.into())).into();
    variables
        .extend(limits.memory.map(|memory| ("GOMEMLIMIT", (memory / 10 * 9).to_string().into())));
    // Without this, gunicorn and others put their sockets in the home.
    variables.extend(server.home.then(|| ("XDG_RUNTIME_DIR", "/tmp".into())));
    if let Some(cores) = AppFiles::cores(limits) {
        variables.extend(CORE_VARIABLES.map(|name| (name, cores.to_string().into())));
    }
    variables.extend(resolved.iter().map(|(name, value)| (&**name, value.clone())));
    if has_trust_stores {
        variables.extend(CA_VARIABLES.map(|name| (name, CA_BUNDLE.into())));
    }
    variables.extend(databases.iter().map(|(name, value)| (&**name, value.into())));
    variables.insert("PORT", port.to_string().into());
    variables.insert("PPCE_URL", format!("http://127.0.0.1:{API_PORT}").into());
    for (name, value) in &server.env {
        let value = match value {
            Value::Text(text) => expand_port(text, port),
            Value::Secret { .. } => egress::read_value("env", value)?,
        };
        variables.insert(name, value.into());
    }
    // Each of these variables holds a list, in which the app's own entries follow ppce's.
    let java = java_options(limits, has_trust_stores);
    let jupyter = server.files.then_some(("JUPYTER_CONFIG_PATH", "/etc/ppce/jupyter", ":"));
    let hooks = hooks::VARIABLES.into_iter().filter(|_| server.cloning.is_some());
    for (name, ours, separator) in hooks.chain(jupyter).chain([("JAVA_TOOL_OPTIONS", &*java, " ")])
    {
        let own = variables.remove(name).unwrap_or_default();
        let entries = [ours.into(), own].into_iter().filter(|entry: &OsString| !entry.is_empty());
        let list = entries.collect::<Vec<_>>().join(OsStr::new(separator));
        variables.extend((!list.is_empty()).then_some((name, list)));
    }
    let assignment =
        |(name, value)| [OsString::from(name), "=".into(), value].into_iter().collect();
    Ok(variables.into_iter().map(assignment).collect())
}

/// Tells an app where its databases are. The usual variables are for the first by name.
///
/// The endpoint takes any user and password. It offers no TLS, as its connections never leave the machine.
fn database_variables(endpoints: &ServiceEndpoints) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for (address, endpoint) in endpoints {
        for database in endpoint.databases() {
            found.entry(&database.name).or_insert((address, &database.server_name));
        }
    }
    let mut variables = BTreeMap::new();
    for (name, (address, server_name)) in found.into_iter().rev() {
        let path = utf8_percent_encode(server_name, IN_URL);
        let url = format!("postgresql://app:ppce@{address}/{path}");
        let own: String = name
            .chars()
            .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' })
            .collect();
        let all = [
            (&*format!("DATABASE_URL_{own}"), url.clone()),
            ("DATABASE_URL", url),
            ("PGHOST", address.ip().to_string()),
            ("PGPORT", address.port().to_string()),
            ("PGDATABASE", server_name.clone()),
            ("PGUSER", "app".to_owned()),
            ("PGPASSWORD", "ppce".to_owned()),
            ("PGSSLMODE", "disable".to_owned()),
        ];
        variables.extend(all.map(|(name, value)| (name.to_owned(), value)));
    }
    variables
}

/// The options for a JVM, which reads its limits only from a real cgroup file system.
///
/// The heap may take half of the memory, unless the app says otherwise with `-Xmx`. `-XX:MaxRAM` would be
/// the more direct option, but it is deprecated, and a JVM does not start with an option that it lacks.
fn java_options(limits: Limits, has_trust_stores: bool) -> String {
    let options = [
        limits.memory.map(|memory| format!("-XX:ErgoHeapSizeLimit={}", memory / 2)),
        AppFiles::cores(limits).map(|cores| format!("-XX:ActiveProcessorCount={cores}")),
        has_trust_stores.then(|| format!("-Djavax.net.ssl.trustStore={JAVA_TRUST_STORE}")),
    ];
    options.into_iter().flatten().collect::<Vec<_>>().join(" ")
}
