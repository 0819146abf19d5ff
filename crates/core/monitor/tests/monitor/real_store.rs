//! The real store behind the monitor's `Storage` trait, as far as the fake one stands in for it elsewhere.

use std::sync::Arc;

use audit::Actor;
use clock::SystemClock;
use identity::{Accounts, Credential, Fields, TokenOptions};
use ppce_monitor::{
    AbortHandle, Administration, Environment, Labels, Rejection, Request, SingleMachine, Storage,
};
use store::{AsyncStore, Author, Durability, Edit, Expect, OperatorStore, Share};

use crate::fake_runtime::{Connection, FakeRuntime};
use crate::rig::{CONFIG, at, config, key, read};

#[tokio::test]
async fn a_user_is_admitted_writes_reads_and_is_revoked_on_sqlite() {
    let state = tempfile::tempdir().unwrap();
    let store = OperatorStore::open(state.path()).unwrap().restricted();
    let accounts = Accounts { store: store.clone(), by: Actor::System };
    let config = config(CONFIG);
    let ann = accounts
        .add("ann", Fields { roles: Some(["staff".into()].into()), ..Fields::default() }, &config)
        .unwrap();
    let (secret, _) = accounts.create_token_for(&ann, TokenOptions::default()).unwrap();
    let storage = AsyncStore::start(store.clone()).unwrap();
    let environment = Environment {
        storage: Arc::new(storage.clone()),
        placement: Arc::new(SingleMachine),
        clock: Arc::new(SystemClock),
    };
    let admin = Administration::new(config.clone(), environment);
    admin.install(config, Labels::Adopt, || {}).await.unwrap();

    let runtime = FakeRuntime::new(admin.instance_factory());
    let connection = Arc::new(Connection::default());
    let abort: Arc<dyn AbortHandle> = connection.clone();
    let credential = Credential::token(secret.expose().as_bytes());
    let request = Request {
        credential: Some(&credential),
        app: "chart",
        path: "/",
        abort: &abort,
        is_permit_reused: false,
    };
    let (_permit, instance) = admin.request_gate().admit(request, &mut &runtime).await.unwrap();
    let instance = instance.unwrap();
    let content = store.draft().finish_with(&b"well"[..]).unwrap();
    instance
        .edit(
            &at("charts/ann"),
            key(),
            Edit::Put {
                content,
                content_type: None,
                expect: Expect::Nothing,
                attributes: Default::default(),
            },
            None,
            Durability::Now,
        )
        .await
        .unwrap();
    assert_eq!(read(&instance, "charts/ann").await.unwrap(), "well");
    read(&instance, "charts/bob").await.unwrap_err();

    accounts.revoke_token(secret.expose()).unwrap();
    admin.refresh().await.unwrap();
    assert!(connection.is_aborted());
    assert_eq!(
        admin.request_gate().identify(&credential).await.err(),
        Some(Rejection::BadCredential)
    );
    storage.recorder().flush().await.unwrap();
    let mut actions = Vec::new();
    let each = store.log().each((Default::default(), &Default::default()), |row| {
        actions.extend(
            row.entry.app.map(|_| format!("{} {}", row.entry.event.name(), row.entry.action)),
        );
        Ok::<_, store::Error>(())
    });
    each.unwrap();
    actions.sort();
    assert_eq!(actions, ["read get", "refused get", "use first request", "write put"]);

    assert!(
        !storage.is_log_backed_up()
            && storage.has_log_share(&|| (Author::User(ann.id), Share::Ordinary))
    );
}

#[test]
fn only_a_change_that_leaves_all_credentials_alone_counts_as_new_facts() {
    let state = tempfile::tempdir().unwrap();
    let store = OperatorStore::open(state.path()).unwrap().restricted();
    let accounts = Accounts { store: store.clone(), by: Actor::System };
    let config = config(CONFIG);
    let [ann, bob] = ["ann", "bob"].map(|it| accounts.add(it, Fields::default(), &config).unwrap());
    let (secret, _) = accounts.create_token_for(&ann, TokenOptions::default()).unwrap();
    let are_facts = |change: &dyn Fn()| {
        let before = store.revision().unwrap();
        change();
        store.has_only_new_facts(before, store.revision().unwrap()).unwrap()
    };
    let consent = |user| _ = accounts.set_consent(user, "research", true).unwrap();
    assert!(are_facts(&|| [&ann, &bob].into_iter().for_each(consent)));
    assert!(!are_facts(&|| {
        consent(&bob);
        accounts.revoke_token(secret.expose()).unwrap();
    }));
    let disable = store::UserChange { disabled: Some(true), ..Default::default() };
    let in_one = |change: &mut store::Change<'_>| {
        change.set_consent(bob.id, "research", false).and(change.change_user(ann.id, &disable))
    };
    assert!(!are_facts(&|| store.change(in_one).unwrap()));
}
