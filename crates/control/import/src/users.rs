//! Imports each row of a file as a user, with that user's consents and relations.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use identity::{Accounts, Fields, UserDirectory, ValidatedUser};
use policy::{Policy, UserId};
use store::Change;

use crate::error::Error;
use crate::input_file::InputFile;
use crate::report::{Imported, Progress};
use crate::row::{Columns, Row, normalize_column};

const NAME_COLUMNS: [&str; 4] = ["name", "username", "user_name", "user"];
const OTHER_COLUMNS: [&str; 7] =
    ["level", "roles", "role", "aliases", "alias", "password", "consents"];
const WORD_SEPARATORS: [char; 4] = [',', ';', '|', '\n'];
/// The comma is missing here, because a name may contain one.
const NAME_SEPARATORS: [char; 3] = [';', '|', '\n'];

struct UserRow {
    line: u64,
    name: String,
    checked: ValidatedUser,
    /// `None` if the file has no such column, in which case the user's consents stay as they are.
    consents: Option<Vec<String>>,
    /// Each relation that the file has a column for, such as "trainer", with the names of the users who
    /// have that relation to this user.
    relations: Vec<(String, Vec<String>)>,
}

/// A relation of the policy, and the normalized name of its column.
struct RelationColumn<'a> {
    column: String,
    relation: &'a str,
}

/// Adds each row as a user. A column that is named after a relation of the policy, such as "trainer",
/// lists who has that relation to the row's user. With `replace`, an existing user is updated from the
/// columns that the file has.
pub fn users(
    accounts: &Accounts,
    policy: &Policy,
    input: &InputFile,
    replace: bool,
    progress: Progress<'_>,
) -> Result<Imported, Error> {
    let relations: Vec<RelationColumn<'_>> = policy
        .relations()
        .into_iter()
        .map(|relation| RelationColumn { column: normalize_column(relation), relation })
        .collect();
    let known: Vec<&str> = NAME_COLUMNS
        .into_iter()
        .chain(OTHER_COLUMNS)
        .chain(relations.iter().map(|relation| &*relation.column))
        .collect();
    let columns = Columns { known: &known, required: &NAME_COLUMNS, allows_short_rows: true };
    let mut users = Vec::new();
    let mut lines_by_name = HashMap::new();
    let mut unused_columns = BTreeSet::new();
    // All rows are parsed before the transaction begins, because hashing their passwords is slow.
    let encoding = input.read_rows(&columns, progress, &mut |mut row| {
        let user = parse_user(&mut row, policy, &relations)?;
        if let Some(earlier) = lines_by_name.insert(identity::fold(&user.name), row.line) {
            return Err(row.error(format!("line {earlier} also has the user {:?}", user.name)));
        }
        for (column, _) in &row.cells {
            if unused_columns.insert(column.clone()) {
                refuse_misspelling(&row, column, &known)?;
            }
        }
        users.push(user);
        Ok(())
    })?;
    accounts.store.change(|change| save(change, accounts, policy, &users, replace))?;
    let warnings =
        unused_columns.into_iter().map(|column| format!("the column {column:?} was not used"));
    Ok(Imported { count: users.len(), warnings: warnings.collect(), encoding })
}

/// Fails if an unused column is within one typing error of a known column.
fn refuse_misspelling(row: &Row, column: &str, known: &[&str]) -> Result<(), Error> {
    let normalized = normalize_column(column);
    match known.iter().find(|known| strsim::damerau_levenshtein(known, &normalized) <= 1) {
        None => Ok(()),
        Some(similar) => Err(row
            .error(format!("the column {column:?} is unknown, or repeats another"))
            .with_help(format!("did you mean {similar:?}?"))),
    }
}

/// Removes the known columns from the row, and validates them.
fn parse_user(
    row: &mut Row,
    policy: &Policy,
    relation_columns: &[RelationColumn<'_>],
) -> Result<UserRow, Error> {
    row.refuse_total(&NAME_COLUMNS, "add a user of that name with `ppce user add`")?;
    let mut names = Vec::new();
    for column in NAME_COLUMNS {
        names.extend(row.take_text(column)?);
    }
    let [name] = <[String; 1]>::try_from(names).map_err(|names| match names.len() {
        0 => row.error("it has no name"),
        _ => row
            .error(format!("either of {names:?} could be the user's name"))
            .with_help("rename the column that is not"),
    })?;
    let levels = || policy.levels.iter().map(String::as_str);
    // An empty cell means the lowest level.
    let level = row.take_list("level", &[])?.map(|items| {
        items.into_iter().next().or(levels().next().map(str::to_owned)).unwrap_or_default()
    });
    let roles = match row.take_list("roles", &WORD_SEPARATORS)? {
        None => row.take_list("role", &WORD_SEPARATORS)?,
        roles => roles,
    };
    let aliases = match row.take_list("aliases", &WORD_SEPARATORS)? {
        None => row.take_list("alias", &WORD_SEPARATORS)?,
        aliases => aliases,
    };
    let fields = Fields {
        subject: None,
        aliases: aliases.map(|aliases| aliases.into_iter().collect()),
        disabled: None,
        level: level.map(|level| declared_spelling(level, levels())),
        roles: roles.map(|roles| roles.into_iter().collect()),
        password: row.take_untrimmed("password")?.filter(|password| !password.trim().is_empty()),
    };
    let purposes = policy.purposes_by_consent();
    let consents: Option<Vec<String>> = row.take_list("consents", &WORD_SEPARATORS)?.map(|list| {
        list.into_iter()
            .map(|purpose| declared_spelling(purpose, purposes.iter().copied()))
            .collect()
    });
    if let Some(purpose) =
        consents.iter().flatten().find(|purpose| !purposes.contains(purpose.as_str()))
    {
        return Err(row.error(format!("no category needs consent for {purpose:?}")));
    }
    let mut relations = Vec::new();
    for RelationColumn { column, relation } in relation_columns {
        if let Some(holders) = row.take_list(column, &NAME_SEPARATORS)? {
            relations.push(((*relation).to_owned(), holders));
        }
    }
    let checked = ValidatedUser::new(&name, fields, policy)
        .map_err(|error| Error::Line { line: row.line, cause: error.into() })?;
    Ok(UserRow { line: row.line, name, checked, consents, relations })
}

/// Returns the one declared word that equals `word` except for letter case, or else `word` itself.
fn declared_spelling<'a>(word: String, declared: impl Iterator<Item = &'a str>) -> String {
    let matches: Vec<&str> =
        declared.filter(|declared| declared.to_lowercase() == word.to_lowercase()).collect();
    if let [only] = matches[..] { only.to_owned() } else { word }
}

/// Saves all accounts first, so that a relation can name a user from a later row.
fn save(
    change: &mut Change<'_>,
    accounts: &Accounts,
    policy: &Policy,
    users: &[UserRow],
    replace: bool,
) -> Result<(), Error> {
    let before = UserDirectory::load(&accounts.store)?;
    let mut ids = HashMap::new();
    for user in users {
        let saved = match before.id_of(&user.name) {
            UserId::UNKNOWN => accounts.add_within(change, &user.checked),
            _ if replace => accounts.set_within(change, &user.checked),
            _ => {
                let message = format!("there is already a user {:?}", user.name);
                let help = "--replace changes those who are there";
                return Err(Error::at_line(user.line, message).with_help(help));
            }
        };
        let id = saved.map_err(|error| convert_error(user.line, error))?;
        ids.insert(identity::fold(&user.name), id);
    }
    let id_of =
        |name: &str| ids.get(&identity::fold(name)).copied().unwrap_or_else(|| before.id_of(name));
    let previous_holders = relation_holders(&before);
    for user in users {
        let person_id = id_of(&user.name);
        let person = (person_id, &*user.name);
        let at_line = |error| convert_error(user.line, error);
        if let Some(consents) = &user.consents {
            for purpose in policy.purposes_by_consent() {
                let is_given = consents.iter().any(|given| given == purpose);
                accounts.set_consent_within(change, person, purpose, is_given).map_err(at_line)?;
            }
        }
        for (relation, names) in &user.relations {
            if let Some(name) = names.iter().find(|name| id_of(name) == UserId::UNKNOWN) {
                let message = format!("there is no user {name:?} to be {relation}");
                let help = "put a semicolon between names";
                return Err(Error::at_line(user.line, message).with_help(help));
            }
            // A previous holder whom the cell does not list loses the relation.
            let previous = previous_holders.get(&(person_id, &**relation)).into_iter().flatten();
            for name in previous.copied().chain(names.iter().map(String::as_str)) {
                let holds = names.iter().any(|listed| id_of(listed) == id_of(name));
                accounts
                    .set_relation_within(change, (id_of(name), name), relation, person, holds)
                    .map_err(at_line)?;
            }
        }
    }
    Ok(())
}

/// Maps each person and relation to the names of the users who have that relation to that person.
fn relation_holders(people: &UserDirectory) -> BTreeMap<(UserId, &str), Vec<&str>> {
    let mut holders: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for holder in people.people(None) {
        for (person, relations) in &holder.relations {
            for relation in relations {
                holders.entry((*person, &**relation)).or_default().push(&holder.user.name);
            }
        }
    }
    holders
}

/// Blames an error on a line of the file, unless the store has failed.
fn convert_error(line: u64, error: identity::Error) -> Error {
    match error {
        identity::Error::Store(error) => error.into(),
        other => Error::Line { line, cause: other.into() },
    }
}
