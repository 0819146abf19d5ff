//! What PostgreSQL's catalog says about a database, apart from ppce's own objects.

use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;

use crate::builtins;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Catalog {
    pub database: String,
    /// The schema of the scratch copy that this is the catalog of, or nothing.
    #[serde(default)]
    pub scratch: String,
    pub relations: Vec<Relation>,
    pub functions: Vec<Function>,
    /// The `SECURITY DEFINER` functions behind operators, casts, aggregates and domains, which any
    /// statement could run without naming them.
    pub implicit_definers: Vec<String>,
    /// Whether a trigger of the app's can run during a commit.
    pub has_deferred_triggers: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Relation {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub kind: RelationKind,
    /// Whether the owner's search path finds it without its schema.
    pub is_visible: bool,
    pub is_owned: bool,
    /// The root of the partitioned table that it is a partition of.
    pub partition_of: Option<u32>,
    /// Whether other tables inherit from it, other than as partitions.
    pub has_children: bool,
    pub has_rules: bool,
    /// Whether the owner has turned on row-level security, or for a view `security_invoker`.
    pub has_own_security: bool,
    pub forces_row_security: bool,
    /// Whether `PUBLIC` has a grant on it.
    pub is_public: bool,
    /// The other roles that have a grant on it.
    pub grantees: Vec<String>,
    /// Its own permissive policies that apply to every role.
    pub public_policies: Vec<String>,
    pub columns: Vec<Column>,
    pub primary_key: Vec<String>,
    /// The columns of each unique index or exclusion constraint. An expression adds none.
    pub unique_keys: Vec<Vec<String>>,
    pub foreign_keys: Vec<ForeignKey>,
    /// The sequences that its defaults use.
    pub sequences: Vec<u32>,
    /// For a view, the relations and the functions that it names.
    pub reads: Vec<u32>,
    pub calls: Vec<String>,
    /// The `SECURITY DEFINER` functions that its triggers, defaults and constraints run on a write.
    pub definers: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum RelationKind {
    #[serde(alias = "r", alias = "p")]
    Table,
    #[serde(alias = "v")]
    View,
    #[serde(alias = "m")]
    MaterializedView,
    #[serde(alias = "f")]
    ForeignTable,
    #[serde(alias = "S")]
    Sequence,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Column {
    pub name: String,
    /// The name of its type, or of a domain's base type, such as `int4`.
    pub base_type: String,
    /// Its type as SQL writes it.
    pub sql_type: String,
    pub is_required: bool,
    pub is_generated: bool,
    pub has_default: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ForeignKey {
    pub columns: Vec<String>,
    pub target: u32,
    pub target_columns: Vec<String>,
    /// Whether a change to the target changes or deletes the referring rows.
    pub cascades: bool,
    pub is_validated: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Function {
    pub schema: String,
    pub name: String,
    /// Whether it comes with PostgreSQL or with an extension.
    pub is_packaged: bool,
    pub is_immutable: bool,
    pub is_definer: bool,
    pub takes_one_argument: bool,
}

impl Catalog {
    pub fn relation(&self, oid: u32) -> Option<&Relation> {
        self.relations.iter().find(|relation| relation.oid == oid)
    }

    /// Finds a relation by the name that `ppce.toml` has for it.
    pub fn find(&self, name: &str) -> Option<&Relation> {
        self.relations.iter().find(|relation| {
            relation.is_visible && relation.name == name
                || name.split_once('.') == Some((&relation.schema, &relation.name))
        })
    }
}

impl Relation {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The shortest name for it in `ppce.toml`.
    pub fn short_name(&self) -> String {
        if self.is_visible { self.name.clone() } else { format!("{}.{}", self.schema, self.name) }
    }

    pub fn sql_name(&self) -> String {
        format!("{}.{}", escape_identifier(&self.schema), escape_identifier(&self.name))
    }
}

impl Column {
    pub fn is_integer(&self) -> bool {
        matches!(&*self.base_type, "int2" | "int4" | "int8")
    }

    pub fn is_text(&self) -> bool {
        matches!(&*self.base_type, "text" | "varchar" | "bpchar" | "citext" | "name")
    }

    /// Whether its values have one text form, whatever a session's settings are.
    pub(crate) fn can_be_key(&self) -> bool {
        !self.is_generated && (self.is_integer() || self.is_text() || self.base_type == "uuid")
    }
}

impl Function {
    /// Whether any instance may call it without the operator's word.
    pub(crate) fn is_safe(&self) -> bool {
        let is_harmless = self.is_immutable || builtins::is_listed_function(&self.name);
        self.is_packaged && !self.is_definer && is_harmless
    }
}
