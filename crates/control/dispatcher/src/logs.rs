//! Reads the output of one instance, or of all instances of an app, on all nodes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use audit::Actor;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use errors::{Error, Kind};
use futures_util::future::try_join_all;
use monitor::{Administration, InstanceMonitor};
use policy::{InstanceKey, Label};
use runtime::Output;
use serde::{Deserialize, Serialize};
use telemetry::InstanceId;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::dispatcher::Dispatcher;
use crate::node::{Call, LogQuery};
use crate::outputs::InstanceOutput;

/// About the most output that one node returns at a time.
const MAX_PAGE: usize = 16 << 20;
/// While an operator follows an instance whose label stays the same, one audit entry covers this long.
const AUDIT_INTERVAL: Duration = Duration::from_secs(60);
/// Limits the notices of server errors that are on their way to other nodes.
static NOTICES: Semaphore = Semaphore::const_new(16);

#[derive(Default, Serialize, Deserialize)]
pub struct LogPage {
    /// Whether `source` named an app.
    pub is_app: bool,
    /// Oldest first.
    pub chunks: Vec<LogChunk>,
    /// The `after` of the next query.
    pub after: BTreeMap<String, u64>,
    pub has_more: bool,
    /// The instances that may write more.
    pub running: Vec<InstanceId>,
}

#[derive(Serialize, Deserialize)]
pub struct LogChunk {
    /// In milliseconds since 1970.
    pub time: i64,
    pub app: String,
    pub instance: InstanceId,
    pub node: String,
    pub user: Option<String>,
    /// The bytes, in Base64.
    pub data: String,
}

impl Dispatcher {
    /// The monitor allows this to the operator only, and audit-logs it as a read of each instance. Asking
    /// for the monitor's handle keeps the portal, which has a dispatcher, from calling this.
    pub async fn logs(
        &self,
        _: &Administration,
        query: LogQuery,
        by: &Actor,
    ) -> Result<LogPage, Error> {
        let call = Call::Logs { query: query.clone(), by: by.into() };
        let (own, others) = tokio::join!(self.local_logs(&query, by), self.call_all(&call));
        let mut all: Option<LogPage> = None;
        for result in [own].into_iter().chain(others.into_iter().map(|(_, result)| result)) {
            let page = match result {
                Err(error) if error.kind() == Kind::NotFound => continue,
                result => result?,
            };
            let all = all.get_or_insert_with(|| LogPage {
                after: query.after.clone(),
                ..LogPage::default()
            });
            all.is_app |= page.is_app;
            all.has_more |= page.has_more;
            all.chunks.extend(page.chunks);
            all.after.extend(page.after);
            all.running.extend(page.running);
        }
        let mut all = all.ok_or_else(|| self.no_source(&query.source))?;
        all.chunks.sort_by_key(|chunk| chunk.time);
        Ok(all)
    }

    pub(crate) async fn local_logs(&self, query: &LogQuery, by: &Actor) -> Result<LogPage, Error> {
        let node = self.node_name();
        let mut last = Output::last_number();
        // The numbers start again when a server does.
        let after = query.after.get(&node).copied().filter(|after| *after <= last);
        let is_app = self.snapshot().served(&query.source).is_some();
        let id = query.source.parse().ok();
        let outputs = self.outputs_of(|monitor| {
            if is_app { **monitor.app() == query.source } else { Some(monitor.id()) == id }
        });
        if !is_app
            && outputs.is_empty()
            && self.find_instance(&query.source).is_err()
            && after.is_none()
        {
            return Err(self.no_source(&query.source));
        }
        let chunks = outputs.iter().flat_map(|output| {
            output.output.chunks(after.unwrap_or(0)).into_iter().map(move |chunk| (output, chunk))
        });
        let mut chunks: Vec<_> = chunks.filter(|(_, chunk)| chunk.number <= last).collect();
        chunks.sort_by_key(|(_, chunk)| chunk.number);
        let mut size = 0;
        let fitting = chunks.iter().take_while(|(_, chunk)| {
            size += chunk.bytes.len() + 128;
            size <= MAX_PAGE
        });
        let fitting = fitting.count();
        let has_more = fitting < chunks.len();
        if has_more {
            last = chunks[fitting].1.number - 1;
            chunks.truncate(fitting);
        }

        // Asking for one instance is a read even if it has written nothing.
        let read = chunks
            .iter()
            .map(|(output, _)| *output)
            .chain(outputs.iter().filter(|_| !is_app && after.is_none()));
        let read: HashMap<InstanceId, _> =
            read.map(|output| (output.monitor.id(), &output.monitor)).collect();
        try_join_all(
            read.values().map(|monitor| self.authorize_output(monitor, by, after.is_some())),
        )
        .await?;

        let chunks = self.monitor.view(|_, people| {
            let describe = |(output, chunk): (&InstanceOutput, runtime::Chunk)| LogChunk {
                time: chunk.time,
                app: output.monitor.app().to_string(),
                instance: output.monitor.id(),
                node: node.clone(),
                user: output.user.map(|user| people.name_of(user)),
                data: STANDARD.encode(chunk.bytes),
            };
            chunks.into_iter().map(describe).collect()
        });
        let running = outputs
            .iter()
            .filter(|output| !output.has_ended)
            .map(|output| output.monitor.id())
            .collect();
        Ok(LogPage { is_app, chunks, after: [(node, last)].into(), has_more, running })
    }

    /// Has an instance keep the output around this moment, because a request to it has failed.
    pub(crate) fn note_server_error(self: &Arc<Self>, app: &str, instance: InstanceId) {
        if !self.note_local_server_error(app, instance)
            && self.node.is_some()
            && let Ok(permit) = NOTICES.try_acquire()
        {
            let dispatcher = self.clone();
            let call = Call::ServerError { app: app.to_owned(), instance };
            tokio::spawn(async move {
                dispatcher.notify_all(&call).await;
                drop(permit);
            });
        }
    }

    /// Returns false if the instance has not run on this node.
    pub(crate) fn note_local_server_error(&self, app: &str, id: InstanceId) -> bool {
        let instance = self.running_instance(app, id);
        let output = instance
            .as_ref()
            .and_then(|instance| Some(instance.machine()?.machine.output().clone()));
        let output = output.or_else(|| {
            Some(self.services.outputs.matching(|monitor| monitor.id() == id).pop()?.output)
        });
        output.inspect(|output| output.note_failure()).is_some()
    }

    fn outputs_of(&self, is_wanted: impl Fn(&InstanceMonitor) -> bool) -> Vec<InstanceOutput> {
        // An instance's output is kept before the instance leaves its pool, so in this order none is missed.
        let instances = self.scheduler.instances();
        let running = instances
            .iter()
            .filter(|instance| is_wanted(&instance.context().monitor))
            .filter_map(|instance| {
                let user = instance.owner().and_then(InstanceKey::user);
                Some(InstanceOutput::new(
                    &instance.context().monitor,
                    user,
                    &instance.machine()?.machine,
                ))
            });
        let all = running.chain(self.services.outputs.matching(&is_wanted));
        all.map(|output| (output.monitor.id(), output))
            .collect::<HashMap<_, _>>()
            .into_values()
            .collect()
    }

    /// Call this after the output has been read, so that the label covers it.
    async fn authorize_output(
        &self,
        monitor: &InstanceMonitor,
        by: &Actor,
        is_continued: bool,
    ) -> Result<(), Error> {
        monitor.settle_reads().await.map_err(|error| Error::wrap(Kind::Unavailable, error))?;
        let label = monitor.label();
        let key = (monitor.id(), format!("{by:?}"));
        let is_logged =
            |(logged, time): &(Label, Instant)| *logged == label && time.elapsed() < AUDIT_INTERVAL;
        if is_continued && self.logged_reads.0.lock().get(&key).is_some_and(is_logged) {
            return Ok(());
        }
        self.monitor.authorize_output(by, monitor.app(), monitor.id(), &label).await?;
        let mut reads = self.logged_reads.0.lock();
        if reads.len() == reads.capacity() {
            reads.retain(|_, (_, time)| time.elapsed() < AUDIT_INTERVAL);
        }
        reads.insert(key, (label, Instant::now()));
        Ok(())
    }

    fn no_source(&self, source: &str) -> Error {
        let snapshot = self.snapshot();
        let apps = snapshot.config.apps.keys().map(String::as_str);
        Error::not_found(format!("there is no instance {source:?}, and no such app"))
            .with_code("no_such_instance")
            .with_help(config::did_you_mean(source, apps, "`ppce ps` shows the ids"))
    }
}
