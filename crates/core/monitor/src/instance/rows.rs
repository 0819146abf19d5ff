//! Rows in an app's own database: what a connection may see, and the reads and writes that it reports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use audit::Event;
use config::Database;
use policy::{Label, Refusal, UserId};
use rows::{Clearance, People, Read, Write};
use tokio::sync::watch;

use super::context::{Context, Operation};
use super::error::InstanceError;
use super::monitor::InstanceMonitor;
use super::outcome::PendingAudit;
use crate::rules::Rules;

impl InstanceMonitor {
    /// Signals each change after which [`InstanceMonitor::clearance`] may differ. It also differs once a
    /// spare has been bound.
    pub fn watch_rights(&self) -> watch::Receiver<()> {
        self.monitor.current.read().rules.changes.subscribe()
    }

    /// The current settings of a database that the app uses, and what the instance may see there.
    pub fn clearance(&self, name: &str) -> Result<(Arc<Database>, Clearance), InstanceError> {
        let rules = &self.monitor.current.read().rules;
        let app = rules.app(&self.app).filter(|_| !self.has_ended()).ok_or(InstanceError::Ended)?;
        let database = used_database(rules, app, name)?;
        if !self.is_bound() {
            return Ok((database.clone(), Clearance::for_spare(&database.rules, &app.policy)));
        }
        self.with_rules(rules, |context, _| {
            let people = |categories: &BTreeSet<String>| people_within(context, categories);
            Ok((
                database.clone(),
                Clearance::new(&database.rules, &context.ceiling, context.user, people),
            ))
        })
    }

    /// Raises the label by what statements have read. No result may reach the instance before this returns.
    pub async fn read_rows(
        &self,
        database: &Database,
        reads: &[Read],
    ) -> Result<(), InstanceError> {
        if !self.is_bound() {
            let (_, clearance) = self.clearance(&database.name)?;
            let is_open = |read: &Read| clearance.opens(read.table) && read.people.is_empty();
            return reads.iter().all(is_open).then_some(()).ok_or(InstanceError::Unclaimed);
        }
        let (pending, logged) = self
            .decide(|context, state| {
                check_current(context, database)?;
                let mut all = PendingAudit::default();
                let mut logged = Vec::new();
                for read in reads {
                    let action = if read.is_search { "search rows" } else { "open rows" };
                    let kind = (self.id, target(database, read.table), action);
                    let operation = Operation::new(Event::Read, action, &kind.1);
                    let label = database.rules.label_of(read);
                    // Tags that are logged are in the label, which is checked again after each change.
                    let label = state.logged_rows.missing(&kind, &label);
                    if label.is_empty() {
                        continue;
                    }
                    let effect = (state.flow.raise(&context.ceiling, &label))
                        .map_err(|refusal| context.refuse(operation, &label, refusal))?;
                    all.add(context.apply_allowed(state, operation, label.clone(), effect));
                    logged.push((kind, label));
                }
                Ok((all, logged))
            })
            .await?;
        if !logged.is_empty() {
            self.wait_durable(pending).await?;
            self.with_state(|state| {
                logged.into_iter().for_each(|(kind, label)| state.logged_rows.confirm(kind, &label))
            });
        }
        Ok(())
    }

    /// Checks that a write would be allowed now. The label does not rise.
    pub async fn check_row_write(
        &self,
        database: &Database,
        write: &Write,
    ) -> Result<(), InstanceError> {
        self.decide(|context, state| {
            check_current(context, database)?;
            let decision =
                database.rules.may_write(write, &state.flow, &context.ceiling, &context.app.policy);
            decision.map(drop).map_err(|refusal| {
                let target = target(database, write.table);
                let mut known = write.clone();
                known.people.retain(|person| *person != rows::NEW_PERSON);
                context.refuse(
                    writing(write, &target),
                    &database.rules.label_of_written(&known),
                    refusal,
                )
            })
        })
        .await
    }

    /// Decides all the writes of a transaction under the label as it is now, raises it, and returns it
    /// once their audit entries are durable. Only then may the transaction commit.
    pub async fn commit_rows(
        &self,
        database: &Database,
        writes: &BTreeSet<Write>,
    ) -> Result<Label, InstanceError> {
        let (pending, label) = self
            .decide(|context, state| {
                check_current(context, database)?;
                let Context { ceiling, app, .. } = context;
                let mut all = PendingAudit::default();
                let mut written = BTreeMap::<_, (&Write, Label)>::new();
                let mut added = Label::default();
                for write in writes {
                    let label = database.rules.label_of_written(write);
                    let decision =
                        database.rules.may_write(write, &state.flow, ceiling, &app.policy);
                    let target = target(database, write.table);
                    added.raise(&decision.map_err(|refusal| {
                        context.refuse(writing(write, &target), &label, refusal)
                    })?);
                    // Nearly every request writes a session, which says nothing about anybody.
                    if database.rules.tables[write.table].private != Some(rows::Private::Unlabelled)
                    {
                        let key = (target, write.is_delete);
                        written.entry(key).or_insert((write, Label::default())).1.raise(&label);
                    }
                }
                let effect = state.flow.raise(ceiling, &added).map_err(InstanceError::from)?;
                state.close_services(|permit| effect.disconnect.contains(&permit.service));
                for ((target, _), (write, label)) in written {
                    all.entries
                        .extend(context.tagged(context.entry(writing(write, &target)), &label));
                }
                all.label = added;
                Ok((all, state.flow.label().clone()))
            })
            .await?;
        self.wait_durable(pending).await?;
        Ok(label)
    }

    /// Audit-logs that a statement was not sent, or has failed in a way that tells of a hidden row.
    pub async fn refuse_statement(&self, database: &str, refusal: Refusal) {
        let operation = Operation::new(Event::Refused, "statement", database);
        let refuse = |context: &Context<'_>, _: &mut _| {
            Err::<(), _>(context.refuse(operation, &Label::default(), refusal))
        };
        let _refused = self.decide(refuse).await;
    }

    /// Notes that rows have reached the instance, so its output may hold them.
    pub fn note_rows(&self) {
        self.with_state(|state| state.has_had_data = true);
    }

    /// The id and name of the user whom a name in a database stands for, if there is one.
    pub fn user_named(&self, name: &str) -> Option<(UserId, String)> {
        let people = &self.monitor.current.read().rules.people;
        let name = rows::person_named(name, |name| people.find(name).is_ok());
        people.find(&name).ok().map(|user| (user.id, user.name.clone()))
    }
}

impl PendingAudit {
    fn add(&mut self, other: PendingAudit) {
        self.entries.extend(other.entries);
        self.label.raise(&other.label);
        self.disclosures.extend(other.disclosures);
    }
}

fn used_database<'a>(
    rules: &'a Rules,
    app: &config::App,
    name: &str,
) -> Result<&'a Arc<Database>, InstanceError> {
    let database = rules.config.databases.get(name).filter(|_| app.policy.databases.contains(name));
    database.ok_or_else(|| Refusal::Undeclared { list: "uses", name: name.to_owned() }.into())
}

/// A report means something only under the declarations that its connection was bound under.
fn check_current(context: &Context<'_>, database: &Database) -> Result<(), InstanceError> {
    let current = used_database(context.rules, context.app, &database.name)?;
    let is_same = std::ptr::eq(&**current, database) || current.rules == database.rules;
    is_same.then_some(()).ok_or_else(|| {
        InstanceError::Unavailable("the database's settings have just changed".into())
    })
}

fn people_within(context: &Context<'_>, categories: &BTreeSet<String>) -> Arc<People> {
    let Context { rules, ceiling, user, .. } = context;
    if rows::is_read_by_role(ceiling, categories) {
        let everybody = rules.people.people(None).map(|person| person.user.id);
        let key = (categories.clone(), ceiling.purpose.map(str::to_owned));
        let mut cache = rules.read_by_role.lock();
        return cache
            .entry(key)
            .or_insert_with(|| Arc::new(People::within(ceiling, categories, everybody)))
            .clone();
    }
    if let policy::Scope::Person(_, person) = ceiling.scope {
        return Arc::new(People::within(ceiling, categories, person.into_iter()));
    }
    let holder = user.and_then(|user| rules.people.person(user.id));
    let near = holder
        .into_iter()
        .flat_map(|it| it.relations.keys().chain(it.emergencies.keys()).chain([&it.user.id]));
    Arc::new(People::within(ceiling, categories, near.copied()))
}

fn target(database: &Database, table: usize) -> String {
    format!("{}.{}", database.name, database.rules.tables[table].name)
}

fn writing<'a>(write: &Write, target: &'a str) -> Operation<'a> {
    Operation::new(Event::Write, if write.is_delete { "delete rows" } else { "write rows" }, target)
}
