//! Writes `tracing` events to standard error, as lines of text or of JSON.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::str::FromStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry, reload};

use crate::RequestId;

/// The target of the access log's events. They are written at any level of the filter.
pub const ACCESS: &str = "ppce_access";

static IS_SILENT: AtomicBool = AtomicBool::new(false);
static AS_JSON: AtomicBool = AtomicBool::new(false);
static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// Which events are written, such as `info` or `warn,proxy=debug`.
///
/// It covers ppce's own crates only. A library's events could hold headers or bodies.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter(Targets);

/// A filter could not be parsed.
#[derive(Debug, thiserror::Error)]
pub enum InvalidFilter {
    #[error("unknown level {0:?}; choose from: error, warn, info, debug")]
    Level(String),
    #[error("unknown component {0:?}; choose from: {known}", known = COMPONENTS.join(", "))]
    Component(String),
}

/// The crates that write to the log.
const COMPONENTS: [&str; 14] = [
    "cluster",
    "dispatcher",
    "dns",
    "instance-api",
    "listener",
    "monitor",
    "portal",
    "postgres",
    "proxy",
    "runtime",
    "server",
    "store",
    "tls",
    "web",
];

struct Stderr;

#[derive(Default)]
struct Fields {
    message: String,
    others: Vec<(&'static str, Value)>,
}

/// Starts writing events of level `info` and above as text.
pub fn init() {
    let (filter, handle) = reload::Layer::new(Filter::default().0);
    if tracing::subscriber::set_global_default(Registry::default().with(filter).with(Stderr))
        .is_ok()
    {
        FILTER.get_or_init(|| handle);
    }
}

pub fn set_filter(filter: &Filter) {
    if let Some(handle) = FILTER.get() {
        // This fails only if the subscriber has been dropped, which a global one never is.
        let _ = handle.reload(filter.0.clone());
    }
}

/// Writes only warnings and errors from now on.
pub fn only_warnings() {
    set_filter(&Filter(Targets::new().with_target("ppce", Level::WARN)));
}

/// Writes each event as one JSON object on one line from now on.
pub fn use_json() {
    AS_JSON.store(true, Ordering::Relaxed);
}

/// Writes no further event, whatever the filter is.
pub fn silence() {
    IS_SILENT.store(true, Ordering::Relaxed);
}

pub fn is_json() -> bool {
    AS_JSON.load(Ordering::Relaxed)
}

impl Default for Filter {
    fn default() -> Filter {
        Filter(Targets::new().with_target("ppce", Level::INFO).with_target(ACCESS, Level::INFO))
    }
}

impl FromStr for Filter {
    type Err = InvalidFilter;

    fn from_str(text: &str) -> Result<Filter, InvalidFilter> {
        let mut targets = Filter::default().0;
        for directive in text.split(',') {
            let (target, level) = match directive.split_once('=') {
                Some((name, level)) if COMPONENTS.contains(&name.trim()) => {
                    (format!("ppce_{}", name.trim().replace('-', "_")), level)
                }
                Some((name, _)) => return Err(InvalidFilter::Component(name.trim().to_owned())),
                None => ("ppce".to_owned(), directive),
            };
            let level = match level.trim().to_ascii_lowercase().as_str() {
                "error" => LevelFilter::ERROR,
                "warn" | "warning" => LevelFilter::WARN,
                "info" => LevelFilter::INFO,
                "debug" => LevelFilter::DEBUG,
                other => return Err(InvalidFilter::Level(other.to_owned())),
            };
            targets = targets.with_target(target, level);
        }
        Ok(Filter(targets))
    }
}

impl<S: Subscriber> Layer<S> for Stderr {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if IS_SILENT.load(Ordering::Relaxed) {
            return;
        }
        let mut fields = Fields::default();
        event.record(&mut fields);
        if let Some(id) = RequestId::current() {
            fields.others.push(("request_id", id.to_string().into()));
        }
        let level = *event.metadata().level();
        let line = if !is_json() {
            let prefix = if level == Level::INFO {
                String::new()
            } else {
                format!("{}: ", level_name(level))
            };
            format!("ppce: {prefix}{}\n", fields.into_text())
        } else if event.metadata().target() == ACCESS {
            json_line(level, fields.message, fields.others)
        } else {
            // Programs rely on these lines having the same three keys.
            json_line(level, fields.into_text(), Vec::new())
        };
        // A closed log is no reason to stop serving.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

impl Fields {
    /// The fields follow the first line of the message. A value that is not a plain word is quoted, so
    /// that a client's text cannot forge a line or a field.
    fn into_text(self) -> String {
        let (first, rest) =
            self.message.split_at(self.message.find('\n').unwrap_or(self.message.len()));
        let mut line = first.to_owned();
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"\\=".contains(&byte);
        for (name, value) in &self.others {
            let _ = match value.as_str() {
                Some(text) if !text.is_empty() && text.bytes().all(is_plain) => {
                    write!(line, " {name}={text}")
                }
                Some(text) => write!(line, " {name}={text:?}"),
                None => write!(line, " {name}={value}"),
            };
        }
        line + rest
    }
}

fn json_line(level: Level, message: String, fields: Vec<(&'static str, Value)>) -> String {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let common =
        [("time", time.into()), ("level", level_name(level).into()), ("message", message.into())];
    let all = common.into_iter().chain(fields).map(|(name, value)| (name.to_owned(), value));
    format!("{}\n", Value::Object(Map::from_iter(all)))
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            name => self.others.push((name, format!("{value:?}").into())),
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.others.push((field.name(), value.into()));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.others.push((field.name(), value.into()));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.others.push((field.name(), value.into()));
    }
}

fn level_name(level: Level) -> &'static str {
    match level {
        Level::ERROR => "error",
        Level::WARN => "warning",
        Level::INFO => "info",
        _ => "debug",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_sets_levels_for_ppce_and_never_for_libraries() {
        let Filter(targets) = "Warn, instance-api=debug".parse().unwrap();
        assert!(targets.would_enable("ppce_instance_api::api", &Level::DEBUG));
        assert!(targets.would_enable("ppce_proxy", &Level::WARN));
        assert!(!targets.would_enable("ppce_proxy", &Level::INFO));
        assert!(targets.would_enable(ACCESS, &Level::INFO));
        assert!(!targets.would_enable("h2", &Level::ERROR));
        assert!("h2=debug".parse::<Filter>().is_err() && "loud".parse::<Filter>().is_err());
    }

    #[test]
    fn a_value_cannot_forge_a_line_or_a_field() {
        let others = vec![("path", "/a b=c\nppce: x".into()), ("status", 502.into())];
        let fields = Fields { message: "failed\n  help: wait".into(), others };
        assert_eq!(fields.into_text(), "failed path=\"/a b=c\\nppce: x\" status=502\n  help: wait");
    }
}
