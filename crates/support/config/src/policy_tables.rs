//! Validates levels, compartments, categories and collections, and the labels and rules that refer
//! to them.

use policy::{Allow, Basis, Category, Collection, Label, Policy, Rule};

use crate::error::Invalid;
use crate::names;
use crate::spec::{CategorySpec, CollectionSpec, FileSpec};

const LEVELS: [&str; 4] = ["public", "internal", "confidential", "secret"];

/// Whether a list of rules guards data about a person, and so may have `self` and relations.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Guarded {
    PersonalData,
    Other,
}

impl Guarded {
    pub fn personal_if(is_personal: bool) -> Guarded {
        if is_personal { Guarded::PersonalData } else { Guarded::Other }
    }
}

pub(crate) fn policy(spec: &FileSpec) -> Result<Policy, Invalid> {
    let levels = spec.levels.clone().unwrap_or_else(|| LEVELS.map(String::from).to_vec());
    if !(1..=64).contains(&levels.len()) {
        return Err(Invalid::new("levels", "there must be 1 to 64 levels")
            .help("list them lowest first, or leave the key out"));
    }
    for (rank, level) in levels.iter().enumerate() {
        names::tag("levels", level)?;
        if levels[..rank].contains(level) {
            return Err(Invalid::new("levels", format!("{level:?} is listed twice"))
                .help("list each level once, lowest first"));
        }
    }
    let mut policy = Policy { levels, ..Policy::default() };
    for (name, compartment) in &spec.compartments {
        let read =
            new_tag(&policy, name).and_then(|()| rules("read", &compartment.read, Guarded::Other));
        let read = read.map_err(|invalid| invalid.within("compartments", name))?;
        policy.compartments.insert(name.clone(), read);
    }
    for (name, spec) in &spec.categories {
        let category = new_tag(&policy, name).and_then(|()| category(spec));
        policy
            .categories
            .insert(name.clone(), category.map_err(|invalid| invalid.within("categories", name))?);
    }
    for (name, spec) in &spec.collections {
        let collection = names::plain(name).and_then(|()| collection(&policy, spec));
        policy.collections.insert(
            name.clone(),
            collection.map_err(|invalid| invalid.within("collections", name))?,
        );
    }
    policy.emergency = rules("allow", &spec.emergency.allow, Guarded::PersonalData)
        .map_err(|invalid| invalid.under("emergency"))?;
    Ok(policy)
}

/// Checks that a name is unused. Levels, compartments and categories appear side by side in a
/// label, so no two may share a name.
fn new_tag(policy: &Policy, name: &str) -> Result<(), Invalid> {
    names::tag("read", name)?;
    match policy.label(name) {
        Some(_) => Err(Invalid::new("read", format!("{name:?} is also a level or a compartment"))
            .help("give it another name")),
        None => Ok(()),
    }
}

fn category(spec: &CategorySpec) -> Result<Category, Invalid> {
    let purpose = |(name, basis): (&String, &String)| {
        names::tag("purposes", name)?;
        match &*basis.to_lowercase() {
            "always" => Ok((name.clone(), Basis::Always)),
            "consent" => Ok((name.clone(), Basis::Consent)),
            _ => Err(Invalid::unknown("purposes", "basis", basis, &["always", "consent"])),
        }
    };
    let purposes = spec
        .purposes
        .as_ref()
        .map(|purposes| purposes.iter().map(purpose).collect())
        .transpose()?;
    Ok(Category { read: rules("read", &spec.read, Guarded::PersonalData)?, purposes })
}

fn collection(policy: &Policy, spec: &CollectionSpec) -> Result<Collection, Invalid> {
    let collection = labelled(policy, spec.label.as_ref())?;
    let guarded = Guarded::personal_if(!collection.categories.is_empty());
    Ok(Collection { write: rules("write", &spec.write, guarded)?, ..collection })
}

/// A collection or a table with this `label`, and no `write` rule.
pub(crate) fn labelled(
    policy: &Policy,
    names: Option<&Vec<String>>,
) -> Result<Collection, Invalid> {
    let help = "list its level, and any compartments and categories; [] is the lowest level";
    let names = names.cloned().ok_or_else(|| Invalid::missing("label", help))?;
    let known =
        policy.levels.iter().chain(policy.compartments.keys()).chain(policy.categories.keys());
    let known: Vec<&str> = known.map(String::as_str).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(Invalid::unknown("label", "level, compartment or category", name, &known));
    }
    let (categories, others): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| policy.categories.contains_key(name));
    Ok(Collection {
        label: label(policy, &others)?,
        write: Vec::new(),
        categories: categories.into_iter().collect(),
    })
}

pub(crate) fn label(policy: &Policy, names: &[String]) -> Result<Label, Invalid> {
    names.iter().try_fold(Label::default(), |label, name| {
        if policy.categories.contains_key(name) {
            return Err(Invalid::new(
                "label",
                format!("{name:?} is a category, whose tags each name a person"),
            )
            .help("a service takes it in `holds`, and an app in `about`"));
        }
        let tags = policy.label(name).ok_or_else(|| {
            let known = policy.levels.iter().chain(policy.compartments.keys());
            let known: Vec<&str> = known.map(String::as_str).collect();
            Invalid::unknown("label", "level or compartment", name, &known)
        })?;
        Ok(label.join(&tags))
    })
}

pub(crate) fn allow(list: Option<&[String]>, guarded: Guarded) -> Result<Allow, Invalid> {
    let Some(list) = list else { return Ok(Allow::SignedIn) };
    let others: Vec<String> = list.iter().filter(|rule| *rule != "anyone").cloned().collect();
    let rules = rules("allow", &others, guarded).map_err(|invalid| Invalid {
        help: invalid.help.map(|help| help + " or \"anyone\""),
        ..invalid
    })?;
    Ok(if others.len() < list.len() { Allow::Anyone } else { Allow::Rules(rules) })
}

/// Parses a list of rules. `self` and relations are only accepted for data that is about a person.
pub(crate) fn rules(key: &str, list: &[String], guarded: Guarded) -> Result<Vec<Rule>, Invalid> {
    let about_person = guarded == Guarded::PersonalData;
    let rule = |text: &String| {
        let trimmed = text.split_once(':').map(|(kind, name)| format!("{kind}:{}", name.trim()));
        let rule = Rule::parse(trimmed.as_ref().unwrap_or(text));
        rule.filter(|rule| about_person || !rule.needs_person()).ok_or_else(|| {
            let name = text.rsplit(':').next().filter(|name| !name.is_empty()).unwrap_or("NAME");
            let also = if about_person {
                format!(" or \"relation:{name}\" or \"self\"")
            } else {
                String::new()
            };
            Invalid::new(key, format!("{text:?} is not a rule that `{key}` takes here"))
                .help(format!("write \"role:{name}\" or \"user:{name}\"{also}"))
        })
    };
    list.iter().map(rule).collect()
}
