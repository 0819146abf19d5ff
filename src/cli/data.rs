//! The arguments of the commands for records, relations, consents, homes and the audit log.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use encoding_rs::Encoding;

use super::common::FormatArgs;

#[derive(Subcommand)]
pub enum RelationCommand {
    /// Record that USER is, for example, the trainer of PERSON
    Add(RelationArgs),
    /// Remove a relation
    Remove(RelationArgs),
    /// List all relations, or those that involve one user
    List(ListFilter),
}

#[derive(Args)]
pub struct RelationArgs {
    pub user: String,
    pub relation: String,
    pub person: String,
}

#[derive(Args)]
pub struct ListFilter {
    pub name: Option<String>,
    #[command(flatten)]
    pub format: FormatArgs,
}

#[derive(Subcommand)]
pub enum ConsentCommand {
    /// Record that a person consents to a purpose
    Give(ConsentArgs),
    /// Record that a person has withdrawn a consent
    Withdraw(ConsentArgs),
    /// List all consents, or those of one person
    List(ListFilter),
}

#[derive(Args)]
pub struct ConsentArgs {
    pub person: String,
    pub purpose: String,
}

#[derive(Subcommand)]
pub enum EmergencyCommand {
    /// List all active emergency access, or that which involves one user
    List(ListFilter),
    /// End a user's emergency access to a person's data before it expires
    End { user: String, person: String },
}

#[derive(Subcommand)]
pub enum DataCommand {
    /// Store standard input as a record
    Put {
        /// COLLECTION/PERSON/KEY, or COLLECTION/KEY
        address: String,
        /// The media type; the default is the record's previous type, or else one guessed from its key
        #[arg(long, value_name = "TYPE")]
        content_type: Option<String>,
    },
    /// Print a record
    Get { address: String },
    /// Delete a record, or with --recursive all records under an address
    Delete {
        address: String,
        /// Delete all records in a collection, or under an address prefix
        #[arg(long)]
        recursive: bool,
        /// Delete only the records that this user wrote last, which count against the user's `record_quota`
        #[arg(long, value_name = "USER", requires = "recursive")]
        author: Option<String>,
    },
    /// List all records, or those in a collection or under an address prefix
    List {
        address: Option<String>,
        #[command(flatten)]
        format: FormatArgs,
    },
    /// Store each row of a CSV, .xlsx or JSON Lines file as a record; if any row fails, none is stored
    Import {
        #[command(flatten)]
        source: ImportArgs,
        /// The collection, if the file has no `collection` column
        #[arg(long, value_name = "NAME")]
        collection: Option<String>,
        /// The decimal mark, which decides how to read a number such as 1,234
        #[arg(long, value_name = "MARK")]
        decimal_mark: Option<DecimalMark>,
    },
    /// Print all of a person's records and database rows, as JSON Lines
    Export(PersonArgs),
    /// Delete all of a person's records, and remove their traces from the state directory
    Erase {
        #[command(flatten)]
        person: PersonArgs,
        /// Also delete the person's rows in the apps' databases, which are otherwise only counted
        #[arg(long)]
        databases: bool,
    },
    /// Confirm that a collection's existing records get the lower label that the configuration specifies
    Relabel { collection: String },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct PersonArgs {
    pub person: Option<String>,
    /// Select the person by id, for a removed user whose name is in use again
    #[arg(long)]
    pub id: Option<i64>,
}

#[derive(Args)]
pub struct ImportArgs {
    /// A CSV, .xlsx or JSON Lines file, or - for standard input
    pub file: PathBuf,
    /// Replace existing users or records
    #[arg(long)]
    pub replace: bool,
    /// The file's encoding, such as utf-8 or windows-1250; by default it is detected
    #[arg(long, value_name = "NAME", value_parser = parse_encoding)]
    pub encoding: Option<&'static Encoding>,
    /// The sheet to read, if several sheets of the workbook have a header
    #[arg(long, value_name = "NAME")]
    pub sheet: Option<String>,
}

fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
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
    /// List the persistent home directories, with their sizes and labels
    List(FormatArgs),
    /// Give a home that was set aside back to its user, and set aside the user's current home
    Restore { id: i64 },
    /// Delete a home with all its files, and stop the instance that uses it
    Delete { id: i64 },
    /// Take over the homes of a stopped node whose directories have been copied to this node
    Adopt { node: String },
}

#[derive(Args)]
pub struct ExplainArgs {
    pub user: String,
    /// COLLECTION/PERSON/KEY or COLLECTION/KEY, where the key may be left out; or DATABASE.TABLE/PERSON
    pub address: String,
    /// Explain access through this app, and therefore for its purpose
    #[arg(long)]
    pub app: Option<String>,
    /// Explain a write instead of a read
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
        filter: AuditFilter,
        /// List only this many of the newest entries
        #[arg(long, value_name = "COUNT")]
        last: Option<u32>,
        #[command(flatten)]
        format: FormatArgs,
    },
    /// Print the log's signed head, which you should store on another machine
    Head,
    /// Check that no entry has been edited, removed or reordered, and that the log is not truncated
    Verify {
        /// Also check against a head that was saved earlier; may be repeated
        #[arg(long, value_name = "FILE")]
        head: Vec<PathBuf>,
        /// Check a complete JSON Lines export instead of the log; this needs no installation
        #[arg(long, value_name = "FILE", requires = "head")]
        export: Option<PathBuf>,
    },
    /// Print the entries as JSON Lines or CSV
    Export {
        #[command(flatten)]
        filter: AuditFilter,
        #[arg(long, default_value = "jsonl")]
        format: ExportFormat,
    },
}

#[derive(Args)]
pub struct AuditFilter {
    /// Only the entries about this person
    #[arg(long)]
    pub person: Option<String>,
    /// Only the entries for this user's actions
    #[arg(long)]
    pub user: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    Jsonl,
    Csv,
}
