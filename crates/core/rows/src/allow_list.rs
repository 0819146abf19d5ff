//! Decides which statements an instance may send.
//!
//! Row-level security filters tables, and nothing else. This check closes the other ways to data and to
//! other sessions.

use std::collections::{BTreeSet, HashMap};

use policy::Refusal;

use crate::builtins;
use crate::schema::Schema;
use crate::statement::{Name, Statement};

/// What an instance may name in one database.
#[derive(Default)]
pub struct AllowList {
    /// For each name, the schemas that have such a relation.
    relations: HashMap<String, Vec<(String, Access)>>,
    functions: HashMap<String, Vec<Overload>>,
}

enum Access {
    Declared {
        filtered: BTreeSet<usize>,
        is_writable: bool,
        runs_trusted_code: bool,
    },
    Catalog,
    /// The grants keep an instance out.
    Undeclared,
    /// Only this list keeps an instance out, as it must if `PUBLIC` has a grant on an undeclared table.
    Closed,
}

struct Overload {
    schema: String,
    class: Class,
    takes_one_argument: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Safe,
    /// The operator has listed it in `functions`.
    Trusted,
    Untrusted,
    Unsafe,
}

/// What is known of a statement that may be sent.
#[derive(Clone, Debug, Default)]
pub struct Allowed {
    pub may_write: bool,
    /// The tables whose policies must be seen to run before a result is delivered.
    pub filtered: BTreeSet<usize>,
}

/// Why a statement may not be sent.
#[derive(Clone, Debug)]
pub struct Refused {
    /// For the audit log, which gets no text from a statement.
    pub refusal: Refusal,
    pub message: String,
    pub hint: &'static str,
}

impl AllowList {
    pub fn new(schema: &Schema<'_>) -> AllowList {
        let mut list = AllowList::default();
        // In a scratch copy, the app's own functions could reach the real tables.
        let is_scratch = !schema.catalog.scratch.is_empty();
        for name in builtins::catalogs() {
            list.relations
                .insert(name.to_owned(), vec![("pg_catalog".to_owned(), Access::Catalog)]);
        }
        for relation in &schema.catalog.relations {
            let access = match schema.declared(relation.oid) {
                Some(table) => {
                    let all = schema.reached_from(table);
                    let filtered = all.iter().filter(|table| table.rules.is_filtered());
                    let mut calls = all.iter().flat_map(|table| &table.relation.calls);
                    match calls.any(|name| schema.rules.functions.contains(name)) {
                        true if is_scratch => Access::Closed,
                        runs_trusted_code => Access::Declared {
                            filtered: filtered.map(|table| table.index).collect(),
                            is_writable: table.rules.is_writable(),
                            runs_trusted_code,
                        },
                    }
                }
                None if relation.is_public => Access::Closed,
                None => Access::Undeclared,
            };
            let schemas = list.relations.entry(relation.name.clone()).or_default();
            schemas.push((relation.schema.clone(), access));
        }
        for function in &schema.catalog.functions {
            let class = if function.is_safe() {
                Class::Safe
            } else if function.schema == "pg_catalog" {
                Class::Unsafe
            } else if schema.rules.functions.contains(&function.name) && !is_scratch {
                Class::Trusted
            } else {
                Class::Untrusted
            };
            list.functions.entry(function.name.clone()).or_default().push(Overload {
                schema: function.schema.clone(),
                class,
                takes_one_argument: function.takes_one_argument,
            });
        }
        list
    }

    pub fn check(&self, statement: &Statement) -> Result<Allowed, Refused> {
        if let Some(construct) = &statement.forbidden {
            return Err(Refused {
                refusal: Refusal::Sql("ppce does not allow this kind of statement"),
                message: format!("ppce does not allow {construct}"),
                hint: "An instance may query and change rows. Run migrations and maintenance as the \
                    owner, with `ppce db migrate`.",
            });
        }
        if statement.reads_statistics {
            return Err(Refused {
                refusal: Refusal::Sql("the statement could read a table's statistics"),
                message:
                    "ppce does not allow this use of pg_class, whose statistics count hidden rows"
                        .to_owned(),
                hint: "Name the columns that you need, and use count(*) in place of reltuples.",
            });
        }
        for (name, value) in &statement.settings {
            AllowList::check_setting(name, value.as_deref())?;
        }
        let mut allowed =
            Allowed { may_write: !statement.targets.is_empty(), ..Allowed::default() };
        for name in &statement.relations {
            self.check_relation(name, statement.targets.contains(name), &mut allowed)?;
        }
        for name in &statement.functions {
            let class = self.class(&name.name, |overload| name.may_be_in(&overload.schema));
            allowed.may_write |= check_function(name, class.unwrap_or(Class::Untrusted))?;
        }
        for field in &statement.fields {
            // `set_config` has three arguments, so it cannot be called in this way.
            if let Some(class) = self.class(field, |overload| overload.takes_one_argument)
                && class != Class::Safe
            {
                allowed.may_write |=
                    check_function(&Name { schema: None, name: field.clone() }, class)?;
            }
        }
        Ok(allowed)
    }

    /// Decides a change of a setting. `name` is in lower case.
    pub fn check_setting(name: &str, value: Option<&str>) -> Result<(), Refused> {
        let is_allowed = match builtins::fixed_values(name) {
            Some(values) => value.is_some_and(|value| values.contains(&&*value.to_lowercase())),
            None => builtins::is_free_setting(name),
        };
        is_allowed.then_some(()).ok_or_else(|| Refused {
            refusal: Refusal::Sql("the statement changes a setting that ppce controls"),
            message: format!("ppce does not allow this change of the setting \"{name}\""),
            hint: "Formats, time zones, timeouts, the search path and an app's own settings may be \
                changed. The client's encoding must be UTF8.",
        })
    }

    /// Whether the value of a setting decides if it may be changed.
    pub fn needs_value(setting: &str) -> bool {
        builtins::fixed_values(setting).is_some()
    }

    /// Whether a setting lasts only as long as the transaction, however it is set.
    pub fn ends_with_transaction(setting: &str) -> bool {
        matches!(
            setting,
            "transaction_isolation" | "transaction_read_only" | "transaction_deferrable"
        )
    }

    fn check_relation(
        &self,
        name: &Name,
        is_target: bool,
        allowed: &mut Allowed,
    ) -> Result<(), Refused> {
        let closed = || Refused {
            refusal: Refusal::Sql("the statement names a table that is not declared"),
            message: format!("the relation {name} is closed to instances, or does not exist"),
            hint: "A table or a view must be declared in `tables` in ppce.toml. Of the system \
                catalogs, only those that describe the schema are open.",
        };
        let mut is_open = name.schema.as_deref() == Some("information_schema");
        let mut can_write = false;
        let candidates = self.relations.get(&name.name).into_iter().flatten();
        for (_, access) in candidates.filter(|(schema, _)| name.may_be_in(schema)) {
            match access {
                // PostgreSQL would find a catalog of that name first, and those all start with `pg_`.
                Access::Declared { .. }
                    if name.schema.is_none() && name.name.starts_with("pg_") => {}
                Access::Declared { filtered, is_writable, runs_trusted_code } => {
                    is_open = true;
                    can_write |= is_writable;
                    allowed.filtered.extend(filtered);
                    allowed.may_write |= runs_trusted_code;
                }
                Access::Catalog => is_open = true,
                Access::Undeclared => {}
                Access::Closed => return Err(closed()),
            }
        }
        if !is_open {
            return Err(closed());
        }
        (can_write || !is_target).then_some(()).ok_or_else(|| Refused {
            refusal: Refusal::Sql("the statement writes to a table that has no `write` rule"),
            message: format!("the relation {name} is read-only"),
            hint: "Give the table a `write` rule in ppce.toml, and run `ppce db apply`.",
        })
    }

    /// The worst class among the functions with this name. Only the server knows which one it will call.
    fn class(&self, name: &str, fits: impl Fn(&Overload) -> bool) -> Option<Class> {
        self.functions.get(name)?.iter().filter(|overload| fits(overload)).map(|it| it.class).max()
    }
}

/// Returns whether the function could write.
fn check_function(name: &Name, class: Class) -> Result<bool, Refused> {
    let refusal = Refusal::Sql("the statement calls a function that is not allowed");
    match class {
        Class::Safe => Ok(false),
        Class::Trusted => Ok(true),
        Class::Untrusted => Err(Refused {
            refusal,
            message: format!("ppce cannot judge the function {name}, or it does not exist"),
            hint: "If it is safe for any user to call, list it in the database's `functions` in ppce.toml.",
        }),
        Class::Unsafe => Err(Refused {
            refusal,
            message: format!("ppce does not allow the function {name}"),
            hint: "It could show hidden rows, or carry data to another user's session.",
        }),
    }
}
