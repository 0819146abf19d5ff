//! What a path under /data names.

use monitor::{Fault, Guard, Place, Shelf};
use store::Key;

pub(crate) enum Target {
    Collections,
    /// A collection with a folder per person.
    People(String),
    /// One person's folder, or else a whole collection.
    Folder(Place),
    Key(Place, Key),
}

/// `parts` are decoded, and `person` turns the second into a name.
pub(crate) fn resolve(
    guard: &Guard,
    parts: &[&str],
    person: fn(&str) -> String,
) -> Result<(Target, Shelf), Fault> {
    let Some((collection, rest)) = parts.split_first() else {
        return Ok((Target::Collections, Shelf::default()));
    };
    let (shelf, collection) = (guard.shelf(collection)?, (*collection).to_owned());
    let (person, key) = match rest.split_first() {
        None if shelf.is_personal => return Ok((Target::People(collection), shelf)),
        Some((name, key)) if shelf.is_personal => (Some(person(name)), key),
        _ => (None, rest),
    };
    let place = Place { collection, person };
    if key.is_empty() {
        return Ok((Target::Folder(place), shelf));
    }
    let key = Key::new(&key.join("/")).map_err(|why| Fault::Invalid(why.to_owned()))?;
    Ok((Target::Key(place, key), shelf))
}
