//! Says why a user may or may not reach an address. The verdict comes from the code that enforces it.

use std::collections::BTreeSet;

use config::Config;
use identity::Directory;
use import::Address;
use labels::{
    Allow, App, Ceiling, Flow, Ground, Lack, Per, Refusal, Rule, Scope, Tag, User, World,
};

use crate::Error;

/// An operator's or an admin's question.
pub struct Explain<'a> {
    pub user: &'a str,
    pub address: &'a str,
    pub app: Option<&'a str>,
    pub write: bool,
}

pub struct Explanation {
    pub allowed: bool,
    pub verdict: String,
    pub reasons: Vec<String>,
}

struct Question<'a> {
    world: World<'a>,
    people: &'a Directory,
    user: &'a User,
    address: labels::Address<'a>,
    write: bool,
}

pub fn explain(
    config: &Config,
    people: &Directory,
    asked: &Explain<'_>,
) -> Result<Explanation, Error> {
    let address = Address::parse(asked.address, &config.policy).map_err(Error::Invalid)?;
    if address.is_personal && address.person.is_none() {
        return Err(Error::Invalid(format!("name a person too: {}/PERSON", address.collection)));
    }
    let user = people.find(asked.user)?;
    let person = address.person.as_ref().map(|name| people.find(name)).transpose()?.map(|it| it.id);
    let question = Question {
        world: World { policy: &config.policy, facts: people },
        people,
        user,
        address: labels::Address { collection: &address.collection, person },
        write: asked.write,
    };
    let (app, through) = match asked.app {
        Some(name) => {
            let app = config.apps.get(name).ok_or_else(|| Error::not_registered(name, config))?;
            (app.policy.clone(), format!(" through app {name}"))
        }
        None => (question.likeliest_app(), String::new()),
    };
    let purpose = app.purpose.as_ref().map(|it| format!(" for {it}")).unwrap_or_default();
    let what = format!(
        "{} {}{through}{purpose}",
        if asked.write { "write" } else { "read" },
        asked.address
    );
    let decision = question.decide(&app);
    let verdict = match &decision {
        Ok(()) => format!("allowed: {} may {what}", user.name),
        Err(refusal) => format!("denied: {} may not {what}: {refusal}", user.name),
    };
    Ok(Explanation {
        allowed: decision.is_ok(),
        verdict,
        reasons: question.reasons(&app, asked.app.is_some()),
    })
}

impl Question<'_> {
    /// As it would go in a new instance.
    fn decide(&self, app: &App) -> Result<(), Refusal> {
        let admission = self.world.admit(
            app,
            Some(self.user),
            self.address.person.filter(|_| app.per == Per::Person || self.needs_person(app)),
        )?;
        let scope = admission.key().scope(Some(self.user)).ok_or(Refusal::NotAllowed)?;
        let (now, mut flow) = (
            Ceiling { world: self.world, scope, purpose: app.purpose.as_deref() },
            Flow::new(&admission),
        );
        if self.write {
            flow.write(&now, app, self.address)
        } else {
            flow.read(&now, app, self.address)
        }
        .map(drop)
    }

    /// Whether she gets in only on a path that names the person.
    fn needs_person(&self, app: &App) -> bool {
        app.about.is_some() && self.world.admit(app, Some(self.user), None).is_err()
    }

    /// An app that declares the collection, with a purpose that she may use it for if there is one.
    fn likeliest_app(&self) -> App {
        let only = BTreeSet::from([self.address.collection.to_owned()]);
        let with = |purpose: Option<&String>| App {
            purpose: purpose.cloned(),
            reads: only.clone(),
            writes: only.clone(),
            ..App::default()
        };
        let policy = self.world.policy;
        let categories = policy
            .collections
            .get(self.address.collection)
            .into_iter()
            .flat_map(|it| &it.categories);
        let purposes = categories
            .filter_map(|name| policy.categories.get(name)?.purposes.as_ref())
            .flat_map(|it| it.keys());
        let apps: Vec<App> = purposes.map(Some).map(with).collect();
        apps.iter()
            .find(|app| self.decide(app).is_ok())
            .or(apps.first())
            .cloned()
            .unwrap_or_else(|| with(None))
    }

    fn reasons(&self, app: &App, is_real: bool) -> Vec<String> {
        let class = self.world.class_of(self.user);
        let own = Ceiling {
            world: self.world,
            scope: Scope::User(self.user),
            purpose: app.purpose.as_deref(),
        };
        let now = if app.per == Per::Class {
            Ceiling { scope: Scope::Class(&class), ..own }
        } else {
            own
        };
        let mut reasons = Vec::new();
        if let (true, Allow::Rules(rules)) = (is_real, &app.allow) {
            reasons.push(format!(
                "the app's `allow`: {}",
                by_rule(own.matching(rules, self.address.person), rules)
            ));
        }
        let about = self.address.person.filter(|_| app.per == Per::Person);
        let label =
            self.world.label_at(self.address).unwrap_or_default().join(&app.label_about(about));
        reasons.extend(label.tags().map(|tag| {
            format!("{}: {}", tag.name(|id| self.people.name_of(id)), self.judge(&now, tag))
        }));
        if let Some(collection) =
            self.world.policy.collections.get(self.address.collection).filter(|_| self.write)
        {
            reasons.push(format!(
                "the collection's `write`: {}",
                by_rule(now.matching(&collection.write, self.address.person), &collection.write)
            ));
        }
        if app.per == Per::Class {
            reasons
                .push("an instance of a class has only what its level and roles grant".to_owned());
        }
        reasons
    }

    fn judge(&self, now: &Ceiling<'_>, tag: &Tag) -> String {
        let policy = self.world.policy;
        let (level, purpose) =
            (policy.effective_level(self.user.level.as_deref()), now.purpose.unwrap_or_default());
        let rules = match tag {
            Tag::Level(_) => None,
            Tag::Compartment(name) => policy.compartments.get(name),
            Tag::Personal { category, .. } => policy.categories.get(category).map(|it| &it.read),
        };
        match now.judge(tag) {
            Ok(Ground::Level) => format!("allowed by the level {level}"),
            Ok(Ground::Rule(rule)) => by_rule(Some(rule), &[]),
            Ok(Ground::Emergency(rule)) => {
                format!("allowed by an open emergency, under the rule {rule}")
            }
            Err(Lack::Level) => format!("missing: the user's level is {level}"),
            Err(Lack::Rule) => by_rule(None, rules.map_or(&[], Vec::as_slice)),
            Err(Lack::Person) => "missing: there is no such person".to_owned(),
            Err(Lack::Purpose) if now.purpose.is_none() => {
                "missing: the category lists purposes, and the app has none".to_owned()
            }
            Err(Lack::Purpose) => {
                format!("missing: the category does not list the purpose {purpose}")
            }
            Err(Lack::Consent) => {
                format!("missing: the person has not given consent for {purpose}")
            }
        }
    }
}

fn by_rule(matching: Option<&Rule>, rules: &[Rule]) -> String {
    match matching {
        Some(rule) => format!("allowed by the rule {rule}"),
        None => format!("missing: it is for {}", Rule::either(rules)),
    }
}
