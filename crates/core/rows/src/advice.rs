//! Finds what a schema allows, or will do, that its operator may not expect.

use crate::catalog::{ForeignKey, RelationKind};
use crate::schema::{Declared, Schema};

const SECRET_WORDS: [&str; 6] = ["password", "passwd", "token", "secret", "api_key", "apikey"];

pub struct Advice {
    pub message: String,
    pub help: &'static str,
}

impl<'a> Schema<'a> {
    pub fn advice(&self) -> Vec<Advice> {
        let mut all = Vec::new();
        for table in &self.tables {
            let Declared { rules, relation, .. } = *table;
            let name = &rules.name;
            for key in &relation.foreign_keys {
                if let Some(target) = self.hidden_target(table, key) {
                    all.push(Advice {
                        message: format!(
                            "{name}.{} is a required foreign key to rows of {} that a reader of {name} may not see, \
                             so an inner join silently drops rows",
                            key.columns.join(", "),
                            target.rules.name
                        ),
                        help: "if that table is about staff, declare it with `label = []`, or give it an `except` column such \
                            as is_staff; or add this column to `person`",
                    });
                }
            }
            let is_secret =
                |text: &str| SECRET_WORDS.iter().any(|word| text.to_lowercase().contains(word));
            let texts = relation
                .columns
                .iter()
                .filter(|column| column.is_text() || column.base_type == "bytea");
            let secrets = texts.filter(|column| {
                is_secret(&column.name) || column.name == "key" && is_secret(name)
            });
            all.extend(secrets.filter(|_| rules.private.is_none()).map(|column| Advice {
                message: format!("whoever may read a row of {name} can read its column {:?}", column.name),
                help: "sign users in with `user_header`, and clear the column; or make the table `private`",
            }));
            for key in
                relation.unique_keys.iter().filter(|key| self.tells_of_hidden_rows(table, key))
            {
                let columns =
                    if key.is_empty() { "an expression".to_owned() } else { key.join(", ") };
                all.push(Advice {
                    message: format!("a user who may write {name} can learn from a conflict on {columns} that a hidden row has that value"),
                    help: "if the values can be guessed, add the `person` column to that unique key",
                });
            }
            if relation.is_public
                && relation.kind == RelationKind::Table
                && !relation.has_own_security
            {
                all.push(Advice {
                    message: format!("roles that reach {name} only through a grant to PUBLIC will see none of its rows"),
                    help: "grant it to those roles by name, and run `ppce db apply`",
                });
            }
        }
        all
    }

    /// The table that a required foreign key leads to, if a row there can be hidden from who sees the referring row.
    fn hidden_target(&self, table: &Declared<'a>, key: &ForeignKey) -> Option<&Declared<'a>> {
        let is_required = key
            .columns
            .iter()
            .filter_map(|name| table.relation.column(name))
            .all(|column| column.is_required);
        let target =
            self.declared(key.target).filter(|_| is_required && table.rules.private.is_none())?;
        let (own, theirs) = (&table.rules.rules, &target.rules.rules);
        let is_same_person = key.columns.iter().any(|name| table.rules.person.contains(name));
        let sees_person = match is_same_person {
            // A table without a category is joined with the user's own row.
            true => theirs.categories.is_subset(&own.categories) || own.categories.is_empty(),
            false => !target.rules.is_personal() || target.rules.except.is_some(),
        };
        (!sees_person || !theirs.label.flows_to(&own.label) || target.rules.private.is_some())
            .then_some(target)
    }

    /// Whether a writer can choose a whole unique key that another person's row could have.
    fn tells_of_hidden_rows(&self, table: &Declared<'a>, key: &[String]) -> bool {
        let Declared { rules, relation, .. } = *table;
        let is_guarded = rules.is_personal() || rules.private == Some(crate::Private::Labelled);
        let is_generated = |name: &String| {
            relation
                .column(name)
                .is_some_and(|column| column.has_default || column.base_type == "uuid")
        };
        let is_bound = key.iter().any(|name| rules.person.contains(name))
            || !key.is_empty() && key.iter().all(is_generated);
        is_guarded && rules.is_writable() && !is_bound
    }
}
