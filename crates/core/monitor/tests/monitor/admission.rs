//! Which requests are admitted, and what that puts into the audit log.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use clock::Clock;
use config::Backend;
use ppce_monitor::{Assignment, Rejection};
use store::{Author, Share};
use telemetry::{InstanceId, RequestId};
use tokio::time::sleep;

use crate::fake_runtime::FakeNode;
use crate::rig::{Rig, id, read, token};

const MS: Duration = Duration::from_millis(1);

#[tokio::test(start_paused = true)]
async fn a_permit_says_whose_request_it_is_and_only_the_first_is_logged() {
    let rig = Rig::new().await;
    let stream = rig.open("ann", "chart").await;
    assert_eq!(stream.permit.identity().unwrap().user.name, "ann");
    assert_eq!((stream.permit.level(), &*stream.permit.app().name), ("public", "chart"));
    rig.open("ann", "chart").await;
    assert_eq!(rig.take_log(), ["use first request ann chart []"]);
    assert_eq!(rig.data().look_ups, 1);
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_wrong_request_is_rejected_and_gets_no_instance() {
    let rig = Rig::new().await;
    assert_eq!(rig.rejection("nobody", "chart", "/").await, Some(Rejection::BadCredential));
    assert_eq!(rig.rejection("", "chart", "/").await, Some(Rejection::SignInNeeded));
    assert_eq!(rig.rejection("ann", "none", "/").await, Some(Rejection::NoSuchApp));
    assert_eq!(rig.rejection("ann", "person", "/of/%2562ob").await, Some(Rejection::AmbiguousPath));
    assert_eq!(rig.rejection("", "lobby", "/of/ann").await, Some(Rejection::NotAllowed));
    // None of those is logged or counted, or anybody could fill the log and slow others down.
    assert!(rig.take_log().is_empty() && rig.runtime.throttled.lock().is_empty());

    assert_eq!(rig.rejection("ned", "chart", "/").await, Some(Rejection::NotAllowed));
    assert_eq!(rig.rejection("ann", "person", "/of/bob").await, Some(Rejection::NotAllowed));
    assert_eq!(
        rig.take_log(),
        ["refused request ned chart []", "refused request ann person [medical:bob]"]
    );
    assert_eq!(*rig.runtime.throttled.lock(), [(Some(id("ned")), false), (Some(id("ann")), false)]);
    assert!(rig.runtime.instances.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_visitor_is_admitted_and_counted_without_an_entry() {
    let rig = Rig::new().await;
    assert!(rig.open("", "lobby").await.permit.identity().is_none());
    assert_eq!(*rig.runtime.throttled.lock(), [(None, true)]);
    assert!(rig.take_log().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_path_that_names_a_person_raises_the_label_and_is_logged_before_the_permit() {
    let rig = Rig::new().await;
    let instance = rig.instance("meg", "viewer").await;
    rig.data().delays = (MS, MS);
    rig.request("meg", "viewer", "/of/ann").await.unwrap();
    let entries = rig.take_entries();
    assert_eq!(
        entries.iter().map(crate::rig::summary).collect::<Vec<_>>(),
        ["read request meg viewer [medical:ann]"]
    );
    assert_eq!(entries[0].target.as_deref(), Some("/of/{person}"));
    assert_eq!(instance.whoami().unwrap().1, ["medical:ann"]);

    rig.data().is_log_down = true;
    assert_eq!(rig.rejection("meg", "viewer", "/of/ann").await, Some(Rejection::AuditLogDown));
    assert!(rig.rejection("meg", "viewer", "/").await.is_none());
    rig.data().is_log_backed_up = true;
    assert_eq!(rig.rejection("meg", "viewer", "/").await, Some(Rejection::AuditLogDown));
}

#[tokio::test(start_paused = true)]
async fn a_user_who_has_filled_a_share_of_the_log_is_stopped_unless_in_an_emergency() {
    let rig = Rig::new().await;
    let instance = rig.instance("ned", "helper").await;
    rig.data().used_shares.push((Author::User(id("ned")), Share::Ordinary));
    assert_eq!(rig.rejection("ned", "helper", "/").await, Some(Rejection::LogShareUsed));
    assert!(read(&instance, "charts/ned").await.is_err());
    assert!(!rig.admin.has_log_share(id("ned")) && rig.admin.has_log_share(id("ann")));
    rig.open_emergency("ned", "ann", 1000).await;
    assert!(rig.rejection("ned", "helper", "/").await.is_none());
    assert!(read(&instance, "charts/ned").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_runtime_that_offers_the_wrong_instance_is_not_believed() {
    let rig = Rig::new().await;
    let anns = rig.instance("ann", "chart").await;
    let anns_other_app = rig.instance("ann", "helper").await;
    let callee = crate::calls::call(&rig, &anns_other_app, "chart", "/").await.unwrap().1;
    for (user, instance) in [("bob", &anns), ("ann", &anns_other_app), ("ann", &callee)] {
        *rig.runtime.next_assignment.lock() = Some(Assignment::Instance(instance.monitor.clone()));
        assert_eq!(rig.rejection(user, "chart", "/").await, Some(Rejection::NotAllowed));
    }
    *rig.runtime.next_assignment.lock() =
        Some(Assignment::Instance(rig.runtime.spare("chart").monitor));
    assert_eq!(rig.rejection("ann", "chart", "/").await, Some(Rejection::InstanceEnded));
}

pub fn backend(rig: &Rig, level: &str, is_new_user: bool) {
    let backend = Arc::new(Backend { address: "10.0.0.1:80".into(), level: level.into() });
    *rig.runtime.next_assignment.lock() =
        Some(Assignment::Backend { id: InstanceId::random(), backend, is_new_user });
}

#[tokio::test(start_paused = true)]
async fn a_backend_serves_only_its_own_level() {
    let rig = Rig::new().await;
    backend(&rig, "secret", true);
    assert_eq!(rig.rejection("ann", "legacy", "/").await, Some(Rejection::NotAllowed));
    for is_new_user in [true, false] {
        backend(&rig, "public", is_new_user);
        rig.open("ann", "legacy").await;
    }
    assert_eq!(rig.take_log(), ["use first request ann legacy []"]);
}

#[tokio::test(start_paused = true)]
async fn an_entry_has_the_purpose_of_its_app() {
    let rig = Rig::new().await;
    rig.reload(&crate::rig::config_with("[apps.chart]", "[apps.chart]\npurpose = \"care\"")).await;
    rig.rejection("ned", "chart", "/").await;
    read(&rig.open("ann", "chart").await.instance.unwrap(), "charts/ann").await.unwrap();
    let purposes: Vec<_> =
        rig.take_entries().into_iter().map(|entry| entry.purpose.unwrap()).collect();
    assert_eq!(purposes, ["care"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_user_who_was_added_or_changed_since_the_last_poll_is_known_at_once() {
    let rig = Rig::new().await;
    rig.write_user("ned", |person| _ = person.user.roles.insert("staff".into()));
    let instance = rig.instance("ned", "chart").await;
    assert_eq!(instance.whoami().unwrap().0.roles, ["nurse", "staff"]);
}

#[tokio::test(start_paused = true)]
async fn a_look_up_that_a_revocation_overtakes_is_not_cached() {
    let rig = Rig::new().await;
    // The store finds the token, and its response arrives only after the revocation is in force.
    rig.data().delays = (Duration::ZERO, 10 * MS);
    let revoke = async {
        sleep(MS).await;
        rig.data().delays = Default::default();
        rig.write(|data| _ = data.tokens.remove(&token("ann")));
        rig.admin.refresh().await.unwrap();
    };
    let (rejection, ()) = tokio::join!(rig.rejection("ann", "chart", "/"), revoke);
    assert_eq!(rejection, Some(Rejection::BadCredential));
}

#[tokio::test(start_paused = true)]
async fn a_credential_ends_at_the_second_of_its_expiry() {
    let rig = Rig::new().await;
    rig.data().tokens.insert(token("ann"), (id("ann"), Some(rig.clock.now() + 10)));
    let (anns, bobs) = (rig.open("ann", "chart").await, rig.open("bob", "chart").await);
    sleep(9999 * MS).await;
    rig.admin.refresh().await.unwrap();
    assert!(rig.rejection("ann", "chart", "/").await.is_none() && !anns.connection.is_aborted());
    sleep(MS).await;
    assert_eq!(rig.rejection("ann", "chart", "/").await, Some(Rejection::BadCredential));
    assert_eq!(
        rig.admin.request_gate().identify(&token("ann")).await.err(),
        Some(Rejection::BadCredential)
    );
    rig.admin.refresh().await.unwrap();
    assert!(anns.connection.is_aborted() && !bobs.connection.is_aborted());
}

#[tokio::test(start_paused = true)]
async fn a_credential_that_was_extended_without_a_revision_keeps_its_streams() {
    let rig = Rig::new().await;
    let extend = || rig.data().tokens.insert(token("ann"), (id("ann"), Some(rig.clock.now() + 10)));
    extend();
    let stream = rig.open("ann", "chart").await;
    for is_polled_first in [true, false] {
        sleep(9000 * MS).await;
        extend();
        sleep(1000 * MS).await;
        assert!(is_polled_first || rig.rejection("ann", "chart", "/").await.is_none());
        rig.admin.refresh().await.unwrap();
        assert!(!stream.connection.is_aborted());
    }
    sleep(9000 * MS).await;
    rig.admin.refresh().await.unwrap();
    assert!(stream.connection.is_aborted());
}

#[tokio::test(start_paused = true)]
async fn the_use_of_a_token_is_noted_once_a_minute() {
    let rig = Rig::new().await;
    let start = rig.clock.now();
    let mut noted = Vec::new();
    for wait in [0, 59, 1] {
        sleep(Duration::from_secs(wait)).await;
        rig.open("ann", "chart").await;
        noted.extend(rig.admin.take_token_uses().into_iter().map(|(_, time)| time - start));
    }
    assert_eq!(noted, [0, 60]);
}

#[tokio::test(start_paused = true)]
async fn a_node_decides_nothing_while_it_does_not_serve() {
    let node = Arc::new(FakeNode::default());
    let rig = Rig::on(node.clone()).await;
    let instance = rig.instance("ann", "chart").await;
    node.is_paused.store(true, SeqCst);
    assert_eq!(rig.rejection("ann", "chart", "/").await, Some(Rejection::NotServing));
    assert!(read(&instance, "charts/ann").await.is_err());
    node.resumes.store(true, SeqCst);
    assert!(rig.rejection("ann", "chart", "/").await.is_none());
    node.is_paused.store(true, SeqCst);
    assert!(read(&instance, "charts/ann").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn the_dispatcher_is_told_before_a_request_waits_for_the_store_or_the_cluster() {
    let node = Arc::new(FakeNode::default());
    let rig = Rig::on(node.clone()).await;
    let mut waits = Vec::new();
    // Only the first request has to look its token up in the store.
    for is_paused in [false, false, true] {
        node.is_paused.store(is_paused, SeqCst);
        rig.rejection("ann", "chart", "/").await;
        waits.push(std::mem::take(&mut *rig.runtime.waits.lock()));
    }
    assert_eq!(waits, [1, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_node_runs_no_instance_above_its_ceiling() {
    let rig =
        Rig::on(Arc::new(FakeNode { ceiling: Some("internal"), ..FakeNode::default() })).await;
    rig.change_user("ann", |person| person.user.level = Some("internal".into())).await;
    let instance = rig.instance("ann", "chart").await;
    rig.change_user("ann", |person| person.user.level = Some("secret".into())).await;
    assert!(instance.stopped().is_some());
    assert_eq!(rig.rejection("ann", "chart", "/").await, Some(Rejection::InstanceEnded));
}

#[tokio::test(start_paused = true)]
async fn an_instances_entry_names_its_request_only_if_there_is_no_doubt() {
    let rig = Rig::new().await;
    let request = async |number, app, is_permit_reused| {
        RequestId::scope(
            Some(RequestId(number)),
            rig.request_with("ann", app, "/", is_permit_reused),
        )
        .await
        .unwrap()
    };
    let instance = rig.instance("ann", "chart").await;
    let id_of_read = async || {
        read(&instance, "charts/ann").await.unwrap();
        rig.take_entries().pop().unwrap().request_id
    };
    let first = request(3, "chart", false).await;
    assert_eq!(id_of_read().await, Some(RequestId(3).to_string()));
    let second = request(5, "chart", false).await;
    assert_eq!(id_of_read().await, None);
    drop(first);
    assert_eq!(id_of_read().await, Some(RequestId(5).to_string()));
    drop(second);
    let _reused = request(6, "chart", true).await;
    assert_eq!(id_of_read().await, None);

    // An instance for one request serves no other, whatever its permit might be used for.
    let single = request(7, "lobby", true).await;
    single.instance.as_ref().unwrap().check_reachable(&crate::rig::at("news")).await.unwrap_err();
    let ids: Vec<_> =
        rig.take_entries().into_iter().map(|entry| entry.request_id.unwrap()).collect();
    assert_eq!(ids, [RequestId(7).to_string(), RequestId(7).to_string()]);
}

#[tokio::test(start_paused = true)]
async fn an_operator_starts_only_an_instance_that_its_user_could() {
    let rig = Rig::new().await;
    let start = |app, user| rig.admin.admit_user(app, user, |admitted| rig.runtime.claim(admitted));
    assert_eq!(start("chart", "ann").unwrap().id(), rig.instance("ann", "chart").await.id());
    let kinds = [("chart", "ned"), ("none", "ann"), ("chart", "nobody")]
        .map(|(app, user)| start(app, user).err().unwrap().kind());
    assert_eq!(kinds, [errors::Kind::Forbidden, errors::Kind::NotFound, errors::Kind::NotFound]);
}

#[tokio::test(start_paused = true)]
async fn a_request_without_an_id_does_not_get_that_of_another_users_request() {
    let rig = Rig::new().await;
    let _open = RequestId::scope(Some(RequestId(3)), rig.open("meg", "ward")).await;
    rig.take_log();
    rig.open("max", "ward").await;
    let ids: Vec<_> = rig.take_entries().into_iter().map(|entry| entry.request_id).collect();
    assert_eq!(ids, [None]);
}
