//! `ppce logs`.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use config::Config;
use dispatcher::{LogChunk, LogPage, LogQuery};
use errors::{Context, Error};
use http::Method;
use serde::Serialize;
use telemetry::InstanceId;

use crate::cli::LogsArgs;
use crate::control::ControlClient;
use crate::print;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A line that is still unfinished at this length is printed as it is.
const MAX_LINE: usize = 64 << 10;

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    app: &'a str,
    instance: String,
    node: &'a str,
    user: Option<&'a str>,
    line: &'a str,
}

/// Joins chunks into lines, so that the lines of two instances never mix.
struct Printer {
    json: bool,
    /// Whether each line says where it is from.
    is_app: bool,
    /// For each instance, the start of a line and the chunk that it ends in.
    unfinished: HashMap<InstanceId, (Vec<u8>, LogChunk)>,
    text: String,
}

pub async fn run(
    config: &Config,
    LogsArgs { source, follow, json }: LogsArgs,
) -> Result<(), Error> {
    let mut query = LogQuery { source, after: BTreeMap::new() };
    let mut printer =
        Printer { json, is_app: false, unfinished: HashMap::new(), text: String::new() };
    loop {
        let control = ControlClient::connect(config).await?;
        let LogPage { is_app, chunks, after, has_more, running } =
            control.call(Method::POST, "/control/logs", &query).await?;
        printer.is_app = is_app;
        query.after = after;
        let is_quiet = chunks.is_empty();
        chunks.into_iter().try_for_each(|chunk| printer.add(chunk))?;
        let is_last = !has_more && (!follow || !is_app && running.is_empty() && is_quiet);
        printer.finish_lines(|id| is_last || !has_more && !running.contains(id))?;
        print::out(format_args!("{}", std::mem::take(&mut printer.text)))?;
        if is_last || print::is_stdout_closed() {
            return Ok(());
        } else if !has_more {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Printer {
    fn add(&mut self, chunk: LogChunk) -> Result<(), Error> {
        let mut bytes =
            self.unfinished.remove(&chunk.instance).map(|(bytes, _)| bytes).unwrap_or_default();
        STANDARD
            .decode_vec(&chunk.data, &mut bytes)
            .context("cannot read the server's response")?;
        let finished = match bytes.iter().rposition(|byte| *byte == b'\n') {
            _ if bytes.len() > MAX_LINE => bytes.len(),
            last => last.map_or(0, |last| last + 1),
        };
        let rest = bytes.split_off(finished);
        self.push(&bytes, &chunk)?;
        if !rest.is_empty() {
            self.unfinished.insert(chunk.instance, (rest, chunk));
        }
        Ok(())
    }

    fn finish_lines(&mut self, has_ended: impl Fn(&InstanceId) -> bool) -> Result<(), Error> {
        let mut ended: Vec<_> =
            self.unfinished.extract_if(|id, _| has_ended(id)).map(|(_, rest)| rest).collect();
        ended.sort_by_key(|(_, chunk)| chunk.time);
        ended.iter().try_for_each(|(bytes, chunk)| self.push(bytes, chunk))
    }

    fn push(&mut self, bytes: &[u8], chunk: &LogChunk) -> Result<(), Error> {
        let text = runtime::printable(bytes);
        if !self.json && !self.is_app {
            self.text += &text;
            return Ok(());
        }
        let time = humantime::format_rfc3339_millis(
            UNIX_EPOCH + Duration::from_millis(chunk.time.unsigned_abs()),
        );
        for line in text.lines() {
            let LogChunk { app, instance, node, user, .. } = chunk;
            self.text += &if self.json {
                print::json(&Line {
                    time: time.to_string(),
                    app,
                    instance: instance.to_string(),
                    node,
                    user: user.as_deref(),
                    line,
                })?
            } else {
                format!("{time} {instance} {line}")
            };
            self.text.push('\n');
        }
        Ok(())
    }
}
