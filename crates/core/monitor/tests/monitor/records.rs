//! Reads and writes of records by an instance.

use std::sync::Arc;
use std::time::Duration;

use policy::{Refusal, UserId};
use ppce_monitor::{CollectionAccess, InstanceError, Principal, WriteIntent};
use store::{
    AuditError, Author, Conflict, Durability, Edit, EditError, Expect, RecordKey, RecordSet, Share,
};
use tokio::time::sleep;

use crate::fake_runtime::Instance;
use crate::rig::{Rig, at, config_with, id, key, person, read};

const MS: Duration = Duration::from_millis(1);

async fn delete(instance: &Instance, address: &str) -> Result<(), InstanceError> {
    let stored = instance
        .edit(&at(address), key(), Edit::Delete(Expect::Anything), None, Durability::Now)
        .await?;
    assert!(stored.is_some());
    Ok(())
}

fn charts(name: &str) -> RecordSet {
    RecordSet { collection: "charts".into(), person: Some(id(name)) }
}

#[tokio::test(start_paused = true)]
async fn a_read_raises_the_label_and_is_in_the_log_before_it_returns() {
    let rig = Rig::new().await;
    let instance = rig.instance("meg", "chart").await;
    assert!(instance.is_bound() && !instance.has_had_data());
    rig.data().delays = (MS, MS);
    assert_eq!(read(&instance, "charts/bob").await.unwrap(), "charts/2");
    let entries = rig.take_entries();
    assert_eq!(crate::rig::summary(&entries[0]), "read get meg chart [medical:bob]");
    assert_eq!(
        (entries[0].target.as_deref(), entries[0].instance.clone()),
        (Some("charts/bob/a"), Some(instance.id().to_string()))
    );
    assert!(instance.has_had_data() && instance.label().people() == [id("bob")].into());

    rig.data().is_log_down = true;
    assert!(matches!(read(&instance, "charts/bob").await, Err(InstanceError::Unavailable(_))));
}

#[tokio::test(start_paused = true)]
async fn a_forbidden_person_and_an_unknown_one_are_refused_alike() {
    let rig = Rig::new().await;
    let instance = rig.instance("ann", "chart").await;
    let [forbidden, unknown] =
        [read(&instance, "charts/bob").await, read(&instance, "charts/zed").await];
    assert_eq!(forbidden.unwrap_err().to_string(), unknown.unwrap_err().to_string());
    assert_eq!(
        rig.take_log(),
        ["refused get ann chart [medical:bob]", "refused get ann chart [medical:?]"]
    );
    assert!(instance.label().is_empty() && !instance.has_had_data());
}

#[tokio::test(start_paused = true)]
async fn an_apps_own_text_is_cut_short_in_the_log() {
    let rig = Rig::new().await;
    let instance = rig.instance("ann", "chart").await;
    read(&instance, &"é".repeat(5000)).await.unwrap_err();
    let entry = rig.take_entries().remove(0);
    assert_eq!(entry.target.unwrap(), "é".repeat(1024));
    assert!((2000..=2048).contains(&entry.reason.unwrap().len()));
}

#[tokio::test(start_paused = true)]
async fn a_spare_is_refused_all_data() {
    let rig = Rig::new().await;
    let spare = rig.runtime.spare("chart");
    assert!(matches!(read(&spare, "news").await, Err(InstanceError::Unclaimed)));

    assert!(!spare.is_bound() && spare.whoami().unwrap() == (Principal::default(), Vec::new()));
    spare.mark_gone();
    assert!(spare.has_ended());
}

#[tokio::test(start_paused = true)]
async fn listings_are_reads_too() {
    let rig = Rig::new().await;
    let instance = rig.instance("meg", "chart").await;
    assert_eq!(
        instance.keys(&at("charts/ann"), None, String::new(), 9).await.unwrap()[0].0,
        "charts/1"
    );
    assert_eq!(
        instance.children(&at("charts/bob"), Some(key()), String::new(), 9).await.unwrap(),
        ["charts/2"]
    );
    assert_eq!(
        rig.take_log(),
        ["read list meg chart [medical:ann]", "read list meg chart [medical:bob]"]
    );
}

#[tokio::test(start_paused = true)]
async fn look_ups_in_one_directory_share_an_entry_for_a_minute() {
    let rig = Rig::new().await;
    let instance = rig.instance("meg", "chart").await;
    let entries_for = async |address| {
        assert!(instance.look(&at(address), key()).await.unwrap().is_some());
        rig.take_log().len()
    };
    rig.data().is_log_down = true;
    instance.look(&at("charts/ann"), key()).await.unwrap_err();
    rig.data().is_log_down = false;
    assert_eq!([entries_for("charts/ann").await, entries_for("charts/bob").await], [1, 1]);
    sleep(59_999 * MS).await;
    assert_eq!(entries_for("charts/ann").await, 0);
    read(&instance, "charts/ann").await.unwrap();
    assert_eq!(rig.take_log().len(), 1);
    sleep(MS).await;
    assert_eq!(entries_for("charts/ann").await, 1);
}

#[tokio::test(start_paused = true)]
async fn an_instance_learns_of_directories_within_its_ceiling_only() {
    let rig = Rig::new().await;
    let anns = rig.instance("ann", "chart").await;
    assert_eq!(anns.collections().unwrap(), ["charts", "news", "notes"]);
    assert_eq!(anns.people("charts", None, 9).await.unwrap(), ["ann"]);
    anns.check_reachable(&at("charts/ann")).await.unwrap();
    assert!(rig.take_log().is_empty() && anns.label().is_empty());
    anns.check_reachable(&at("charts/bob")).await.unwrap_err();
    anns.people("other", None, 9).await.unwrap_err();
    assert_eq!(
        rig.take_log(),
        ["refused look ann chart [medical:bob]", "refused list ann chart []"]
    );

    let dropbox = rig.instance("ann", "dropbox").await;
    let access = |instance: &Instance, name| instance.collection_access(name).unwrap();
    assert_eq!(
        access(&dropbox, "charts"),
        CollectionAccess { is_personal: true, reads: false, writes: true }
    );
    assert_eq!(
        access(&anns, "news"),
        CollectionAccess { is_personal: false, reads: true, writes: true }
    );
}

#[tokio::test(start_paused = true)]
async fn a_long_list_of_people_is_whole_and_in_order() {
    let rig = Rig::new().await;
    let names: Vec<_> = (0..2500).map(|number| format!("p{number:04}")).collect();
    rig.write(|data| {
        for (number, name) in (100..).zip(&names) {
            data.people
                .insert(UserId(number), (data.revision, Some(person(UserId(number), name, &[]))));
        }
    });
    rig.admin.refresh().await.unwrap();
    let instance = rig.instance("meg", "chart").await;
    assert_eq!(instance.people("charts", Some("o".into()), 9999).await.unwrap(), names);
    assert_eq!(instance.people("charts", Some("o".into()), 1030).await.unwrap(), names[..1030]);
}

#[tokio::test(start_paused = true)]
async fn each_member_of_a_class_is_logged_as_a_reader_before_the_data_can_reach_them() {
    let rig = Rig::new().await;
    let megs = rig.open("meg", "ward").await;
    let ward = megs.instance.clone().unwrap();
    let principal = Principal {
        user: None,
        roles: vec!["medic".into(), "staff".into()],
        level: "public".into(),
    };
    assert_eq!(ward.whoami().unwrap().0, principal);
    assert_eq!(rig.take_log(), ["use first request meg ward []"]);
    drop(rig.open("meg", "ward").await);
    read(&ward, "charts/ann").await.unwrap();
    assert_eq!(
        rig.take_log(),
        ["read get - ward [medical:ann]", "read served meg ward [medical:ann]"]
    );
    read(&ward, "charts/ann").await.unwrap();
    assert_eq!(rig.take_log(), ["read get - ward [medical:ann]"]);

    // An entry that was not written is owed still.
    rig.data().is_log_down = true;
    assert!(rig.rejection("max", "ward", "/").await.is_some());
    rig.data().is_log_down = false;
    drop(rig.open("max", "ward").await);
    assert_eq!(
        rig.take_log(),
        ["use first request max ward []", "read served max ward [medical:ann]"]
    );

    drop(megs);
    read(&ward, "charts/bob").await.unwrap();
    assert_eq!(rig.take_log(), ["read get - ward [medical:bob]"]);
    rig.open("meg", "ward").await;
    assert_eq!(rig.take_log(), ["read served meg ward [medical:bob]"]);

    rig.data().used_shares.push((Author::App("ward".into()), Share::Ordinary));
    assert!(read(&ward, "news").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_write_is_stored_in_its_users_name_and_never_under_a_lower_label() {
    let rig = Rig::new().await;
    rig.reload(&config_with("levels =", "record_quota = \"1MiB\"\nlevels =")).await;
    let instance = rig.instance("meg", "chart").await;
    assert_eq!(instance.quota().unwrap(), (id("meg"), Some(1 << 20)));
    delete(&instance, "charts/ann").await.unwrap();
    assert_eq!(
        rig.data().committed,
        [(charts("ann"), charts("ann"), Some("meg".into()), id("meg"))]
    );
    for address in ["charts/bob", "news"] {
        assert!(matches!(
            delete(&instance, address).await,
            Err(InstanceError::Refused(Refusal::WouldLeak(_)))
        ));
    }
    let expected = [
        "write delete meg chart [medical:ann]",
        "refused delete meg chart [medical:bob]",
        "refused delete meg chart []",
    ];
    assert_eq!(rig.take_log(), expected);
    assert_eq!(rig.data().committed.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_rename_needs_the_same_label_at_both_ends() {
    let rig = Rig::new().await;
    let instance = rig.instance("meg", "chart").await;
    let rename = async |to: &str| {
        let edit = Edit::Rename { to: RecordKey::new("b").unwrap(), replace: false };
        instance.edit(&at("charts/ann"), key(), edit, Some(&at(to)), Durability::Now).await
    };
    rename("charts/bob").await.unwrap_err();
    rename("notes/ann").await.unwrap();
    assert_eq!(
        rig.data().committed[0].1,
        RecordSet { collection: "notes".into(), ..charts("ann") }
    );
    assert_eq!(rig.take_entries()[1].target.as_deref(), Some("charts/ann/a to notes/ann/b"));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_waits_is_decided_again_when_it_commits() {
    let rig = Rig::new().await;
    let instance = rig.instance("meg", "chart").await;
    // The write waits for the database while the instance reads what the write's address may not hold.
    rig.data().delays = (10 * MS, 10 * MS);
    let read_meanwhile = async {
        sleep(MS).await;
        read(&instance, "charts/ann").await.unwrap();
    };
    let (written, ()) = tokio::join!(delete(&instance, "news"), read_meanwhile);
    assert!(matches!(written, Err(InstanceError::Refused(Refusal::WouldLeak(_)))));
    assert!(rig.take_log().contains(&"refused delete meg chart []".to_owned()));

    let end_meanwhile = async {
        sleep(MS).await;
        instance.end();
    };
    let (written, ()) = tokio::join!(delete(&instance, "charts/ann"), end_meanwhile);
    assert!(matches!(written, Err(InstanceError::Ended)) && rig.data().committed.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_conflict_counts_as_a_read() {
    let rig = Rig::new().await;
    let instance = rig.instance("meg", "chart").await;
    rig.data().has_conflict = true;
    assert!(matches!(
        delete(&instance, "charts/ann").await,
        Err(InstanceError::Conflict(Conflict::Exists))
    ));
    assert_eq!(rig.take_log(), ["read look meg chart [medical:ann]"]);
}

#[tokio::test(start_paused = true)]
async fn asking_whether_a_write_is_allowed_raises_nothing() {
    let rig = Rig::new().await;
    let instance = rig.instance("ann", "chart").await;
    instance.check_writes_anything().unwrap();
    instance.check_write(&at("charts/ann"), None, WriteIntent::Write).await.unwrap();
    instance.check_write(&at("charts/bob"), None, WriteIntent::Probe).await.unwrap_err();
    assert!(instance.can_write(&charts("ann")) && !instance.can_write(&charts("bob")));
    assert!(instance.label().is_empty() && rig.take_log().is_empty());
    instance.check_write(&at("charts/bob"), Some(&key()), WriteIntent::Write).await.unwrap_err();
    assert_eq!(rig.take_log(), ["refused put ann chart [medical:bob]"]);
    assert!(rig.instance("ann", "helper").await.check_writes_anything().is_err());
}

#[tokio::test(start_paused = true)]
async fn only_an_instance_that_has_read_a_directory_sees_the_locks_there() {
    let rig = Rig::new().await;
    let sees_locks =
        |instance: &Instance, address| instance.record_set_for_locks(&at(address)).unwrap().1;
    let reader = rig.instance("meg", "chart").await;
    assert!(!sees_locks(&reader, "charts/ann"));
    read(&reader, "charts/ann").await.unwrap();
    assert!(sees_locks(&reader, "charts/ann") && !sees_locks(&reader, "charts/bob"));
    let writer = rig.instance("ann", "dropbox").await;
    delete(&writer, "charts/ann").await.unwrap();
    assert_eq!(writer.record_set_for_locks(&at("charts/ann")).unwrap(), (charts("ann"), false));
}

#[test]
fn an_instance_is_told_the_kind_of_a_failure_but_none_of_the_stores_details() {
    let told = |error: store::Error| InstanceError::from(error);
    assert!(matches!(told(store::Error::TooLarge), InstanceError::TooLarge));
    assert!(matches!(told(store::Error::OverQuota), InstanceError::OverQuota));
    assert!(matches!(told(store::Error::Full), InstanceError::DiskFull(_)));
    assert!(told(store::Error::Busy).to_string().contains("busy"));
    assert!(!told(store::Error::Database("table secrets".into())).to_string().contains("secrets"));
    let unlogged = |error| InstanceError::from(AuditError::Failed(Arc::new(error)));
    assert!(matches!(unlogged(store::Error::Full), InstanceError::DiskFull(_)));
    assert!(matches!(unlogged(store::Error::Busy), InstanceError::Unavailable(_)));
    assert!(matches!(EditError::Interrupted.into(), InstanceError::Unavailable(_)));
}
