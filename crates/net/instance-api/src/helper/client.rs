//! The instance helper's side of its channel to the server.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use config::DatabaseTarget;
use dispatcher::CallCounts;
use egress::{ClientTls, RequestSettings};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use monitor::{CollectionAccess, InstanceError, Location, Principal};
use policy::RequestRefusal;
use privsep::channel::Channel;
use privsep::rpc::Client as RpcClient;
use runtime::Stream;
use store::{Body, Expect, MAX_RECORD, Meta, Record, RecordKey};

use crate::address::DataPath;
use crate::callee::{Callee, CalleeInfo};
use crate::helper::protocol::{
    HelperRequest, HelperResponse, HelperResult, MAX_INLINE, ServiceFailure,
};
use crate::response::ApiError;

/// Disk space for a scratch file is reserved in steps of this size.
const RESERVATION_STEP: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) struct HelperClient(Arc<RpcClient<HelperResult>>);

/// A resource that the server holds for this helper: a call, a connection or a scratch file.
/// Dropping the guard releases it.
pub(crate) struct ResourceGuard {
    id: usize,
    client: HelperClient,
    counts: Arc<CallCounts>,
}

impl Drop for ResourceGuard {
    fn drop(&mut self) {
        let sent = self.counts.sent.load(Relaxed);
        let received = self.counts.received.load(Relaxed);
        let _ = self.client.0.notify(&HelperRequest::Release { id: self.id, sent, received }, &[]);
    }
}

impl ResourceGuard {
    pub async fn tls(&self) -> Result<Option<Arc<ClientTls>>, ApiError> {
        match self.client.send(&HelperRequest::Tls(self.id), None).await? {
            (HelperResponse::Tls(tls), _) => Ok(tls),
            _ => Err(out_of_descriptors()),
        }
    }

    pub async fn settings(&self) -> Result<Arc<RequestSettings>, ApiError> {
        match self.client.send(&HelperRequest::Settings(self.id), None).await? {
            (HelperResponse::Settings(settings), _) => Ok(settings),
            _ => Err(out_of_descriptors()),
        }
    }
}

impl HelperClient {
    pub fn new(channel: Channel) -> HelperClient {
        let rpc = RpcClient::new(channel);
        let listener = rpc.clone();
        tokio::spawn(async move { listener.listen(drop).await });
        HelperClient(rpc)
    }

    pub async fn whoami(&self) -> Result<(Principal, Vec<String>), ApiError> {
        let (HelperResponse::Whoami(principal, label), _) =
            self.send(&HelperRequest::Whoami, None).await?
        else {
            return Err(out_of_descriptors());
        };
        Ok((principal, label))
    }

    pub async fn access(&self, collection: &str) -> Result<CollectionAccess, ApiError> {
        let (HelperResponse::Access(access), _) =
            self.send(&HelperRequest::Access(collection.to_owned()), None).await?
        else {
            return Err(out_of_descriptors());
        };
        Ok(access)
    }

    pub async fn read(
        &self,
        location: Location,
        key: RecordKey,
    ) -> Result<Option<Record>, ApiError> {
        let (HelperResponse::Record(meta, bytes), file) =
            self.send(&HelperRequest::Read(location, key), None).await?
        else {
            return Ok(None);
        };
        let body = bytes
            .map(Body::Bytes)
            .or(file.map(|fd| Body::File(fd.into())))
            .ok_or_else(out_of_descriptors)?;
        Ok(Some(Record { meta, body }))
    }

    pub async fn names(
        &self,
        target: DataPath,
        after: Option<String>,
        limit: usize,
    ) -> Result<Vec<String>, ApiError> {
        let (HelperResponse::Names(names), _) =
            self.send(&HelperRequest::Names { target, after, limit }, None).await?
        else {
            return Err(out_of_descriptors());
        };
        Ok(names)
    }

    pub async fn put(
        &self,
        location: Location,
        key: RecordKey,
        content_type: Option<String>,
        expect: Expect,
        body: &mut Incoming,
    ) -> Result<Option<Meta>, ApiError> {
        let mut bytes = Vec::new();
        let mut size = 0;
        // A body that outgrows a message is collected in a scratch file instead.
        let mut file = None;
        let mut scratch_guard = None;
        let mut reserved = 0;
        while size + body.size_hint().lower() <= MAX_RECORD {
            let Some(frame) = body.frame().await else {
                let bytes = file.is_none().then_some(bytes);
                let response = self
                    .send(
                        &HelperRequest::Put { location, key, content_type, expect, bytes },
                        file.as_ref(),
                    )
                    .await?;
                return Ok(if let (HelperResponse::Stored(meta), _) = response {
                    Some(meta)
                } else {
                    None
                });
            };
            let chunk = frame
                .map_err(|_| ApiError::invalid("the body was cut short"))?
                .into_data()
                .unwrap_or_default();
            bytes.extend_from_slice(&chunk);
            size += chunk.len() as u64;
            if file.is_none() && bytes.len() > MAX_INLINE {
                let resource = self
                    .acquire_descriptor(&HelperRequest::Scratch(location.clone(), key.clone()))
                    .await?;
                let (guard, _, scratch) = resource.ok_or_else(out_of_descriptors)?;
                scratch_guard = Some(guard);
                file = Some(File::from(scratch));
            }
            if let Some((file, guard)) = file.as_mut().zip(scratch_guard.as_ref()) {
                if size > reserved {
                    reserved = size.next_multiple_of(RESERVATION_STEP);
                    self.send(&HelperRequest::Reserve(guard.id, reserved), None).await?;
                }
                file.write_all(&std::mem::take(&mut bytes)).map_err(ApiError::unavailable)?;
            }
        }
        Err(InstanceError::TooLarge.into())
    }

    pub async fn delete(
        &self,
        location: Location,
        key: RecordKey,
        expect: Expect,
    ) -> Result<(), ApiError> {
        self.send(&HelperRequest::Delete(location, key, expect), None).await.map(drop)
    }

    pub async fn call(&self, app: &str, path: &str) -> Result<(Callee, Stream), ApiError> {
        let request = |path: Option<&str>| HelperRequest::Call {
            app: app.to_owned(),
            path: path.map(str::to_owned),
        };
        let (guard, info, stream) = match self.acquire_stream(&request(None)).await? {
            Some(resource) => resource,
            None => {
                self.acquire_stream(&request(Some(path))).await?.ok_or_else(out_of_descriptors)?
            }
        };
        Ok((
            Callee {
                info: info.ok_or_else(out_of_descriptors)?,
                counts: guard.counts.clone(),
                _guard: Box::new(guard),
            },
            stream,
        ))
    }

    pub async fn connect(&self, service: String) -> Result<(ResourceGuard, Stream), ApiError> {
        self.open(&HelperRequest::Connect(service)).await
    }

    pub async fn open_postgres(
        &self,
        targets: &[DatabaseTarget],
    ) -> Result<(ResourceGuard, Stream), ApiError> {
        self.open(&HelperRequest::Postgres(targets.to_vec())).await
    }

    async fn open(&self, request: &HelperRequest) -> Result<(ResourceGuard, Stream), ApiError> {
        let resource = self.acquire_stream(request).await?;
        resource.map(|(guard, _, stream)| (guard, stream)).ok_or_else(out_of_descriptors)
    }

    pub async fn refuse(&self, service: &str, refusal: RequestRefusal) {
        let _ = self.send(&HelperRequest::Refuse(service.to_owned(), refusal), None).await;
    }

    pub fn report(&self, service: &str, failure: ServiceFailure) {
        let _ = self.0.notify(&HelperRequest::Report(service.to_owned(), failure), &[]);
    }

    /// Returns `None` if the monitor needs the request's path to decide.
    async fn acquire_stream(
        &self,
        request: &HelperRequest,
    ) -> Result<Option<(ResourceGuard, Option<CalleeInfo>, Stream)>, ApiError> {
        let Some((guard, info, socket)) = self.acquire_descriptor(request).await? else {
            return Ok(None);
        };
        Ok(Some((guard, info, Stream::passed(socket).map_err(ApiError::unavailable)?)))
    }

    async fn acquire_descriptor(
        &self,
        request: &HelperRequest,
    ) -> Result<Option<(ResourceGuard, Option<CalleeInfo>, OwnedFd)>, ApiError> {
        let client = self.clone();
        let on_response = |(result, mut fds): (HelperResult, Vec<OwnedFd>)| {
            let HelperResponse::Resource(id, info) = result? else { return Ok(None) };
            let guard = ResourceGuard { id, client, counts: Arc::default() };
            Ok(Some((guard, info, fds.pop().ok_or_else(out_of_descriptors)?)))
        };
        self.0.call_with(request, &[], on_response).await.ok_or(InstanceError::Ended)?
    }

    async fn send(
        &self,
        request: &HelperRequest,
        file: Option<&File>,
    ) -> Result<(HelperResponse, Option<OwnedFd>), ApiError> {
        let (result, mut fds) = self
            .0
            .call(request, file.map(AsFd::as_fd).as_slice())
            .await
            .ok_or(InstanceError::Ended)?;
        Ok((result?, fds.pop()))
    }
}

fn out_of_descriptors() -> ApiError {
    ApiError::unavailable("ppce is out of descriptors")
}
