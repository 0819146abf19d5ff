//! Serves the calls of other nodes.

use std::sync::Arc;

use cluster::PeerStream;
use errors::Error;
use policy::UserId;
use serde::Serialize;
use serde_json::Value;
use telemetry::RequestId;
use tokio::net::TcpStream;

use super::locate::Choice;
use super::protocol::{Call, WireError};
use crate::dispatcher::Dispatcher;

impl Dispatcher {
    pub(crate) async fn serve_peer(self: &Arc<Self>, socket: TcpStream) {
        let Some(node) = &self.node else { return };
        let serve = |stream| _ = tokio::spawn(self.clone().serve_call(stream));
        // A link ends with an error whenever its node stops, so the cluster crate logs only failed handshakes.
        let _ = node.accept(socket, serve).await;
    }

    async fn serve_call(self: Arc<Self>, mut stream: PeerStream) {
        let (Some(node), Ok(call)) = (&self.node, stream.receive().await) else { return };
        let result = match call {
            Call::Open(request) => {
                return RequestId::scope(
                    request.request_id,
                    self.host_request(node, request, stream),
                )
                .await;
            }
            other => Box::pin(self.handle(other)).await,
        };
        let _ = stream.finish(&result.map_err(WireError::from)).await;
    }

    async fn handle(self: &Arc<Self>, call: Call) -> Result<Value, Error> {
        Ok(match call {
            Call::Open(_) => Value::Null,
            Call::Sync => self.sync_this_node().await.map(json)?,
            Call::Revoke => json(self.monitor.refresh().await?),
            Call::Follow { anew } => {
                let warnings = if anew {
                    self.reload_cluster_policy().await
                } else {
                    self.load_cluster_policy().await
                };
                json([warnings?, self.start_failures().await].concat())
            }
            Call::Instances(user) => json(self.local_instances(user.map(UserId))),
            Call::Start { app, user, by } => {
                json(self.start_as_chosen(&app, Some(&user), &by.into(), Choice::Made).await?)
            }
            Call::Stop { id, drain, by } => {
                self.stop_local_instance(&id, drain, &by.into()).await.map(json)?
            }
            Call::Logs { query, by } => json(self.local_logs(&query, &by.into()).await?),
            Call::ServerError { app, instance } => {
                json(self.note_local_server_error(&app, instance))
            }
            Call::OutOfMemory { app, instance } => {
                json(Vec::from_iter(self.is_local_out_of_memory(&app, instance).await))
            }
            Call::Measure(budget) => {
                self.measure_local_instances(budget).await;
                Value::Null
            }
            Call::Restart { app, options } => json(self.restart_here(&app, options).await?),
            Call::Job(name) => self.run_job_here(&name).await.map(json)?,
            Call::Forget(person) => {
                self.forget_on_this_node(UserId(person)).await;
                Value::Null
            }
            Call::Labels(user) => json(self.local_held_labels(UserId(user))),
            Call::Samples => json(self.services.sampler.samples()),
            Call::Backends => json(self.registrations()),
            Call::Register(registration, by) => {
                json(self.register_local_backend(&registration, &by.into())?)
            }
            Call::DrainBackend { app, address, by } => {
                self.drain_local_backend(&app, &address, &by.into()).await.map(json)?
            }
            Call::Drain(wait) => json(self.drain_this_node(wait).await?),
            Call::Resume => self.resume_this_node().await.map(json)?,
        })
    }
}

fn json(response: impl Serialize) -> Value {
    serde_json::to_value(response).unwrap_or_default()
}
