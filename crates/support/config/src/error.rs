//! Errors in settings, with the line that they are on and a suggested remedy.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

/// An invalid setting, whether it came from a file, a command or the API.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid {
    /// The path to the key, such as `["apps", "journal", "idle"]`.
    pub key: Vec<String>,
    pub message: String,
    pub help: Option<String>,
}

/// An error in a configuration file.
#[derive(Debug)]
pub struct Error {
    file: PathBuf,
    /// The number and the text of the line.
    line: Option<(usize, String)>,
    message: String,
    help: Option<String>,
}

/// The known word that `word` is most likely a typo for.
fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored = known
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate));
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Asks whether the nearest of `known` was meant, or else says `otherwise`.
pub fn did_you_mean<'a>(
    word: &str,
    known: impl IntoIterator<Item = &'a str>,
    otherwise: &str,
) -> String {
    nearest(word, known)
        .map_or_else(|| otherwise.to_owned(), |near| format!("did you mean {near:?}?"))
}

impl Invalid {
    pub fn new(key: &str, message: impl Into<String>) -> Invalid {
        Invalid { key: vec![key.to_owned()], message: message.into(), help: None }
    }

    #[must_use]
    pub fn help(self, help: impl Into<String>) -> Invalid {
        Invalid { help: Some(help.into()), ..self }
    }

    /// Moves the error's key under `[table.name]`.
    #[must_use]
    pub fn within(self, table: &str, name: &str) -> Invalid {
        self.under(name).under(table)
    }

    /// Moves the error's key under `[table]`.
    #[must_use]
    pub fn under(mut self, table: &str) -> Invalid {
        self.key.insert(0, table.to_owned());
        self
    }

    pub(crate) fn missing(key: &str, help: &str) -> Invalid {
        Invalid::new(key, "it is missing").help(help)
    }

    pub(crate) fn unknown(key: &str, what: &str, word: &str, known: &[&str]) -> Invalid {
        Invalid::new(key, format!("unknown {what} {word:?}")).help(suggest(word, known))
    }

    /// Rewords serde's message about the value at `key`.
    pub(crate) fn from_serde(key: Vec<String>, message: &str) -> Invalid {
        let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
        if message.starts_with("unknown field")
            && let [word, known @ ..] = &quoted[..]
        {
            let help = Some(suggest(word, known));
            return Invalid { key, message: format!("unknown key {word:?}"), help };
        }
        let name = key.last().map_or("key", String::as_str);
        let help = match message.rsplit("expected ").next() {
            _ if key.get(2).or(key.first()).is_some_and(|part| part == "backends") => Some(
                "write backends = [{ address = \"10.0.0.5:8000\", level = \"internal\" }]"
                    .to_owned(),
            ),
            Some("a sequence") if name == "command" => {
                Some("write a list of words: command = [\"program\", \"argument\"]".to_owned())
            }
            Some("a sequence") => Some(format!("write a list: {name} = [\"…\"]")),
            Some("a string") => Some("put the value in double quotes".to_owned()),
            Some("a boolean") if name == "writable" => {
                Some("write true or false; `keep` takes a list of directories".to_owned())
            }
            Some("a boolean") => Some("write true or false, without quotes".to_owned()),
            Some("u16" | "u32") => Some("write a whole number, without quotes".to_owned()),
            Some("f64") => Some("write a number, without quotes".to_owned()),
            _ => None,
        };
        let message = (message.replace("expected u16", "expected a number from 0 to 65535"))
            .replace("expected u32", "expected a whole number from 0 up")
            .replace("expected f64", "expected a number")
            .replace("sequence", "list")
            .replace("expected a map", "expected a table");
        Invalid { key, message, help }
    }
}

fn suggest(word: &str, known: &[&str]) -> String {
    let otherwise = match known {
        [] => "the file declares none".to_owned(),
        _ => format!("choose from: {}", known.join(", ")),
    };
    did_you_mean(word, known.iter().copied(), &otherwise)
}

impl Error {
    pub(crate) fn new(file: &Path, message: String, help: &str) -> Error {
        Error { file: file.to_owned(), line: None, message, help: Some(help.to_owned()) }
    }

    #[must_use]
    pub(crate) fn at(self, text: &str, span: Option<Range<usize>>) -> Error {
        let line = span.and_then(|span| {
            let index = text.as_bytes().get(..span.start)?.iter().filter(|b| **b == b'\n').count();
            let line = text.lines().nth(index).unwrap_or_default();
            let table =
                text.lines().take(index).filter(|line| line.trim_start().starts_with('[')).last();
            // An error may end up in a log, so a line that could hold a credential is not quoted.
            let has_user = line.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
            let is_secret = has_user
                || line.contains("headers")
                || table.is_some_and(|name| name.contains("headers"));
            Some((index + 1, if is_secret { "...".to_owned() } else { line.to_owned() }))
        });
        Error { line, ..self }
    }

    pub(crate) fn syntax(file: &Path, text: &str, error: &toml::de::Error) -> Error {
        let line = error.span().and_then(|span| text.get(span.start..)?.lines().next());
        let help = if line.is_some_and(|rest| rest.contains('\u{a0}')) {
            "the line has a no-break space, as pasted text often does; type it again"
        } else {
            "see that text is in \"straight quotes\", brackets close and no key repeats"
        };
        Error::new(file, error.message().to_owned(), help).at(text, error.span())
    }

    pub(crate) fn invalid(file: &Path, text: &str, invalid: Invalid) -> Error {
        let span = key_span(text, &invalid.key);
        let message = format!("{}: {}", invalid.key.join("."), invalid.message);
        Error { file: file.to_owned(), line: None, message, help: invalid.help }.at(text, span)
    }
}

/// Finds the position of a key in the file, or else of its nearest enclosing table.
fn key_span(text: &str, key: &[String]) -> Option<Range<usize>> {
    let root = DeTable::parse(text).ok()?;
    let mut table = root.get_ref();
    let mut span = None;
    for part in key {
        let Some((name, value)) = table.iter().find(|(name, _)| name.get_ref() == part) else {
            break;
        };
        span = Some(name.span());
        let DeValue::Table(inner) = value.get_ref() else { break };
        table = inner;
    }
    span
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.key.is_empty() {
            write!(f, "{}: ", self.key.join("."))?;
        }
        f.write_str(&self.message)?;
        errors::write_help(f, self.help.as_deref())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.display();
        let message = &self.message;
        match &self.line {
            Some((number, text)) => {
                let shown: String = text.chars().filter(|c| !c.is_control()).take(200).collect();
                write!(f, "{file}:{number}: {message}\n  {number} | {shown}")?;
            }
            None => write!(f, "{file}: {message}")?,
        }
        errors::write_help(f, self.help.as_deref())
    }
}

impl From<Invalid> for errors::Error {
    fn from(mut invalid: Invalid) -> errors::Error {
        let help = invalid.help.take();
        settings_error(errors::Error::wrap(errors::Kind::Invalid, invalid), help)
    }
}

impl From<Error> for errors::Error {
    fn from(mut error: Error) -> errors::Error {
        let help = error.help.take();
        settings_error(errors::Error::wrap(errors::Kind::Invalid, error), help)
    }
}

fn settings_error(error: errors::Error, help: Option<String>) -> errors::Error {
    error.with_code("invalid_settings").with_optional_help(help)
}

impl std::error::Error for Invalid {}
impl std::error::Error for Error {}
