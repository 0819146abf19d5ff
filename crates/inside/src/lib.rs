//! What an instance reaches from inside: the instance API, its services, and its file server's way
//! to the records. Each connection is a task that owns only descriptors and the instance's guard.

#![forbid(unsafe_code)]

mod address;
mod aide;
mod api;
mod bodies;
mod call;
mod files;
mod records;
mod reply;
mod service;
mod warden;

use std::sync::Arc;

use monitor::{Guard, Knock};

pub use aide::aide_main;
#[cfg(feature = "fuzz")]
pub use aide::fuzz;
use warden::Warden;

/// Serves a connection until it or its instance ends.
pub fn answer(guard: Arc<Guard>, knock: Knock) {
    match knock {
        Knock::Api(stream) => spawn(&guard, true, api::serve(Warden::Here(guard.clone()), stream)),
        Knock::Service(name, stream) => {
            spawn(&guard, true, service::relay(Warden::Here(guard.clone()), name, stream))
        }
        // An instance has one file server and one aide at a time.
        Knock::Files(channel) => spawn(&guard, false, files::serve(guard.clone(), channel)),
        Knock::Aide(channel) => spawn(&guard, false, aide::serve(guard.clone(), channel)),
    }
}

fn spawn(guard: &Arc<Guard>, counts: bool, work: impl Future + Send + 'static) {
    let (guard, place) = (guard.clone(), guard.count_connection().filter(|_| counts));
    if counts && place.is_none() {
        return;
    }
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = guard.gone() => {}
            _ = work => {}
        }
        drop(place);
    });
}
