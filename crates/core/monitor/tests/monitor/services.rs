//! Connections to services.

use std::io::Write;
use std::os::unix::net::UnixStream;

use futures_util::FutureExt;
use policy::{Refusal, RequestRefusal};
use ppce_monitor::InstanceError;

use crate::rig::{CONFIG, Rig, config_with, read};

#[tokio::test(start_paused = true)]
async fn a_connection_is_closed_before_the_instance_gets_what_the_service_may_not() {
    let rig = Rig::new().await;
    let instance = rig.instance("ann", "chart").await;
    let permit = instance.connect("weather").await.unwrap();
    let (mut relayed, _far) = UnixStream::pair().unwrap();
    assert!(permit.attach_socket(relayed.try_clone().unwrap().into()));
    assert_eq!(
        (&*permit.settings().address, rig.take_log()),
        ("weather.example.org:80", vec!["connect connect ann chart []".into()])
    );
    read(&instance, "news").await.unwrap();
    assert!(!permit.is_revoked() && permit.until_revoked().now_or_never().is_none());

    // The read has been decided, and has not returned yet.
    rig.data().delays.0 = std::time::Duration::from_secs(1);
    assert!(read(&instance, "charts/ann").now_or_never().is_none());
    assert!(permit.is_revoked() && permit.until_revoked().now_or_never().is_some());
    assert!(relayed.write(b"late").is_err() && !permit.attach_socket(relayed.into()));
    assert!(instance.connect("weather").await.is_err() && instance.connect("lab").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_request_about_a_person_closes_only_the_services_that_are_not_trusted_with_it() {
    let rig = Rig::new().await;
    let instance = rig.instance("meg", "viewer").await;
    let [weather, lab] =
        [instance.connect("weather").await.unwrap(), instance.connect("lab").await.unwrap()];
    rig.request("meg", "viewer", "/of/ann").await.unwrap();
    assert!(weather.is_revoked() && !lab.is_revoked());
}

#[tokio::test(start_paused = true)]
async fn a_connection_shows_in_the_trail_of_the_one_person_whom_an_instance_is_for() {
    let rig = Rig::new().await;
    for (app, tags) in [("person", "medical:ann"), ("viewer", "")] {
        let instance = rig.request("meg", app, "/of/ann").await.unwrap().instance.unwrap();
        rig.take_log();
        instance.connect("lab").await.unwrap();
        assert_eq!(rig.take_log(), [format!("connect connect meg {app} [{tags}]")]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_ends_with_its_instance_or_with_its_services_settings() {
    let rig = Rig::new().await;
    let instance = rig.instance("ann", "chart").await;
    let old = instance.connect("weather").await.unwrap();
    rig.reload(CONFIG).await;
    assert!(!old.is_revoked());
    rig.reload(&config_with("weather.example.org", "rain.example.org")).await;
    let new = instance.connect("weather").await.unwrap();
    assert!(old.is_revoked() && !new.is_revoked());
    instance.end();
    assert!(new.is_revoked());
}

#[tokio::test(start_paused = true)]
async fn no_connection_is_made_without_its_entry() {
    let rig = Rig::new().await;
    let instance = rig.instance("ann", "chart").await;
    rig.data().is_log_down = true;
    assert!(instance.connect("weather").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_spare_uses_only_a_declared_service_that_holds_nothing() {
    let rig = Rig::new().await;
    let spare = rig.runtime.spare("viewer");
    let permits =
        [spare.connect("weather").await.unwrap(), spare.connect("weather").await.unwrap()];
    assert!(!permits[0].is_revoked() && rig.data().log[0].instance == Some(spare.id().to_string()));
    assert_eq!(rig.take_log(), ["connect connect - viewer []"; 2]);
    assert!(matches!(spare.connect("lab").await, Err(InstanceError::Refused(Refusal::NeedsUser))));
    for service in ["weather", "unknown"] {
        spare.refuse_request(service, RequestRefusal::Method).await;
    }
    assert_eq!(rig.take_log(), ["refused connect - viewer []", "refused send - viewer []"]);
    assert!(rig.runtime.spare("ward").connect("weather").await.is_err());
    spare.end();
    assert!(permits.iter().all(|permit| permit.is_revoked()));
    assert!(spare.connect("weather").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_spares_connection_ends_as_any_other_does() {
    let rig = Rig::new().await;
    let [claimed, ended, dropped] = ["chart", "chart", "viewer"].map(|app| rig.runtime.spare(app));
    let mut permits = Vec::new();
    for spare in [&claimed, &ended, &dropped] {
        permits.push(spare.connect("weather").await.unwrap());
    }
    let revoked = || Vec::from_iter(permits.iter().map(|permit| permit.is_revoked()));
    rig.admin.admit_user("chart", "ann", |admitted| claimed.bind(admitted)).unwrap();
    rig.reload(CONFIG).await;
    assert_eq!(revoked(), [false, false, false]);
    read(&claimed, "charts/ann").await.unwrap();
    assert_eq!(revoked(), [true, false, false]);
    ended.end();
    assert_eq!(revoked(), [true, true, false]);
    rig.reload(&config_with("uses = [\"weather\", \"lab\"]", "uses = [\"lab\"]")).await;
    assert_eq!(revoked(), [true, true, true]);
}

#[tokio::test(start_paused = true)]
async fn an_instance_keeps_its_latest_distinct_refusals() {
    let rig = Rig::new().await;
    let instance = rig.instance("ann", "chart").await;
    read(&instance, "charts/ann").await.unwrap();
    for _ in 0..3 {
        assert!(instance.connect("weather").await.is_err());
        instance.refuse_request("weather", RequestRefusal::Method).await;
    }
    let refusals = Vec::from_iter(instance.refusals().into_iter().map(|(refusal, _)| refusal));
    assert_eq!(
        refusals,
        [Refusal::Request(RequestRefusal::Method), Refusal::WouldLeak("medical:ann".into())]
    );
    for number in 0..20 {
        assert!(read(&instance, &format!("other{number}")).await.is_err());
    }
    assert_eq!(instance.refusals().len(), 10);
}
