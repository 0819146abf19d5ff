//! Explains why a user may or may not read or write an address.
//!
//! It takes the steps that a request would take, with the policy code that enforces them. It goes
//! through the configured apps, and starts from the label that the user's instance or home has now.

use config::Config;
use dispatcher::HeldLabel;
use errors::Error;
use identity::{Accounts, UserDirectory};
use import::Address;
use monitor::MAX_CALL_DEPTH;
use policy::{
    Allow, AllowReason, App, Ceiling, DenyReason, Evaluator, Flow, Label, Per, Refusal, Rule,
    Scope, Subject, Tag, User, UserId,
};
use store::Store;

use crate::handle::PortalHandle;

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
    config: &'a Config,
    evaluator: Evaluator<'a>,
    people: &'a UserDirectory,
    user: &'a User,
    held: &'a [HeldLabel],
    address: policy::Address<'a>,
    /// If the address is that of rows, their database and the position of their table.
    table: Option<(&'a rows::Database, usize)>,
    write: bool,
}

/// The app that the user opens, followed by the chain of apps that it calls. The last app does the
/// read or the write.
type Route<'a> = Vec<&'a config::App>;

/// The labels of a user's current homes.
pub fn home_labels(store: &Store, user: UserId) -> Result<Vec<HeldLabel>, store::Error> {
    let homes =
        store.homes()?.into_iter().filter(|home| home.user == user && home.set_aside.is_none());
    let held = |home: store::Home| HeldLabel {
        label: store::encode_label(&home.label),
        app: home.app,
        person: None,
        is_home: true,
    };
    Ok(homes.map(held).collect())
}

/// A table, as its database and its index there.
type Table<'a> = (&'a rows::Database, usize);

impl Explain<'_> {
    /// Loads the users whom the explanation depends on, or may name.
    pub fn load_people(
        &self,
        config: &Config,
        accounts: &Accounts,
        held: &[HeldLabel],
    ) -> Result<UserDirectory, Error> {
        let mut ids = vec![accounts.find(self.user)?.id];
        if let Some(name) = self.address(config)?.0.person {
            ids.push(accounts.find(&name)?.id);
        }
        for HeldLabel { person, label, .. } in held {
            ids.extend(store::decode_label(label)?.people().into_iter().chain(person.map(UserId)));
        }
        Ok(UserDirectory::load_some(&accounts.store, ids)?)
    }

    fn address<'c>(&self, config: &'c Config) -> Result<(Address, Option<Table<'c>>), Error> {
        let (address, table) = match find_table(config, self.address)? {
            Some((address, database, index)) => (address, Some((database, index))),
            None => (Address::parse(self.address, &config.policy)?, None),
        };
        if address.is_personal && address.person.is_none() {
            return Err(Error::invalid(format!(
                "name a person too: {}/PERSON",
                address.collection
            )));
        }
        Ok((address, table))
    }
}

impl PortalHandle {
    pub async fn explain(&self, asked: &Explain<'_>) -> Result<Explanation, Error> {
        let user = self.view(|_, people| people.find(asked.user).map(|user| user.id))?;
        let mut held = self.dispatcher().held_labels(user).await;
        held.extend(self.store().search(move |store| home_labels(store, user)).await?);
        self.view(|config, people| explain(config, people, &held, asked))
    }
}

/// `held` has the labels of the user's instances and homes.
pub fn explain(
    config: &Config,
    people: &UserDirectory,
    held: &[HeldLabel],
    asked: &Explain<'_>,
) -> Result<Explanation, Error> {
    let (address, table) = asked.address(config)?;
    let user = people.find(asked.user)?;
    let person = address.person.as_ref().map(|name| people.find(name)).transpose()?;
    let person = person.map(|person| person.id);
    let question = Question {
        config,
        evaluator: Evaluator { policy: &config.policy, facts: people },
        people,
        user,
        held,
        address: policy::Address { collection: &address.collection, person },
        table,
        write: asked.write,
    };
    let routes: Vec<Route<'_>> = match asked.app {
        Some(name) => {
            let app = config.apps.get(name).ok_or_else(|| config.no_such_app(name))?;
            let routes = question.routes_from(app);
            if routes.is_empty() { vec![vec![app]] } else { routes }
        }
        // The clients of an app with `tcp` are visitors.
        None => config
            .apps
            .values()
            .filter(|app| app.route.tcp.is_none())
            .flat_map(|app| question.routes_from(app))
            .collect(),
    };
    let (verb, list) = if asked.write { ("write", "writes") } else { ("read", "reads") };
    let (declared, list) = match address.collection.split_once('.').filter(|_| table.is_some()) {
        Some((database, _)) => (database, "uses"),
        None => (&*address.collection, list),
    };
    let decided: Vec<_> = routes.iter().map(|route| (route, question.decide(route))).collect();
    // A refusal because of a label is more informative than one by an app's `allow`.
    let best = decided.iter().min_by_key(|(_, decision)| match decision {
        Ok(()) => 0,
        Err(Refusal::NotAllowed) => 2,
        Err(_) => 1,
    });
    let Some((route, decision)) = best else {
        let verdict = format!(
            "denied: {} may not {verb} {}: no app has {declared:?} in its `{list}`",
            user.name, asked.address
        );
        return Ok(Explanation { allowed: false, verdict, reasons: Vec::new() });
    };
    let what = format!("{verb} {} through {}", asked.address, describe(route));
    let mut reasons = question.reasons(route);
    let verdict = match decision {
        Ok(()) => format!("allowed: {} may {what}", user.name),
        Err(refusal) => {
            let others = decided.iter().filter(|(other, _)| other != route);
            reasons.extend(others.filter_map(|(other, decision)| {
                Some(format!("through {}: {}", describe(other), decision.as_ref().err()?))
            }));
            format!("denied: {} may not {what}: {refusal}", user.name)
        }
    };
    Ok(Explanation { allowed: decision.is_ok(), verdict, reasons })
}

/// Reads `DATABASE.TABLE/PERSON`. Returns None if the address does not start with a database.
fn find_table<'a>(
    config: &'a Config,
    text: &str,
) -> Result<Option<(Address, &'a rows::Database, usize)>, Error> {
    let (name, person) = text.split_once('/').unwrap_or((text, ""));
    let found = name
        .split_once('.')
        .and_then(|(database, table)| Some((config.databases.get(database)?, table)));
    let Some((database, table)) = found else { return Ok(None) };
    let tables = &database.rules.tables;
    let index = tables.iter().position(|declared| declared.name == table).ok_or_else(|| {
        let known = tables.iter().map(|declared| &*declared.name);
        Error::invalid(format!(
            "the table {table:?} is not declared, so it is closed to all instances"
        ))
        .with_help(config::did_you_mean(table, known, "`ppce check` shows the tables"))
    })?;
    let is_personal = !tables[index].person.is_empty();
    let person = (is_personal && !person.is_empty()).then(|| identity::unescape(person));
    Ok(Some((
        Address { collection: name.to_owned(), is_personal, person, key: None },
        &database.rules,
        index,
    )))
}

impl<'a> Question<'a> {
    /// The chains of calls from an app to an app that declares the collection, found breadth first.
    fn routes_from(&self, first: &'a config::App) -> Vec<Route<'a>> {
        let mut all = vec![vec![first]];
        for next in 0.. {
            let Some(route) = all.get(next).cloned() else { break };
            let names = route
                .last()
                .into_iter()
                .flat_map(|app| &app.policy.calls)
                .filter(|_| route.len() <= MAX_CALL_DEPTH);
            for callee in names.filter_map(|name| self.config.apps.get(name)) {
                // Only routes that the user may take are extended, so one route to each app is enough.
                let reaches_callee =
                    |route: &Route<'_>| route.last().is_some_and(|last| last.name == callee.name);
                if !all.iter().any(reaches_callee)
                    && (next == 0 || self.enter(&route, |_, _| Ok(())).is_ok())
                {
                    all.push([&route[..], &[callee]].concat());
                }
            }
        }
        let declares = |app: &App| {
            let collections = if self.write { &app.writes } else { &app.reads };
            collections.contains(self.address.collection) || app.has_table(self.address.collection)
        };
        all.retain(|route| route.last().is_some_and(|app| declares(&app.policy)));
        all
    }

    fn decide(&self, route: &Route<'_>) -> Result<(), Refusal> {
        let last = &route[route.len() - 1].policy;
        self.enter(route, |ceiling, flow| {
            if let Some((database, table)) = self.table {
                self.decide_rows(database, table, (ceiling, flow, last))
            } else if self.write {
                flow.write(ceiling, last, self.address).map(drop)
            } else {
                flow.read(ceiling, last, self.address).map(drop)
            }
        })
    }

    fn decide_rows(
        &self,
        database: &rows::Database,
        table: usize,
        (ceiling, flow, app): (&Ceiling<'_>, &Flow, &App),
    ) -> Result<(), Refusal> {
        if !app.has_table(self.address.collection) {
            let name = self.address.collection.split('.').next().unwrap_or_default().to_owned();
            return Err(Refusal::Undeclared { list: "uses", name });
        }
        let people = Vec::from_iter(self.address.person);
        if !self.write {
            return database.may_read(table, &people, ceiling);
        }
        let write =
            rows::Write { table, people, is_delete: false, is_excepted: false, needs_role: false };
        database.may_write(&write, flow, ceiling, app).map(drop)
    }

    /// Admits the user to the first app of a route, makes its calls, and runs `then` in the last app.
    fn enter(
        &self,
        route: &Route<'_>,
        then: impl FnOnce(&Ceiling<'_>, &mut Flow) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let first = &route[0].policy;
        let named = self.named_in_path(first);
        let admission = self.evaluator.admit(first, Some(self.user), named.as_ref())?;
        let scope = admission.key().scope(Some(self.user)).ok_or(Refusal::NotAllowed)?;
        let ceiling =
            Ceiling { evaluator: self.evaluator, scope, purpose: first.purpose.as_deref() };
        let mut flow = Flow::new(&admission);
        for (_, label) in self.held_in(route[0]) {
            // A home or an instance that the user is no longer cleared for is replaced by an empty one.
            let _ = flow.raise(&ceiling, &label);
        }
        for pair in route.windows(2) {
            let caller = &pair[0].policy;
            let callee = (&*pair[1].name, &pair[1].policy);
            let about = self.subject_in(&pair[1].policy);
            let _ = flow
                .call(&ceiling, caller, callee, None)
                .or_else(|_| flow.call(&ceiling, caller, callee, about.as_ref()))?;
        }
        then(&ceiling, &mut flow)
    }

    /// The address's person, if the user is admitted to the app only by a path that names that person.
    fn named_in_path(&self, app: &App) -> Option<Subject> {
        let is_needed =
            app.per == Per::Person || self.evaluator.admit(app, Some(self.user), None).is_err();
        self.subject_in(app).filter(|_| is_needed)
    }

    /// A way in which the app's paths name the address's person. One that admits the user is preferred.
    fn subject_in(&self, app: &App) -> Option<Subject> {
        let is_refused =
            |subject: &Subject| self.evaluator.admit(app, Some(self.user), Some(subject)).is_err();
        app.subjects(self.address.person?).min_by_key(is_refused)
    }

    /// The labels that the user's next request to an app would inherit, each with the word for what
    /// holds it.
    fn held_in(&self, app: &config::App) -> impl Iterator<Item = (&'static str, Label)> {
        let person = self.named_in_path(&app.policy).filter(|_| app.policy.per == Per::Person);
        let person = person.map(|subject| subject.person.0);
        let applies = move |held: &&HeldLabel| {
            held.app == app.name && held.person == person && (!held.is_home || app.keeps_home())
        };
        self.held.iter().filter(applies).filter_map(|held| {
            let holder = if held.is_home { "home" } else { "instance" };
            Some((holder, store::decode_label(&held.label).ok()?))
        })
    }

    fn reasons(&self, route: &Route<'_>) -> Vec<String> {
        let app = &route[0].policy;
        let class = self.evaluator.class_of(self.user);
        let own = Ceiling {
            evaluator: self.evaluator,
            scope: Scope::User(self.user),
            purpose: app.purpose.as_deref(),
        };
        let ceiling = if app.per == Per::Class {
            Ceiling { scope: Scope::Class(&class), ..own }
        } else {
            own
        };
        let mut reasons = Vec::new();
        for (place, app) in route.iter().enumerate() {
            if let Allow::Rules(rules) = &app.policy.allow {
                let whose =
                    if place == 0 { "the app's".to_owned() } else { format!("app {}'s", app.name) };
                reasons.push(format!(
                    "{whose} `allow`: {}",
                    by_rule(own.matching(rules, self.address.person), rules)
                ));
            }
        }
        let at = match self.table {
            Some((database, table)) => {
                reasons.extend(
                    database.describe_exceptions(table, self.address.person == Some(self.user.id)),
                );
                database.tables[table].label_for(&self.address.person)
            }
            None => self.evaluator.label_at(self.address).unwrap_or_default(),
        };
        let label = at.join(&app.label_about(self.named_in_path(app).as_ref()));
        reasons.extend(label.tags().map(|tag| {
            format!(
                "{}: {}",
                tag.name(|id| self.people.name_of(id)),
                self.describe_tag(&ceiling, tag)
            )
        }));
        if let Some(collection) =
            self.evaluator.policy.collection_or_table(self.address.collection).filter(|_| {
                self.write
                    && self
                        .table
                        .is_none_or(|(database, table)| database.tables[table].private.is_none())
            })
        {
            let matching = ceiling.matching(&collection.write, self.address.person);
            reasons.push(format!(
                "the {}'s `write`: {}",
                if self.table.is_some() { "table" } else { "collection" },
                by_rule(matching, &collection.write)
            ));
            for (what, held) in self
                .held_in(route[0])
                .filter(|(_, held)| ceiling.check(held).is_ok() && !held.flows_to(&at))
            {
                let tags = held.beyond(&at).names(|id| self.people.name_of(id));
                let more = if tags.len() > 10 {
                    format!(" and {} more", tags.len() - 10)
                } else {
                    String::new()
                };
                reasons.push(format!(
                    "the user's {what} holds {}{more}, which the address may not",
                    tags[..tags.len().min(10)].join(", ")
                ));
            }
        }
        if app.per == Per::Class {
            reasons
                .push("an instance of a class has only what its level and roles grant".to_owned());
        }
        reasons
    }

    fn describe_tag(&self, ceiling: &Ceiling<'_>, tag: &Tag) -> String {
        let policy = self.evaluator.policy;
        let level = policy.effective_level(self.user.level.as_deref());
        let purpose = ceiling.purpose.unwrap_or_default();
        let rules = match tag {
            Tag::Level(_) => None,
            Tag::Compartment(name) => policy.compartments.get(name),
            Tag::Personal { category, .. } => {
                policy.categories.get(category).map(|category| &category.read)
            }
        };
        match ceiling.explain(tag) {
            Ok(AllowReason::Level) => format!("allowed by the level {level}"),
            Ok(AllowReason::Rule(rule)) => by_rule(Some(rule), &[]),
            Ok(AllowReason::Emergency(rule)) => {
                format!("allowed by an open emergency, under the rule {rule}")
            }
            Err(DenyReason::Level) => format!("missing: the user's level is {level}"),
            Err(DenyReason::Rule) => by_rule(None, rules.map_or(&[], Vec::as_slice)),
            Err(DenyReason::Person) => "missing: there is no such person".to_owned(),
            Err(DenyReason::Purpose) if ceiling.purpose.is_none() => {
                "missing: the category lists purposes, and the app has none".to_owned()
            }
            Err(DenyReason::Purpose) => {
                format!("missing: the category does not list the purpose {purpose}")
            }
            Err(DenyReason::Consent) => {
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

/// Returns text such as "app front and app api for care".
fn describe(route: &Route<'_>) -> String {
    let apps: Vec<String> = route.iter().map(|app| format!("app {}", app.name)).collect();
    let purpose = route[0].policy.purpose.as_ref().map(|purpose| format!(" for {purpose}"));
    apps.join(" and ") + &purpose.unwrap_or_default()
}
