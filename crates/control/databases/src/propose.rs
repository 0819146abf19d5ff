//! Proposes the `tables` of a database from its catalog, for the operator to edit.

use std::collections::BTreeMap;

use policy::{Collection, Policy, Rule};
use rows::{Catalog, Column, PeopleColumn, Private, Relation, RelationKind, Table};

/// Columns that may hold a person's name, the likeliest first.
const NAME_COLUMNS: [&str; 6] = ["username", "user_name", "login", "uid", "name", "email"];
/// Words in the name of a column that says whom a row is about, the likeliest first.
const PERSON_WORDS: [&str; 8] =
    ["patient", "person", "subject", "customer", "client", "owner", "member", "user"];
/// Words in the name of a column that says who has made or handled a row.
const ACTOR_WORDS: [&str; 8] =
    ["author", "_by", "creator", "editor", "doctor", "staff", "assignee", "reviewer"];
/// Tables of frameworks that hold nothing about people.
const FRAMEWORK_WORDS: [&str; 7] = [
    "migration",
    "alembic_version",
    "schema_history",
    "django_content_type",
    "django_site",
    "auth_group",
    "auth_permission",
];

pub struct Proposal {
    pub toml: String,
    pub rules: rows::Database,
}

/// A proposed table and a remark on it. Without the table, it is left closed.
type Entry = (Option<Table>, String);

pub fn propose(settings: &config::Database, catalog: &Catalog, policy: &Policy) -> Proposal {
    let name = key(&settings.name);
    let category = policy.categories.keys().next().map_or("personal", String::as_str);
    let relations = catalog
        .relations
        .iter()
        .filter(|it| it.kind != RelationKind::Sequence && it.partition_of.is_none());
    let people = find_people(settings, catalog);
    let person = person_columns(catalog, people);
    let entries: BTreeMap<String, Entry> = relations
        .map(|relation| {
            (relation.short_name(), entry(relation, catalog, people, &person, category))
        })
        .collect();

    let mut toml = String::from(
        "# This is a guess from names and foreign keys, so check each line. A table without `write` is read-only,\n\
         # and one that is left out is closed. Say who may write a table with, say, write = [\"self\", \"role:medic\"].\n",
    );
    match people.map(|(table, column)| format!("{}.{column}", table.short_name())) {
        Some(people) if settings.people.is_none() => {
            toml +=
                &format!("\n# Add this to [databases.{name}]:\n# people = {}\n", string(&people))
        }
        Some(_) => {}
        None => {
            toml += &format!(
                "\n# No table of people was found. If there is one, set `people` in [databases.{name}], and run this again.\n"
            )
        }
    }
    if policy.categories.is_empty() {
        toml += "\n[categories.personal]\nread = [\"self\"]\n";
    }
    toml += &format!("\n[databases.{name}.tables]\n");
    let width = entries.keys().map(|name| key(name).len()).max().unwrap_or(0);
    let mut rules = rows::Database::default();
    for (name, (table, remark)) in entries {
        let line = format!(
            "{:width$} = {}",
            key(&name),
            table.as_ref().map_or("{ label = [] }".to_owned(), inline)
        );
        let remark = if remark.is_empty() {
            remark
        } else {
            format!("  # {}", remark.replace(char::is_control, " "))
        };
        toml += &format!("{}{line}{remark}\n", if table.is_some() { "" } else { "# " });
        if let Some((_, column)) = people.filter(|(people, _)| people.short_name() == name) {
            rules.people =
                Some(PeopleColumn { table: rules.tables.len(), column: column.to_owned() });
        }
        rules.tables.extend(table);
    }
    Proposal { toml, rules }
}

/// The configured table of people, or else the one with a name column that most foreign keys refer to.
fn find_people<'a>(
    settings: &'a config::Database,
    catalog: &'a Catalog,
) -> Option<(&'a Relation, &'a str)> {
    if let Some((table, column)) = &settings.people {
        return Some((catalog.find(table)?, column));
    }
    let with_name = |relation: &'a Relation| {
        let is_about_people = ["account", "people"]
            .iter()
            .chain(&PERSON_WORDS)
            .any(|word| relation.name.to_lowercase().contains(word));
        let column = NAME_COLUMNS
            .iter()
            .find_map(|name| relation.column(name).filter(|column| column.is_text()))?;
        (relation.kind == RelationKind::Table && (is_about_people || column.name == "username"))
            .then_some((relation, &*column.name))
    };
    let candidates = catalog.relations.iter().filter_map(with_name);
    candidates
        .max_by_key(|(relation, column)| (*column == "username", references(catalog, relation)))
}

/// For each table that leads to a person, the columns that do, the likeliest first.
///
/// A note's patient may be two foreign keys away, and its author just one. So a table is first given the
/// columns that are named after a person, and only then any others.
fn person_columns<'a>(
    catalog: &'a Catalog,
    people: Option<(&'a Relation, &'a str)>,
) -> BTreeMap<u32, Vec<&'a str>> {
    let mut found: BTreeMap<u32, Vec<&str>> =
        people.map(|(table, column)| (table.oid, vec![column])).into_iter().collect();
    let leading = |relation: &'a Relation, found: &BTreeMap<u32, Vec<&str>>| {
        let with_rank = |column: &'a Column| {
            let name = column.name.to_lowercase();
            let word = PERSON_WORDS.iter().position(|word| name.contains(word));
            let is_actor = ACTOR_WORDS.iter().any(|word| name.contains(word));
            let rank = match relation.foreign_keys.iter().find(|key| key.columns == [&*column.name])
            {
                Some(key) if key.target == relation.oid || !found.contains_key(&key.target) => {
                    return None;
                }
                Some(_) if is_actor => PERSON_WORDS.len() + 1,
                Some(_) => word.unwrap_or(PERSON_WORDS.len()),
                None if column.is_text()
                    && (name == "username" || PERSON_WORDS.contains(&&*name)) =>
                {
                    PERSON_WORDS.len() + 2
                }
                None => return None,
            };
            Some((rank, !column.is_required, &*column.name))
        };
        let mut columns: Vec<_> = relation.columns.iter().filter_map(with_rank).collect();
        columns.sort_unstable();
        columns
    };
    loop {
        let tables = catalog
            .relations
            .iter()
            .filter(|it| it.kind == RelationKind::Table && private(it).is_none());
        let open = tables
            .filter(|it| !found.contains_key(&it.oid))
            .map(|it| (it.oid, leading(it, &found)));
        let candidates: Vec<_> = open.filter(|(_, columns)| !columns.is_empty()).collect();
        let Some(best) = candidates.iter().map(|(_, columns)| columns[0].0).min() else {
            return found;
        };
        let settled = candidates.into_iter().filter(|(_, columns)| columns[0].0 == best);
        found.extend(
            settled
                .map(|(oid, columns)| (oid, columns.into_iter().map(|(.., name)| name).collect())),
        );
    }
}

fn entry(
    relation: &Relation,
    catalog: &Catalog,
    people: Option<(&Relation, &str)>,
    person: &BTreeMap<u32, Vec<&str>>,
    category: &str,
) -> Entry {
    let table = Table { name: relation.short_name(), ..Table::default() };
    let remark = |text: &str| text.to_owned();
    if relation.kind != RelationKind::Table {
        return (
            None,
            remark("not a table; a view's rows carry the labels of the tables that it reads"),
        );
    }
    if let Some(private) = private(relation) {
        return (Some(Table { private: Some(private), ..table }), String::new());
    }
    let Some([column, others @ ..]) = person.get(&relation.oid).map(Vec::as_slice) else {
        return match references(catalog, relation) {
            _ if FRAMEWORK_WORDS.iter().any(|word| relation.name.contains(word)) => {
                (Some(table), String::new())
            }
            0 => (None, remark("nothing shows whose rows these are")),
            _ => {
                (Some(table), remark("it looks like a lookup table, and every user could read it"))
            }
        };
    };
    let is_people = people.is_some_and(|(people, _)| people.oid == relation.oid);
    let write = if is_people { vec![Rule::Oneself] } else { Vec::new() };
    let table = Table {
        rules: Collection {
            categories: [category.to_owned()].into(),
            write,
            ..Collection::default()
        },
        person: vec![(*column).to_owned()],
        except: relation
            .column("is_staff")
            .filter(|it| is_people && it.base_type == "bool")
            .map(|it| it.name.clone()),
        ..table
    };
    let can_be_null = relation.column(column).is_some_and(|it| !it.is_required);
    let is_about_staff = ACTOR_WORDS.iter().any(|word| relation.name.to_lowercase().contains(word));
    let remarks = [
        is_about_staff
            .then(|| "if this is about staff whom every user may see, use label = []".to_owned()),
        (!others.is_empty()).then(|| format!("the person could also be {}", others.join(" or "))),
        can_be_null.then(|| format!("a row where {column} is null is hidden from everybody")),
    ];
    (Some(table), remarks.into_iter().flatten().collect::<Vec<_>>().join("; "))
}

fn private(relation: &Relation) -> Option<Private> {
    match &*relation.name {
        "django_admin_log" => Some(Private::Labelled),
        "django_session" => Some(Private::Unlabelled),
        // A clinic's sessions are no web sessions.
        "session" | "sessions"
            if ["sess", "data", "payload"].iter().any(|name| relation.column(name).is_some()) =>
        {
            Some(Private::Unlabelled)
        }
        _ => None,
    }
}

fn references(catalog: &Catalog, target: &Relation) -> usize {
    catalog
        .relations
        .iter()
        .flat_map(|relation| &relation.foreign_keys)
        .filter(|key| key.target == target.oid)
        .count()
}

fn inline(table: &Table) -> String {
    match table.private {
        Some(Private::Labelled) => return "{ private = true }".to_owned(),
        Some(Private::Unlabelled) => return "{ private = \"unlabelled\" }".to_owned(),
        None => {}
    }
    let label: String = table.rules.categories.iter().map(|name| string(name)).collect();
    let mut parts = vec![format!("label = [{label}]")];
    parts.extend(table.person.iter().map(|column| format!("person = {}", string(column))));
    parts.extend(table.except.iter().map(|column| format!("except = {}", string(column))));
    parts.extend(table.rules.write.iter().map(|rule| format!("write = [\"{rule}\"]")));
    format!("{{ {} }}", parts.join(", "))
}

/// JSON's escapes are valid in TOML.
fn string(text: &str) -> String {
    serde_json::json!(text).to_string()
}

fn key(name: &str) -> String {
    let is_bare =
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    if is_bare { name.to_owned() } else { string(name) }
}
