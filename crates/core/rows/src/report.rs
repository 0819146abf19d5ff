//! The messages that the policies and triggers send while a statement runs.
//!
//! Each is a notice of the severity `INFO`, which reaches the client whatever its settings are, before
//! the row that it is about, and which no rollback takes back.

use policy::{Label, UserId};

use crate::stored_label;

/// The SQLSTATE of a report.
pub const REPORT_CODE: &str = "PP001";

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    /// The table's policy has run.
    Scan,
    /// The statement can read rows that carry the table's levels and compartments.
    Open,
    /// It has used a row about these people.
    Row(Vec<UserId>),
    /// It has used the rows of so many people that all of these count as read.
    Search(Vec<UserId>),
    /// It has used a private row with this label.
    Private(Label),
    /// It has written a row. `is_old` marks what a row was before an update or a delete.
    Write { is_old: bool, is_delete: bool, is_excepted: bool, people: Vec<RowPerson> },
}

/// Whom a written row is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowPerson {
    Known(UserId),
    /// A person whom this transaction has added, and who has yet to be linked to a user.
    New {
        key: String,
        name: String,
    },
    /// The row refers to a row that is gone, as it does in a cascading delete.
    MissingParent,
}

impl Report {
    /// Returns the position of the table, and what is reported about it.
    pub fn parse(message: &str) -> Option<(usize, Report)> {
        let mut parts = message.splitn(3, ' ');
        let (verb, table) = (parts.next()?, parts.next()?.parse().ok()?);
        let rest = parts.next().unwrap_or_default();
        let ids =
            || rest.split_whitespace().map(|id| id.parse().ok().map(UserId)).collect::<Option<_>>();
        let report = match verb {
            "scan" => Report::Scan,
            "open" => Report::Open,
            "row" => Report::Row(ids()?),
            "search" => Report::Search(ids()?),
            "private" => Report::Private(stored_label::parse(rest)?),
            "write" | "update" | "delete" => {
                let mut words = rest.split_whitespace();
                Report::Write {
                    is_old: verb != "write",
                    is_delete: verb == "delete",
                    is_excepted: words.next()? == "t",
                    people: words.map(RowPerson::parse).collect::<Option<_>>()?,
                }
            }
            _ => return None,
        };
        Some((table, report))
    }
}

impl RowPerson {
    fn parse(word: &str) -> Option<RowPerson> {
        let text = |hex: &str| String::from_utf8(hex::decode(hex).ok()?).ok();
        Some(match (word, word.split_once(':')) {
            (_, Some((key, name))) => RowPerson::New { key: text(key)?, name: text(name)? },
            ("^", _) => RowPerson::MissingParent,
            ("?", _) => RowPerson::Known(UserId::UNKNOWN),
            _ => RowPerson::Known(UserId(word.parse().ok()?)),
        })
    }
}
