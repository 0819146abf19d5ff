//! The URL with which ppce connects to an app's database as its owner.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use tokio_postgres::config::{Host, SslMode};

use crate::decode::decode;
use crate::error::Invalid;
use crate::names;

const MAX_FILE: u64 = 64 << 10;
const EXAMPLE: &str = "write one line such as postgresql://owner:password@db.example.org/clinic";

#[derive(Clone, PartialEq, Eq)]
pub struct DatabaseUrl {
    /// As it is written.
    text: String,
    /// It has one host. Its TLS mode is `Disable` or `Require`, and ppce always verifies the certificate.
    pub settings: tokio_postgres::Config,
    /// The file that `sslrootcert` names.
    pub ca: Option<PathBuf>,
}

impl DatabaseUrl {
    pub(crate) fn read(file: &Path) -> Result<DatabaseUrl, Invalid> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(file)
            .and_then(|opened| opened.take(MAX_FILE).read_to_end(&mut bytes));
        read.map_err(|error| invalid(format!("cannot read {}: {error}", file.display())))?;
        let text = decode(file, &bytes)
            .map_err(|_| invalid(format!("{} is not UTF-8 text", file.display())))?;
        DatabaseUrl::parse(text.trim())
    }

    /// No error quotes the URL, which may have a password.
    pub fn parse(text: &str) -> Result<DatabaseUrl, Invalid> {
        // SQLAlchemy's URLs name a driver after a plus sign.
        let is_postgres =
            |scheme: &str| matches!(scheme.split('+').next(), Some("postgres" | "postgresql"));
        let parts = text
            .split_once("://")
            .filter(|(scheme, rest)| is_postgres(scheme) && !rest.contains('\n'));
        let (_, rest) =
            parts.ok_or_else(|| invalid("the file does not hold just a PostgreSQL URL"))?;
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut ca = None;
        let mut kept = Vec::new();
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            match parameter.split_once('=') {
                Some(("sslrootcert", "system")) => {}
                Some(("sslrootcert", file)) => {
                    ca = Some(PathBuf::from(&*percent_decode_str(file).decode_utf8_lossy()))
                }
                Some(("sslmode", "verify-ca" | "verify-full")) => kept.push("sslmode=require"),
                _ => kept.push(parameter),
            }
        }
        let parsed = format!("postgresql://{address}?{}", kept.join("&")).parse();
        let mut settings: tokio_postgres::Config =
            parsed.map_err(|error: tokio_postgres::Error| {
                let cause = std::error::Error::source(&error).map(ToString::to_string);
                invalid(format!("the URL is not valid: {}", cause.unwrap_or_default()))
            })?;
        if settings.get_hosts().len() != 1
            || !settings.get_hostaddrs().is_empty()
            || settings.get_user().is_none()
        {
            return Err(invalid("the URL must have a user and exactly one host"));
        }
        if settings.get_ssl_mode() == SslMode::Prefer {
            let is_local = remote_host(&settings).is_none();
            settings.ssl_mode(if is_local { SslMode::Disable } else { SslMode::Require });
        }
        Ok(DatabaseUrl { text: text.to_owned(), settings, ca })
    }

    pub fn host(&self) -> &Host {
        &self.settings.get_hosts()[0]
    }

    /// The server's name or address, unless it is on this machine.
    pub fn remote_host(&self) -> Option<String> {
        remote_host(&self.settings)
    }

    pub fn port(&self) -> u16 {
        self.settings.get_ports().first().copied().unwrap_or(5432)
    }

    pub fn database(&self) -> &str {
        self.settings.get_dbname().or(self.settings.get_user()).unwrap_or_default()
    }

    /// The environment variables that lead a program to the database as its owner.
    pub fn variables(&self, ca: Option<&Path>) -> Vec<(&'static str, Vec<u8>)> {
        let bytes = |path: &Path| path.as_os_str().as_encoded_bytes().to_vec();
        let host = match self.host() {
            Host::Tcp(name) => name.clone().into(),
            Host::Unix(directory) => bytes(directory),
        };
        let mode = match (self.uses_tls(), ca) {
            (false, _) => "disable",
            (true, None) => "require",
            (true, Some(_)) => "verify-full",
        };
        let mut all = vec![
            ("DATABASE_URL", self.text.clone().into()),
            ("PGHOST", host),
            ("PGPORT", self.port().to_string().into()),
            ("PGDATABASE", self.database().into()),
            ("PGUSER", self.settings.get_user().unwrap_or_default().into()),
            ("PGSSLMODE", mode.into()),
        ];
        all.extend(self.settings.get_password().map(|password| ("PGPASSWORD", password.to_vec())));
        all.extend(ca.map(|file| ("PGSSLROOTCERT", bytes(file))));
        all
    }

    pub fn uses_tls(&self) -> bool {
        self.settings.get_ssl_mode() != SslMode::Disable
    }
}

/// Shows where the server is, and no credential.
impl fmt::Display for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host() {
            Host::Tcp(name) => write!(f, "{name}:{}/{}", self.port(), self.database()),
            Host::Unix(directory) => write!(f, "{}/{}", directory.display(), self.database()),
        }
    }
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn remote_host(settings: &tokio_postgres::Config) -> Option<String> {
    let Host::Tcp(name) = settings.get_hosts().first()? else { return None };
    names::unless_local(name.to_lowercase())
}

fn invalid(message: impl Into<String>) -> Invalid {
    Invalid::new("url_file", message).help(EXAMPLE)
}
