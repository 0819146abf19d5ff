//! The instance API in an aide, and what that asks of the instance's guard in the server. The aide
//! is trusted no more than its instance.

mod desk;
mod remote;

use std::sync::Arc;

use monitor::{MAX_CONNECTIONS, Place, Shelf, Stream, Whom};
use sandbox::channel::Channel;
use serde::{Deserialize, Serialize};
use store::{Expect, Key, Meta};
use tokio::sync::Semaphore;

pub(crate) use desk::serve;
pub(crate) use remote::Remote;

use crate::address::Target;
use crate::call::Terms;
use crate::reply::Failure;
use crate::warden::Warden;
use crate::{api, service};

type Answer = Result<Told, Failure>;

#[derive(Serialize, Deserialize)]
enum Ask {
    Whoami,
    Shelf(String),
    Read(Place, Key),
    Names {
        target: Target,
        after: Option<String>,
        limit: usize,
    },
    /// For a file to collect a long body in.
    Scratch(Place, Key),
    /// Without `bytes`, it comes with that file.
    Put {
        place: Place,
        key: Key,
        content_type: Option<String>,
        expect: Expect,
        bytes: Option<Vec<u8>>,
    },
    Delete(Place, Key, Expect),
    /// The path is sent only if the monitor turns out to need it.
    Call {
        app: String,
        path: Option<String>,
    },
    Connect(String),
    /// Ends a call or a connection to a service. It has the bytes that a call has sent and received.
    Return(usize, [u64; 2]),
}

#[derive(Serialize, Deserialize)]
enum Told {
    Done,
    Whoami(Whom, Vec<String>),
    Shelf(Shelf),
    /// Without the bytes, it comes with a file.
    Record(Meta, Option<Vec<u8>>),
    Names(Vec<String>),
    Stored(Meta),
    NeedsPath,
    /// Comes with a socket, to a callee or else to a service.
    Lent(usize, Option<Terms>),
}

/// Runs in an aide.
pub async fn aide_main(channel: Channel) {
    runtime::aide::serve(channel, |to_guard| {
        let (warden, room) =
            (Warden::Apart(Remote::new(to_guard)), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        move |service: Option<&String>, stream: Stream| {
            let Ok(place) = room.clone().try_acquire_owned() else { return };
            let (warden, service) = (warden.clone(), service.cloned());
            tokio::spawn(async move {
                match service {
                    Some(name) => _ = service::relay(warden, name, stream).await,
                    None => api::serve(warden, stream).await,
                }
                drop(place);
            });
        }
    })
    .await;
}

/// Takes any bytes as a message from an aide, and panics if a promise is broken.
#[cfg(feature = "fuzz")]
pub async fn fuzz(bytes: &[u8]) {
    if let Some(Ask::Read(_, key) | Ask::Put { key, .. } | Ask::Delete(_, key, _)) =
        sandbox::fuzz::packet(bytes).await
    {
        assert_eq!(Key::new(key.as_str()), Ok(key));
    }
}
