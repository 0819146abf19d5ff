//! The list of commands, and the arguments of those for users, apps, instances and nodes.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, Parser, Subcommand};
use errors::Error;
use test_server::RequestTemplate;

use super::benchmark::{BenchArgs, PlanArgs};
use super::common::{FormatArgs, ListenArgs};
use super::data::{
    AuditCommand, ConsentCommand, DataCommand, EmergencyCommand, ExplainArgs, HomeCommand,
    ImportArgs, RelationCommand, ReleaseCommand,
};
use super::db::DbCommand;

/// Gives each class of user, each user or each request its own isolated instance of a web app.
#[derive(Parser)]
#[command(name = "ppce", version, about, long_about = None)]
pub struct Cli {
    /// The configuration file
    #[arg(
        short,
        long,
        value_name = "FILE",
        env = "PPCE_CONFIG",
        default_value = "ppce.toml",
        global = true
    )]
    pub config: PathBuf,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve a sports clinic with synthetic data, and show who gets to see what
    Demo(ListenArgs),
    /// Serve one app from the current directory to two test users, without a configuration file
    Run {
        /// Whether each request, user or class gets an instance of its own
        #[arg(long, default_value = "user", value_parser = ["request", "user", "class"])]
        per: String,
        /// Start the app once, and serve from copies of it
        #[arg(long)]
        clone: bool,
        #[command(flatten)]
        listen: ListenArgs,
        /// The app's command, in which {port} is the port to listen on
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Write a commented configuration file
    Init,
    /// Validate the configuration, and print who can reach what
    Check {
        /// Also start each app, or only these, and say whether it can be cloned
        #[arg(long, value_name = "APP", num_args = 0..)]
        start: Option<Vec<String>>,
    },
    /// Check which protections this host supports, and suggest fixes for missing ones
    Doctor(FormatArgs),
    /// Run the server
    Serve(ListenArgs),
    /// Reload the configuration in the running server
    Reload,
    /// Add, change, disable, remove and list users
    #[command(subcommand)]
    User(UserCommand),
    /// Create, list and revoke bearer tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Add, remove and list relations between users, such as a player's trainer
    #[command(subcommand)]
    Relation(RelationCommand),
    /// Give, withdraw and list consents
    #[command(subcommand)]
    Consent(ConsentCommand),
    /// List and end emergency access
    #[command(subcommand)]
    Emergency(EmergencyCommand),
    /// Store, read, import, export and erase records
    #[command(subcommand)]
    Data(DataCommand),
    /// Enforce the policy inside an app's own PostgreSQL database
    #[command(subcommand)]
    Db(DbCommand),
    /// List, delete and restore persistent home directories
    #[command(subcommand)]
    Home(HomeCommand),
    /// Show which rule gives a user access to an address, or which tag the user lacks
    Explain(ExplainArgs),
    /// Run a release
    #[command(subcommand)]
    Release(ReleaseCommand),
    /// List, verify and export the audit log
    #[command(subcommand)]
    Audit(AuditCommand),
    /// Write the whole state to one file; the server can keep running
    Backup { file: PathBuf },
    /// Restore the state from a backup
    Restore {
        file: PathBuf,
        /// If the current state holds data, move it aside
        #[arg(long)]
        replace: bool,
    },
    /// Register, remove and list apps
    #[command(subcommand)]
    App(AppCommand),
    /// Pull, list and prune container images
    #[command(subcommand)]
    Image(ImageCommand),
    /// List the instances, and the memory, CPU time and disk space that they use
    Ps {
        /// Add up the instances of each app
        #[arg(long)]
        apps: bool,
        #[command(flatten)]
        format: FormatArgs,
    },
    /// List, drain and resume the nodes of a cluster
    #[command(subcommand)]
    Node(NodeCommand),
    /// Start a spare instance of an app, and print its id
    Start {
        app: String,
        /// Start the instance that this user would get
        #[arg(long)]
        user: Option<String>,
    },
    /// Stop an instance
    Stop {
        id: String,
        /// Send the instance no new requests, and let it finish those in progress
        #[arg(long)]
        drain: bool,
    },
    /// Replace an app's instances, spares and template with ones that run its current code
    Restart {
        app: String,
        /// How long to wait for the old instances to finish their work
        #[arg(long, value_name = "DURATION", default_value = "30s")]
        wait: String,
        /// Stop the instances that are busy even then, such as those with an open WebSocket
        #[arg(long)]
        force: bool,
    },
    /// Run a command in a new instance of an app, with a user's rights
    Exec(ExecArgs),
    /// Print the output of an instance, or of all instances of an app
    Logs(LogsArgs),
    /// Use an app as two test users, and report whether the data of one reaches the other
    Leaktest(LeaktestArgs),
    /// Measure an app's start times, throughput and memory on this machine
    Bench(BenchArgs),
    /// Measure how an app scales, and recommend settings and a machine size
    Plan(PlanArgs),
    /// Run one Solo5 unikernel in the foreground, and exit with its status
    Boot(BootArgs),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, for `man -l -`
    Manual,
}

#[derive(Subcommand)]
pub enum NodeCommand {
    /// List the nodes
    List(FormatArgs),
    /// Stop assigning new users to a node, and wait until its instances have ended
    Drain {
        /// The node's name [default: this node]
        name: Option<String>,
        /// How long a busy instance may continue to receive requests
        #[arg(long, value_name = "DURATION", default_value = "30s")]
        wait: String,
    },
    /// Assign users to a drained node again
    Resume {
        /// The node's name [default: this node]
        name: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum UserCommand {
    /// Add a user
    Add(UserArgs),
    /// Change the given fields of a user, and leave the others unchanged
    Set {
        #[command(flatten)]
        fields: UserArgs,
        /// Remove all of the user's roles
        #[arg(long, conflicts_with = "roles")]
        no_roles: bool,
        /// Remove all of the user's aliases
        #[arg(long, conflicts_with = "aliases")]
        no_aliases: bool,
    },
    /// Block a user, and end the user's sessions, tokens and instances; the user's data is kept
    Disable { name: String },
    /// Let a disabled user sign in again
    Enable { name: String },
    /// Remove a user and the user's sessions and tokens; records are kept until they are erased
    Remove { name: String },
    /// List the users
    List(FormatArgs),
    /// Add each row of a CSV, .xlsx or JSON Lines file as a user; if any row fails, none is added
    Import(ImportArgs),
}

#[derive(Args)]
pub struct UserArgs {
    pub name: String,
    /// One of the configured levels; by default a new user gets the lowest
    #[arg(long)]
    pub level: Option<String>,
    /// A role; may be repeated, and the given roles replace the user's current ones
    #[arg(long = "role", value_name = "ROLE")]
    pub roles: Vec<String>,
    /// Another name for the person in the paths of apps, such as a patient number; may be repeated, and the given aliases replace the current ones
    #[arg(long = "alias", value_name = "ALIAS")]
    pub aliases: Vec<String>,
    /// Read the password from the first line of standard input
    #[arg(long)]
    pub password_stdin: bool,
    /// Prompt for the password on the terminal
    #[arg(long, conflicts_with = "password_stdin")]
    pub ask_password: bool,
    /// The user's `sub` claim at the identity provider; '' removes the link to the provider
    #[arg(long)]
    pub subject: Option<String>,
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token for a user
    Create {
        user: String,
        /// A name that says what the token is for
        #[arg(long)]
        name: Option<String>,
        /// The token's lifetime, such as 12h, or `never` [default: 90d]
        #[arg(long, value_name = "DURATION")]
        expires: Option<String>,
    },
    /// List all tokens, or those of one user
    List {
        user: Option<String>,
        #[command(flatten)]
        format: FormatArgs,
    },
    /// Revoke a token
    Revoke {
        /// The token's id, or the token itself
        id: String,
    },
}

#[derive(Subcommand)]
pub enum AppCommand {
    /// Register an app in addition to those in the configuration file; it persists across restarts
    Add(AppArgs),
    /// Remove a registered app
    Remove { name: String },
    /// List the apps
    List(FormatArgs),
}

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Pull the current images of all apps, or of one app
    Pull { app: Option<String> },
    /// List the images in the cache
    List(FormatArgs),
    /// Remove the images that no app refers to and no server uses, and list what was removed
    Prune(FormatArgs),
}

#[derive(Args)]
pub struct AppArgs {
    pub name: String,
    /// A Solo5 image or builtin:NAME to run instead of a command
    #[arg(long, value_name = "IMAGE")]
    pub unikernel: Option<String>,
    /// A container image to run instead of a command
    #[arg(long, value_name = "IMAGE")]
    pub image: Option<String>,
    /// What gets an instance of its own: request, user, person or class
    #[arg(long)]
    pub per: Option<String>,
    /// The working directory
    #[arg(long)]
    pub dir: Option<String>,
    /// Any other app setting, such as spares=2 or 'allow=["role:medic"]'
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// The app's command, in which {port} is the port to listen on
    #[arg(last = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct ExecArgs {
    pub app: String,
    /// The user with whose rights the command runs
    #[arg(long)]
    pub user: String,
    /// Give the command the user's persistent home, unless the user's own instance has it
    #[arg(long)]
    pub home: bool,
    /// The command; it gets a terminal if standard input and output are one
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct LogsArgs {
    /// The name of an app, or the id of an instance
    #[arg(value_name = "APP_OR_ID")]
    pub source: String,
    /// Keep printing new output
    #[arg(short, long)]
    pub follow: bool,
    /// Print one JSON object for each line
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct LeaktestArgs {
    pub app: String,
    /// A request, as "/path" or "POST /path BODY"; {marker} and {user} are replaced; may be repeated [default: /]
    #[arg(long = "path", value_name = "REQUEST")]
    pub paths: Vec<RequestTemplate>,
    /// A role for both users, in addition to the roles that give access to the app; may be repeated
    #[arg(long = "role", value_name = "ROLE")]
    pub roles: Vec<String>,
    #[command(flatten)]
    pub format: FormatArgs,
}

#[derive(Args)]
pub struct BootArgs {
    /// A Solo5 spt or hvt image, or builtin:NAME
    pub image: PathBuf,
    /// With vm, refuse an spt image, and use the hvt build of a built-in unikernel
    #[arg(long, default_value = "process", value_parser = ["process", "vm"])]
    pub isolation: String,
    /// The guest's memory
    #[arg(long, value_name = "MiB", default_value_t = 512, value_parser = clap::value_parser!(u64).range(1..=1 << 20))]
    pub mem: u64,
    /// Attach a file as a block device
    #[arg(long, value_name = "NAME=FILE", value_parser = parse_pair::<PathBuf>)]
    pub block: Vec<(String, PathBuf)>,
    /// Set the block size of a block device [default: 512]
    #[arg(long, value_name = "NAME=BYTES", value_parser = parse_pair::<u16>)]
    pub block_size: Vec<(String, u16)>,
    /// Attach an existing tap device as a network device
    #[arg(long, value_name = "NAME=TAP", value_parser = parse_pair::<String>)]
    pub net: Vec<(String, String)>,
    /// The guest's command line
    #[arg(last = true)]
    pub args: Vec<String>,
}

fn parse_pair<T: FromStr<Err: Display>>(text: &str) -> Result<(String, T), Error> {
    let (name, value) =
        text.split_once('=').ok_or_else(|| Error::invalid("it needs a name, an = and a value"))?;
    Ok((name.to_owned(), value.parse().map_err(Error::invalid)?))
}
