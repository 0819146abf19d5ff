//! The commands about people's data.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use encoding_rs::Encoding;

use super::Format;

#[derive(Subcommand)]
pub enum RelationCommand {
    /// Say that USER is, for example, the trainer of PERSON
    Add(Relation),
    /// Say that she no longer is
    Remove(Relation),
    /// List the relations, or those that one user is part of
    List(Whose),
}

#[derive(Args)]
pub struct Relation {
    pub user: String,
    pub relation: String,
    pub person: String,
}

#[derive(Args)]
pub struct Whose {
    pub name: Option<String>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum ConsentCommand {
    /// Record that a person consents to a purpose
    Give(Consent),
    /// Record that she no longer does
    Withdraw(Consent),
    /// List the consents, or one person's
    List(Whose),
}

#[derive(Args)]
pub struct Consent {
    pub person: String,
    pub purpose: String,
}

#[derive(Subcommand)]
pub enum EmergencyCommand {
    /// List the emergencies that are open, or those that one user is part of
    List(Whose),
    /// End one early
    End { user: String, person: String },
}

#[derive(Subcommand)]
pub enum DataCommand {
    /// Store standard input as a record
    Put {
        /// COLLECTION/PERSON/KEY, or COLLECTION/KEY
        address: String,
        /// The default is the type that it had, or else the one that its key suggests
        #[arg(long, value_name = "TYPE")]
        content_type: Option<String>,
    },
    /// Print a record
    Get { address: String },
    /// Delete a record, or with --recursive all under an address
    Delete {
        address: String,
        /// Delete all records in a collection, or in a folder of one
        #[arg(long)]
        recursive: bool,
        /// Only those that this user was the last to write, which count against her `record_quota`
        #[arg(long, value_name = "USER", requires = "recursive")]
        author: Option<String>,
    },
    /// List the records, or those in a collection, or in a folder of one
    List {
        address: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Store each row of a CSV, .xlsx or JSON Lines file as a record, or else none
    Import {
        #[command(flatten)]
        source: Source,
        /// The collection, if the file has no such column
        #[arg(long, value_name = "NAME")]
        collection: Option<String>,
        /// How to read a number such as 1,234
        #[arg(long, value_name = "MARK")]
        decimal_mark: Option<DecimalMark>,
    },
    /// Print all of a person's records, as JSON Lines
    Export(Subject),
    /// Delete all of a person's records, and leave no trace of them in the state
    Erase(Subject),
    /// Confirm that a collection's records are to have the lower label that the configuration now gives
    Relabel { collection: String },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Subject {
    pub person: Option<String>,
    /// In place of a name, for a removed user whose name is in use again
    #[arg(long)]
    pub id: Option<i64>,
}

#[derive(Args)]
pub struct Source {
    /// A CSV, .xlsx or JSON Lines file, or - for standard input
    pub file: PathBuf,
    /// Replace what is there already
    #[arg(long)]
    pub replace: bool,
    /// Such as utf-8 or windows-1250; without it, the encoding is detected
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    pub encoding: Option<&'static Encoding>,
    /// The sheet of a workbook, if several have a header
    #[arg(long, value_name = "NAME")]
    pub sheet: Option<String>,
}

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("use a name from the WHATWG Encoding Standard, such as utf-16le or windows-1250")
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DecimalMark {
    Point,
    Comma,
}

#[derive(Subcommand)]
pub enum HomeCommand {
    /// List the kept homes, with their sizes and labels
    List(Format),
    /// Give a home that was set aside back to its user, and set aside the one that she has
    Restore { id: i64 },
    /// Delete a home with all its files, and end the instance that uses it
    Delete { id: i64 },
    /// Make this node's those homes of a stopped node whose folders have been copied here
    Adopt { node: String },
}

#[derive(Args)]
pub struct Explain {
    pub user: String,
    /// COLLECTION/PERSON/KEY or COLLECTION/KEY, where the key may be left out
    pub address: String,
    /// Through this app, and so for its purpose
    #[arg(long)]
    pub app: Option<String>,
    /// Explain a write, and not a read
    #[arg(long)]
    pub write: bool,
}

#[derive(Subcommand)]
pub enum ReleaseCommand {
    /// Run a release now, and print the address of its result
    Run { name: String },
}

#[derive(Subcommand)]
pub enum AuditCommand {
    /// List the entries, oldest first
    List {
        #[command(flatten)]
        only: Only,
        /// Only the last so many
        #[arg(long, value_name = "COUNT")]
        last: Option<u32>,
        #[command(flatten)]
        format: Format,
    },
    /// Print the signed head, to keep somewhere else
    Head,
    /// Check that no entry has been edited, removed, moved or cut off
    Verify {
        /// Also against a head that was kept; may be repeated
        #[arg(long, value_name = "FILE")]
        head: Vec<PathBuf>,
        /// Check a whole export in JSON Lines, which needs no installation
        #[arg(long, value_name = "FILE", requires = "head")]
        export: Option<PathBuf>,
    },
    /// Print the entries for another program
    Export {
        #[command(flatten)]
        only: Only,
        #[arg(long, default_value = "jsonl")]
        format: ExportFormat,
    },
}

#[derive(Args)]
pub struct Only {
    /// Only those about this person
    #[arg(long)]
    pub person: Option<String>,
    /// Only those by this user
    #[arg(long)]
    pub user: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    Jsonl,
    Csv,
}
