//! Runs the certified code of a release in a fresh instance, whose every connection is closed.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use bytes::Bytes;
use config::{App, Certified, Invalid};
use errors::{Error, Kind};
use http::header::{CONTENT_TYPE, HOST};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use release::CodeRunner;
use runtime::{Host, Launch, Machine, Version};

/// A unikernel holds its whole request in memory.
const MAX_POSTED: u64 = 256 << 20;

pub struct IsolatedRunner(pub Arc<Host>);

impl CodeRunner for IsolatedRunner {
    type Loaded = Version;

    async fn load(&self, app: &App) -> Result<Version, Invalid> {
        self.0.load(app).await
    }

    /// A command gets the input on its standard input, and a unikernel gets it as a request.
    async fn run(
        &self,
        code: &Version,
        settings: &Certified,
        input: File,
        output: &File,
    ) -> Result<Option<String>, Error> {
        let Certified { is_command, timeout, .. } = *settings;
        let streams = [input.as_fd(), output.as_fd()];
        let launch = Launch {
            streams: sandbox::Streams::Given(if is_command { &streams } else { &[] }),
            ..Launch::default()
        };
        let machine = code.launch(launch).await.map_err(|ending| ending.cause)?;
        let work = async {
            tokio::select! {
                biased;
                posted = post(&machine, &input, output), if !is_command => posted.map_err(Error::internal),
                ending = machine.run(drop) => match ending.failure {
                    None if is_command => Ok(None),
                    _ => Err(ending.cause),
                },
            }
        };
        let late = |_| {
            Err(Error::new(
                Kind::Timeout,
                format!("it took more than its `timeout` of {timeout:?}"),
            ))
        };
        tokio::time::timeout(timeout, work).await.unwrap_or_else(late).map_err(|cause| {
            let written = runtime::printable(&machine.output().bytes());
            Error::new(
                Kind::Upstream,
                format!("its code has failed\n  {cause}\n  {}", written.trim_end()),
            )
        })
    }
}

async fn post(
    machine: &Machine,
    mut input: &File,
    mut output: &File,
) -> Result<Option<String>, Box<dyn std::error::Error + Send + Sync>> {
    if input.metadata()?.len() > MAX_POSTED {
        return Err("a unikernel gets at most 256 MiB of records; use a command".into());
    }
    let mut lines = Vec::new();
    input.read_to_end(&mut lines)?;
    let is_spare = false;
    machine.ready(is_spare).await?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(machine.connect().await?)).await?;
    tokio::spawn(connection);
    let request =
        Request::post("/").header(HOST, "release").header(CONTENT_TYPE, "application/jsonl");
    let (head, mut body) =
        sender.send_request(request.body(Full::new(Bytes::from(lines)))?).await?.into_parts();
    if head.status != StatusCode::OK {
        return Err(format!("it answered {}", head.status).into());
    }
    while let Some(frame) = body.frame().await.transpose()? {
        if let Some(data) = frame.data_ref() {
            output.write_all(data)?;
        }
    }
    Ok(head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).map(str::to_owned))
}
