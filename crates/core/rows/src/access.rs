//! Decides what a statement's reads add to the label, and whether its writes may be committed.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;
use policy::{App, Ceiling, Evaluator, Facts, Flow, Label, Refusal, Rule, Scope, UserId};

use crate::table::Database;

/// Stands for a person whom a write would add, so that the write can be decided before they exist.
pub const NEW_PERSON: UserId = UserId(-2);

/// What one statement has read of one table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Read {
    pub table: usize,
    pub people: BTreeSet<UserId>,
    /// The labels of the private rows among them.
    pub stored: Label,
    /// Whether it has gone through the rows of several people, and has not opened those of one.
    pub is_search: bool,
}

/// Rows of one table, about the same people, that a transaction has written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Write {
    pub table: usize,
    pub is_delete: bool,
    pub people: Vec<UserId>,
    /// Whether the table's `except` column is true.
    pub is_excepted: bool,
    /// Whether it brings in a name that only a `role:` rule allows.
    pub needs_role: bool,
}

/// The facts as they would be once [`NEW_PERSON`] has been added.
struct WithNewPerson<'a>(&'a dyn Facts);

impl Database {
    pub fn label_of(&self, read: &Read) -> Label {
        let mut label = self.tables[read.table].label_for(&read.people);
        label.raise(&read.stored);
        label
    }

    /// The label of written rows. That of a private row is the instance's own, and adds nothing to it.
    pub fn label_of_written(&self, write: &Write) -> Label {
        self.tables[write.table].label_for(write.people.iter().filter(|_| !write.is_excepted))
    }

    /// The people whose tags an instance of this user gets by reading the rows of a write.
    pub fn people_in_label(&self, write: &Write, user: Option<UserId>) -> Vec<UserId> {
        let is_tagged = self.tables[write.table].is_personal() && !write.is_excepted;
        let is_own_row = |person: UserId| self.is_people_table(write.table) && Some(person) == user;
        write.people.iter().copied().filter(|person| is_tagged && !is_own_row(*person)).collect()
    }

    /// Decides as the policies do whether a row about these people is visible, for `ppce explain`.
    pub fn may_read(
        &self,
        table: usize,
        people: &[UserId],
        ceiling: &Ceiling<'_>,
    ) -> Result<(), Refusal> {
        match ceiling.scope {
            Scope::User(user) | Scope::Person(user, _)
                if self.is_people_table(table) && people == [user.id] =>
            {
                Ok(())
            }
            Scope::Class(_) | Scope::Visitor if self.tables[table].private.is_some() => Err(
                Refusal::Sql("only an instance that serves one signed-in user has private rows"),
            ),
            _ => ceiling.check(&self.tables[table].label_for(people)),
        }
    }

    /// Says which of a table's rows do not follow its label.
    pub fn describe_exceptions(&self, table: usize, is_own: bool) -> Vec<String> {
        let declared = &self.tables[table];
        let all = [
            (is_own && self.is_people_table(table))
                .then(|| "the user's own row is always visible".to_owned()),
            declared
                .except
                .as_ref()
                .map(|column| format!("rows where {column} is true carry no personal tag")),
            declared.private.map(|_| {
                "the table is private, so this covers only the rows that the user has written"
                    .to_owned()
            }),
        ];
        all.into_iter().flatten().collect()
    }

    /// Decides a write, and returns what it adds to the instance's label. Call this again before the
    /// commit, as the label may rise until then.
    pub fn may_write(
        &self,
        write: &Write,
        flow: &Flow,
        ceiling: &Ceiling<'_>,
        app: &App,
    ) -> Result<Label, Refusal> {
        let (Scope::User(user) | Scope::Person(user, _)) = ceiling.scope else {
            return Err(Refusal::Sql("only an instance that serves one signed-in user may write"));
        };
        let table = &self.tables[write.table];
        if table.private.is_some() {
            return Ok(Label::default());
        }
        let facts = WithNewPerson(ceiling.evaluator.facts);
        let ceiling =
            &Ceiling { evaluator: Evaluator { facts: &facts, ..ceiling.evaluator }, ..*ceiling };
        let label = self.label_of_written(write);
        // Nearly every request reads the user's own row, so that raises no label.
        let is_own_row = self.is_people_table(write.table) && write.people == [user.id];
        let added = if is_own_row { Label::default() } else { label.clone() };
        // This check comes first, so that a forbidden person cannot be told from an unknown one.
        ceiling.check(&added)?;

        let rules = &table.rules.write;
        let people = write.people.iter().copied().map(Some).chain([None]);
        if !people.into_iter().any(|person| ceiling.matches(rules, person)) {
            return Err(Refusal::NoWriteRule);
        }
        let has_people =
            !write.people.is_empty() && write.people.iter().all(|id| facts.exists(*id));
        if !table.person.is_empty() && !has_people {
            return Err(Refusal::Sql("the row is about no person whom ppce knows"));
        }
        let by_role = |rule: &Rule| {
            matches!(rule, Rule::Role(_)) && ceiling.matches(std::slice::from_ref(rule), None)
        };
        if write.needs_role && !rules.iter().any(by_role) {
            return Err(Refusal::Sql(
                "only a `role:` rule lets an instance add another name than its own user's",
            ));
        }
        flow.check_covered(ceiling, app, &label)?;
        Ok(added)
    }
}

/// The ppce name that a name in a database stands for. An app stores a name as `user_header` spells it,
/// which is percent-encoded.
pub fn person_named(name: &str, is_user: impl Fn(&str) -> bool) -> String {
    match percent_decode_str(name).decode_utf8() {
        Ok(decoded) if decoded != name && !is_user(name) => decoded.into_owned(),
        _ => name.to_owned(),
    }
}

/// Whether only a `role:` rule allows a write that brings `name` into the database. `user` is whom it stands for.
///
/// Without one, the name must be a user's own spelling, and not one that merely folds to it. In the `people`
/// table it must also be the writer's.
pub fn needs_role_to_add(
    name: &str,
    user: Option<&(UserId, String)>,
    writer: Option<UserId>,
    is_people_table: bool,
) -> bool {
    !user.is_some_and(|(id, own)| {
        let is_spelled_so = name == own || percent_decode_str(name).eq(own.bytes());
        is_spelled_so && (!is_people_table || Some(*id) == writer)
    })
}

impl Facts for WithNewPerson<'_> {
    fn exists(&self, person: UserId) -> bool {
        person == NEW_PERSON || self.0.exists(person)
    }

    fn name_of(&self, user: UserId) -> String {
        self.0.name_of(user)
    }

    fn related(&self, user: UserId, relation: &str, person: UserId) -> bool {
        self.0.related(user, relation, person)
    }

    fn consents(&self, person: UserId, purpose: &str) -> bool {
        self.0.consents(person, purpose)
    }

    fn emergency(&self, user: UserId, person: UserId) -> bool {
        self.0.emergency(user, person)
    }
}
