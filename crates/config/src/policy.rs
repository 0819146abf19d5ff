//! Levels, compartments, and the labels and rules that refer to them.

use labels::{Allow, Label, Policy, Rule};

use crate::spec::FileSpec;
use crate::{Invalid, names};

const LEVELS: [&str; 4] = ["public", "internal", "confidential", "secret"];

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
        let read = (|| {
            names::tag("read", name)?;
            if policy.rank(name).is_some() {
                return Err(Invalid::new("read", format!("{name:?} is also a level"))
                    .help("give the compartment another name"));
            }
            rules("read", &compartment.read, &[])
        })();
        let read = read.map_err(|invalid| invalid.within("compartments", name))?;
        policy.compartments.insert(name.clone(), read);
    }
    Ok(policy)
}

pub(crate) fn label(policy: &Policy, names: &[String]) -> Result<Label, Invalid> {
    names.iter().try_fold(Label::default(), |label, name| {
        let tags = policy.label(name).ok_or_else(|| {
            let known = policy.levels.iter().chain(policy.compartments.keys());
            let known: Vec<&str> = known.map(String::as_str).collect();
            Invalid::unknown("label", "level or compartment", name, &known)
        })?;
        Ok(label.join(&tags))
    })
}

pub(crate) fn allow(list: Option<&[String]>) -> Result<Allow, Invalid> {
    let Some(list) = list else { return Ok(Allow::SignedIn) };
    let others: Vec<String> = list.iter().filter(|rule| *rule != "anyone").cloned().collect();
    let rules = rules("allow", &others, &["anyone"])?;
    Ok(if others.len() < list.len() { Allow::Anyone } else { Allow::Rules(rules) })
}

fn rules(key: &str, list: &[String], also: &[&str]) -> Result<Vec<Rule>, Invalid> {
    let rule = |text: &String| {
        let trimmed = text.split_once(':').map(|(kind, name)| format!("{kind}:{}", name.trim()));
        let rule = Rule::parse(trimmed.as_ref().unwrap_or(text));
        rule.filter(|rule| !rule.needs_person()).ok_or_else(|| {
            let name = text.rsplit(':').next().filter(|name| !name.is_empty()).unwrap_or("NAME");
            let also: String = also.iter().map(|word| format!(" or {word:?}")).collect();
            Invalid::new(key, format!("{text:?} is not a rule that `{key}` takes"))
                .help(format!("write \"role:{name}\" or \"user:{name}\"{also}"))
        })
    };
    list.iter().map(rule).collect()
}
