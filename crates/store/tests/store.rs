use ppce_store::{Error, Store, UserChange, now};

fn open() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    (folder, store)
}

fn add_user(store: &Store, name: &str) -> Option<labels::UserId> {
    store.change(|change| change.add_user(name, name, &UserChange::default())).unwrap()
}

#[test]
fn a_reused_name_inherits_nothing() {
    let (_folder, store) = open();
    let add = || add_user(&store, "ann");
    let first = add().unwrap();
    store.change(|change| change.add_token("t", &[1; 32], first)).unwrap();
    assert_eq!(add(), None);
    store.change(|change| change.remove_user(first)).unwrap();
    assert_ne!(add().unwrap(), first);
    assert_eq!(store.user_by_token(&[1; 32]).unwrap(), None);
}

#[test]
fn a_cookie_holds_on_one_host_until_the_password_changes() {
    let (folder, store) = open();
    let ann = add_user(&store, "ann").unwrap();
    let session = store.add_session(ann, None, now() + 60).unwrap().unwrap();
    assert!(store.add_cookie(&[2; 32], session, "a.org").unwrap());
    assert!(store.user_by_cookie(&[2; 32], "a.org").unwrap().is_some());
    assert!(store.user_by_cookie(&[2; 32], "b.org").unwrap().is_none());

    let before = store.revision().unwrap();
    let change = UserChange { password: Some("new".into()), ..UserChange::default() };
    Store::open(folder.path()).unwrap().change(|it| it.change_user(ann, &change)).unwrap();
    assert!(store.revision().unwrap() > before);
    assert!(store.user_by_cookie(&[2; 32], "a.org").unwrap().is_none());
    assert_eq!(store.add_session(ann, None, now() + 60).unwrap(), None);
}

#[test]
fn a_later_format_is_refused() {
    let (folder, store) = open();
    drop(store);
    let db = rusqlite::Connection::open(folder.path().join("ppce.db")).unwrap();
    db.pragma_update(None, "user_version", 999).unwrap();
    assert!(matches!(Store::open(folder.path()), Err(Error::TooNew(999))));
}

#[test]
fn format_1_opens_with_its_users_and_homes() {
    let folder = tempfile::tempdir().unwrap();
    let db = rusqlite::Connection::open(folder.path().join("ppce.db")).unwrap();
    db.execute_batch(include_str!("../src/schema/1.sql")).unwrap();
    db.execute_batch(
        "INSERT INTO users VALUES (7, 'Ann', 'ann', NULL, '[]', NULL); PRAGMA user_version = 1",
    )
    .unwrap();
    let (store, ann) = (Store::open(folder.path()).unwrap(), labels::UserId(7));
    assert_eq!(store.people(None).unwrap().1[&ann].as_ref().unwrap().user.name, "Ann");
    assert_eq!(store.home("lab", ann).unwrap().folder, folder.path().join("homes/lab/7"));
}
