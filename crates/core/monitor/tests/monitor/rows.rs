//! Rows in an app's database.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ::rows::{Read, Write};
use config::Database;
use policy::Refusal;

use crate::fake_runtime::Instance;
use crate::rig::{Rig, config_with, id};

const DATABASE: &str = r#"
[databases.db]
url_file = "db.url"
port = 5432
[databases.db.tables]
a_drug = { label = [] }
b_note = { label = ["medical"], person = "who", write = ["self", "role:medic"] }
c_session = { private = "unlabelled" }

[apps.journal]
command = ["true"]
uses = ["db", "weather"]

[apps.ledger]
command = ["true"]
per = "person"
about = { path = "/of/{person}", category = "medical" }
uses = ["db"]

[apps.chart]"#;
const DRUG: usize = 0;
const NOTE: usize = 1;
const SESSION: usize = 2;

async fn start(user: &str) -> (Rig, Instance, Arc<Database>) {
    let rig = Rig::new().await;
    rig.reload(&config_with("[apps.chart]", DATABASE)).await;
    let instance = rig.instance(user, "journal").await;
    let (database, _) = instance.clearance("db").unwrap();
    (rig, instance, database)
}

fn read(table: usize, people: &[&str]) -> [Read; 1] {
    let ids = people.iter().map(|name| id(name)).collect();
    [Read { table, people: ids, is_search: people.len() > 1, ..Read::default() }]
}

fn write(table: usize, people: &[&str]) -> Write {
    let people = people.iter().map(|name| id(name)).collect();
    Write { table, people, is_delete: false, is_excepted: false, needs_role: false }
}

/// The set of people that a connection of the instance would be bound to.
fn people(instance: &Instance) -> String {
    let roles = ::rows::Roles { login: String::new(), members: vec![String::new(); 3] };
    let settings = instance.clearance("db").unwrap().1.settings(&roles, "");
    settings.into_iter().find(|(name, _)| name == "g0").unwrap().1
}

#[tokio::test(start_paused = true)]
async fn a_clearance_has_the_people_within_the_ceiling_and_follows_each_change() {
    let (rig, nurse, _) = start("ned").await;
    let medic = rig.instance("meg", "journal").await;
    let for_ann = rig.request("meg", "ledger", "/of/ann").await.unwrap().instance.unwrap();
    assert_eq!([&nurse, &medic, &for_ann].map(people), ["{5}", "{1,2,3,4,5}", "{1}"]);
    assert!(rig.instance("meg", "chart").await.clearance("db").is_err());

    let mut rights = nurse.watch_rights();
    rig.admin.refresh().await.unwrap();
    assert!(!rights.has_changed().unwrap());
    rig.open_emergency("ned", "bob", 1000).await;
    assert!(rights.has_changed().unwrap() && people(&nurse) == "{2,5}");
    rights.mark_unchanged();
    tokio::time::sleep(Duration::from_secs(2)).await;
    rig.admin.refresh().await.unwrap();
    assert!(rights.has_changed().unwrap() && people(&nurse) == "{5}");
}

#[tokio::test(start_paused = true)]
async fn a_read_raises_the_label_and_is_logged_once_a_minute_for_each_person() {
    let (rig, medic, database) = start("meg").await;
    let weather = medic.connect("weather").await.unwrap();
    rig.take_log();
    for people in [&["ann"][..], &["ann"], &["bob"], &["ann", "bob"], &["ann", "bob", "max"]] {
        medic.read_rows(&database, &read(NOTE, people)).await.unwrap();
    }
    let entry = |action: &str, tags: &str| format!("read {action} rows meg journal [{tags}]");
    let expected = [
        entry("open", "medical:ann"),
        entry("open", "medical:bob"),
        entry("search", "medical:ann medical:bob"),
        entry("search", "medical:max"),
    ];
    assert!(rig.data().log.iter().all(|entry| entry.target.as_deref() == Some("db.b_note")));
    assert_eq!(rig.take_log(), expected);
    assert!(weather.is_revoked() && medic.label().people().len() == 3);
    tokio::time::sleep(Duration::from_secs(60)).await;
    medic.read_rows(&database, &read(NOTE, &["ann"])).await.unwrap();
    assert_eq!(rig.take_log(), [entry("open", "medical:ann")]);
}

#[tokio::test(start_paused = true)]
async fn a_read_fails_outside_the_ceiling_without_the_log_and_under_other_declarations() {
    let (rig, ann, database) = start("ann").await;
    assert!(ann.read_rows(&database, &read(NOTE, &["bob"])).await.is_err());
    rig.data().is_log_down = true;
    for _ in 0..2 {
        assert!(ann.read_rows(&database, &read(NOTE, &["ann"])).await.is_err());
    }
    rig.data().is_log_down = false;
    rig.reload(&config_with("[apps.chart]", DATABASE)).await;
    ann.read_rows(&database, &read(DRUG, &[])).await.unwrap();
    rig.reload(&config_with("[apps.chart]", &DATABASE.replace("a_drug", "z_drug"))).await;
    assert!(ann.read_rows(&database, &read(DRUG, &[])).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn rows_count_as_data_even_if_they_raise_no_label() {
    let (_rig, ann, _) = start("ann").await;
    assert!(!ann.has_had_data());
    ann.note_rows();
    assert!(ann.has_had_data() && ann.label().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_spare_reads_only_what_is_about_nobody() {
    let (rig, _, database) = start("ann").await;
    let spare = rig.runtime.spare("journal");
    spare.read_rows(&database, &read(DRUG, &[])).await.unwrap();
    for reads in [read(NOTE, &[]), read(SESSION, &[]), read(DRUG, &["ann"])] {
        assert!(spare.read_rows(&database, &reads).await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_is_decided_under_the_label_of_that_moment_and_logged() {
    let (rig, medic, database) = start("meg").await;
    let for_ann = BTreeSet::from([write(NOTE, &["ann"]), write(SESSION, &[])]);
    medic.check_row_write(&database, &write(NOTE, &["bob"])).await.unwrap();
    assert!(medic.label().is_empty());
    let label = medic.commit_rows(&database, &for_ann).await.unwrap();
    assert_eq!((&label, label.people()), (&medic.label(), [id("ann")].into()));
    assert_eq!(rig.take_log(), ["write write rows meg journal [medical:ann]"]);

    assert!(medic.check_row_write(&database, &write(NOTE, &["bob"])).await.is_err());
    assert_eq!(rig.take_entries()[0].people, [id("bob").0]);
    medic.read_rows(&database, &read(NOTE, &["bob"])).await.unwrap();
    assert!(medic.commit_rows(&database, &for_ann).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_refused_statement_is_logged_and_a_name_finds_its_user() {
    let (rig, ann, _) = start("ann").await;
    ann.refuse_statement("db", Refusal::Sql("no")).await;
    assert_eq!(rig.take_log(), ["refused statement ann journal []"]);
    assert_eq!(ann.user_named("b%6Fb"), Some((id("bob"), "bob".to_owned())));
    assert_eq!(ann.user_named("zed"), None);
}

#[tokio::test(start_paused = true)]
async fn a_download_covers_the_personal_tables_and_is_logged_first() {
    let (rig, ..) = start("ann").await;
    let allowed = rig.admin.authorize_row_download(&rig.caller("ann").await).await.unwrap();
    assert_eq!(Vec::from_iter(allowed.iter().flat_map(|(_, tables)| tables)), ["b_note"]);
    assert_eq!(rig.take_log(), ["read download ann - [medical:ann]"]);
    rig.data().is_log_down = true;
    assert!(rig.admin.authorize_row_download(&rig.caller("ann").await).await.is_err());
}
