//! What the operator declares about a database.

use std::collections::BTreeSet;

use policy::{Collection, Label, Tag, UserId};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Database {
    pub people: Option<PeopleColumn>,
    /// In the order of their names. The policies and their reports know a table by its position here.
    pub tables: Vec<Table>,
    /// The app's own functions that the operator trusts.
    pub functions: BTreeSet<String>,
}

/// The table with a row for each person, and its column with the person's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeopleColumn {
    pub table: usize,
    pub column: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table {
    /// As it is declared, with or without a schema.
    pub name: String,
    /// The label and the `write` rules.
    pub rules: Collection,
    /// The columns that lead to the people whom a row is about.
    pub person: Vec<String>,
    /// A boolean column. Rows where it is true carry no personal tag.
    pub except: Option<String>,
    pub private: Option<Private>,
}

/// A table in which each user sees only the rows that their own instances wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Private {
    /// Each row keeps the label of the instance that wrote it.
    Labelled,
    Unlabelled,
}

impl Database {
    pub fn is_people_table(&self, table: usize) -> bool {
        self.people.as_ref().is_some_and(|people| people.table == table)
    }

    /// The distinct sets of categories that tables have. A clearance has a set of people for each.
    pub fn groups(&self) -> Vec<&BTreeSet<String>> {
        let personal = self.tables.iter().filter(|table| table.is_personal());
        let distinct: BTreeSet<_> = personal.map(|table| &table.rules.categories).collect();
        distinct.into_iter().collect()
    }

    pub fn has_labelled_private_tables(&self) -> bool {
        self.tables.iter().any(|table| table.private == Some(Private::Labelled))
    }
}

impl Table {
    pub fn is_personal(&self) -> bool {
        !self.rules.categories.is_empty()
    }

    pub fn is_writable(&self) -> bool {
        self.private.is_some() || !self.rules.write.is_empty()
    }

    /// Whether some user may not see some row.
    pub fn is_filtered(&self) -> bool {
        self.is_personal() || self.private.is_some() || !self.rules.label.is_empty()
    }

    /// The label of rows about these people.
    pub fn label_for<'a>(&self, people: impl IntoIterator<Item = &'a UserId>) -> Label {
        let personal = people.into_iter().flat_map(|person| {
            let tag = |name: &String| Tag::Personal { category: name.clone(), person: *person };
            self.rules.categories.iter().map(tag)
        });
        self.rules.label.tags().cloned().chain(personal).collect()
    }
}
