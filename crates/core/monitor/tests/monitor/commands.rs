//! Commands that the operator or a job runs with a user's rights.

use errors::Error;
use policy::InstanceKey;
use ppce_monitor::CommandRequest;

use crate::fake_runtime::Instance;
use crate::rig::{Rig, id, read};

async fn run(
    rig: &Rig,
    app: &str,
    user: &str,
    with_home: bool,
) -> Result<(InstanceKey, Instance), Error> {
    let request = CommandRequest { app, user, operator: "root", with_home };
    let start = |admitted: &ppce_monitor::Admitted<'_>| {
        (admitted.admission().key().clone(), rig.runtime.claim(admitted))
    };
    rig.admin.admit_command(&request, ("exec", "ls"), start).await
}

#[tokio::test(start_paused = true)]
async fn a_command_has_an_instance_of_its_own_and_each_entry_names_the_operator() {
    let rig = Rig::new().await;
    let (key, instance) = run(&rig, "chart", "ann", false).await.unwrap();
    assert_eq!(key, InstanceKey::Fresh(Some(id("ann"))));
    assert!(
        read(&instance, "charts/ann").await.is_ok() && read(&instance, "charts/bob").await.is_err()
    );
    let entries = rig.take_entries();
    assert!(
        entries.len() == 3 && entries.iter().all(|entry| entry.operator.as_deref() == Some("root"))
    );
    assert_eq!(
        (entries[0].app.as_deref(), &entries[0].people[..]),
        (Some("chart"), &[id("ann").0][..])
    );
    assert_eq!(run(&rig, "notebook", "ann", true).await.unwrap().0, InstanceKey::User(id("ann")));
}

#[tokio::test(start_paused = true)]
async fn no_command_starts_without_the_users_right_or_without_its_entry() {
    let rig = Rig::new().await;
    assert!(run(&rig, "chart", "ned", false).await.is_err());
    rig.data().is_log_down = true;
    assert!(run(&rig, "chart", "ann", false).await.is_err());
    assert!(rig.runtime.instances.lock().is_empty());
}
