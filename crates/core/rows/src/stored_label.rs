//! The form in which the label of a private row is stored. This is a stored format.

use std::collections::BTreeMap;

use policy::{Label, Tag, UserId};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A label as JSON, with a hash that tells two labels apart.
pub struct StoredLabel {
    pub json: String,
    pub digest: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Parts {
    levels: Vec<String>,
    compartments: Vec<String>,
    /// For each category, the ids of the people.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    people: BTreeMap<String, Vec<i64>>,
}

impl StoredLabel {
    pub fn new(label: &Label) -> StoredLabel {
        let json = to_json(label.tags());
        StoredLabel { digest: hex::encode(Sha256::digest(&json)), json }
    }
}

/// The levels and compartments of a label, in the same form.
pub(crate) fn common_tags(label: &Label) -> String {
    to_json(label.tags().filter(|tag| tag.person().is_none()))
}

pub(crate) fn parse(json: &str) -> Option<Label> {
    let Parts { levels, compartments, people } = serde_json::from_str(json).ok()?;
    let personal = people.into_iter().flat_map(|(category, ids)| {
        ids.into_iter()
            .map(move |id| Tag::Personal { category: category.clone(), person: UserId(id) })
    });
    let common =
        levels.into_iter().map(Tag::Level).chain(compartments.into_iter().map(Tag::Compartment));
    Some(common.chain(personal).collect())
}

fn to_json<'a>(tags: impl Iterator<Item = &'a Tag>) -> String {
    let mut parts = Parts::default();
    for tag in tags {
        match tag {
            Tag::Level(name) => parts.levels.push(name.clone()),
            Tag::Compartment(name) => parts.compartments.push(name.clone()),
            Tag::Personal { category, person } => {
                parts.people.entry(category.clone()).or_default().push(person.0)
            }
        }
    }
    serde_json::json!(parts).to_string()
}
