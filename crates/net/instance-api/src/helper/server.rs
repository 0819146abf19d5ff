//! The server's side of the channel to one instance helper. Every operation goes through that
//! instance's monitor.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use config::DatabaseTarget;
use dispatcher::{CallCounts, InstanceHandle, ServiceConnection};
use monitor::{InstanceError, WriteIntent};
use parking_lot::Mutex;
use privsep::channel::{self, Channel};
use privsep::rpc;
use runtime::Stream;
use rustix::net::SocketType;
use slab::Slab;
use store::{Body, Durability, Edit, Record, Reservation};
use tokio::sync::OwnedSemaphorePermit;

use crate::callee::Callee;
use crate::helper::protocol::{HelperRequest, HelperResponse, MAX_INLINE};
use crate::records::MAX_PAGE;
use crate::response::ApiError;
use crate::task::spawn;
use crate::{bodies, local};

struct HelperServer {
    instance: InstanceHandle,
    /// Each resource holds a connection permit, so the instance's connection limit bounds their
    /// number.
    resources: Mutex<Slab<Resource>>,
}

/// What the server holds for a helper's call, service connection or scratch file until the helper
/// releases it.
struct Resource {
    counts: Option<Arc<CallCounts>>,
    _guard: Box<dyn Send + Sync>,
    _connection_permit: OwnedSemaphorePermit,
    space: Option<Reservation>,
    service: Option<ServiceConnection>,
}

/// Shuts a socket down when its resource is released, even if the helper still has a descriptor for
/// it.
struct ShutdownOnDrop(OwnedFd);

impl Drop for ShutdownOnDrop {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

pub(crate) async fn serve(instance: InstanceHandle, channel: OwnedFd) {
    let Ok(channel) = Channel::new(channel) else { return };
    let server = Arc::new(HelperServer { instance, resources: Mutex::default() });
    rpc::serve(&Arc::new(channel), |(request, mut fds): (HelperRequest, Vec<OwnedFd>)| {
        let server = server.clone();
        let file = fds.pop().map(File::from);
        async move {
            match server.handle(request, file).await {
                Ok((response, fd)) => (Ok(response), Vec::from_iter(fd)),
                Err(error) => (Err(error), Vec::new()),
            }
        }
    })
    .await;
}

impl HelperServer {
    async fn handle(
        &self,
        request: HelperRequest,
        file: Option<File>,
    ) -> Result<(HelperResponse, Option<OwnedFd>), ApiError> {
        let instance = &self.instance;
        let response = match request {
            HelperRequest::Whoami => instance
                .monitor()
                .whoami()
                .map(|(principal, label)| HelperResponse::Whoami(principal, label))?,
            HelperRequest::Access(collection) => {
                HelperResponse::Access(instance.monitor().collection_access(&collection)?)
            }
            HelperRequest::Read(location, key) => {
                match instance.monitor().read(&location, key, Durability::Now).await? {
                    Some(Record { meta, body: Body::Bytes(bytes) }) => {
                        HelperResponse::Record(meta, Some(bytes))
                    }
                    Some(Record { meta, body: Body::File(file) }) => {
                        return Ok((HelperResponse::Record(meta, None), Some(file.into())));
                    }
                    None => HelperResponse::Done,
                }
            }
            HelperRequest::Names { target, after, limit } => HelperResponse::Names(
                local::names(instance, target, after, limit.min(MAX_PAGE + 1)).await?,
            ),
            HelperRequest::Scratch(location, key) => {
                instance.monitor().check_write(&location, Some(&key), WriteIntent::Write).await?;
                let file = instance.scratch_file().await?;
                let _connection_permit = self.connection_permit().await?;
                let resource = Resource {
                    counts: None,
                    _guard: Box::new(()),
                    _connection_permit,
                    space: Some(instance.reservation()?),
                    service: None,
                };
                return Ok((
                    HelperResponse::Resource(self.resources.lock().insert(resource), None),
                    Some(file.into()),
                ));
            }
            HelperRequest::Reserve(id, bytes) => {
                let mut resources = self.resources.lock();
                let space = resources
                    .get_mut(id)
                    .and_then(|resource| resource.space.as_mut())
                    .ok_or(InstanceError::Ended)?;
                space.resize(bytes).map(|()| HelperResponse::Done).map_err(InstanceError::from)?
            }
            HelperRequest::Put { location, key, content_type, expect, bytes } => {
                instance.monitor().check_write(&location, Some(&key), WriteIntent::Write).await?;
                let content = match (bytes, file) {
                    _ if content_type
                        .as_ref()
                        .is_some_and(|value| !store::is_content_type(value)) =>
                    {
                        return Err(ApiError::invalid(store::CONTENT_TYPE_RULE));
                    }
                    (Some(bytes), _) if bytes.len() <= MAX_INLINE => {
                        instance.draft()?.finish_with(&bytes[..]).map_err(InstanceError::from)?
                    }
                    (None, Some(file)) => bodies::copy_of(file, instance.draft()?).await?,
                    _ => return Err(ApiError::unavailable("the body did not arrive")),
                };
                instance
                    .monitor()
                    .edit(
                        &location,
                        key,
                        Edit::Put { content, content_type, expect, attributes: Default::default() },
                        None,
                        Durability::Now,
                    )
                    .await?
                    .map_or(HelperResponse::Done, HelperResponse::Stored)
            }
            HelperRequest::Delete(location, key, expect) => instance
                .monitor()
                .edit(&location, key, Edit::Delete(expect), None, Durability::Now)
                .await
                .map(|_| HelperResponse::Done)?,
            HelperRequest::Call { app, path: None }
                if instance.monitor().needs_path_to_call(&app) =>
            {
                HelperResponse::NeedsPath
            }
            HelperRequest::Call { app, path } => return self.call(&app, path.as_deref()).await,
            HelperRequest::Connect(name) => return self.connect(&name).await,
            HelperRequest::Postgres(targets) => return self.open_postgres(targets).await,
            HelperRequest::Tls(id) => HelperResponse::Tls(self.upstream(id)?.tls),
            HelperRequest::Settings(id) => HelperResponse::Settings(self.upstream(id)?.settings),
            HelperRequest::Refuse(service, refusal) => {
                instance.monitor().refuse_request(&service, refusal).await;
                HelperResponse::Done
            }
            HelperRequest::Report(service, failure) => {
                local::report(instance, &service, failure);
                HelperResponse::Done
            }
            HelperRequest::Release { id, sent, received } => {
                let resource = self.resources.lock().try_remove(id);
                if let Some(counts) =
                    resource.as_ref().and_then(|resource| resource.counts.as_ref())
                {
                    counts.sent.fetch_add(sent, Relaxed);
                    counts.received.fetch_add(received, Relaxed);
                }
                HelperResponse::Done
            }
        };
        Ok((response, None))
    }

    async fn call(
        &self,
        app: &str,
        path: Option<&str>,
    ) -> Result<(HelperResponse, Option<OwnedFd>), ApiError> {
        let _connection_permit = self.connection_permit().await?;
        let (Callee { info, counts, _guard }, stream) =
            local::call(&self.instance, app, path).await?;
        let socket = stream.into_socket().map_err(ApiError::unavailable)?;
        let _guard =
            Box::new((ShutdownOnDrop(socket.try_clone().map_err(ApiError::unavailable)?), _guard));
        let id = self.resources.lock().insert(Resource {
            counts: Some(counts),
            _guard,
            _connection_permit,
            space: None,
            service: None,
        });
        Ok((HelperResponse::Resource(id, Some(info)), Some(socket)))
    }

    async fn connect(&self, name: &str) -> Result<(HelperResponse, Option<OwnedFd>), ApiError> {
        let _connection_permit = self.connection_permit().await?;
        let (connection, socket) = self.instance.connect(name).await.map_err(ApiError::unlogged)?;
        let copy = || socket.as_fd().try_clone_to_owned().map_err(ApiError::unavailable);
        let _guard = Box::new(ShutdownOnDrop(copy()?));
        let socket = copy()?;
        let resource = Resource {
            counts: None,
            _guard,
            _connection_permit,
            space: None,
            service: Some(connection),
        };
        let id = self.resources.lock().insert(resource);
        Ok((HelperResponse::Resource(id, None), Some(socket)))
    }

    /// The session ends with its socket, so the resource holds nothing but a place within the limit.
    async fn open_postgres(
        &self,
        targets: Vec<DatabaseTarget>,
    ) -> Result<(HelperResponse, Option<OwnedFd>), ApiError> {
        let _connection_permit = self.connection_permit().await?;
        let (ours, theirs) = channel::pair(SocketType::STREAM).map_err(ApiError::unavailable)?;
        let _guard = Box::new(ShutdownOnDrop(ours.try_clone().map_err(ApiError::unavailable)?));
        let stream = Stream::passed(ours).map_err(ApiError::unavailable)?.into_raw();
        spawn(self.instance.clone(), |instance| async move {
            instance.serve_postgres(&targets, stream).await
        });
        let resource =
            Resource { counts: None, _guard, _connection_permit, space: None, service: None };
        Ok((HelperResponse::Resource(self.resources.lock().insert(resource), None), Some(theirs)))
    }

    fn upstream(&self, id: usize) -> Result<egress::Upstream, InstanceError> {
        let resources = self.resources.lock();
        self.instance.upstream(
            resources
                .get(id)
                .and_then(|resource| resource.service.as_ref())
                .ok_or(InstanceError::Ended)?,
        )
    }

    async fn connection_permit(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        self.instance
            .connections()
            .add()
            .await
            .ok_or_else(|| ApiError::unavailable("the instance has too many connections"))
    }
}
