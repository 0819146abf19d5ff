//! What a service may be sent, by an instance and by a spare.

use ppce_policy::*;

use crate::clinic::*;
use crate::model::set;

fn rules_for(methods: &[&str]) -> HttpRules {
    HttpRules { methods: set(methods), path: "/v2".into() }
}

#[test]
fn a_request_needs_a_listed_method_and_a_path_under_the_url() {
    let rules = rules_for(&["GET"]);
    for path in ["/v2", "/v2/", "/v2/a/.well-known/b%20c", "/v2/@scope%2fname", "/v2/a..b"] {
        assert_eq!(rules.check("GET", path), Ok(()), "{path}");
    }
    assert_eq!(rules.check("get", "/v2"), Err(RequestRefusal::Method));
    for path in ["/", "/v20", "/V2", "/x/v2"] {
        assert_eq!(rules.check("GET", path), Err(RequestRefusal::Path), "{path}");
    }
    assert!(
        rules.is_read_only()
            && rules_for(&["HEAD"]).is_read_only()
            && !rules_for(&["GET", "POST"]).is_read_only()
    );
}

#[test]
fn no_reading_of_a_path_may_leave_the_url() {
    for path in [
        "/v2/..",
        "/v2/../a",
        "/v2/%2e%2E/a",
        "/v2/%252e%252e/a",
        "/v2/..;/a",
        "/v2/a%2f..%2f..",
        "/v2/..%5ca",
        "/v2/.%20./a",
        "/v2/%c0%ae",
        "/v2/%ef%bc%8e%ef%bc%8e/a",
        "/v2/%u002e",
        "/v2/a%00",
        "/v2/..%3f",
        "//v2",
        "*",
        "/v2/%2525252525",
    ] {
        assert_eq!(
            rules_for(&["GET"]).check("GET", path),
            Err(RequestRefusal::AmbiguousPath),
            "{path}"
        );
    }
}

#[test]
fn a_mirror_may_be_sent_a_level_that_its_responses_do_not_carry() {
    let mut model = clinic();
    let internal = model.policy.label("internal").unwrap();
    let plain = journal(Per::User, "care");
    let labelled = App { label: internal.clone(), ..plain.clone() };
    let connect = |model: &crate::model::Model, app: &App| {
        let admission = model.evaluator().admit(app, Some(&model.users[MEDIC]), None).unwrap();
        let mut flow = Flow::new(&admission);
        flow.connect(&model.ceiling(admission.key(), app), app, "db").map(|_| flow.label().clone())
    };
    assert_eq!(connect(&model, &labelled), Err(Refusal::WouldLeak("internal".into())));
    model.policy.services.get_mut("db").unwrap().receives = internal.clone();
    assert_eq!(connect(&model, &labelled), Ok(internal));
    assert_eq!(connect(&model, &plain), Ok(Label::default()));
}

#[test]
fn a_spare_uses_only_a_service_that_holds_nothing_and_has_the_apps_label() {
    let model = clinic();
    let internal = || model.policy.label("internal").unwrap();
    let service = Service { label: internal(), holds: set(&[]), receives: Label::default() };
    let app = App { label: internal(), ..App::default() };
    assert!(service.admits_spares_of(&app) && !service.admits_spares_of(&App::default()));
    assert!(!Service { label: Label::default(), ..service.clone() }.admits_spares_of(&app));
    assert!(!Service { holds: set(&["training"]), ..service.clone() }.admits_spares_of(&app));
    assert!(
        !Service { receives: model.policy.label("board").unwrap(), ..service }
            .admits_spares_of(&app)
    );
}

#[test]
fn a_spares_connection_is_kept_only_while_the_label_allows_it() {
    let mut model = clinic();
    let service = Service { label: Label::default(), holds: set(&[]), receives: Label::default() };
    model.policy.services.insert("db".into(), service.clone());
    let app = journal(Per::User, "care");
    let admission = model.evaluator().admit(&app, Some(&model.users[MEDIC]), None).unwrap();
    let mut flow = Flow::new(&admission);
    let higher = Service { label: model.policy.label("internal").unwrap(), ..service.clone() };
    assert!(!flow.keep_connection("db", &higher) && flow.keep_connection("db", &service));
    let (effect, _) = flow.read(&model.ceiling(admission.key(), &app), &app, sessions(0)).unwrap();
    assert_eq!(effect.disconnect, ["db"]);
    assert!(!flow.keep_connection("db", &service));
}
