use config::Config;
use http::Method;
use portal::api::{InstanceRow, NewInstance};

use crate::control::{Control, segment};
use crate::{Error, print};

const INSTANCES: &str = "/api/v1/instances";

pub async fn list(config: &Config, json: bool) -> Result<(), Error> {
    let rows: Vec<InstanceRow> =
        Control::connect(config).await?.ask(Method::GET, INSTANCES, &()).await?;
    let cells = |row: &InstanceRow| {
        let (user, pid) =
            (row.user.clone().unwrap_or_default(), row.pid.map(|pid| pid.to_string()));
        [
            row.id.clone(),
            row.app.clone(),
            row.state.clone(),
            user,
            row.label.join(", "),
            pid.unwrap_or_default(),
        ]
    };
    if config.cluster.is_none() {
        return print::list(&rows, json, ["ID", "APP", "STATE", "USER", "LABEL", "PID"], cells);
    }
    print::list(&rows, json, ["ID", "APP", "STATE", "USER", "LABEL", "PID", "NODE"], |row| {
        let [id, app, state, user, label, pid] = cells(row);
        [id, app, state, user, label, pid, row.node.clone()]
    })
}

pub async fn start(config: &Config, app: String, user: Option<String>) -> Result<(), Error> {
    let control = Control::connect(config).await?;
    let row: InstanceRow = control.ask(Method::POST, INSTANCES, &NewInstance { app, user }).await?;
    say!("{}", row.id)
}

pub async fn stop(config: &Config, id: &str, drain: bool) -> Result<(), Error> {
    let path = format!("{INSTANCES}/{}?drain={drain}", segment(id));
    Control::connect(config).await?.send(Method::DELETE, &path, &()).await.map(drop)
}

pub async fn logs(config: &Config, id: &str) -> Result<(), Error> {
    let path = format!("/control/output/{}", segment(id));
    let output = Control::connect(config).await?.send(Method::GET, &path, &()).await?;
    print::out(format_args!("{}", runtime::printable(&output)))
}
