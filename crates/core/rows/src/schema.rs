//! Matches the declared tables with the catalog, and refuses what the policies could not protect.

use std::collections::BTreeSet;

use crate::catalog::{Catalog, Column, Relation, RelationKind};
use crate::clearance::Roles;
use crate::table::{Database, Table};

/// A chain of foreign keys to a person is at most this long.
const MAX_CHAIN: usize = 8;

/// A database's declared tables, each with its relation.
pub struct Schema<'a> {
    pub rules: &'a Database,
    pub catalog: &'a Catalog,
    pub roles: Roles,
    pub(crate) tables: Vec<Declared<'a>>,
}

pub(crate) struct Declared<'a> {
    pub index: usize,
    pub rules: &'a Table,
    pub relation: &'a Relation,
    /// One for each `person` column.
    pub sources: Vec<Source<'a>>,
}

/// How a column leads to a person.
pub(crate) enum Source<'a> {
    /// It holds the primary key of the `people` table, which is the second column here.
    Key(&'a Column, &'a Column),
    Name(&'a Column),
    /// It refers to a row of another table, whose people are this row's too.
    Parent {
        column: &'a Column,
        table: usize,
        target: &'a str,
    },
}

/// Why the declarations do not fit the database.
#[derive(Debug)]
pub struct SchemaError {
    /// The declared table that is at fault, if there is one.
    pub table: Option<String>,
    pub message: String,
    pub help: String,
}

impl<'a> Schema<'a> {
    pub fn new(rules: &'a Database, catalog: &'a Catalog) -> Result<Schema<'a>, SchemaError> {
        let roles = Roles::new(catalog, rules);
        let mut schema = Schema { rules, catalog, roles, tables: Vec::new() };
        for (index, rules) in rules.tables.iter().enumerate() {
            let relation = catalog.find(&rules.name).ok_or_else(|| {
                let help = "names are case-sensitive; `ppce db init` lists the tables";
                error(rules, "the database has no such table or view", help)
            })?;
            if let Some(other) = schema.declared(relation.oid) {
                let message = format!("it is also declared as {:?}", other.rules.name);
                return Err(error(rules, message, "keep one of the two"));
            }
            let help = "declare the partitioned table";
            ensure(relation.partition_of.is_none(), rules, "it is a partition", help)?;
            schema.tables.push(Declared { index, rules, relation, sources: Vec::new() });
        }
        for index in 0..schema.tables.len() {
            schema.tables[index].sources = schema.sources(&schema.tables[index])?;
        }
        for table in &schema.tables {
            match table.relation.kind {
                RelationKind::Table => schema.check_table(table)?,
                _ => schema.check_view(table)?,
            }
        }
        if let Some(name) = schema.untrusted(&catalog.implicit_definers) {
            let message = format!(
                "an operator, a cast, an aggregate or a domain runs the SECURITY DEFINER function {name:?}"
            );
            return Err(SchemaError { table: None, message, help: trust_help(name) });
        }
        Ok(schema)
    }

    pub(crate) fn declared(&self, oid: u32) -> Option<&Declared<'a>> {
        self.tables.iter().find(|table| table.relation.oid == oid)
    }

    /// A table or a view, and all the declared ones that it reads.
    pub(crate) fn reached_from<'s>(&'s self, table: &'s Declared<'a>) -> Vec<&'s Declared<'a>> {
        let mut found = vec![table];
        let mut next = 0;
        while let Some(reads) = found.get(next).map(|table| &table.relation.reads) {
            for other in reads.iter().filter_map(|oid| self.declared(*oid)) {
                if found.iter().all(|known| known.index != other.index) {
                    found.push(other);
                }
            }
            next += 1;
        }
        found
    }

    /// The tables that no instance may write, but that a foreign key would change on its behalf. PostgreSQL
    /// makes such changes as the owner.
    pub(crate) fn cascade_targets(&self) -> Vec<&'a Relation> {
        let root = |relation: &Relation| relation.partition_of.unwrap_or(relation.oid);
        let is_writable = |oid: u32| {
            let table =
                self.catalog.relation(oid).and_then(|relation| self.declared(root(relation)));
            table.is_some_and(|table| table.rules.is_writable())
        };
        let is_target = |relation: &&Relation| {
            let mut cascading = relation.foreign_keys.iter().filter(|key| key.cascades);
            !is_writable(relation.oid) && cascading.any(|key| is_writable(key.target))
        };
        self.catalog.relations.iter().filter(is_target).collect()
    }

    fn sources(&self, table: &Declared<'a>) -> Result<Vec<Source<'a>>, SchemaError> {
        let Declared { index, rules, relation, .. } = *table;
        if self.rules.is_people_table(index) {
            for name in &rules.person {
                let is_text = column(table, name)?.is_text();
                let help = "`people` names the column with each person's ppce name";
                ensure(is_text, rules, format!("the column {name:?} does not hold text"), help)?;
            }
            let key = people_key(table)?;
            return Ok(vec![Source::Key(key, key)]);
        }
        let source = |name: &String| {
            let column = column(table, name)?;
            let mut keys = relation.foreign_keys.iter().filter(|key| key.columns.contains(name));
            let Some(key) = keys.clone().find(|key| key.columns.len() == 1).or_else(|| keys.next())
            else {
                let message =
                    format!("the column {name:?} has no foreign key, and does not hold names");
                let help = "add a foreign key to the table that it refers to";
                return ensure(column.is_text(), rules, message, help)
                    .map(|()| Source::Name(column));
            };
            let position = key.columns.iter().position(|own| own == name).unwrap_or_default();
            let target = &key.target_columns[position];
            let parent = self.declared(key.target).filter(|parent| !parent.rules.person.is_empty());
            let parent = parent.ok_or_else(|| {
                let other = self.catalog.relation(key.target).map(Relation::short_name);
                let message = format!(
                    "the column {name:?} refers to {:?}, which has no `person`",
                    other.unwrap_or_default()
                );
                error(rules, message, "declare that table with a `person`, or name it in `people`")
            })?;
            if self.rules.is_people_table(parent.index) && people_key(parent)?.name == *target {
                return Ok(Source::Key(column, people_key(parent)?));
            }
            let is_unique = parent.relation.unique_keys.iter().any(|key| *key == [&**target]);
            let message = format!(
                "the column {name:?} alone does not identify a row of {:?}",
                parent.rules.name
            );
            ensure(is_unique, rules, message, "choose a column with a foreign key of its own")?;
            Ok(Source::Parent { column, table: parent.index, target })
        };
        rules.person.iter().map(source).collect()
    }

    fn check_table(&self, table: &Declared<'a>) -> Result<(), SchemaError> {
        let Declared { rules, relation, .. } = *table;
        let refuse = |is_so: bool, message: &str, help: &str| ensure(!is_so, rules, message, help);
        refuse(!relation.is_owned, "another role owns it", "`url_file` must have the owner's URL")?;
        refuse(
            relation.forces_row_security,
            "it has FORCE ROW LEVEL SECURITY, which would hide its rows from ppce's own functions",
            "run ALTER TABLE … NO FORCE ROW LEVEL SECURITY",
        )?;
        if let Some(policy) = relation.public_policies.first() {
            let message =
                format!("its policy {policy:?} applies to every role, and would widen ppce's");
            return Err(error(
                rules,
                message,
                "name its roles, with ALTER POLICY … TO, or drop it",
            ));
        }
        refuse(
            relation.has_children,
            "other tables inherit from it, and their rows would have its label and none of its triggers",
            "use declarative partitioning",
        )?;
        refuse(
            rules.is_writable() && relation.has_rules,
            "it has a rule, which PostgreSQL runs as the owner",
            "replace the rule with a trigger, or remove `write`",
        )?;
        if let Some(name) = self.untrusted(&relation.definers).filter(|_| rules.is_writable()) {
            let message = format!(
                "a write to it runs the SECURITY DEFINER function {name:?}, which no policy binds"
            );
            return Err(error(rules, message, trust_help(name)));
        }
        if let Some(name) = &rules.except {
            let is_boolean = column(table, name)?.base_type == "bool";
            ensure(
                is_boolean,
                rules,
                format!("the column {name:?} is not boolean"),
                "`except` takes a boolean column",
            )?;
        }
        if rules.private.is_some() {
            let mut key = relation.primary_key.iter().filter_map(|name| relation.column(name));
            refuse(
                relation.primary_key.is_empty() || !key.all(Column::can_be_key),
                "a private table needs a primary key of integers, text or UUIDs",
                "add one, such as an identity column",
            )?;
        }
        refuse(
            self.chain_length(table, 0) > MAX_CHAIN,
            "its `person` leads through a cycle of foreign keys, or through more than eight tables",
            "choose a column that leads to `people`",
        )
    }

    /// A view has no policies of its own. Its rows carry the labels of the tables that it reads.
    fn check_view(&self, view: &Declared<'a>) -> Result<(), SchemaError> {
        let Declared { rules, relation, .. } = *view;
        let refuse = |is_so: bool, message: &str, help: &str| ensure(!is_so, rules, message, help);
        refuse(
            relation.kind == RelationKind::Sequence,
            "it is a sequence",
            "remove it: writable tables can use theirs",
        )?;
        refuse(
            rules.is_filtered() || rules.is_writable() || !rules.person.is_empty(),
            "only a table can have row-level security",
            "declare it as { label = [] }; a view's rows carry the labels of the tables that it reads",
        )?;
        let is_view = relation.kind == RelationKind::View;
        refuse(
            is_view
                && !relation.has_own_security
                && (!relation.grantees.is_empty() || relation.is_public),
            "it reads with its owner's rights, and other roles may rely on that",
            "run ALTER VIEW … SET (security_invoker = true), and grant those roles its tables",
        )?;
        for oid in &relation.reads {
            let name = self
                .catalog
                .relation(*oid)
                .map_or_else(|| "a system catalog".to_owned(), Relation::short_name);
            let Some(source) = self.declared(*oid) else {
                return Err(error(
                    rules,
                    format!("it reads {name}, which is not declared"),
                    "declare that too, or remove this",
                ));
            };
            let is_labelled =
                self.reached_from(source).iter().any(|table| table.rules.is_filtered());
            let message =
                format!("it holds a copy of rows of {name}, and could not carry their labels");
            refuse(!is_view && is_labelled, &message, "use a plain view")?;
        }
        let is_safe = |name: &&String| {
            self.catalog
                .functions
                .iter()
                .filter(|function| function.name == **name)
                .all(|it| it.is_safe())
        };
        // `set_config` is safe only with the check of its first argument.
        let calls = relation.calls.iter().filter(|name| !is_safe(name) || *name == "set_config");
        match self.untrusted(calls) {
            Some(name) => {
                Err(error(rules, format!("it calls the function {name:?}"), trust_help(name)))
            }
            None => Ok(()),
        }
    }

    fn untrusted<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> Option<&'n String> {
        names.into_iter().find(|name| !self.rules.functions.contains(*name))
    }

    fn chain_length(&self, table: &Declared<'a>, so_far: usize) -> usize {
        let parents: BTreeSet<usize> = table.sources.iter().filter_map(Source::parent).collect();
        let further = parents.into_iter().take_while(|_| so_far <= MAX_CHAIN);
        further
            .map(|parent| self.chain_length(&self.tables[parent], so_far + 1))
            .max()
            .unwrap_or(so_far)
    }
}

impl<'a> Source<'a> {
    pub fn column(&self) -> &'a Column {
        let (Source::Key(column, _) | Source::Name(column) | Source::Parent { column, .. }) = self;
        column
    }

    pub fn parent(&self) -> Option<usize> {
        if let Source::Parent { table, .. } = self { Some(*table) } else { None }
    }
}

fn column<'a>(table: &Declared<'a>, name: &str) -> Result<&'a Column, SchemaError> {
    let usable = table.relation.columns.iter().filter(|column| !column.is_generated);
    usable.clone().find(|column| column.name == name).ok_or_else(|| {
        let names: Vec<&str> = usable.map(|column| &*column.name).collect();
        let message = format!("it has no column {name:?}, or that column is generated");
        error(table.rules, message, format!("choose from: {}", names.join(", ")))
    })
}

fn people_key<'a>(people: &Declared<'a>) -> Result<&'a Column, SchemaError> {
    let key = match &people.relation.primary_key[..] {
        [name] => people.relation.column(name).filter(|column| column.can_be_key()),
        _ => None,
    };
    key.ok_or_else(|| {
        let message =
            "the `people` table needs a primary key of one column: an integer, text or a UUID";
        error(people.rules, message, "add one, such as an identity column")
    })
}

fn trust_help(function: &str) -> String {
    format!("if it shows no user another's data, add {function:?} to the database's `functions`")
}

fn ensure(
    holds: bool,
    table: &Table,
    message: impl Into<String>,
    help: &str,
) -> Result<(), SchemaError> {
    if holds { Ok(()) } else { Err(error(table, message, help)) }
}

fn error(table: &Table, message: impl Into<String>, help: impl Into<String>) -> SchemaError {
    SchemaError { table: Some(table.name.clone()), message: message.into(), help: help.into() }
}
