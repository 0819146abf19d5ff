//! Reads and writes that become durable only before the instance's output leaves.

use ppce_monitor::InstanceError;
use store::{Durability, Edit, Expect};

use crate::fake_runtime::Instance;
use crate::rig::{Rig, at, key, read};

async fn with_held_output(rig: &Rig, app: &str) -> Instance {
    let instance = rig.instance("ann", app).await;
    instance.note_output_is_held();
    instance
}

async fn delete(instance: &Instance, durability: Durability) -> Result<(), InstanceError> {
    let edit = Edit::Delete(Expect::Anything);
    instance.edit(&at("charts/ann"), key(), edit, None, durability).await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_read_returns_at_once_and_nothing_is_settled_or_written_until_it_is_logged() {
    let rig = Rig::new().await;
    let instance = with_held_output(&rig, "chart").await;
    rig.data().is_log_down = true;
    instance.settle().await.unwrap();
    read(&instance, "charts/ann").await.unwrap();
    instance.settle().await.unwrap_err();
    delete(&instance, Durability::Deferred).await.unwrap_err();
    assert!(!instance.is_settled() && rig.data().committed.is_empty());
    rig.data().is_log_down = false;
    instance.settle().await.unwrap();
    assert!(instance.is_settled());
    assert_eq!(rig.data().log.last().unwrap().action, "get");
}

#[tokio::test(start_paused = true)]
async fn only_a_write_that_may_be_deferred_is_and_settling_syncs_it() {
    let rig = Rig::new().await;
    let instance = rig.instance("ann", "chart").await;
    delete(&instance, Durability::Deferred).await.unwrap();
    instance.note_output_is_held();
    delete(&instance, Durability::Now).await.unwrap();
    assert!(instance.is_settled() && rig.data().deferred_edits == 0);
    delete(&instance, Durability::Deferred).await.unwrap();
    assert!(!instance.is_settled() && rig.data().deferred_edits == 1);
    instance.settle().await.unwrap();
    assert!(instance.is_settled() && rig.data().deferred_edits == 0);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_deferred_with_a_home_or_a_failing_log() {
    let rig = Rig::new().await;
    let instance = with_held_output(&rig, "notebook").await;
    rig.data().is_log_backed_up = true;
    read(&instance, "charts/ann").await.unwrap();
    assert!(instance.is_settled());
    rig.data().is_log_backed_up = false;
    read(&instance, "charts/ann").await.unwrap();
    assert!(!instance.is_settled());
    instance.open_home().await.unwrap();
    read(&instance, "charts/ann").await.unwrap();
    assert!(instance.is_settled());
}

#[tokio::test(start_paused = true)]
async fn nobody_is_shown_another_instances_write_before_it_is_synced() {
    let rig = Rig::new().await;
    let writer = with_held_output(&rig, "chart").await;
    let reader = rig.instance("ann", "notebook").await;
    delete(&writer, Durability::Deferred).await.unwrap();
    read(&reader, "charts/ann").await.unwrap();
    assert_eq!(rig.data().deferred_edits, 0);
    reader.note_output_is_held();
    delete(&writer, Durability::Deferred).await.unwrap();
    read(&reader, "charts/ann").await.unwrap();
    assert_eq!(rig.data().deferred_edits, 1);
    reader.settle().await.unwrap();
    assert_eq!(rig.data().deferred_edits, 0);
}
