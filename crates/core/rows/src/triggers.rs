//! Writes the trigger of one table.
//!
//! A policy sees only the new row of a write, and not the rows that a foreign key changes. The trigger
//! reports those. It also keeps ppce's own tables up to date, whoever writes.

use postgres_protocol::escape::{escape_identifier as quote, escape_literal};

use crate::catalog::Relation;
use crate::policies::{as_text, read_private};
use crate::schema::{Declared, Schema, Source};
use crate::table::Private;

impl<'a> Schema<'a> {
    pub(crate) fn trigger(&self, table: &Declared<'a>) -> String {
        let bookkeeping = match table.rules.private {
            Some(private) => keep_private_rows(table, private),
            None => self.keep_links(table),
        };
        if bookkeeping.is_empty() && !table.rules.is_writable() {
            return String::new();
        }
        let mut body = format!(
            "DECLARE\n  is_instance boolean := {};\nBEGIN\n{}{bookkeeping}",
            self.is_instance(),
            self.keep_people_of_children(table)
        );
        if table.rules.is_writable() {
            body += &self.report_changes(table);
        }
        body += "  IF TG_OP = 'DELETE' THEN RETURN OLD; END IF;\n  RETURN NEW;\nEND";
        let function = format!("ppce_rls.trigger_{}()", table.index);
        let only_instances = bookkeeping.is_empty().then(|| self.is_instance());
        format!(
            "CREATE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER\n\
             SET search_path = pg_catalog, pg_temp AS {};\n{}",
            escape_literal(&body),
            create(
                "zz_ppce",
                table.relation,
                "INSERT OR UPDATE OR DELETE",
                only_instances,
                &function
            )
        )
    }

    pub(crate) fn cascade_guard(&self, relation: &Relation) -> String {
        let function = "ppce_rls.refuse_cascade()";
        create("ppce_read_only", relation, "UPDATE OR DELETE", Some(self.is_instance()), function)
    }

    fn is_instance(&self) -> String {
        format!("session_user = '{}'", self.roles.login)
    }

    /// Keeps an instance from changing whom other rows are about, which would show them to other users. The
    /// server must refuse this itself, because the statement could read those rows before ppce has judged it.
    ///
    /// A row can refer to a key that is free only after a delete or a change of key in the same transaction, or
    /// if its foreign key is not validated. Only then does an insert look for such rows.
    fn keep_people_of_children(&self, parent: &Declared<'a>) -> String {
        let mut body = String::new();
        for child in self.tables.iter().filter(|child| child.index != parent.index) {
            for source in &child.sources {
                let (column, target) = match source {
                    Source::Key(column, key) if self.rules.is_people_table(parent.index) => {
                        (column, quote(&key.name))
                    }
                    Source::Parent { column, table, target } if *table == parent.index => {
                        (column, quote(target))
                    }
                    _ => continue,
                };
                let keys = &child.relation.foreign_keys;
                let is_unchecked =
                    keys.iter().any(|key| !key.is_validated && key.columns.contains(&column.name));
                // The trigger's search path does not have the operators of `citext`.
                let fold = if column.base_type == "citext" { "lower" } else { "" };
                let refers = |table: &Declared<'_>, column: &str, row: &str| {
                    format!(
                        "EXISTS (SELECT FROM {} AS other WHERE {fold}(other.{column}) = {fold}({row}.{target}))",
                        table.relation.sql_name()
                    )
                };
                let why = format!(
                    "an instance cannot change whom rows of {} are about by changing {}",
                    child.rules.name, parent.rules.name
                );
                body += &format!(
                    "    IF TG_OP <> 'INSERT' AND NEW.{target} IS DISTINCT FROM OLD.{target} THEN
      PERFORM set_config('ppce.orphans', 'on', true);
    END IF;
    IF TG_OP = 'UPDATE' AND {moves} THEN
      IF {had_child} THEN {refuse}; END IF;
    END IF;
    IF NEW.{target} IS DISTINCT FROM OLD.{target} AND ({is_unchecked} OR current_setting('ppce.orphans') = 'on') THEN
      IF {has_child} AND NOT {exists} THEN {refuse}; END IF;
    END IF;\n",
                    moves = if self.rules.is_people_table(parent.index) { "false".to_owned() } else { changes_people(parent) },
                    had_child = refers(child, &quote(&column.name), "OLD"),
                    has_child = refers(child, &quote(&column.name), "NEW"),
                    exists = refers(parent, &target, "NEW"),
                    refuse = refuse(&why),
                );
            }
        }
        // The row may be hidden, and would be visible to more users without one of its people.
        if parent.sources.len() > 1 {
            let why = "the change would cascade to a column that says whom a row is about";
            body += &format!(
                "    IF TG_OP = 'UPDATE' AND pg_trigger_depth() > 1 AND {} THEN {}; END IF;\n",
                changes_people(parent),
                refuse(why)
            );
        }
        if body.is_empty() { body } else { format!("  IF is_instance THEN\n{body}  END IF;\n") }
    }

    fn keep_links(&self, table: &Declared<'a>) -> String {
        if let (Some(people), [Source::Key(key, _)]) = (&self.rules.people, &table.sources[..])
            && people.table == table.index
        {
            let of = |row: &str| {
                [&key.name, &people.column].map(|name| as_text(&format!("{row}.{}", quote(name))))
            };
            let ([key, name], [old_key, old_name]) = (of("NEW"), of("OLD"));
            let new = format!("'r' || {key}, coalesce({name}, '')");
            return format!(
                "  IF TG_OP = 'INSERT' THEN
    PERFORM ppce_rls.add_person({new}, is_instance);
  ELSIF TG_OP = 'UPDATE' AND ({key}, {name}) IS DISTINCT FROM ({old_key}, {old_name}) THEN
    IF is_instance THEN PERFORM ppce_rls.refuse('an instance cannot change the name or the key of a person'); END IF;
    PERFORM ppce_rls.change_person('r' || {old_key}, {new});
  END IF;\n"
            );
        }
        let add = |source: &Source<'_>| match source {
            Source::Name(column) => {
                format!(
                    "  PERFORM ppce_rls.add_name({});\n",
                    as_text(&format!("NEW.{}", quote(&column.name)))
                )
            }
            _ => String::new(),
        };
        table.sources.iter().map(add).collect()
    }

    fn report_changes(&self, table: &Declared<'a>) -> String {
        let mut body = "  IF is_instance THEN\n".to_owned();
        if let Some(name) = &table.rules.except {
            let column = quote(name);
            let refuse = refuse(&format!(
                "an instance cannot set the column {column}, which is the table's `except`"
            ));
            body += &format!(
                "    IF TG_OP <> 'DELETE' AND coalesce(NEW.{column}, false) <> coalesce(OLD.{column}, false) THEN
      {refuse};
    END IF;\n"
            );
        }
        body += &format!(
            "    IF TG_OP <> 'INSERT' THEN PERFORM {}; END IF;\n",
            self.report_write(table, "lower(TG_OP)", "OLD")
        );
        // At the top level, the policy reports the new row. A cascade, and its triggers, run as the owner.
        body += &format!(
            "    IF TG_OP <> 'DELETE' AND pg_trigger_depth() > 1 THEN PERFORM {}; END IF;\n",
            self.report_write(table, "'write'", "NEW")
        );
        body + "  END IF;\n"
    }
}

fn refuse(why: &str) -> String {
    format!("PERFORM ppce_rls.refuse({})", escape_literal(why))
}

/// Compares text, because the trigger's search path has no operators of extensions.
fn changes_people(table: &Declared<'_>) -> String {
    let columns =
        |row: &str| table.person_columns(&|name| as_text(&format!("{row}.{}", quote(name))));
    format!("ROW({}) IS DISTINCT FROM ROW({})", columns("NEW"), columns("OLD"))
}

/// The upsert waits for another transaction that inserts the same key, so that a skipped insert never
/// takes over another user's row.
fn keep_private_rows(table: &Declared<'_>, private: Private) -> String {
    let (name, old, new) =
        (table.private_name(), table.private_key("OLD"), table.private_key("NEW"));
    let same_key =
        table.relation.primary_key.iter().map(|name| format!("old_row.{0} = NEW.{0}", quote(name)));
    let is_free = format!(
        "NOT EXISTS (SELECT FROM {} AS old_row WHERE {})",
        table.relation.sql_name(),
        same_key.collect::<Vec<_>>().join(" AND ")
    );
    let claim = format!(
        "PERFORM ppce_rls.claim_private({name}, {new}, is_instance, {})",
        private == Private::Labelled
    );
    format!(
        "  IF is_instance AND TG_OP <> 'INSERT' AND NOT {} THEN
    PERFORM ppce_rls.refuse('the change would cascade to a private row that is not this user''s');
  END IF;
  IF TG_OP = 'DELETE' OR TG_OP = 'UPDATE' AND {old} <> {new} THEN
    DELETE FROM ppce_rls.private_rows WHERE table_name = {name} AND key = {old};
  END IF;
  IF TG_OP = 'UPDATE' AND {old} = {new} THEN
    IF is_instance THEN {claim}; END IF;
  ELSIF TG_OP <> 'DELETE' AND {is_free} THEN
    INSERT INTO ppce_rls.private_rows (table_name, key) VALUES ({name}, {new})
    ON CONFLICT (table_name, key) DO UPDATE SET user_id = NULL WHERE false;
    IF {is_free} THEN {claim}; END IF;
  END IF;\n",
        read_private(table, "OLD")
    )
}

/// Triggers run in the order of their names. `ALWAYS` makes one run under logical replication too.
fn create(
    name: &str,
    relation: &Relation,
    events: &str,
    when: Option<String>,
    function: &str,
) -> String {
    let table = relation.sql_name();
    let when = when.map(|condition| format!(" WHEN ({condition})")).unwrap_or_default();
    format!(
        "CREATE TRIGGER {name} BEFORE {events} ON {table} FOR EACH ROW{when} EXECUTE FUNCTION {function};\n\
         ALTER TABLE {table} ENABLE ALWAYS TRIGGER {name};\n"
    )
}
