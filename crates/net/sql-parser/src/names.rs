//! Collects the relations, functions and fields that a parse tree names.
//!
//! It visits every object of the tree's JSON form and knows a node by its keys, so a name cannot hide in
//! a kind of node that this file has never heard of.

use std::collections::BTreeSet;

use rows::{Name, Statement};
use serde_json::{Map, Value};

/// The columns of `pg_class` that tell how many rows a table has, or when it was last changed.
const STATISTICS: [&str; 7] = [
    "reltuples",
    "relpages",
    "relallvisible",
    "relallfrozen",
    "relfrozenxid",
    "relminmxid",
    "relfilenode",
];

struct Collector<'a> {
    statement: &'a mut Statement,
    /// The common table expressions that are in scope.
    expressions: Vec<&'a str>,
    /// The names under which `pg_class` appears.
    class_aliases: BTreeSet<&'a str>,
    /// The parts of each column reference, with `*` for a star.
    columns: Vec<Vec<&'a str>>,
    names_statistics: bool,
}

pub(crate) fn collect(tree: &Value, statement: &mut Statement) {
    let mut collector = Collector {
        statement,
        expressions: Vec::new(),
        class_aliases: BTreeSet::new(),
        columns: Vec::new(),
        names_statistics: false,
    };
    collector.visit(tree);
    let Collector { statement, class_aliases, columns, names_statistics, .. } = collector;
    let is_class = |name: &&str| class_aliases.contains(name);
    // A whole row has the statistics, and `c.to_json` is a call with the whole row.
    let is_whole_row = |parts: &Vec<&str>| match &parts[..] {
        [.., table, field] if is_class(table) => {
            !(field.starts_with("rel") || matches!(*field, "oid" | "tableoid" | "xmin"))
        }
        parts => parts.last().is_some_and(is_class),
    };
    let may_return_rows = !statement.targets.is_empty();
    statement.reads_statistics |= !class_aliases.is_empty()
        && (names_statistics || may_return_rows || columns.iter().any(is_whole_row));
}

impl<'a> Collector<'a> {
    fn visit(&mut self, value: &'a Value) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.visit(item)),
            Value::Object(node) => self.visit_node(node),
            Value::String(text) => self.names_statistics |= STATISTICS.contains(&&**text),
            _ => {}
        }
    }

    fn visit_node(&mut self, node: &'a Map<String, Value>) {
        let outer = self.expressions.len();
        if let Some(with) = node.get("with_clause") {
            self.visit_with(with);
        }
        for (key, value) in node.iter().filter(|(_, value)| !value.is_null()) {
            match &**key {
                // `FOR UPDATE OF` names aliases, and not relations.
                "LockingClause" => self.statement.locks_rows = true,
                "with_clause" => {}
                _ => {
                    self.note(key, value, node);
                    self.visit(value);
                }
            }
        }
        self.expressions.truncate(outer);
    }

    /// An expression can name those before it, and with `RECURSIVE` all of them.
    fn visit_with(&mut self, with: &'a Value) {
        let name = |expression: &'a Value| text(&expression["node"]["CommonTableExpr"]["ctename"]);
        if with["recursive"] == true {
            self.expressions.extend(items(&with["ctes"]).map(name));
        }
        for expression in items(&with["ctes"]) {
            self.visit(expression);
            self.expressions.push(name(expression));
        }
    }

    fn note(&mut self, key: &str, value: &'a Value, node: &'a Map<String, Value>) {
        match key {
            "relname" => self.note_relation(node),
            // The target of a write is never a common table expression.
            "InsertStmt" | "UpdateStmt" | "DeleteStmt" | "MergeStmt" => {
                let target =
                    relation_name(&value["relation"]["schemaname"], &value["relation"]["relname"]);
                self.statement.relations.insert(target.clone());
                self.statement.targets.insert(target);
            }
            "funcname" => self.note_call(node),
            "ColumnRef" => {
                let parts: Vec<&str> = items(&value["fields"]).map(word).collect();
                self.statement.fields.extend(parts.iter().skip(1).map(|part| (*part).to_owned()));
                self.columns.push(parts);
            }
            "indirection" => {
                self.statement.fields.extend(items(value).map(|part| word(part).to_owned()))
            }
            "into_clause" => self.forbid("SELECT INTO"),
            "RangeTableSample" => {
                self.forbid("TABLESAMPLE, which depends on where hidden rows are stored")
            }
            "from_clause" if items(value).any(is_or_joins_class) => {
                let is_star = |target: &Value| {
                    let fields = &target["node"]["ResTarget"]["val"]["node"]["ColumnRef"]["fields"];
                    items(fields).map(word).eq(["*"])
                };
                self.statement.reads_statistics |=
                    node.get("target_list").into_iter().flat_map(items).any(is_star);
            }
            "JoinExpr"
                if is_or_joins_class(&value["larg"]) || is_or_joins_class(&value["rarg"]) =>
            {
                self.statement.reads_statistics |=
                    value["is_natural"] == true || !value["alias"].is_null();
            }
            _ => {}
        }
    }

    fn note_relation(&mut self, node: &'a Map<String, Value>) {
        let field = |key: &str| node.get(key).unwrap_or(&Value::Null);
        let name = relation_name(field("schemaname"), field("relname"));
        if name.schema.is_none() && self.expressions.contains(&&*name.name) {
            return;
        }
        if name.name == "pg_class" {
            self.class_aliases.insert(field("alias")["aliasname"].as_str().unwrap_or("pg_class"));
            self.statement.reads_statistics |= items(&field("alias")["colnames"]).next().is_some();
        }
        self.statement.relations.insert(name);
    }

    fn note_call(&mut self, node: &'a Map<String, Value>) {
        let mut parts = node.get("funcname").into_iter().flat_map(items).map(word).rev();
        let name = parts.next().unwrap_or_default().to_owned();
        if name == "set_config" {
            let first = node.get("args").map_or(&Value::Null, |arguments| &arguments[0]);
            match first["node"]["AConst"]["val"]["Sval"]["sval"].as_str() {
                Some(setting) => self.statement.settings.push((setting.to_lowercase(), None)),
                None => self.forbid("set_config with a name that is not a literal"),
            }
            self.statement.depends_on_literals = true;
        }
        self.statement.functions.insert(Name { schema: parts.next().map(str::to_owned), name });
    }

    fn forbid(&mut self, construct: &str) {
        self.statement.forbidden = Some(construct.to_owned());
    }
}

fn is_or_joins_class(item: &Value) -> bool {
    let (node, join) = (&item["node"], &item["node"]["JoinExpr"]);
    node["RangeVar"]["relname"] == "pg_class"
        || !join.is_null() && (is_or_joins_class(&join["larg"]) || is_or_joins_class(&join["rarg"]))
}

fn relation_name(schema: &Value, name: &Value) -> Name {
    Name {
        schema: Some(text(schema).to_owned()).filter(|it| !it.is_empty()),
        name: text(name).to_owned(),
    }
}

fn items(list: &Value) -> std::slice::Iter<'_, Value> {
    list.as_array().map_or(&[][..], Vec::as_slice).iter()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The text of a `String` node. Any other node, such as a star or a subscript, gives `*`.
fn word(node: &Value) -> &str {
    node["node"]["String"]["sval"].as_str().unwrap_or("*")
}
