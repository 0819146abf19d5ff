//! Settings as they are written, before validation.

use std::collections::BTreeMap;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer};
use serde::{Deserialize, Serialize};
use serde_path_to_error::Segment;
use utoipa::ToSchema;

use crate::error::Invalid;
use crate::value::ValueSpec;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct FileSpec {
    pub listen: Option<Text>,
    pub domain: Option<String>,
    pub state: Option<String>,
    pub prepared: Option<u32>,
    pub fair_rate: Option<u32>,
    pub record_quota: Option<Text>,
    pub client_timeout: Option<Text>,
    pub session: Option<Text>,
    pub relay: Option<String>,
    pub trusted_proxies: Vec<String>,
    pub log: Option<String>,
    pub log_level: Option<String>,
    pub access_log: Option<bool>,
    pub max_image: Option<Text>,
    pub tls: Option<TlsSpec>,
    pub oidc: Option<OidcSpec>,
    pub metrics: Option<MetricsSpec>,
    pub registries: BTreeMap<String, RegistrySpec>,
    pub dns: Option<DnsSpec>,
    pub cluster: Option<ClusterSpec>,
    pub levels: Option<Vec<String>>,
    pub compartments: BTreeMap<String, CompartmentSpec>,
    pub categories: BTreeMap<String, CategorySpec>,
    pub collections: BTreeMap<String, CollectionSpec>,
    pub services: BTreeMap<String, ServiceSpec>,
    pub databases: BTreeMap<String, DatabaseSpec>,
    pub emergency: EmergencySpec,
    pub apps: BTreeMap<String, AppSpec>,
    pub jobs: BTreeMap<String, JobSpec>,
    pub releases: BTreeMap<String, ReleaseSpec>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct TlsSpec {
    pub certificate: Option<String>,
    pub key: Option<String>,
    pub self_signed: bool,
    pub acme: Option<Switch>,
    pub email: Option<String>,
    pub ca: Option<String>,
    pub redirect: Option<Switch>,
    pub hsts: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct ClusterSpec {
    pub etcd: Option<StringList>,
    pub database: Option<String>,
    pub node: Option<Text>,
    pub peer_listen: Option<Text>,
    pub lease: Option<Text>,
    pub ceiling: Option<String>,
    pub capacity: Option<u32>,
    pub shared: Option<String>,
    pub ca: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
    pub password_file: Option<String>,
    pub secret_file: Option<String>,
}

/// A list, or its items in one string with commas between.
#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected a list of strings")]
pub(crate) enum StringList {
    List(Vec<String>),
    Joined(String),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct OidcSpec {
    pub issuer: Option<String>,
    pub client_id: Option<Text>,
    pub client_secret_file: Option<String>,
    pub ca: Option<String>,
    pub scopes: Option<Vec<String>>,
    pub prompt: Option<String>,
    pub name_claim: Option<String>,
    pub link_by_name: bool,
    pub audience: Option<String>,
    pub grace: Option<Text>,
    pub passwords: bool,
    pub allow: Option<Vec<String>>,
    pub levels: BTreeMap<String, Vec<String>>,
    pub roles: BTreeMap<String, Vec<String>>,
    pub relations: BTreeMap<String, String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct MetricsSpec {
    pub listen: Option<Text>,
    pub instances: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct RegistrySpec {
    pub username: Option<String>,
    pub password_file: Option<String>,
    pub ca: Option<String>,
}

/// A setting that can also just be turned on or off.
#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected true, false or a string")]
pub(crate) enum Switch {
    Flag(bool),
    Set(Text),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct DnsSpec {
    pub listen: Option<Text>,
    pub addresses: Option<Vec<String>>,
    pub nameservers: Option<BTreeMap<String, Vec<String>>>,
    pub ttl: Option<Text>,
    pub rate: Option<u32>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct CompartmentSpec {
    pub read: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct CategorySpec {
    pub read: Vec<String>,
    pub purposes: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct CollectionSpec {
    pub label: Option<Vec<String>>,
    pub write: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct ServiceSpec {
    pub address: Option<String>,
    pub url: Option<String>,
    pub host: Option<String>,
    pub port: Option<u16>,
    pub label: Option<Vec<String>>,
    pub holds: Vec<String>,
    pub max_connections: Option<u32>,
    pub headers: BTreeMap<String, ValueSpec>,
    pub methods: Option<Vec<String>>,
    pub ca: Option<String>,
    pub timeout: Option<Text>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct DatabaseSpec {
    pub url_file: Option<String>,
    pub ca: Option<String>,
    pub port: Option<u16>,
    pub max_connections: Option<u32>,
    pub timeout: Option<Text>,
    pub people: Option<String>,
    pub functions: Vec<String>,
    pub tables: BTreeMap<String, TableSpec>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct TableSpec {
    pub label: Option<Vec<String>>,
    pub write: Vec<String>,
    pub person: Option<Columns>,
    pub except: Option<String>,
    pub private: Option<Switch>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected the name of a column, or a list of them")]
pub(crate) enum Columns {
    One(String),
    Many(Vec<String>),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct JobSpec {
    pub app: Option<String>,
    pub user: Option<String>,
    pub command: Option<Vec<String>>,
    pub every: Option<Text>,
    pub at: Option<String>,
    pub timeout: Option<Text>,
    pub home: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct EmergencySpec {
    pub allow: Vec<String>,
    pub duration: Option<Text>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct ReleaseSpec {
    pub from: Option<String>,
    pub to: Option<String>,
    pub group: Option<String>,
    pub purpose: Option<String>,
    pub aggregate: Option<String>,
    pub field: Option<String>,
    pub clamp: Option<Vec<f64>>,
    pub bins: Option<u32>,
    pub unikernel: Option<String>,
    pub command: Option<Vec<String>>,
    pub sha256: Option<String>,
    pub timeout: Option<Text>,
    pub min_people: Option<u32>,
    pub epsilon: Option<f64>,
    pub exact: Option<bool>,
    pub budget: Option<f64>,
    pub every: Option<Text>,
}

/// The paths that are about a person, and the category of what they show.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct AboutSpec {
    pub path: String,
    pub category: String,
}

/// One pattern, or a list of them.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
pub enum AboutList {
    One(AboutSpec),
    Many(Vec<AboutSpec>),
}

/// A server that ppce did not start.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a table with an address and a level")]
pub struct BackendSpec {
    pub address: String,
    pub level: String,
}

/// An app's settings, with the keys of an `[apps.NAME]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct AppSpec {
    pub command: Option<Vec<String>>,
    pub unikernel: Option<String>,
    pub image: Option<String>,
    pub backends: Option<Vec<BackendSpec>>,
    pub user: Option<Text>,
    pub isolation: Option<String>,
    pub args: Option<Vec<String>>,
    pub blocks: Option<BTreeMap<String, String>>,
    pub dir: Option<String>,
    pub mounts: Option<Vec<String>>,
    pub writable: Option<bool>,
    pub env: Option<BTreeMap<String, ValueSpec>>,
    pub port: Option<u16>,
    pub per: Option<String>,
    pub allow: Option<Vec<String>>,
    pub label: Option<Vec<String>>,
    pub purpose: Option<String>,
    pub reads: Option<Vec<String>>,
    pub writes: Option<Vec<String>>,
    pub files: Option<bool>,
    pub uses: Option<Vec<String>>,
    pub mixes_people: Option<bool>,
    pub calls: Option<Vec<String>>,
    pub about: Option<AboutList>,
    pub home: Option<bool>,
    pub home_quota: Option<Text>,
    pub keep: Option<Vec<String>>,
    pub spares: Option<u32>,
    pub max_spares: Option<u32>,
    pub replicas: Option<u32>,
    pub max_replicas: Option<u32>,
    pub replica_load: Option<u32>,
    pub balance: Option<String>,
    pub ready: Option<String>,
    pub health: Option<String>,
    pub health_interval: Option<Text>,
    pub clone: Option<bool>,
    pub rewind: Option<bool>,
    pub accept_repeated_random: Option<bool>,
    pub after_copy: Option<Vec<String>>,
    pub warm: Option<Vec<String>>,
    #[serde(rename = "static")]
    pub static_paths: Option<Vec<String>>,
    pub idle: Option<Text>,
    pub max_age: Option<Text>,
    pub start_timeout: Option<Text>,
    pub stop_timeout: Option<Text>,
    pub memory: Option<Text>,
    pub scratch: Option<Text>,
    pub cpu: Option<f64>,
    pub processes: Option<u32>,
    pub max_instances: Option<u32>,
    pub max_per_user: Option<u32>,
    pub tcp: Option<Text>,
    pub host: Option<String>,
    pub path: Option<String>,
    pub strip_path: Option<bool>,
    pub share_origin: Option<bool>,
    pub user_header: Option<String>,
    pub browser: Option<String>,
    pub origins: Option<Vec<String>>,
    pub local_host: Option<bool>,
}

/// Text. A whole number is taken as its digits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, ToSchema)]
pub struct Text(pub String);

impl AppSpec {
    pub fn from_json(value: serde_json::Value) -> Result<AppSpec, Invalid> {
        read(value, ToString::to_string)
    }

    /// Returns the keys that are set, as a JSON object. A registered app is stored in this form.
    pub fn to_json(&self) -> serde_json::Value {
        let mut value = serde_json::to_value(self).unwrap_or_default();
        if let Some(keys) = value.as_object_mut() {
            keys.retain(|_, value| !value.is_null());
        }
        value
    }

    /// Reads `KEY=VALUE` pairs, where a value is TOML or else plain text.
    pub fn from_pairs(pairs: &[String]) -> Result<AppSpec, Invalid> {
        let mut table = toml::Table::new();
        for pair in pairs {
            let (key, value) = pair.split_once('=').ok_or_else(|| {
                Invalid::new(pair, "a setting needs a value")
                    .help("write KEY=VALUE, as in idle=90s")
            })?;
            let value = value.trim();
            table.insert(key.trim().to_owned(), value.parse().unwrap_or_else(|_| value.into()));
        }
        read(table, |error| error.message().to_owned())
    }
}

pub(crate) fn read<'de, T: DeserializeOwned, D: Deserializer<'de>>(
    from: D,
    message: impl Fn(&D::Error) -> String,
) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(from).map_err(|error| {
        let key = error.path().iter().filter_map(|segment| match segment {
            Segment::Map { key } => Some(key.clone()),
            _ => None,
        });
        Invalid::from_serde(key.collect(), &message(error.inner()))
    })
}

impl AboutList {
    pub fn all(&self) -> &[AboutSpec] {
        match self {
            AboutList::One(one) => std::slice::from_ref(one),
            AboutList::Many(all) => all,
        }
    }
}

// An untagged enum would lose the message about a misspelt key.
impl<'de> Deserialize<'de> for AboutList {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<AboutList, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = AboutList;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a table, or a list of tables")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<AboutList, A::Error> {
                AboutSpec::deserialize(MapAccessDeserializer::new(map)).map(AboutList::One)
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<AboutList, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(AboutList::Many)
            }
        }
        from.deserialize_any(Visitor)
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Text, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = Text;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a string")
            }

            fn visit_str<E>(self, text: &str) -> Result<Text, E> {
                Ok(Text(text.to_owned()))
            }

            fn visit_i64<E>(self, number: i64) -> Result<Text, E> {
                Ok(Text(number.to_string()))
            }

            fn visit_u64<E>(self, number: u64) -> Result<Text, E> {
                Ok(Text(number.to_string()))
            }
        }

        from.deserialize_any(Visitor)
    }
}
