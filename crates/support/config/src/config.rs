//! The whole configuration, and how it is assembled from its tables.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use policy::{Allow, Policy, Rule};

use crate::app::App;
use crate::balance::Backend;
use crate::cluster::{self, Cluster};
use crate::conflicts::{check_backends, check_calls, check_routes};
use crate::context::{Context, Listeners};
use crate::database::Database;
use crate::decode::decode;
use crate::dns::Dns;
use crate::error::{Error, Invalid};
use crate::image::Images;
use crate::job::Job;
use crate::oidc::Oidc;
use crate::proxies::Proxies;
use crate::release::Release;
use crate::service::Service;
use crate::spec::{self, AppSpec, FileSpec, Text};
use crate::tls::{Certificates, Tls};
use crate::values::number;
use crate::{listen, names, policy_tables, units};

const MAX_FILE: u64 = 16 << 20;
const MAX_APPS: usize = 10_000;

/// A valid configuration.
#[derive(Clone, Debug)]
pub struct Config {
    /// The absolute path of the file. Relative paths in the settings start from its directory.
    pub file: PathBuf,
    text: String,
    pub listen: SocketAddr,
    pub domain: String,
    pub state: PathBuf,
    pub prepared: u32,
    /// The rate limit for one user while others are being served, in requests a second. 0 is no
    /// limit.
    pub fair_rate: u32,
    /// The quota for the records that one user has written. Without it, the size of the disk
    /// decides.
    pub record_quota: Option<u64>,
    /// Lets the operator read all memory of instances. No key sets this; only a leak test does.
    pub inspectable: bool,
    pub client_timeout: Duration,
    pub session: Duration,
    /// Whether each client connection, and each instance's API, is served by a process of its own.
    pub private_relay: bool,
    pub trusted_proxies: Proxies,
    pub json_log: bool,
    pub log_filter: telemetry::log::Filter,
    pub access_log: bool,
    pub tls: Option<Tls>,
    pub oidc: Option<Oidc>,
    /// Where metrics are served.
    pub metrics: Option<SocketAddr>,
    /// Whether the metrics have series for single instances.
    pub has_instance_metrics: bool,
    pub dns: Option<Dns>,
    pub cluster: Option<Cluster>,
    pub(crate) images: Images,
    pub policy: Policy,
    /// How long an emergency access lasts.
    pub emergency: Duration,
    pub services: BTreeMap<String, Service>,
    pub databases: BTreeMap<String, Arc<Database>>,
    pub apps: BTreeMap<String, App>,
    /// Every host that an app has had. An app on a new host need not be compared with each other
    /// app.
    hosts: BTreeSet<String>,
    pub jobs: BTreeMap<String, Job>,
    pub releases: BTreeMap<String, Release>,
}

/// Where an app's settings come from.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    File,
    Registered,
}

impl Config {
    pub fn load(file: &Path) -> Result<Config, Error> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(file)
            .and_then(|opened| opened.take(MAX_FILE).read_to_end(&mut bytes));
        let absolute = read.and_then(|_| std::path::absolute(file)).map_err(|error| {
            let help = "`ppce init` writes a first file, and `-c FILE` names another";
            Error::new(file, format!("cannot read it: {error}"), help)
        })?;
        if bytes.len() as u64 == MAX_FILE {
            return Err(Error::new(file, "it is 16 MiB or more".into(), "is this the right file?"));
        }
        Config::parse(&absolute, decode(file, &bytes)?)
    }

    /// Reads `text` as if it were in `file`.
    pub fn parse(file: &Path, text: String) -> Result<Config, Error> {
        let document = toml::Deserializer::parse(&text);
        let document = document.map_err(|error| Error::syntax(file, &text, &error))?;
        spec::read(document, |error| error.message().to_owned())
            .and_then(|spec| Config::new(file, &text, spec))
            .map_err(|invalid| Error::invalid(file, &text, invalid))
    }

    /// Adds an app that is not in the file.
    pub fn register(&mut self, name: &str, spec: AppSpec) -> Result<(), Invalid> {
        if self.apps.contains_key(name) {
            let help = "remove that one first, or choose another name".to_owned();
            let key = vec!["apps".to_owned(), name.to_owned()];
            return Err(Invalid {
                key,
                message: "there is such an app already".into(),
                help: Some(help),
            });
        }
        self.add(name, spec, Origin::Registered)?;
        let checked = check_calls(&self.apps[name], &self.apps);
        if checked.is_err() {
            self.apps.remove(name);
        }
        checked
    }

    /// Changes the settings of an app, for a server that runs a test of it.
    pub fn replace(&mut self, name: &str, spec: AppSpec) -> Result<(), Invalid> {
        self.apps.remove(name);
        self.add(name, spec, Origin::File)
    }

    /// Adds the apps that were registered at run time. Returns those that are no longer valid, with
    /// the reason.
    pub fn register_stored<'a>(
        &mut self,
        stored: &'a [(String, serde_json::Value)],
    ) -> Vec<(&'a str, String)> {
        let rejected = |(name, settings): &'a (String, serde_json::Value)| {
            let spec = AppSpec::from_json(settings.clone())
                .map_err(|invalid| invalid.within("apps", name));
            let invalid = spec.and_then(|spec| self.register(name, spec)).err()?;
            Some((
                &**name,
                format!("the registered app {name:?} does not fit this file: {invalid}"),
            ))
        };
        stored.iter().filter_map(rejected).collect()
    }

    /// Finds the line of a setting that later proved invalid, such as a program that is missing.
    pub fn locate(&self, invalid: Invalid) -> Error {
        let registered = match &invalid.key[..] {
            [table, name, ..] if table == "apps" => {
                self.apps.get(name).is_none_or(|app| app.registered)
            }
            _ => false,
        };
        let (file, text) = if registered {
            (Path::new("the registered apps"), "")
        } else {
            (&*self.file, &*self.text)
        };
        Error::invalid(file, text, invalid)
    }

    /// Validates the settings of an app that is not served, such as the code of a release.
    pub fn unlisted_app(&self, spec: AppSpec) -> Result<App, Invalid> {
        self.new_app("unlisted", spec)
    }

    /// Lists each `user:` rule, as the table that has the rule and the name in it.
    pub fn user_rules(&self) -> impl Iterator<Item = (String, &str)> {
        let policy = &self.policy;
        let compartments =
            policy.compartments.iter().map(|(name, read)| ("compartments.", &**name, read));
        let categories = policy
            .categories
            .iter()
            .map(|(name, category)| ("categories.", &**name, &category.read));
        let collections = policy
            .collections
            .iter()
            .map(|(name, collection)| ("collections.", &**name, &collection.write));
        let tables =
            policy.tables.iter().map(|(name, table)| ("databases.", &**name, &table.write));
        let releases = self
            .releases
            .iter()
            .map(|(name, release)| ("releases.", &**name, &release.policy.group));
        let apps = self.apps.iter().filter_map(|(name, app)| match &app.policy.allow {
            Allow::Rules(rules) => Some(("apps.", &**name, rules)),
            Allow::Anyone | Allow::SignedIn => None,
        });
        let all = compartments
            .chain(categories)
            .chain(collections)
            .chain(tables)
            .chain(releases)
            .chain(apps);
        all.chain([("emergency", "", &policy.emergency)]).flat_map(|(table, name, rules)| {
            rules.iter().filter_map(move |rule| match rule {
                Rule::User(user) => Some((format!("[{table}{name}]"), &**user)),
                _ => None,
            })
        })
    }

    /// The apps that can show data that ppce does not hold, so that no audit entry says whose data
    /// was read: those with `backends` or a service, and those that call one of them.
    pub fn unaudited_apps(&self) -> BTreeSet<&str> {
        let mut found = BTreeSet::new();
        loop {
            let is_unaudited = |app: &&App| {
                app.backends().is_some()
                    || !app.policy.uses.is_empty()
                    || app.policy.calls.iter().any(|callee| found.contains(&**callee))
            };
            let all: BTreeSet<&str> =
                self.apps.values().filter(is_unaudited).map(|app| &*app.name).collect();
            if all == found {
                return found;
            }
            found = all;
        }
    }

    pub fn takes_passwords(&self) -> bool {
        self.oidc.as_ref().is_none_or(|oidc| oidc.passwords)
    }

    /// Whether this node may run instances of every level. A node with a lower ceiling may not.
    pub fn runs_any_level(&self) -> bool {
        let ceiling = self.cluster.as_ref().and_then(|cluster| cluster.ceiling.as_ref());
        ceiling.is_none_or(|ceiling| Some(ceiling) == self.policy.levels.last())
    }

    /// The error for a name that no app has.
    pub fn no_such_app(&self, name: &str) -> errors::Error {
        let known = self.apps.keys().map(String::as_str);
        let help = crate::did_you_mean(name, known, "`ppce app list` shows the apps");
        errors::Error::not_found(format!("there is no app {name:?}"))
            .with_code("no_such_app")
            .with_help(help)
    }

    pub fn database(&self, name: &str) -> Result<&Arc<Database>, errors::Error> {
        self.databases.get(name).ok_or_else(|| {
            let known = self.databases.keys().map(String::as_str);
            let help =
                format!("add [databases.{name}] with a `url_file` to {}", self.file.display());
            errors::Error::invalid(format!("there is no database {name:?}"))
                .with_help(crate::did_you_mean(name, known, &help))
        })
    }

    /// A hash of the shared settings. Two nodes serve together only if their versions are equal.
    pub fn policy_version(&self) -> String {
        cluster::policy_version(
            &self.text,
            self.cluster.as_ref().is_some_and(|cluster| cluster.shared.is_some()),
        )
    }

    /// The portal's host, and each host on which an app serves HTTP.
    pub fn web_hosts(&self) -> BTreeSet<&str> {
        let routes = self.apps.values().map(|app| &app.route).filter(|route| route.tcp.is_none());
        routes.map(|route| &*route.host).chain([&*self.domain]).collect()
    }

    /// The files and directories of ppce itself, which no instance may see.
    pub fn own_paths(&self) -> impl Iterator<Item = &Path> {
        [&*self.state, &self.file].into_iter().chain(self.secret_files())
    }

    /// The files with keys and passwords, and any shared directory of homes. No app may see them.
    pub fn secret_files(&self) -> Vec<&Path> {
        let key = self.tls.as_ref().and_then(|tls| match &tls.source {
            Certificates::Files { key, .. } => Some(key),
            _ => None,
        });
        let secret = self.oidc.as_ref().and_then(|oidc| oidc.client_secret_file.as_ref());
        let passwords =
            self.images.registries.values().filter_map(|registry| registry.credentials.as_ref());
        key.into_iter()
            .chain(secret)
            .chain(self.cluster.iter().flat_map(Cluster::secrets))
            .chain(passwords.map(|(_, file)| file))
            .map(PathBuf::as_path)
            .chain(self.services.values().flat_map(Service::secret_files))
            .chain(self.databases.values().map(|database| &*database.url_file))
            .chain(self.apps.values().flat_map(App::secret_files))
            .collect()
    }

    fn context(&self) -> Context<'_> {
        Context {
            file: &self.file,
            listen: self.listen,
            domain: &self.domain,
            policy: &self.policy,
            databases: &self.databases,
            listeners: self,
        }
    }

    fn new_app(&self, name: &str, spec: AppSpec) -> Result<App, Invalid> {
        App::new(name, spec, &self.context(), &self.images, &self.services)
    }

    /// Validates the tables in order. Each is checked against those before it.
    fn new(file: &Path, text: &str, spec: FileSpec) -> Result<Config, Invalid> {
        let listen = spec.listen.as_ref().map_or("127.0.0.1:8080", |Text(text)| text);
        let private_relay =
            names::is_second("relay", spec.relay.as_deref(), ["shared", "private"])?;
        let mut config = Config {
            file: file.to_owned(),
            text: text.to_owned(),
            listen: listen::address("listen", listen)
                .map_err(|invalid| invalid.help("\"0.0.0.0:8080\" is every IPv4 address"))?,
            domain: names::host("domain", spec.domain.as_deref().unwrap_or("localhost"))?,
            state: PathBuf::new(),
            prepared: number("prepared", spec.prepared, 8, 0..=1024)?,
            fair_rate: number("fair_rate", spec.fair_rate, 4000, 0..=1_000_000)?,
            record_quota: spec
                .record_quota
                .as_ref()
                .map(|text| units::size("record_quota", text))
                .transpose()?,
            inspectable: false,
            client_timeout: units::duration("client_timeout", spec.client_timeout.as_ref(), 30)?,
            session: units::duration("session", spec.session.as_ref(), 12 * 3600)?,
            private_relay,
            trusted_proxies: Proxies::new(&spec.trusted_proxies, private_relay)?,
            json_log: names::is_second("log", spec.log.as_deref(), ["text", "json"])?,
            log_filter: log_filter(spec.log_level.as_deref())?,
            access_log: spec.access_log.unwrap_or(false),
            tls: None,
            oidc: None,
            metrics: None,
            has_instance_metrics: spec.metrics.as_ref().is_some_and(|metrics| metrics.instances),
            dns: None,
            cluster: None,
            images: Images::default(),
            policy: policy_tables::policy(&spec)?,
            emergency: units::duration("duration", spec.emergency.duration.as_ref(), 3600)
                .map_err(|invalid| invalid.under("emergency"))?,
            services: BTreeMap::new(),
            databases: BTreeMap::new(),
            apps: BTreeMap::new(),
            hosts: BTreeSet::new(),
            jobs: BTreeMap::new(),
            releases: BTreeMap::new(),
        };
        config.state = config.context().path(spec.state.as_deref().unwrap_or("state"));
        if config.file.starts_with(&config.state) {
            return Err(Invalid::new("state", "the state needs a directory of its own")
                .help("name a directory that does not hold this file, such as \"state\""));
        }
        let dns = spec.dns.map(|spec| Dns::new(spec, &config.context()));
        config.dns = dns.transpose().map_err(|invalid| invalid.under("dns"))?;
        let tls = spec.tls.map(|spec| Tls::new(spec, &config.context(), config.dns.as_ref()));
        config.tls = tls.transpose().map_err(|invalid| invalid.under("tls"))?;
        let oidc = spec.oidc.map(|spec| Oidc::new(spec, &config.context()));
        config.oidc = oidc.transpose().map_err(|invalid| invalid.under("oidc"))?;
        let metrics = spec.metrics.map(|spec| {
            let text = spec.listen.as_ref().map_or("127.0.0.1:9464", |Text(text)| text);
            let address = listen::address("listen", text)?;
            config.context().check_free("listen", address).map(|()| address)
        });
        config.metrics = metrics.transpose().map_err(|invalid| invalid.under("metrics"))?;
        let cluster = spec.cluster.map(|spec| Cluster::new(spec, &config.context()));
        config.cluster = cluster.transpose().map_err(|invalid| invalid.under("cluster"))?;
        if private_relay && config.cluster.is_some() {
            let why = "a node forwards all users' requests in one process, which the private \
                relay rules out";
            return Err(Invalid::new("relay", why).help("leave out `relay` or `[cluster]`"));
        }
        config.images = Images::new(spec.registries, spec.max_image.as_ref(), &config.context())?;
        for (name, spec) in spec.services {
            let service = Service::new(&name, &spec, &config.context())
                .map_err(|invalid| invalid.within("services", &name))?;
            config.policy.services.insert(name.clone(), service.policy.clone());
            config.services.insert(name, service);
        }
        for (name, spec) in spec.databases {
            let database = Database::new(&name, &spec, &config.context())
                .map_err(|invalid| invalid.within("databases", &name))?;
            let tables = database.rules.tables.iter();
            let named = tables.map(|table| (format!("{name}.{}", table.name), table.rules.clone()));
            config.policy.tables.extend(named);
            config.databases.insert(name, Arc::new(database));
        }
        for (name, spec) in spec.apps {
            config.add(&name, spec, Origin::File)?;
        }
        config.apps.values().try_for_each(|app| check_calls(app, &config.apps))?;
        for (name, spec) in spec.jobs {
            let job = Job::new(&name, spec, &config.apps)
                .map_err(|invalid| invalid.within("jobs", &name))?;
            config.jobs.insert(name, job);
        }
        for (name, spec) in spec.releases {
            let release = Release::new(&name, &spec, &config.context())
                .map_err(|invalid| invalid.within("releases", &name))?;
            config.releases.insert(name, release);
        }
        Ok(config)
    }

    fn add(&mut self, name: &str, spec: AppSpec, origin: Origin) -> Result<(), Invalid> {
        let app = self.new_app(name, spec).and_then(|app| {
            // An admin can register an app, and could so read any file of ppce's.
            if origin == Origin::Registered && app.secret_files().next().is_some() {
                return Err(Invalid::new("env", "a registered app cannot read a secret file")
                    .help("put the app in the configuration file"));
            }
            if self.apps.len() >= MAX_APPS {
                return Err(Invalid::new("command", format!("there are {MAX_APPS} apps already")));
            }
            if !self.hosts.insert(app.route.host.clone()) {
                self.apps.values().try_for_each(|other| check_routes(&app.route, other))?;
            }
            if app.backends().is_some() {
                self.apps.values().try_for_each(|other| check_backends(&app, other))?;
            }
            if self.dns.as_ref().is_some_and(|dns| dns.nameservers.contains_key(&app.route.host)) {
                return Err(Invalid::new("host", format!("{:?} is a name server", app.route.host))
                    .help("give one of them another name"));
            }
            Ok(App { registered: origin == Origin::Registered, ..app })
        });
        self.apps.insert(name.to_owned(), app.map_err(|invalid| invalid.within("apps", name))?);
        Ok(())
    }
}

fn log_filter(text: Option<&str>) -> Result<telemetry::log::Filter, Invalid> {
    let Some(text) = text else { return Ok(telemetry::log::Filter::default()) };
    text.parse().map_err(|error: telemetry::log::InvalidFilter| {
        Invalid::new("log_level", error.to_string())
            .help("write a level, and any exceptions: \"warn,proxy=debug\"")
    })
}

impl Backend {
    /// Whether `config` lists this backend's address at another level.
    pub fn has_moved(&self, config: &Config) -> bool {
        let mut listed = config.apps.values().filter_map(App::backends).flatten();
        listed.any(|backend| backend.contradicts(self))
    }
}

impl Listeners for Config {
    fn holder_of(&self, address: SocketAddr) -> Option<String> {
        let clashes =
            |other: Option<SocketAddr>| other.is_some_and(|other| listen::clash(address, other));
        if let Some(app) = self.apps.values().find(|app| clashes(app.route.tcp)) {
            return Some(format!("app {:?}", app.name));
        }
        let own = [
            ("`listen`", Some(self.listen)),
            ("`[dns]`", self.dns.as_ref().map(|dns| dns.listen)),
            ("`tls.redirect`", self.tls.as_ref().and_then(|tls| tls.redirect)),
            ("`[metrics]`", self.metrics),
            ("`cluster.peer_listen`", self.cluster.as_ref().map(|cluster| cluster.peer_listen)),
        ];
        own.into_iter().find(|(_, other)| clashes(*other)).map(|(name, _)| name.to_owned())
    }
}
