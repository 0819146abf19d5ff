use std::net::SocketAddr;
use std::time::{Duration, Instant};

use http::Request;
use http::header::{AUTHORIZATION, HOST};
use http_body_util::Full;
use tokio::net::TcpStream;

use super::trial::{Trial, TrialUser};
use crate::server::Hangup;
use crate::{Error, control};

const CONFIGURATION: &str = r#"
[apps.shared]
unikernel = "builtin:leaky"
per = "class"
idle = "12h"

[apps.private]
unikernel = "builtin:leaky"
per = "user"

[apps.hello]
unikernel = "builtin:hello"
per = "request"
"#;

pub async fn demo(listen: Option<SocketAddr>) -> Result<(), Error> {
    let trial = Trial::new(CONFIGURATION)?;
    let (server, users) = trial.start(listen, &[], None).await?;
    let url = |app| format!("http://{app}.localhost:{}/", server.address.port());
    say!(
        "A tax office's app has a bug: its page cache ignores who is asking. Its data is synthetic."
    )?;
    say!("ppce serves it twice, and has just asked each for its front page.")?;
    for (app, how) in
        [("shared", "one instance for both users"), ("private", "an instance per user")]
    {
        say!("\n{}  ({how})", url(app))?;
        for user in &users {
            let (title, took) = visit(server.address, app, user).await?;
            let verdict = if title.ends_with(user.name) { "" } else { "  <- leaked" };
            say!("  {:<5} sees {title:?} after {took:.1?}{verdict}", user.name)?;
        }
    }
    say!("\n{}  (an instance per request, so its count never passes 1)", url("hello"))?;
    trial.introduce(&users, &url("private"))?;
    server.run(Hangup::Stop).await
}

/// The heading of an app's front page as `user` gets it, and how long that took.
async fn visit(
    address: SocketAddr,
    app: &str,
    user: &TrialUser,
) -> Result<(String, Duration), Error> {
    let request = Request::get("/").header(HOST, format!("{app}.localhost"));
    let request = request
        .header(AUTHORIZATION, format!("Bearer {}", user.token.expose()))
        .body(Full::default())?;
    let start = Instant::now();
    let answer = control::exchange(TcpStream::connect(address).await?, request).await?;
    let page = String::from_utf8_lossy(answer.body());
    let title = page.split_once("<h1>").and_then(|(_, rest)| rest.split_once("</h1>"));
    let failed = || {
        Error::failed(format!(
            "the demo's app answered {}\n  help: see `ppce doctor`",
            answer.status()
        ))
    };
    Ok((title.ok_or_else(failed)?.0.to_owned(), start.elapsed()))
}
