//! A store and a clock in memory. Each operation takes a chosen time, and can be made to fail.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use audit::Entry;
use clock::Clock;
use config::Config;
use futures_util::future::BoxFuture;
use identity::{Credential, Identity};
use parking_lot::Mutex;
use policy::{Label, ReadProof, UserId};
use ppce_monitor::{Changes, Query, QueryResult, Storage};
use store::{
    AuditError, Author, Body, Conflict, Durability, EditError, Home, KeyTarget, Meta, PendingEdit,
    Person, Recheck, Record, RecordSet, Share, Version,
};
use tokio::time::{Instant, sleep};

type Pending<'a, T> = BoxFuture<'a, Result<T, store::Error>>;

/// Wall-clock time that follows tokio's clock.
pub struct FakeClock(pub Instant);

impl Clock for FakeClock {
    fn now_ms(&self) -> i64 {
        1_800_000_000_000 + self.0.elapsed().as_millis() as i64
    }
}

#[derive(Clone, Default)]
pub struct FakeStore(pub Arc<Mutex<Data>>);

#[derive(Default)]
pub struct Data {
    pub revision: i64,
    /// Each user with the revision of the last change. None stands for one who has been removed.
    pub people: BTreeMap<UserId, (i64, Option<Person>)>,
    /// Each token's user, and when it expires.
    pub tokens: HashMap<Credential, (UserId, Option<i64>)>,
    pub relabelled: BTreeSet<String>,
    pub homes: Vec<Home>,
    /// The entries that are durable.
    pub log: Vec<Entry>,
    pub committed: Vec<(RecordSet, RecordSet, Option<String>, UserId)>,
    pub deferred_edits: usize,
    pub look_ups: usize,
    pub adoptions: usize,

    pub is_down: bool,
    pub is_log_down: bool,
    pub is_log_backed_up: bool,
    pub has_conflict: bool,
    pub used_shares: Vec<(Author, Share)>,
    /// How long a request to the store takes, and how long its response takes.
    pub delays: (Duration, Duration),
    /// If there is one, it chooses the delays instead.
    pub jitter: Option<fastrand::Rng>,
}

impl Data {
    fn identify(&self, credential: &Credential) -> Option<Identity> {
        let (user, expires) = *self.tokens.get(credential)?;
        let user = self.people[&user].1.as_ref()?.user.clone();
        (!user.disabled).then_some(Identity { user, session: None, expires })
    }
}

impl FakeStore {
    /// Runs `work` at one instant between a request and its response.
    fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Data) -> T + Send + 'static,
    ) -> BoxFuture<'static, T> {
        let data = self.0.clone();
        Box::pin(async move {
            let (before, after) = {
                let data = &mut *data.lock();
                let random = |rng: &mut fastrand::Rng| Duration::from_millis(rng.u64(0..8));
                data.jitter.as_mut().map_or(data.delays, |rng| (random(rng), random(rng)))
            };
            sleep(before).await;
            let result = work(&mut data.lock());
            sleep(after).await;
            result
        })
    }

    fn query<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Data) -> T + Send + 'static,
    ) -> Pending<'static, T> {
        self.call(|data| if data.is_down { Err(store::Error::Busy) } else { Ok(work(data)) })
    }
}

pub fn meta() -> Meta {
    Meta {
        content_type: String::new(),
        size: 0,
        version: Version::default(),
        author: None,
        modified: 0,
        lineage: 0,
        is_executable: false,
        file_time: None,
    }
}

impl Storage for FakeStore {
    fn revision(&self) -> Pending<'_, i64> {
        self.query(|data| data.revision)
    }

    fn changes(
        &self,
        since: Option<i64>,
        in_use: Vec<Credential>,
        _: Arc<Config>,
    ) -> Pending<'_, Changes> {
        self.query(move |data| {
            let changed = data.people.iter().filter(|(_, (revision, _))| Some(*revision) > since);
            Changes {
                people: (
                    data.revision,
                    changed.map(|(id, (_, person))| (*id, person.clone())).collect(),
                ),
                identities: in_use
                    .into_iter()
                    .map(|credential| (credential.clone(), data.identify(&credential)))
                    .collect(),
                relabelled: data.relabelled.clone(),
                homes_set_aside: data
                    .homes
                    .iter()
                    .filter(|home| home.set_aside.is_some())
                    .map(|home| home.id)
                    .collect(),
            }
        })
    }

    fn has_only_new_facts(&self, from: i64, to: i64) -> Pending<'_, bool> {
        Box::pin(std::future::ready(Ok(from == to)))
    }

    fn identify(&self, credential: Credential) -> Pending<'_, Option<Identity>> {
        self.0.lock().look_ups += 1;
        self.query(move |data| data.identify(&credential))
    }

    fn adopt_labels(&self, _: Arc<Config>) -> Pending<'_, Box<dyn Send>> {
        self.query(|data| {
            data.adoptions += 1;
            data.relabelled.clear();
            Box::new(()) as Box<dyn Send>
        })
    }

    /// Each directory has one record under any key, whose body is the directory's address.
    fn read(&self, proof: ReadProof, query: Query) -> Pending<'static, QueryResult> {
        let address = format!(
            "{}/{}",
            proof.address().collection,
            proof.address().person.map_or(0, |id| id.0)
        );
        self.query(move |_| match query {
            Query::Record(_) => QueryResult::Record(Some(Record {
                meta: meta(),
                body: Body::Bytes(address.into()),
            })),
            Query::Look(_) => QueryResult::Look(Some(KeyTarget::Directory)),
            Query::Keys { .. } => QueryResult::Keys(vec![(address, meta())]),
            Query::Children { .. } => QueryResult::Children(vec![address]),
        })
    }

    fn commit(&self, edit: PendingEdit) -> BoxFuture<'_, Result<Option<Meta>, EditError>> {
        Box::pin(async move {
            self.call(|_| ()).await;
            let recheck = (edit.recheck)();
            let data = &mut *self.0.lock();
            match recheck {
                Recheck::InstanceEnded => Err(EditError::InstanceEnded),
                Recheck::Refused(refusal, entries) => {
                    data.log.extend(entries);
                    Err(EditError::Refused(refusal))
                }
                Recheck::Allowed if data.has_conflict => {
                    Err(EditError::Store(Arc::new(Conflict::Exists.into())))
                }
                Recheck::Allowed => {
                    data.deferred_edits += usize::from(edit.durability == Durability::Deferred);
                    data.log.extend(edit.entries);
                    data.committed.push((
                        edit.record_set,
                        edit.destination,
                        edit.author,
                        edit.owner,
                    ));
                    Ok(Some(meta()))
                }
            }
        })
    }

    fn sync_edits(&self) -> Pending<'_, ()> {
        self.query(|data| data.deferred_edits = 0)
    }

    fn has_unsynced(&self, _: &store::RecordSet) -> bool {
        self.0.lock().deferred_edits > 0
    }

    fn home(&self, app: Arc<str>, user: UserId) -> Pending<'_, Home> {
        self.query(move |data| {
            let current =
                data.homes.iter().find(|home| home.user == user && home.set_aside.is_none());
            current.cloned().unwrap_or_else(|| {
                let id = data.homes.len() as i64;
                let directory = format!("home-{id}").into();
                data.homes.push(Home {
                    id,
                    app: app.to_string(),
                    user,
                    directory,
                    set_aside: None,
                    label: Label::default(),
                    node: None,
                });
                data.homes[id as usize].clone()
            })
        })
    }

    fn raise_home(&self, home: i64, by: Label) -> Pending<'_, ()> {
        self.query(move |data| data.homes[home as usize].label.raise(&by))
    }

    fn set_home_aside(&self, home: Home, entry: Entry) -> Pending<'_, ()> {
        self.query(move |data| {
            data.homes[home.id as usize].set_aside = Some(1);
            data.log.push(entry);
        })
    }

    fn record(&self, entries: Vec<Entry>) -> BoxFuture<'static, Result<(), AuditError>> {
        self.call(|data| {
            if data.is_log_down {
                return Err(AuditError::Overloaded);
            }
            data.log.extend(entries);
            Ok(())
        })
    }

    fn record_refusal(&self, entries: Vec<Entry>) -> BoxFuture<'_, ()> {
        Box::pin(async { _ = self.record(entries).await })
    }

    fn note(&self, entry: Entry) {
        self.0.lock().log.push(entry);
    }

    fn is_log_backed_up(&self) -> bool {
        self.0.lock().is_log_backed_up
    }

    fn is_log_healthy(&self) -> bool {
        !self.is_log_backed_up()
    }

    fn has_log_share(&self, author: &dyn Fn() -> (Author, Share)) -> bool {
        let author = author();
        !self.0.lock().used_shares.contains(&author)
    }
}
