//! All that the monitor needs from the store.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use audit::Entry;
use config::Config;
use futures_util::future::BoxFuture;
use identity::{Credential, Identity};
use policy::{Label, ReadProof, UserId};
use store::{
    AsyncStore, AuditError, Author, EditError, Home, KeyTarget, Meta, PendingEdit, Person, Record,
    RecordKey, RecordSet, Share, Store,
};

type Pending<'a, T> = BoxFuture<'a, Result<T, store::Error>>;

/// The state of the store that decisions depend on, as far as it differs from an earlier revision.
pub struct Changes {
    /// The revision, and each user who has changed. None stands for a user who has been removed.
    pub people: (i64, BTreeMap<UserId, Option<Person>>),
    /// The current identity of each credential that is in use.
    pub identities: Vec<(Credential, Option<Identity>)>,
    /// The collections whose records are stored under another label than the configuration gives them.
    pub relabelled: BTreeSet<String>,
    pub homes_set_aside: Vec<i64>,
}

/// A read in the directory that a [`ReadProof`] names.
pub enum Query {
    Record(RecordKey),
    Look(RecordKey),
    Keys { under: Option<RecordKey>, after: String, limit: usize },
    Children { under: Option<RecordKey>, after: String, limit: usize },
}

/// The result of the [`Query`] with the same name.
pub enum QueryResult {
    Record(Option<Record>),
    Look(Option<KeyTarget>),
    Keys(Vec<(String, Meta)>),
    Children(Vec<String>),
}

/// The database and the audit log.
pub trait Storage: Send + Sync {
    /// A number that rises with each change to what [`Changes`] covers, by any process.
    fn revision(&self) -> Pending<'_, i64>;

    fn changes(
        &self,
        since: Option<i64>,
        in_use: Vec<Credential>,
        config: Arc<Config>,
    ) -> Pending<'_, Changes>;

    /// See [`Store::has_only_new_facts`].
    fn has_only_new_facts(&self, from: i64, to: i64) -> Pending<'_, bool>;

    fn identify(&self, credential: Credential) -> Pending<'_, Option<Identity>>;

    /// Stores the collections' labels. No write runs from before that until the result is dropped.
    fn adopt_labels(&self, config: Arc<Config>) -> Pending<'_, Box<dyn Send>>;

    /// Starts a read at once, whether or not the result is awaited yet.
    fn read(&self, proof: ReadProof, query: Query) -> Pending<'static, QueryResult>;

    fn commit(&self, edit: PendingEdit) -> BoxFuture<'_, Result<Option<Meta>, EditError>>;

    /// Makes the deferred edits durable.
    fn sync_edits(&self) -> Pending<'_, ()>;

    /// See [`Store::has_unsynced`].
    fn has_unsynced(&self, record_set: &RecordSet) -> bool;

    /// The user's current home in an app. If there is none, a new and empty one is registered.
    fn home(&self, app: Arc<str>, user: UserId) -> Pending<'_, Home>;

    fn raise_home(&self, home: i64, by: Label) -> Pending<'_, ()>;

    fn set_home_aside(&self, home: Home, entry: Entry) -> Pending<'_, ()>;

    /// Queues audit entries at once. The future completes when they and all earlier ones are durable.
    fn record(&self, entries: Vec<Entry>) -> BoxFuture<'static, Result<(), AuditError>>;

    /// Writes the audit entries of a refusal, if the log can be written.
    fn record_refusal(&self, entries: Vec<Entry>) -> BoxFuture<'_, ()>;

    /// Queues an audit entry that nothing waits for.
    fn note(&self, entry: Entry);

    /// Whether the audit log has been failing for so long that no more entries may be noted.
    fn is_log_backed_up(&self) -> bool;

    /// Whether the log is keeping up, and its last write has succeeded.
    fn is_log_healthy(&self) -> bool;

    /// Whether an author may add to the audit log today. `author` is called only if the answer may be no.
    fn has_log_share(&self, author: &dyn Fn() -> (Author, Share)) -> bool;
}

impl Storage for AsyncStore {
    fn revision(&self) -> Pending<'_, i64> {
        Box::pin(self.run(Store::revision))
    }

    fn changes(
        &self,
        since: Option<i64>,
        in_use: Vec<Credential>,
        config: Arc<Config>,
    ) -> Pending<'_, Changes> {
        Box::pin(self.run(move |store| {
            let identify = |credential: Credential| {
                credential.identify(store).map(|identity| (credential, identity))
            };
            Ok(Changes {
                identities: in_use.into_iter().map(identify).collect::<Result<_, _>>()?,
                people: store.people(since)?,
                relabelled: store.relabelled_collections(&config.policy)?,
                homes_set_aside: store.homes_set_aside()?,
            })
        }))
    }

    fn has_only_new_facts(&self, from: i64, to: i64) -> Pending<'_, bool> {
        Box::pin(self.run(move |store| store.has_only_new_facts(from, to)))
    }

    fn identify(&self, credential: Credential) -> Pending<'_, Option<Identity>> {
        Box::pin(self.run(move |store| credential.identify(store)))
    }

    fn adopt_labels(&self, config: Arc<Config>) -> Pending<'_, Box<dyn Send>> {
        Box::pin(async {
            let paused: Box<dyn Send> = Box::new(self.pause_writes().await);
            self.run(move |store| store.adopt_policy(&config.policy)).await?;
            Ok(paused)
        })
    }

    fn read(&self, proof: ReadProof, query: Query) -> Pending<'static, QueryResult> {
        let is_one_row = matches!(query, Query::Record(_) | Query::Look(_));
        let read = move |store: &Store| match query {
            Query::Record(key) => store.record(&proof, &key).map(QueryResult::Record),
            Query::Look(key) => store.look(&proof, &key).map(QueryResult::Look),
            Query::Keys { under, after, limit } => {
                store.keys(&proof, under.as_ref(), &after, limit).map(QueryResult::Keys)
            }
            Query::Children { under, after, limit } => {
                store.children(&proof, under.as_ref(), &after, limit).map(QueryResult::Children)
            }
        };
        if is_one_row { Box::pin(self.look_up_row(read)) } else { Box::pin(self.look_up(read)) }
    }

    fn commit(&self, edit: PendingEdit) -> BoxFuture<'_, Result<Option<Meta>, EditError>> {
        Box::pin(AsyncStore::commit(self, edit))
    }

    fn sync_edits(&self) -> Pending<'_, ()> {
        Box::pin(self.write_or_time_out(Store::sync))
    }

    fn has_unsynced(&self, record_set: &RecordSet) -> bool {
        self.blocking().has_unsynced(record_set)
    }

    fn home(&self, app: Arc<str>, user: UserId) -> Pending<'_, Home> {
        Box::pin(self.run(move |store| store.home(&app, user)))
    }

    fn raise_home(&self, home: i64, by: Label) -> Pending<'_, ()> {
        Box::pin(self.write_or_time_out(move |store| store.raise_home(home, &by)))
    }

    fn set_home_aside(&self, home: Home, entry: Entry) -> Pending<'_, ()> {
        Box::pin(self.write_or_time_out(move |store| {
            store.change(|change| {
                change.log([entry]);
                change.set_home_aside(&home.app, home.user)
            })
        }))
    }

    fn record(&self, entries: Vec<Entry>) -> BoxFuture<'static, Result<(), AuditError>> {
        Box::pin(self.recorder().record(entries))
    }

    fn record_refusal(&self, entries: Vec<Entry>) -> BoxFuture<'_, ()> {
        Box::pin(self.recorder().record_refusal(entries))
    }

    fn note(&self, entry: Entry) {
        self.recorder().note(entry);
    }

    fn is_log_backed_up(&self) -> bool {
        self.recorder().is_backed_up()
    }

    fn is_log_healthy(&self) -> bool {
        !(self.recorder().is_failing()
            || self.is_log_backed_up()
            || self.blocking().is_sync_failing())
    }

    fn has_log_share(&self, author: &dyn Fn() -> (Author, Share)) -> bool {
        let log = self.blocking().log();
        if !log.is_rationed() {
            return true;
        }
        let (author, share) = author();
        log.has_share(&author, share)
    }
}
