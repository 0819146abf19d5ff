//! Reading and listing records. Each read is decided in [`InstanceMonitor::query`].

use std::time::Duration;

use audit::Event;
use policy::{Flow, Label};
use store::{Durability, KeyTarget, Meta, Record, RecordKey};
use tokio::time::Instant;

use super::context::Operation;
use super::error::InstanceError;
use super::location::Location;
use super::monitor::InstanceMonitor;
use crate::storage::{Query, QueryResult};

/// Under `/data`, the kernel has the FUSE server look up each component of each path. So for this long,
/// one audit entry stands for all of an instance's look-ups in one directory.
const LOOK_UP_WINDOW: Duration = Duration::from_secs(60);
const MAX_LOGGED_LOOK_UPS: usize = 1024;
/// The number of people who are checked before other tasks get a turn.
const PEOPLE_PER_BATCH: usize = 1024;

/// What an app has declared about a collection.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct CollectionAccess {
    /// Whether the collection has a directory for each person.
    pub is_personal: bool,
    pub reads: bool,
    pub writes: bool,
}

impl InstanceMonitor {
    /// Decides a read, raises the label, and returns the result once the audit entry is durable, unless
    /// the instance's output waits for that instead.
    async fn query(
        &self,
        location: &Location,
        query: Query,
        durability: Durability,
    ) -> Result<QueryResult, InstanceError> {
        let (action, key) = match &query {
            Query::Record(key) => ("get", Some(key)),
            Query::Look(_) => ("look", None),
            Query::Keys { under, .. } | Query::Children { under, .. } => ("list", under.as_ref()),
        };
        let target = location.address(key);
        let operation = Operation::new(Event::Read, action, &target);
        let is_look_up = matches!(query, Query::Look(_));

        let (proof, pending, record_set, is_new_look_up, is_deferred) = self
            .decide(|context, state| {
                let (record_set, label) = context.resolve(location)?;
                let (effect, proof) = (state.flow)
                    .read(&context.ceiling, &context.app.policy, record_set.address())
                    .map_err(|refusal| context.refuse(operation, &label, refusal))?;
                let mut pending = context.apply_allowed(state, operation, label, effect);
                let key = (self.id, record_set);
                let is_recent = |time: &Instant| time.elapsed() < LOOK_UP_WINDOW;
                let is_logged =
                    is_look_up && state.logged_look_ups.get(&key).is_some_and(is_recent);
                if is_logged {
                    pending.entries.retain(|entry| entry.action != action);
                }
                let is_deferred = self.defers(durability, context, state);
                if !pending.entries.is_empty() && is_deferred {
                    pending.entries.drain(..).for_each(|entry| self.monitor.storage.note(entry));
                    self.deferral.reads.add();
                }
                Ok((proof, pending, key.1, is_look_up && !is_logged, is_deferred))
            })
            .await?;
        let result = self.monitor.storage.read(proof, query);
        self.wait_durable(pending).await?;
        if is_new_look_up {
            self.with_state(|state| {
                if state.logged_look_ups.len() >= MAX_LOGGED_LOOK_UPS {
                    state.logged_look_ups.clear();
                }
                state.logged_look_ups.insert((self.id, record_set.clone()), Instant::now());
            });
        }
        let result = result.await?;
        // What the instance has seen may be another's write that a crash could still undo.
        if self.monitor.storage.has_unsynced(&record_set) {
            self.deferral.writes.add();
            if !is_deferred {
                self.settle().await?;
            }
        }
        Ok(result)
    }

    pub async fn read(
        &self,
        location: &Location,
        key: RecordKey,
        durability: Durability,
    ) -> Result<Option<Record>, InstanceError> {
        match self.query(location, Query::Record(key), durability).await? {
            QueryResult::Record(record) => Ok(record),
            _ => Err(wrong_result()),
        }
    }

    /// Looks a key up, as `stat` does: it says whether the key names a record, a directory or nothing.
    pub async fn look(
        &self,
        location: &Location,
        key: RecordKey,
    ) -> Result<Option<KeyTarget>, InstanceError> {
        match self.query(location, Query::Look(key), Durability::Deferred).await? {
            QueryResult::Look(found) => Ok(found),
            _ => Err(wrong_result()),
        }
    }

    /// Lists the records at any depth under a key, as [`store::Store::keys`] does.
    pub async fn keys(
        &self,
        location: &Location,
        under: Option<RecordKey>,
        after: String,
        limit: usize,
    ) -> Result<Vec<(String, Meta)>, InstanceError> {
        match self.query(location, Query::Keys { under, after, limit }, Durability::Now).await? {
            QueryResult::Keys(keys) => Ok(keys),
            _ => Err(wrong_result()),
        }
    }

    /// Lists the names directly under a key, as [`store::Store::children`] does.
    pub async fn children(
        &self,
        location: &Location,
        under: Option<RecordKey>,
        after: String,
        limit: usize,
    ) -> Result<Vec<String>, InstanceError> {
        match self
            .query(location, Query::Children { under, after, limit }, Durability::Deferred)
            .await?
        {
            QueryResult::Children(names) => Ok(names),
            _ => Err(wrong_result()),
        }
    }

    /// The collections that the app reads or writes.
    pub fn collections(&self) -> Result<Vec<String>, InstanceError> {
        self.with(|context, _| {
            Ok(context.app.policy.reads.union(&context.app.policy.writes).cloned().collect())
        })
    }

    pub fn collection_access(&self, collection: &str) -> Result<CollectionAccess, InstanceError> {
        self.with(|context, _| {
            let declared = context.rules.config.policy.collections.get(collection);
            Ok(CollectionAccess {
                is_personal: declared.is_some_and(|declared| !declared.categories.is_empty()),
                reads: context.app.policy.reads.contains(collection),
                writes: context.app.policy.writes.contains(collection),
            })
        })
    }

    /// Refuses a location that is outside the ceiling. It reads nothing, so the label does not rise.
    pub async fn check_reachable(&self, location: &Location) -> Result<(), InstanceError> {
        self.decide(|context, _| {
            let (record_set, label) = context.resolve(location)?;
            Flow::reaches(&context.ceiling, &context.app.policy, record_set.address()).map_err(
                |refusal| {
                    context.refuse(
                        Operation::new(Event::Read, "look", &location.address(None)),
                        &label,
                        refusal,
                    )
                },
            )
        })
        .await
    }

    /// The names of the people within the ceiling, whether or not they have records.
    pub async fn people(
        &self,
        collection: &str,
        mut after: Option<String>,
        limit: usize,
    ) -> Result<Vec<String>, InstanceError> {
        let operation = Operation::new(Event::Read, "list", collection);
        let mut names = Vec::new();
        loop {
            after = self
                .decide(|context, _| {
                    let people = &context.rules.people;
                    let batch = people.people(after.as_deref()).take(PEOPLE_PER_BATCH);
                    let batch: Vec<_> = batch.map(|person| person.user.id).collect();
                    let last = batch.get(PEOPLE_PER_BATCH - 1).map(|id| people.name_of(*id));
                    let allowed =
                        Flow::people(&context.ceiling, &context.app.policy, collection, batch)
                            .map_err(|refusal| {
                                context.refuse(operation, &Label::default(), refusal)
                            })?;
                    names.extend(allowed.into_iter().map(|id| people.name_of(id)));
                    Ok(last)
                })
                .await?;
            if after.is_none() || names.len() >= limit {
                names.truncate(limit);
                return Ok(names);
            }
            tokio::task::yield_now().await;
        }
    }
}

fn wrong_result() -> InstanceError {
    InstanceError::Unavailable("the store has answered another query".into())
}
