//! The Unix socket through which `ppce exec` has the server run a command. It is apart from the control
//! socket because it carries descriptors. Whoever can open it is the operator.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use admin::OperatorHandle;
use config::Config;
use dispatcher::Command;
use errors::{Error, Kind};
use privsep::channel::{self, Channel};
use privsep::rpc;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;

use crate::control_socket::{run_directory, socket_in};

const NAME: &str = "exec.sock";
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

/// The only message to the server. Unless the command has a terminal, its three streams come with it.
/// Closing the socket ends the command.
#[derive(Serialize, Deserialize)]
pub struct ExecRequest {
    pub command: Command,
    pub operator: String,
}

#[derive(Serialize, Deserialize)]
pub enum ExecEvent {
    /// Comes with the other end of the command's terminal.
    Terminal,
    Exited(i32),
    Failed {
        message: String,
        is_invalid: bool,
    },
}

pub fn connect(config: &Config) -> io::Result<Arc<Channel>> {
    let directory = File::open(run_directory(config))?;
    let socket = new_socket()?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(socket_in(&directory, NAME))?)?;
    Channel::new(socket).map(Arc::new)
}

pub(crate) fn bind(directory: &Path) -> io::Result<OwnedFd> {
    let directory = File::open(directory)?;
    let socket = new_socket()?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(socket_in(&directory, NAME))?)?;
    rustix::net::listen(&socket, privsep::syscall::LISTEN_BACKLOG)?;
    Ok(socket)
}

pub(crate) async fn serve(listener: OwnedFd, operator: OperatorHandle) -> io::Result<()> {
    let listener = channel::watch(listener)?;
    loop {
        let accept =
            |listener: &OwnedFd| Ok(rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?);
        match listener.async_io(Interest::READABLE, accept).await.and_then(Channel::new) {
            Ok(channel) => _ = tokio::spawn(serve_command(Arc::new(channel), operator.clone())),
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}

async fn serve_command(channel: Arc<Channel>, handle: OperatorHandle) -> Option<()> {
    let (_, (ExecRequest { command, operator }, streams)) = rpc::receive(&channel).await?;
    let run = async {
        let has_terminal = command.terminal.is_some();
        if !has_terminal && streams.len() != 3 {
            return Err(Error::unavailable("ppce is out of descriptors"));
        }
        let running = handle.exec(command, streams, &operator).await?;
        if has_terminal && let Some(terminal) = running.terminal().await {
            rpc::notify(&channel, &ExecEvent::Terminal, &[terminal.as_fd()])?;
        }
        running.wait().await
    };
    let failed = |error: Error| ExecEvent::Failed {
        message: error.to_string(),
        is_invalid: error.kind() == Kind::Invalid,
    };
    let event = tokio::select! {
        result = run => result.map_or_else(failed, ExecEvent::Exited),
        _ = rpc::receive::<()>(&channel) => return None,
    };
    rpc::notify(&channel, &event, &[]).ok()
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}
