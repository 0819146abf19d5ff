//! Writes the row-level security policies of one table.
//!
//! Each role has one permissive policy on a table, so a lost policy hides all rows. A subquery without a
//! column runs once for each statement, and only if its value is needed.

use postgres_protocol::escape::{escape_identifier as quote, escape_literal};

use crate::schema::{Declared, Schema, Source};

/// How many people a role's policy is fast for.
#[derive(Clone, Copy, PartialEq)]
enum Breadth {
    One,
    Few,
    Many,
}

impl<'a> Schema<'a> {
    pub(crate) fn policies(&self, table: &Declared<'a>) -> String {
        let index = table.index;
        let row = &quote(&table.relation.name);
        let policy = |name: &str, roles: &[String], using: String| {
            let check = match table.rules.is_writable() {
                true => self.report_write(table, "'write'", row),
                false => "false".to_owned(),
            };
            format!(
                "CREATE POLICY {name} ON {} TO {}\n  USING ({using})\n  WITH CHECK ({check});\n",
                table.relation.sql_name(),
                roles.join(", ")
            )
        };
        let Some(group) = self.group_of(table) else {
            let using = match table.rules.private {
                Some(_) => format!("{} AND {}", begin_scan(index, true), read_private(table, row)),
                None if !table.rules.is_filtered() => "true".to_owned(),
                None => match &table.sources[..] {
                    [Source::Key(key, _)] if self.rules.is_people_table(index) => format!(
                        "CASE WHEN {}::text = (SELECT ppce_rls.own_key({index})) THEN true ELSE {} END",
                        quote(&key.name),
                        begin_scan(index, true)
                    ),
                    _ => likely(&begin_scan(index, true)),
                },
            };
            return policy("ppce_all", &self.roles.members, using);
        };
        let (few, many) = self.roles.for_few_and_many(group);
        let personal = |breadth| {
            let test = self.personal_test(table, group, breadth, row);
            let is_people = self.rules.is_people_table(index);
            let test = match &table.rules.except {
                Some(column) if is_people => {
                    format!(
                        "CASE WHEN {} AND {} THEN true ELSE {test} END",
                        quote(column),
                        begin_scan(index, true)
                    )
                }
                Some(column) => format!("CASE WHEN {} THEN true ELSE {test} END", quote(column)),
                None => test,
            };
            // A report of a row brings the table's levels and compartments, but one of no row must too.
            let joins =
                !is_people && (table.rules.except.is_some() || !table.rules.rules.label.is_empty());
            let test = if joins { format!("{} AND {test}", begin_scan(index, true)) } else { test };
            if breadth == Breadth::Many { likely(&test) } else { test }
        };
        let functions = include_str!("sql/personal.sql")
            .replace("{table}", &index.to_string())
            .replace("{group}", &format!("g{group}"))
            .replace("{is_people}", &self.rules.is_people_table(index).to_string());
        let members = self.roles.members.join(", ");
        let granted = ["only_key", "read_only_key", "begin_search", "read_row", "read_key"];
        let granted = granted.map(|name| format!("ppce_rls.{name}_{index}")).join(", ");
        format!("{functions}GRANT EXECUTE ON FUNCTION {granted} TO {members};\n")
            + &policy("ppce_one", self.roles.for_one(), personal(Breadth::One))
            + &policy("ppce_few", &few, personal(Breadth::Few))
            + &policy("ppce_many", &many, personal(Breadth::Many))
    }

    fn group_of(&self, table: &Declared<'a>) -> Option<usize> {
        self.rules.groups().iter().position(|group| **group == table.rules.rules.categories)
    }

    /// The condition under which a row about people is visible. It reports them as it passes.
    fn personal_test(
        &self,
        table: &Declared<'a>,
        group: usize,
        breadth: Breadth,
        row: &str,
    ) -> String {
        let index = table.index;
        let is_people = self.rules.is_people_table(index);
        let arguments = format!("{index}, 'g{group}', {is_people}");
        let is_search = breadth == Breadth::Many;
        let visible_keys =
            |kind: &str| format!("ppce_rls.visible_keys({arguments}, '{kind}', false)");
        let searched_keys = |kind: &str| format!("ppce_rls.searched_keys({arguments}, '{kind}')");
        let seen = format!("current_setting('ppce.seen_{index}')");
        // No key can contain the character around a mark, because JSON escapes it.
        let mark = |text: &str| format!("chr(1) || {text} || chr(1)");
        let unless_seen =
            |text: &str, call: String| format!("(strpos({seen}, {}) > 0 OR {call})", mark(text));
        let read = |text: String, keys: &str| {
            unless_seen(
                &text,
                format!("ppce_rls.read_row_{index}({is_search}, {}, {keys})", mark(&text)),
            )
        };
        let is_done = format!("ascii({seen}) = ascii('*')");
        // `among` may use an index. `in_bulk` is for a statement that has reported everybody. A long scan looks
        // only once whether it has, because the clock is faster to read than a setting.
        let combine = |among: String, in_bulk: String, read: String| match breadth {
            Breadth::Many => format!(
                "CASE WHEN clock_timestamp() > (SELECT ppce_rls.begin_search_{index}()) AND (SELECT {is_done}) \
                 OR {is_done} THEN {in_bulk} ELSE {read} END"
            ),
            _ => format!("{among} AND {}", likely(&read)),
        };
        let (column, kind, key_type) = match &table.sources[..] {
            [Source::Key(column, key)] if !key.is_text() => (column, "r", &*key.base_type),
            [Source::Key(column, _)] => (column, "r", "text"),
            [Source::Name(column)] => (column, "n", "text"),
            _ => {
                let test = combine(
                    format!("keys <@ (SELECT {})", visible_keys("")),
                    format!(
                        "(SELECT bool_and(key IN (SELECT {})) FROM unnest(keys) AS key)",
                        searched_keys("")
                    ),
                    read("to_json(keys)::text".to_owned(), "keys"),
                );
                let keys = self.keys(table, &|name| format!("{row}.{}", quote(name)), 1);
                return format!("(SELECT {test} FROM (SELECT {keys} OFFSET 0) AS ppce_row (keys))");
            }
        };
        let is_text = key_type == "text";
        let value = quote(&column.name) + if is_text { "::text" } else { "" };
        let all = format!("{}::{key_type}[]", visible_keys(kind));
        // A user has one row in the people table, but may have several spellings in a column of names.
        if breadth == Breadth::One && kind == "r" && !is_people {
            let read = format!("{is_done} OR ppce_rls.read_only_key_{index}({})", as_text(&value));
            return format!(
                "{value} = (SELECT ppce_rls.only_key_{index}()::{key_type}) AND {}",
                likely(&read)
            );
        }
        let among = format!("{value} = ANY ((SELECT {all})::{key_type}[])");
        let collation = if is_text { " COLLATE \"C\"" } else { "" };
        let mut in_bulk =
            format!("{value}{collation} IN (SELECT {}::{key_type})", searched_keys(kind));
        if column.is_integer() {
            let position = match &*column.base_type {
                "int8" => format!("least(greatest({value}, -1), 2000000000)"),
                _ => value.clone(),
            };
            in_bulk = format!(
                "coalesce((SELECT ppce_rls.searched_flags({arguments}))[{position}], {in_bulk})"
            );
        }
        let read = if is_text {
            read(
                format!("to_json({value})::text"),
                &format!("ARRAY['{kind}' || {}]", as_text(&value)),
            )
        } else {
            let text = format!("{value}::text");
            unless_seen(&text, format!("ppce_rls.read_key_{index}({is_search}, {text})"))
        };
        combine(among, in_bulk, read)
    }

    /// An array with the keys of the links of a row's people. `value` writes a column of that row. A
    /// parent that is missing gives `^`, which is never visible.
    pub(crate) fn keys(
        &self,
        table: &Declared<'a>,
        value: &dyn Fn(&str) -> String,
        depth: usize,
    ) -> String {
        let part = |source: &Source<'_>| {
            let own = value(&source.column().name);
            match source {
                Source::Key(..) => format!("array_remove(ARRAY['r' || {}], NULL)", as_text(&own)),
                Source::Name(_) => format!("array_remove(ARRAY['n' || {}], NULL)", as_text(&own)),
                Source::Parent { table, target, .. } => {
                    let column = |name: &str| format!("ppce_{depth}.{}", quote(name));
                    format!(
                        "coalesce((SELECT {} FROM ppce_rls.parent_{table} AS ppce_{depth} WHERE {} = {own}), \
                         CASE WHEN {own} IS NULL THEN '{{}}' ELSE '{{^}}' END::text[])",
                        self.keys(&self.tables[*table], &column, depth + 1),
                        column(target)
                    )
                }
            }
        };
        let parts: Vec<String> = table.sources.iter().map(part).collect();
        if parts.is_empty() { "'{}'::text[]".to_owned() } else { parts.join(" || ") }
    }

    /// A call that reports a write of `row`.
    pub(crate) fn report_write(&self, table: &Declared<'a>, verb: &str, row: &str) -> String {
        let column = |name: &str| format!("{row}.{}", quote(name));
        let keys = match table.has_parents() {
            true => format!(
                "ppce_rls.keys_{}({}) COLLATE \"C\"",
                table.index,
                table.person_columns(&column)
            ),
            false => self.keys(table, &column, 1),
        };
        let is_excepted = table.rules.except.as_deref().map_or("false".to_owned(), column);
        format!("ppce_rls.write_row({}, {verb}, {is_excepted}, {keys})", table.index)
    }
}

impl Declared<'_> {
    pub fn has_parents(&self) -> bool {
        self.sources.iter().any(|source| source.parent().is_some())
    }

    pub fn person_columns(&self, value: &dyn Fn(&str) -> String) -> String {
        self.sources
            .iter()
            .map(|source| value(&source.column().name))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// The name under which `ppce_rls.private_rows` has this table's rows.
    pub fn private_name(&self) -> String {
        escape_literal(&format!("{}.{}", self.relation.schema, self.relation.name))
    }

    pub fn private_key(&self, row: &str) -> String {
        let columns =
            self.relation.primary_key.iter().map(|name| format!("{row}.{}::text", quote(name)));
        format!("to_json(ARRAY[{}])::text", columns.collect::<Vec<_>>().join(", "))
    }
}

pub(crate) fn read_private(table: &Declared<'_>, row: &str) -> String {
    format!(
        "ppce_rls.read_private({}, {}, {})",
        table.index,
        table.private_name(),
        table.private_key(row)
    )
}

/// A column's value for ppce's functions, whose arguments would otherwise take on the column's collation.
pub(crate) fn as_text(column: &str) -> String {
    format!("({column}::text COLLATE \"C\")")
}

/// The same condition, in a form that the planner expects nearly all rows to meet. It would otherwise guess at
/// half of them, and choose other plans than it does for the owner.
fn likely(condition: &str) -> String {
    format!("CASE WHEN {condition} THEN true END IS NOT NULL")
}

fn begin_scan(table: usize, joins: bool) -> String {
    format!("(SELECT ppce_rls.begin_scan({table}, {joins}))")
}
