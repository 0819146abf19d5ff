//! Which instance may take over the process of another.

use crate::rig::Rig;

#[tokio::test(start_paused = true)]
async fn a_process_passes_only_from_a_finished_request_to_one_of_the_same_user_and_app() {
    let rig = Rig::new().await;
    let first = rig.instance("ann", "lobby").await;
    assert!(!first.pass_on_to(&rig.runtime.spare("lobby")));
    first.mark_gone();
    assert!(first.pass_on_to(&rig.runtime.spare("lobby")));
    assert!(first.pass_on_to(&rig.instance("ann", "lobby").await.monitor));
    assert!(!first.pass_on_to(&rig.instance("bob", "lobby").await.monitor));
    assert!(!first.pass_on_to(&rig.runtime.spare("chart")));

    let lasting = rig.instance("ann", "chart").await;
    lasting.mark_gone();
    assert!(!lasting.pass_on_to(&rig.runtime.spare("chart")));
}

#[tokio::test(start_paused = true)]
async fn an_instance_in_one_users_process_is_not_bound_to_another() {
    let rig = Rig::new().await;
    let first = rig.instance("ann", "lobby").await;
    first.mark_gone();
    let successor = rig.runtime.spare("lobby");
    assert!(first.pass_on_to(&successor));
    let request =
        ppce_monitor::CommandRequest { app: "lobby", user: "bob", operator: "", with_home: false };
    let bind = |admitted: &ppce_monitor::Admitted<'_>| successor.bind(admitted);
    rig.admin.admit_command(&request, ("exec", "ls"), bind).await.unwrap();
    assert!(!successor.is_bound());
}
