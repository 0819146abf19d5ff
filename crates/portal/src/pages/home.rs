//! Her apps, and her running instances.

use askama::Template;
use serde::Deserialize;
use web::Answer;

use super::Desk;
use crate::api::input::{At, Posted};
use crate::api::me::{self, MyApp, MyInstance};

#[derive(Template)]
#[template(path = "home.html")]
struct Home {
    apps: Vec<MyApp>,
    instances: Vec<MyInstance>,
}

#[derive(Deserialize)]
pub(super) struct Stop {
    target: String,
}

pub(super) async fn show(desk: Desk) -> Answer {
    let (apps, instances) =
        (me::apps(desk.caller.clone()).await.0, me::instances(desk.caller.clone()).await.0);
    desk.page("Your apps", &Home { apps, instances })
}

pub(super) async fn stop(desk: Desk, Posted(Stop { target }): Posted<Stop>) -> Answer {
    match me::stop(desk.caller.clone(), At(target)).await {
        Ok(_) => desk.back("stopped"),
        Err(fault) => show(desk.failed(fault)).await,
    }
}
