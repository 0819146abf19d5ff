//! What the parser has found in one SQL statement.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The facts about a statement that [`AllowList`](crate::AllowList) decides on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement {
    pub kind: Kind,
    /// A construct that is never allowed, in SQL's own words.
    pub forbidden: Option<String>,
    /// Every table and view that it names. Common table expressions are not among them.
    pub relations: BTreeSet<Name>,
    /// Those that it writes to.
    pub targets: BTreeSet<Name>,
    pub functions: BTreeSet<Name>,
    /// Each name after a dot. PostgreSQL reads `x.name` as `name(x)` if `x` has no such column.
    pub fields: BTreeSet<String>,
    /// The settings that it changes, in lower case, each with its new value if that matters and is known.
    pub settings: Vec<(String, Option<String>)>,
    pub locks_rows: bool,
    /// Whether it could get at the columns of `pg_class` that count a table's rows.
    pub reads_statistics: bool,
    /// Whether these facts would change with the value of a literal.
    pub depends_on_literals: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// There are only comments and white space.
    Empty,
    /// `SELECT`, `INSERT`, `UPDATE`, `DELETE` or `MERGE`.
    #[default]
    Query,
    CopyTo,
    Begin,
    Commit,
    Rollback,
    /// `SAVEPOINT` or `RELEASE`.
    Savepoint,
    RollbackToSavepoint,
    Set,
    /// `RESET` of one setting.
    Reset,
    SetConstraints,
    ResetAll,
    ResetRole,
    DiscardAll,
    DeclareCursor,
    /// `FETCH` or `MOVE`.
    Fetch(String),
    CloseCursor,
    Prepare(String),
    Execute(String),
    /// None stands for all.
    Deallocate(Option<String>),
    /// `SHOW`, `UNLISTEN`, or a `DISCARD` of one kind of object.
    Inert,
}

/// The name of a relation or a function.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name {
    pub schema: Option<String>,
    pub name: String,
}

impl Name {
    /// Whether the name could stand for an object in `schema`. An app can change its search path.
    pub(crate) fn may_be_in(&self, schema: &str) -> bool {
        self.schema.as_deref().is_none_or(|own| own == schema)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.schema {
            Some(schema) => write!(f, "\"{schema}.{}\"", self.name),
            None => write!(f, "\"{}\"", self.name),
        }
    }
}
