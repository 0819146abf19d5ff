//! The streams to instances that a relay has been given.
//!
//! A stream works only while the broker holds a permit for it. The broker keeps a second descriptor
//! of each socket, so it can shut the socket down whatever the relay does.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dispatcher::{Cause, Denied, Target, UpstreamConn, UpstreamPermit};
use monitor::{AbortHandle, Principal};
use parking_lot::Mutex;
use privsep::channel::Channel;
use privsep::rpc;
use rustix::net::{Shutdown, shutdown};
use web::Authenticator;

use crate::limits::MAX_STREAMS;
use crate::listener_kind::ListenerKind;
use crate::private::broker::session::RelaySession;
use crate::remote::protocol::{BrokerMessage, OpenStream, PermitInfo};

/// Each HTTP/2 stream may have one stream to an instance in use, and one more in the pool.
const MAX_ENTRIES: usize = 2 * MAX_STREAMS as usize;

/// One relay's streams, by the ids that the relay knows them by.
#[derive(Default)]
pub(super) struct StreamTable {
    entries: Mutex<HashMap<u64, StreamEntry>>,
    next_id: AtomicU64,
}

#[derive(Clone)]
struct StreamEntry {
    permit: Arc<UpstreamPermit>,
    socket: Arc<OwnedFd>,
    abort: Arc<StreamAbort>,
}

/// Lets the monitor shut a stream down when it revokes the stream's permit.
struct StreamAbort {
    channel: Arc<Channel>,
    state: Mutex<AbortState>,
}

enum AbortState {
    /// The request is being admitted, and has no socket yet.
    Detached,
    Attached(u64, Arc<OwnedFd>),
    Aborted,
}

impl StreamTable {
    /// Admits a request. If the stream that the relay offers leads to the right instance, its permit is
    /// renewed. Otherwise this returns the socket of a new stream.
    pub async fn open(
        &self,
        session: &RelaySession,
        OpenStream { credential, app, path, pooled, is_page }: OpenStream,
    ) -> Result<(BrokerMessage, Option<OwnedFd>), Denied> {
        let proxy_handle = &session.state.proxy_handle;
        let busy = || session.deny(&app, Denied::unavailable(Cause::RelayLimit));
        // A relay for a TCP port may reach only that port's app, and only anonymously.
        let tcp_app = match &session.listener_kind {
            ListenerKind::Tcp(app) => Some(app),
            _ => None,
        };
        if tcp_app.is_some_and(|tcp_app| *tcp_app != app || credential.is_some()) {
            return Err(Denied::NotAllowed);
        } else if let Some(credential) = &credential {
            session.bind(proxy_handle.user_of(credential).await?, Some(credential))?;
        }

        let pooled = pooled.and_then(|id| Some((id, self.live_entry(id)?)));
        let reusable = |new: &UpstreamPermit| {
            let (_, entry) = pooled.as_ref()?;
            entry.permit.reuse_key().filter(|key| new.may_reuse(key))
        };
        let abort = Arc::new(StreamAbort {
            channel: session.channel.clone(),
            state: Mutex::new(AbortState::Detached),
        });
        let target = Target {
            app: &app,
            path: path.as_deref().unwrap_or("/"),
            from: session.peer.to_canonical(),
            repeatable: false,
            is_page,
            is_permit_reused: true,
        };
        let (permit, conn) =
            proxy_handle.open(credential.as_ref(), target, abort.clone(), reusable).await?;
        if permit.app().route.tcp.is_some() != tcp_app.is_some() {
            return Err(Denied::NoSuchApp);
        } else if path.is_none() && permit.app().has_about() {
            // A reload has given the app `about` since the relay looked up its route.
            return Err(session.deny(&app, Denied::unavailable(Cause::Reloaded)));
        }

        let (id, socket, for_relay) = match (conn, pooled) {
            (UpstreamConn::New(stream) | UpstreamConn::Prepared(stream), _) => {
                let for_relay = stream.into_socket().map_err(|_| busy())?;
                let id = self.next_id.fetch_add(1, Ordering::Relaxed);
                (id, Arc::new(for_relay.try_clone().map_err(|_| busy())?), Some(for_relay))
            }
            (UpstreamConn::Reused, pooled) => {
                let (id, entry) = pooled.ok_or_else(busy)?;
                (id, entry.socket, None)
            }
        };
        let info = permit_info(&permit);
        let mut entries = self.entries.lock();
        let is_full = entries.len() >= MAX_ENTRIES && !entries.contains_key(&id);
        if is_full || !abort.attach(id, &socket) {
            return Err(busy());
        }
        entries.insert(id, StreamEntry { permit: Arc::new(permit), socket, abort });
        Ok((BrokerMessage::Opened(id, Box::new(info)), for_relay))
    }

    pub fn permit(&self, id: u64) -> Result<Arc<UpstreamPermit>, Denied> {
        self.live_entry(id).map(|entry| entry.permit).ok_or(Denied::NotAllowed)
    }

    /// Shuts a stream down, and drops its permit.
    pub fn release(&self, id: u64) {
        let entry = self.entries.lock().remove(&id);
        if let Some(entry) = entry {
            let _ = shutdown(&entry.socket, Shutdown::Both);
        }
    }

    /// Returns a stream's entry, unless the stream has been aborted.
    fn live_entry(&self, id: u64) -> Option<StreamEntry> {
        let entry = self.entries.lock().get(&id).cloned();
        entry.filter(|entry| !entry.abort.is_aborted())
    }
}

impl StreamAbort {
    /// Sets the socket to shut down. Returns false if the request has been aborted already.
    fn attach(&self, id: u64, socket: &Arc<OwnedFd>) -> bool {
        let mut state = self.state.lock();
        let is_detached = matches!(*state, AbortState::Detached);
        if is_detached {
            *state = AbortState::Attached(id, socket.clone());
        }
        is_detached
    }

    fn is_aborted(&self) -> bool {
        matches!(*self.state.lock(), AbortState::Aborted)
    }
}

impl AbortHandle for StreamAbort {
    fn abort(&self) {
        if let AbortState::Attached(id, socket) =
            std::mem::replace(&mut *self.state.lock(), AbortState::Aborted)
        {
            // The relay is told first, so that it does not mistake the shutdown for the app closing the stream.
            let _ = rpc::try_notify(&self.channel, &BrokerMessage::Aborted(id));
            let _ = shutdown(socket, Shutdown::Both);
        }
    }
}

fn permit_info(permit: &UpstreamPermit) -> PermitInfo {
    let user = permit.identity().map(|identity| &identity.user);
    let roles = user.iter().flat_map(|user| &user.roles).cloned().collect();
    PermitInfo {
        route: permit.app().route.clone(),
        instance: permit.instance(),
        principal: Principal {
            user: user.map(|user| user.name.clone()),
            roles,
            level: permit.level().to_owned(),
        },
        is_single_use: permit.is_single_use(),
        backend: permit.backend().map(str::to_owned),
    }
}
