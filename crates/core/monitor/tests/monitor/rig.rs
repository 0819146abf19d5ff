//! A monitor with its fakes, and the users of a small clinic.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use audit::Entry;
use clock::Clock;
use config::Config;
use identity::Credential;
use parking_lot::MutexGuard;
use policy::{User, UserId};
use ppce_monitor::{
    AbortHandle, Administration, Environment, InstanceError, Labels, Location, Permit, Placement,
    Rejection, Request, SingleMachine,
};
use store::{Body, Person, RecordKey};
use tokio::time::Instant;

use crate::fake_runtime::{Connection, FakeRuntime, Instance};
use crate::fake_store::{Data, FakeClock, FakeStore};

pub const CONFIG: &str = include_str!("clinic.toml");
/// Each user's id is the position here, counted from 1.
pub const USERS: [(&str, &[&str]); 5] = [
    ("ann", &["staff"]),
    ("bob", &["staff"]),
    ("meg", &["staff", "medic"]),
    ("max", &["staff", "medic"]),
    ("ned", &["nurse"]),
];

pub struct Rig {
    pub admin: Administration,
    pub store: FakeStore,
    pub runtime: FakeRuntime,
    pub clock: Arc<FakeClock>,
}

/// A request that has been admitted, and whose response has not ended.
pub struct Stream {
    pub permit: Permit,
    pub connection: Arc<Connection>,
    pub instance: Option<Instance>,
}

pub fn id(name: &str) -> UserId {
    UserId(1 + USERS.iter().position(|(user, _)| *user == name).unwrap() as i64)
}

pub fn token(name: &str) -> Credential {
    Credential::token(name.as_bytes())
}

pub fn config(text: &str) -> Arc<Config> {
    Arc::new(Config::parse(Path::new("/ppce.toml"), text.to_owned()).unwrap())
}

/// The configuration with one piece of its text replaced.
pub fn config_with(old: &str, new: &str) -> String {
    assert!(CONFIG.contains(old));
    CONFIG.replacen(old, new, 1)
}

/// Takes `collection` or `collection/person`.
pub fn at(address: &str) -> Location {
    let mut parts = address.split('/').map(str::to_owned);
    Location { collection: parts.next().unwrap(), person: parts.next() }
}

pub fn key() -> RecordKey {
    RecordKey::new("a").unwrap()
}

pub fn person(id: UserId, name: &str, roles: &[&str]) -> Person {
    let roles = roles.iter().map(|role| (*role).to_owned()).collect();
    let user = User { id, name: name.to_owned(), level: None, roles, disabled: false };
    Person {
        user,
        folded: name.to_owned(),
        relations: [].into(),
        aliases: [].into(),
        consents: BTreeSet::new(),
        emergencies: [].into(),
    }
}

/// Reads a record, whose body is its collection and its person's id.
pub async fn read(instance: &Instance, address: &str) -> Result<String, InstanceError> {
    let Body::Bytes(body) =
        instance.read(&at(address), key(), store::Durability::Deferred).await?.unwrap().body
    else {
        unreachable!()
    };
    Ok(String::from_utf8(body).unwrap())
}

/// An entry as "event action user app [tags]".
pub fn summary(entry: &Entry) -> String {
    let [user, app] = [&entry.user, &entry.app].map(|name| name.as_deref().unwrap_or("-"));
    format!("{} {} {user} {app} [{}]", entry.event.name(), entry.action, entry.tags.join(" "))
}

impl Rig {
    pub async fn new() -> Rig {
        Rig::on(Arc::new(SingleMachine)).await
    }

    pub async fn on(placement: Arc<dyn Placement>) -> Rig {
        let store = FakeStore::default();
        for (name, roles) in USERS {
            let mut data = store.0.lock();
            data.people.insert(id(name), (0, Some(person(id(name), name, roles))));
            data.tokens.insert(token(name), (id(name), None));
        }
        let clock = Arc::new(FakeClock(Instant::now()));
        let environment =
            Environment { storage: Arc::new(store.clone()), placement, clock: clock.clone() };
        let admin = Administration::new(config(CONFIG), environment);
        admin.install(config(CONFIG), Labels::Keep, || {}).await.unwrap();
        admin.refresh().await.unwrap();
        Rig { runtime: FakeRuntime::new(admin.instance_factory()), admin, store, clock }
    }

    pub fn data(&self) -> MutexGuard<'_, Data> {
        self.store.0.lock()
    }

    pub fn user(&self, name: &str) -> User {
        self.admin.view(|_, people| people.find(name).unwrap().clone())
    }

    pub async fn caller(&self, name: &str) -> ppce_monitor::Authenticated {
        self.admin.request_gate().identify(&token(name)).await.unwrap()
    }

    /// Admits a request. An empty name stands for a visitor.
    pub async fn request(&self, user: &str, app: &str, path: &str) -> Result<Stream, Rejection> {
        self.request_with(user, app, path, false).await
    }

    pub async fn request_with(
        &self,
        user: &str,
        app: &str,
        path: &str,
        is_permit_reused: bool,
    ) -> Result<Stream, Rejection> {
        let credential = (!user.is_empty()).then(|| token(user));
        let connection = Arc::new(Connection::default());
        let abort: Arc<dyn AbortHandle> = connection.clone();
        let request =
            Request { credential: credential.as_ref(), app, path, abort: &abort, is_permit_reused };
        let (permit, instance) =
            self.admin.request_gate().admit(request, &mut &self.runtime).await?;
        Ok(Stream { permit, connection, instance })
    }

    pub async fn open(&self, user: &str, app: &str) -> Stream {
        self.request(user, app, "/").await.unwrap()
    }

    pub async fn rejection(&self, user: &str, app: &str, path: &str) -> Option<Rejection> {
        self.request(user, app, path).await.err()
    }

    /// The user's instance of an app, after a request that is over. The log is emptied.
    pub async fn instance(&self, user: &str, app: &str) -> Instance {
        let instance = self.open(user, app).await.instance.unwrap();
        self.take_log();
        instance
    }

    /// Changes the store, as another process would. The monitor does not know yet.
    pub fn write(&self, change: impl FnOnce(&mut Data)) {
        let mut data = self.data();
        data.revision += 1;
        change(&mut data);
    }

    pub fn write_user(&self, name: &str, change: impl FnOnce(&mut Person)) {
        self.write(|data| {
            let (revision, person) = data.people.get_mut(&id(name)).unwrap();
            *revision = data.revision;
            change(person.as_mut().unwrap());
        });
    }

    /// Changes a user, and waits until that is in force.
    pub async fn change_user(&self, name: &str, change: impl FnOnce(&mut Person)) {
        self.write_user(name, change);
        assert!(self.admin.refresh().await.unwrap());
    }

    pub async fn take_role(&self, name: &str, role: &str) {
        self.change_user(name, |person| assert!(person.user.roles.remove(role))).await;
    }

    pub async fn open_emergency(&self, user: &str, person: &str, milliseconds: i64) {
        let until = self.clock.now_ms() + milliseconds;
        self.change_user(user, |user| _ = user.emergencies.insert(id(person), until)).await;
    }

    pub async fn reload(&self, text: &str) {
        self.admin.install(config(text), Labels::Adopt, || {}).await.unwrap();
    }

    pub fn take_entries(&self) -> Vec<Entry> {
        std::mem::take(&mut self.data().log)
    }

    pub fn take_log(&self) -> Vec<String> {
        self.take_entries().iter().map(summary).collect()
    }
}
