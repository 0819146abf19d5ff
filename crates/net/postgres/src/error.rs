//! The errors that ppce itself sends to an instance's SQL client.

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use monitor::InstanceError;
use pgwire::messages::Message;
use pgwire::messages::response::ErrorResponse;
use policy::Refusal;
use postgres_protocol::message::backend::ErrorFields;
use sql_parser::ParseError;

pub(crate) const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub(crate) const CANNOT_CONNECT_NOW: &str = "57P03";
pub(crate) const CONNECTION_FAILURE: &str = "08006";

#[derive(Clone, Debug)]
pub(crate) struct SqlError {
    /// The SQLSTATE.
    pub code: String,
    pub message: String,
    pub hint: Option<String>,
}

/// An error that ends the session. Its server connection is closed, which rolls back its transaction.
#[derive(Debug)]
pub(crate) enum Fatal {
    Error(SqlError),
    /// The client has gone.
    Closed,
}

/// What else the server says of an error or a notice.
#[derive(Default)]
pub(crate) struct Origin {
    /// Whether it ends the connection.
    pub is_fatal: bool,
    /// Whether it is meant for the server's operator.
    pub is_for_log: bool,
    /// Whether it comes from within a function, a trigger or a cascade.
    pub is_nested: bool,
}

impl SqlError {
    pub fn new(code: &str, message: impl ToString) -> SqlError {
        SqlError { code: code.to_owned(), message: message.to_string(), hint: None }
    }

    #[must_use]
    pub fn with_hint(self, hint: impl ToString) -> SqlError {
        SqlError { hint: Some(hint.to_string()), ..self }
    }

    /// Says what a refusal is of, as in "the write to note".
    #[must_use]
    pub fn of(self, what: impl std::fmt::Display) -> SqlError {
        SqlError {
            message: self.message.replacen("refuses this", &format!("refuses {what}"), 1),
            ..self
        }
    }

    pub fn protocol(what: impl std::fmt::Display) -> SqlError {
        SqlError::new("08P01", format!("protocol violation: {what}"))
    }

    /// Reads an error or a notice from the server.
    pub fn from_fields(mut fields: ErrorFields<'_>) -> (SqlError, Origin) {
        let mut error = SqlError::new("", "");
        let mut origin = Origin::default();
        while let Ok(Some(field)) = fields.next() {
            let value = || String::from_utf8_lossy(field.value_bytes()).into_owned();
            match field.type_() {
                b'C' => error.code = value(),
                b'M' => error.message = value(),
                b'V' => {
                    origin.is_fatal = matches!(field.value_bytes(), b"FATAL" | b"PANIC");
                    origin.is_for_log = matches!(field.value_bytes(), b"LOG" | b"DEBUG");
                }
                b'W' => origin.is_nested = true,
                _ => {}
            }
        }
        (error, origin)
    }

    /// `severity` is `ERROR` or `FATAL`.
    pub fn encode(&self, severity: &str, buffer: &mut BytesMut) {
        let fields = [(b'S', Some(severity)), (b'V', Some(severity)), (b'C', Some(&*self.code))];
        let texts = [(b'M', Some(&*self.message)), (b'H', self.hint.as_deref())];
        // A client may take a long error for a broken stream.
        let field = |(tag, text): (u8, Option<&str>)| {
            text.map(|text| (tag, text[..text.floor_char_boundary(4000)].replace('\0', " ")))
        };
        let _ = ErrorResponse::new(fields.into_iter().chain(texts).filter_map(field).collect())
            .encode(buffer);
    }
}

impl From<rows::Refused> for SqlError {
    fn from(refused: rows::Refused) -> SqlError {
        SqlError::new(INSUFFICIENT_PRIVILEGE, refused.message).with_hint(refused.hint)
    }
}

impl From<InstanceError> for SqlError {
    fn from(error: InstanceError) -> SqlError {
        let hint = match &error {
            InstanceError::Refused(Refusal::WouldLeak(tag)) if tag.contains(':') => {
                "The instance has read data that these rows may not hold, and `ppce audit list` shows in which \
                 table. It keeps that for one request with per = \"request\", and otherwise for longer. If these \
                 rows are about another person, `mixes_people = true` trusts the app with that."
            }
            InstanceError::Refused(Refusal::WouldLeak(_)) => {
                "Add that tag to the table's `label`, or write before the instance reads such data."
            }
            InstanceError::Refused(Refusal::NoWriteRule) => {
                "The table's `write` in ppce.toml says who may write it."
            }
            InstanceError::Refused(Refusal::NotCleared(_) | Refusal::NotClearedForPerson(_)) => {
                "A user can write only rows that they may read, about a person whom ppce knows. `ppce explain` \
                 shows why a user is not cleared."
            }
            InstanceError::Refused(_) => {
                return SqlError::new(
                    INSUFFICIENT_PRIVILEGE,
                    format!("ppce refuses this: {error}"),
                );
            }
            InstanceError::Unclaimed => return SqlError::new(INSUFFICIENT_PRIVILEGE, error),
            _ => return SqlError::new(CANNOT_CONNECT_NOW, error),
        };
        // Many apps log only the message.
        SqlError::new(INSUFFICIENT_PRIVILEGE, format!("ppce refuses this: {error}. {hint}"))
    }
}

impl From<ParseError> for SqlError {
    fn from(error: ParseError) -> SqlError {
        match error {
            ParseError::Syntax(message) => SqlError::new("42601", message),
            ParseError::TooComplex => SqlError::new(
                "54001",
                "the statement is too long or too deeply nested for ppce to judge",
            ),
            ParseError::Unavailable(error) => SqlError::new(
                "53000",
                format!("ppce cannot start its SQL parser: {}", error.message),
            ),
        }
    }
}

impl From<errors::Error> for SqlError {
    fn from(error: errors::Error) -> SqlError {
        SqlError {
            hint: error.help().map(str::to_owned),
            ..SqlError::new(CANNOT_CONNECT_NOW, error.message())
        }
    }
}

impl<E: Into<SqlError>> From<E> for Fatal {
    fn from(error: E) -> Fatal {
        Fatal::Error(error.into())
    }
}
