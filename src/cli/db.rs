//! The arguments of `ppce db`.

use clap::Subcommand;

use super::common::FormatArgs;

#[derive(Subcommand)]
pub enum DbCommand {
    /// Read the database's schema, and print a proposal for its `tables`
    Init { name: String },
    /// Print the roles, grants and policies that `apply` would create
    Plan { name: String },
    /// Create the roles, grants and policies in one transaction, and link each person to a user
    Apply {
        name: String,
        /// Link all people again by name, and forget who wrote the rows of private tables
        #[arg(long)]
        relink: bool,
    },
    /// Close the database to instances, run a command as its owner without the policies, and apply them again
    Migrate {
        name: String,
        /// It gets the owner's URL in $DATABASE_URL and in the PG* variables
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Remove the roles, grants and policies
    Remove {
        name: String,
        /// Also drop the labels of private rows and the links that `apply` could not make again
        #[arg(long)]
        purge: bool,
    },
    /// List the people whose rows are hidden for want of a user, or link one of them
    Link {
        name: String,
        /// The person's name, exactly as the database has it
        #[arg(requires = "user")]
        person: Option<String>,
        user: Option<String>,
        /// The primary key of the person's row, if several rows have that name
        #[arg(long, requires = "person")]
        row: Option<String>,
        #[command(flatten)]
        format: FormatArgs,
    },
}

impl DbCommand {
    pub fn database(&self) -> &str {
        let (DbCommand::Init { name }
        | DbCommand::Plan { name }
        | DbCommand::Apply { name, .. }
        | DbCommand::Migrate { name, .. }
        | DbCommand::Remove { name, .. }
        | DbCommand::Link { name, .. }) = self;
        name
    }
}
