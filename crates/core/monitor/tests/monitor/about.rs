//! Several patterns, aliases and backends in `about`.

use ppce_monitor::Rejection;

use crate::admission::backend;
use crate::rig::{CONFIG, Rig};

async fn rig() -> Rig {
    let rig = Rig::new().await;
    let more = r#"about = [
            { path = "/of/{person}", category = "medical" },
            { path = "/chart/{alias}", category = "medical" },
            { path = "/*/*/pay/{person}", category = "salary" },
        ]
        [categories.salary]
        read = ["self"]"#;
    rig.reload(&format!("{CONFIG}{more}")).await;
    rig.change_user("ann", |ann| _ = ann.aliases.insert("P-1".into())).await;
    rig
}

async fn request(rig: &Rig, user: &str, path: &str) -> Option<Rejection> {
    backend(rig, "public", false);
    rig.rejection(user, "legacy", path).await
}

#[tokio::test(start_paused = true)]
async fn a_pattern_for_an_alias_takes_no_name_and_all_patterns_must_agree() {
    let rig = rig().await;
    for path in ["/of/ann", "/of/P-1", "/chart/p-1", "/chart/P-1/pay/ann"] {
        assert_eq!(request(&rig, "ann", path).await, None, "{path}");
    }
    assert_eq!(request(&rig, "ann", "/chart/ann").await, Some(Rejection::NotAllowed));
    assert_eq!(request(&rig, "meg", "/of/ann/pay/ann").await, Some(Rejection::NotAllowed));
    assert_eq!(request(&rig, "ann", "/of/ann/pay/bob").await, Some(Rejection::AmbiguousPath));
}

#[tokio::test(start_paused = true)]
async fn a_backend_gets_a_request_about_a_person_only_once_that_is_on_record() {
    let rig = rig().await;
    rig.open_emergency("ned", "ann", 1000).await;
    for (user, path) in [("ann", "/a/b/pay/ann"), ("ned", "/of/ann"), ("ann", "/other")] {
        assert_eq!(request(&rig, user, path).await, None);
    }
    let entries = rig.take_entries().into_iter();
    let entries = Vec::from_iter(
        entries.map(|entry| (entry.target.unwrap(), entry.tags.concat(), entry.emergency)),
    );
    assert_eq!(
        entries,
        [
            ("/*/*/pay/{person}".into(), "salary:ann".into(), false),
            ("/of/{person} /chart/{alias}".into(), "medical:ann".into(), true)
        ]
    );
    rig.data().is_log_down = true;
    assert_eq!(request(&rig, "ann", "/of/ann").await, Some(Rejection::AuditLogDown));
}
