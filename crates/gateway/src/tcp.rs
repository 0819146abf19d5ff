//! Joins the clients of apps that do not speak HTTP to their instances. The bytes pass unread.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use config::App;
use monitor::{Cut, Monitor, Permit, Stream, Way, log};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest, split};
use tokio::net::TcpStream;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;

use crate::Gateway;

const BUFFER: usize = 32 << 10;
/// How long a client has to take what an instance sent before it ended.
const LAST_BYTES: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Revoked(Notify);

impl Cut for Revoked {
    fn cut(&self) {
        self.0.notify_one();
    }
}

impl Gateway {
    /// Accepts on the socket of each such app, whichever they are at the time.
    pub(crate) async fn serve_ports(self: Arc<Self>, room: Arc<Semaphore>) {
        let (mut changes, mut tasks) = (self.monitor.watch_site(), JoinSet::new());
        let mut running = HashMap::new();
        loop {
            let mut stale = std::mem::take(&mut running);
            for (app, port) in self.monitor.site().ports() {
                let key = (app.name.clone(), port.address);
                let task = match stale.remove(&key) {
                    Some((same, task)) if Arc::ptr_eq(&same, port) => task,
                    // A socket that has been replaced is closed, and that ends its task.
                    _ => match port.listener() {
                        Ok(listener) => {
                            log(format_args!("app {:?} is at {}", app.name, port.address));
                            tasks.spawn(self.clone().serve_port(
                                listener,
                                app.clone(),
                                room.clone(),
                            ))
                        }
                        Err(error) => {
                            log(format_args!("error: cannot serve app {:?}: {error}", app.name));
                            continue;
                        }
                    },
                };
                running.insert(key, (port.clone(), task));
            }
            stale.into_values().for_each(|(_, task)| task.abort());
            while tasks.try_join_next().is_some() {}
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn serve_port(
        self: Arc<Self>,
        listener: tokio::net::TcpListener,
        app: Arc<App>,
        room: Arc<Semaphore>,
    ) {
        crate::accept(self.monitor.clone(), listener, room, |socket, _, place| {
            let (monitor, app) = (self.monitor.clone(), app.clone());
            self.threads.serve(socket, async move |socket| {
                serve(&monitor, &app.name, socket).await;
                drop(place);
            });
        })
        .await;
    }
}

/// What the client sends while its instance starts waits in the kernel. A reset is the only way to
/// tell it of a refusal or a failure, and cannot be taken for the end of an answer.
async fn serve(monitor: &Monitor, app: &str, mut client: TcpStream) {
    let revoked = Arc::new(Revoked::default());
    let talk = async {
        let _place = monitor.place_over_tcp().ok_or(io::ErrorKind::ConnectionRefused)?;
        let opened = monitor.open(None, (app, "/"), revoked.clone(), true, |_| false).await;
        // If the app has just become one that speaks HTTP, it trusts headers that nobody would check.
        let Some((permit, Way::New(stream) | Way::Waiting(stream))) =
            opened.ok().filter(|(permit, _)| permit.app().route.tcp.is_some())
        else {
            return Err(io::ErrorKind::ConnectionRefused.into());
        };
        permit.answered();
        // A `Stream` hides that the app has stopped reading, which only suits HTTP.
        match stream {
            Stream::Socket(instance) => join(&mut client, instance, &permit).await,
            Stream::Link(instance) => join(&mut client, instance, &permit).await,
        }
    };
    let whole = tokio::select! {
        biased;
        () = revoked.0.notified() => false,
        ended = talk => ended.is_ok(),
    };
    if !whole {
        let _ = rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO));
    }
}

/// Each direction ends by itself, so a side that has finished sending still gets all of the other's.
async fn join(
    client: &mut TcpStream,
    instance: impl AsyncRead + AsyncWrite,
    permit: &Permit,
) -> io::Result<()> {
    let (mut from_client, to_client) = client.split();
    let (from_instance, to_instance) = split(instance);
    let sent = Notify::new();
    let up = async {
        // If the app no longer reads, its answer may still be on its way.
        let _ = pass(&mut from_client, to_instance).await?;
        sent.notify_one();
        // Nothing reads from the client now, and yet it may reset or vanish.
        while !from_client.ready(Interest::ERROR).await?.is_error() {}
        Err(io::ErrorKind::ConnectionReset.into())
    };
    let down = async {
        pass(from_instance, to_client).await??;
        tokio::select! {
            () = sent.notified() => Ok(()),
            () = permit.gone() => Ok(()),
        }
    };
    let abandoned = async {
        permit.gone().await;
        tokio::time::sleep(LAST_BYTES).await;
    };
    tokio::select! {
        ended = down => ended,
        failed = up => failed,
        () = abandoned => Err(io::ErrorKind::TimedOut.into()),
    }
}

/// Copies all, and then passes the end on. The outer error is the reader's, and the inner the writer's.
async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<io::Result<()>> {
    let mut buffer = Vec::with_capacity(BUFFER);
    while from.read_buf(&mut buffer).await? > 0 {
        if let Err(error) = to.write_all(&buffer).await {
            return Ok(Err(error));
        }
        buffer.clear();
    }
    Ok(to.shutdown().await)
}
