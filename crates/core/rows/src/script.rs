//! Writes all that `ppce db apply` creates: roles, functions, grants, policies and triggers.

use std::collections::BTreeSet;

use postgres_protocol::escape::escape_identifier as quote;
use sha2::{Digest, Sha256};

use crate::catalog::{Relation, RelationKind};
use crate::schema::{Declared, Schema, Source};

/// The format of the tables in [`STATE_SQL`].
pub const FORMAT: i32 = 1;
/// Creates ppce's own tables, unless they exist.
pub const STATE_SQL: &str = include_str!("sql/state.sql");
/// Removes all that [`Schema::script`] has created, apart from the roles.
pub const TEARDOWN_SQL: &str = include_str!("sql/teardown.sql");

/// A part of the script.
pub struct Step {
    /// What it is about, such as `table note`.
    pub subject: String,
    pub sql: String,
    /// Whether instances depend on it. If so, a database is refused until it has been applied.
    pub is_required: bool,
}

impl Step {
    pub fn digest(&self) -> String {
        hex::encode(&Sha256::digest(&self.sql)[..16])
    }
}

impl<'a> Schema<'a> {
    pub fn script(&self) -> Vec<Step> {
        let required = |subject: String, sql: String| Step { subject, sql, is_required: true };
        let mut steps = vec![
            required("ppce's roles".to_owned(), self.create_roles()),
            required("ppce's functions".to_owned(), self.create_functions()),
        ];
        for table in &self.tables {
            steps.push(required(format!("table {}", table.rules.name), self.protect(table)));
        }
        for relation in self.cascade_targets() {
            let subject = format!("the cascade to table {}", relation.short_name());
            steps.push(required(subject, self.cascade_guard(relation)));
        }
        let optional = |subject: &str, sql: String| Step {
            subject: subject.to_owned(),
            sql,
            is_required: false,
        };
        steps.push(optional("other roles", self.tables.iter().map(pass_through).collect()));
        steps.push(optional("existing rows", self.catch_up()));
        steps.retain(|step| !step.sql.is_empty());
        steps
    }

    /// The relations that the script turns row-level security or `security_invoker` on for.
    pub fn secured(&self) -> Vec<u32> {
        let relations = self.tables.iter().map(|table| table.relation);
        relations
            .filter(|relation| is_secured_by_ppce(relation))
            .map(|relation| relation.oid)
            .collect()
    }

    /// The declared relations.
    pub fn relations(&self) -> impl Iterator<Item = &'a Relation> {
        self.tables.iter().map(|table| table.relation)
    }

    fn create_roles(&self) -> String {
        let login = &self.roles.login;
        let members = self.roles.members.join(", ");
        let create = |(name, options): (&String, &str)| {
            format!(
                "  IF to_regrole('{name}') IS NULL THEN CREATE ROLE {name} {options}; END IF;\n"
            )
        };
        let all = self.roles.members.iter().map(|name| (name, "NOLOGIN"));
        let created: String = all.chain([(login, "LOGIN NOINHERIT")]).map(create).collect();
        let schemas: BTreeSet<String> =
            self.relations().map(|relation| quote(&relation.schema)).collect();
        let usage =
            schemas.iter().map(|schema| format!("GRANT USAGE ON SCHEMA {schema} TO {members};\n"));
        format!(
            "DO $$ BEGIN\n{created}END $$;\nALTER ROLE {login} LOGIN NOINHERIT;\nALTER ROLE {login} RESET ALL;\n\
             GRANT {members} TO {login};\nGRANT CONNECT ON DATABASE {} TO {login};\n{}",
            quote(&self.catalog.database),
            usage.collect::<String>()
        )
    }

    fn create_functions(&self) -> String {
        let members = self.roles.members.join(", ");
        let has_person = match self.people().map(|people| (people.relation, &people.sources[..])) {
            Some((relation, [Source::Key(key, _)])) => format!(
                "EXISTS (SELECT FROM {} WHERE {} = substr($1, 2)::{})",
                relation.sql_name(),
                quote(&key.name),
                key.sql_type
            ),
            _ => "false".to_owned(),
        };
        let mut sql = format!(
            "CREATE FUNCTION ppce_rls.has_person(text) RETURNS boolean LANGUAGE sql\nRETURN \
             CASE WHEN $1 LIKE 'r%' THEN {has_person} END;\n\n{}\n",
            include_str!("sql/runtime.sql")
        );
        sql.extend(self.tables.iter().map(|table| self.parent_view(table)));
        // Unlike a subquery in a policy, a function sees the rows that its own statement has written.
        for table in self.tables.iter().filter(|table| table.has_parents()) {
            let position =
                |name: &str| table.sources.iter().position(|source| source.column().name == name);
            let types: Vec<&str> =
                table.sources.iter().map(|source| &*source.column().sql_type).collect();
            sql += &format!(
                "CREATE FUNCTION ppce_rls.keys_{}({}) RETURNS text[] LANGUAGE sql SECURITY DEFINER\nRETURN {};\n",
                table.index,
                types.join(", "),
                self.keys(table, &|name| format!("${}", position(name).unwrap_or_default() + 1), 1)
            );
        }
        sql + &format!(
            "GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA ppce_rls, ppce_commit TO {members};\n\
             GRANT USAGE ON SCHEMA ppce_commit TO {members};\n"
        )
    }

    /// A view through which the policies of other tables find a row's people, whoever may see that row.
    fn parent_view(&self, table: &Declared<'a>) -> String {
        let all = self.tables.iter().flat_map(|child| &child.sources);
        let targets = all.filter_map(|source| match source {
            Source::Parent { table: parent, target, .. } if *parent == table.index => Some(*target),
            _ => None,
        });
        let mut columns: BTreeSet<&str> = targets.collect();
        if columns.is_empty() {
            return String::new();
        }
        columns.extend(table.sources.iter().map(|source| &*source.column().name));
        let view = format!("ppce_rls.parent_{}", table.index);
        format!(
            "CREATE VIEW {view} AS SELECT {} FROM {};\nGRANT SELECT ON {view} TO {};\n",
            columns.into_iter().map(quote).collect::<Vec<_>>().join(", "),
            table.relation.sql_name(),
            self.roles.members.join(", ")
        )
    }

    fn protect(&self, table: &Declared<'a>) -> String {
        let Declared { rules, relation, .. } = *table;
        let (name, members) = (relation.sql_name(), self.roles.members.join(", "));
        let mut sql = match relation.kind {
            RelationKind::Table => {
                format!("ALTER TABLE {name} ENABLE ROW LEVEL SECURITY;\n")
                    + &self.policies(table)
                    + &self.trigger(table)
            }
            RelationKind::View => format!("ALTER VIEW {name} SET (security_invoker = true);\n"),
            _ => String::new(),
        };
        let rights = if rules.is_writable() { "SELECT, INSERT, UPDATE, DELETE" } else { "SELECT" };
        sql += &format!("GRANT {rights} ON {name} TO {members};\n");
        let sequences = relation.sequences.iter().filter_map(|oid| self.catalog.relation(*oid));
        for sequence in sequences.filter(|_| rules.is_writable()) {
            sql += &format!("GRANT USAGE ON SEQUENCE {} TO {members};\n", sequence.sql_name());
        }
        sql
    }

    /// Brings ppce's own tables up to date with what was written while there were no triggers.
    fn catch_up(&self) -> String {
        let mut sql =
            "UPDATE ppce_rls.links SET closed = NULL WHERE closed <> 'renamed';\n".to_owned();
        for table in &self.tables {
            let name = table.relation.sql_name();
            if table.rules.private.is_some() {
                sql += &format!(
                    "DELETE FROM ppce_rls.private_rows AS ppce_row WHERE table_name = {}\n\
                     AND NOT EXISTS (SELECT FROM {name} AS kept WHERE {} COLLATE \"C\" = ppce_row.key);\n",
                    table.private_name(),
                    table.private_key("kept")
                );
            }
            for source in &table.sources {
                let column = quote(&source.column().name);
                match (source, &self.rules.people) {
                    (Source::Name(_), _) => {
                        sql += &format!(
                            "INSERT INTO ppce_rls.links (key, name) SELECT 'n' || name, name\n\
                             FROM (SELECT DISTINCT {column}::text COLLATE \"C\" FROM {name}) AS found (name)\n\
                             WHERE name IS NOT NULL ON CONFLICT DO NOTHING;\n"
                        )
                    }
                    // If the name has changed, the key may have been given to another person.
                    (_, Some(people)) if people.table == table.index => {
                        let is_same = "lower(links.name) = lower(excluded.name)";
                        sql += &format!(
                            "INSERT INTO ppce_rls.links (key, name) SELECT 'r' || {column}::text, coalesce({}::text, '') FROM {name}\n\
                             ON CONFLICT (key) DO UPDATE SET name = excluded.name,\n  \
                             user_id = CASE WHEN {is_same} THEN links.user_id END,\n  \
                             closed = CASE WHEN links.user_id IS NOT NULL AND NOT {is_same} THEN 'renamed' END\n\
                             WHERE links.name <> excluded.name;\n",
                            quote(&people.column)
                        )
                    }
                    _ => {}
                }
            }
        }
        sql
    }

    fn people(&self) -> Option<&Declared<'a>> {
        self.rules.people.as_ref().map(|people| &self.tables[people.table])
    }
}

fn is_secured_by_ppce(relation: &Relation) -> bool {
    matches!(relation.kind, RelationKind::Table | RelationKind::View) && !relation.has_own_security
}

/// Lets the roles that have grants go on as before. The policy names them, because one for `PUBLIC` would
/// apply to ppce's roles too.
fn pass_through(table: &Declared<'_>) -> String {
    let relation = table.relation;
    if relation.kind != RelationKind::Table
        || relation.has_own_security
        || relation.grantees.is_empty()
    {
        return String::new();
    }
    let roles: Vec<String> = relation.grantees.iter().map(|name| quote(name)).collect();
    format!(
        "CREATE POLICY ppce_others ON {} TO {} USING (true);\n",
        relation.sql_name(),
        roles.join(", ")
    )
}
