//! The server's side of a launcher.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::SocketType;
use tokio::sync::{SetOnce, mpsc};

use super::{Command, Event, Exit, Setup, SpawnOptions, execute};
use crate::channel::{self, Channel};
use crate::{Cgroups, Context, Error, Ids};

/// The server's handle to a launcher. It starts the launcher process on first use, and again if
/// that process dies.
pub struct Launcher {
    argument: &'static str,
    setup: Setup,
    next_id: AtomicU64,
    current: Mutex<Option<Connection>>,
}

/// A child of a launcher. Dropping it kills the child.
pub struct Process {
    id: u64,
    status: Arc<ProcessStatus>,
    commands: CommandSender,
}

/// The queue of commands for the launcher. It holds at most two commands for each instance, so the
/// limits on instances bound its length.
type CommandSender = mpsc::UnboundedSender<(Command, Option<OwnedFd>)>;
/// The launcher's live children by id. It is `None` once the launcher has exited.
type ChildTable = Arc<Mutex<Option<HashMap<u64, Arc<ProcessStatus>>>>>;

struct Connection {
    channel: Weak<Channel>,
    commands: CommandSender,
    children: ChildTable,
    task: tokio::task::JoinHandle<()>,
}

#[derive(Default)]
struct ProcessStatus {
    pid: AtomicU32,
    exit: SetOnce<Exit>,
    cpu_time: OnceLock<Duration>,
}

impl Launcher {
    /// Creates the handle. This program must call [`run_launcher`](super::run_launcher) when it is
    /// executed with `argument` as its only argument.
    pub fn new(argument: &'static str, ids: Ids, cgroups: Cgroups) -> Launcher {
        let setup = Setup { ids, cgroups };
        Launcher { argument, setup, next_id: AtomicU64::new(0), current: Mutex::new(None) }
    }

    /// Asks the launcher for a child with `channel` as its only descriptor. This does not wait: a
    /// failure to start is reported as the child's exit.
    pub fn spawn(&self, channel: OwnedFd, options: SpawnOptions) -> Result<Process, Error> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let status = Arc::<ProcessStatus>::default();
        let mut current = self.current.lock();
        let connection =
            match current.take().filter(|connection| connection.children.lock().is_some()) {
                Some(connection) => current.insert(connection),
                None => current.insert(self.start().context("start the launcher")?),
            };
        let mut children = connection.children.lock();
        children.as_mut().ok_or_else(launcher_died)?.insert(id, status.clone());
        // Send the command at once if the socket has space, so that the fork overlaps with the
        // caller's next steps. Otherwise queue it.
        let command = Command::Spawn { id, options };
        if connection
            .channel
            .upgrade()
            .is_none_or(|weak_channel| weak_channel.try_send(&command, &[channel.as_fd()]).is_err())
        {
            let _ = connection.commands.send((command, Some(channel)));
        }
        Ok(Process { id, status, commands: connection.commands.clone() })
    }

    /// Waits until the launcher has cleaned up and exited, which it does once every [`Process`] is
    /// dropped.
    pub async fn close(&self) {
        let connection = self.current.lock().take();
        if let Some(Connection { commands, task, .. }) = connection {
            drop(commands);
            let _ = task.await;
        }
    }

    fn start(&self) -> std::io::Result<Connection> {
        let (ours, theirs) = channel::pair(SocketType::SEQPACKET)?;
        let channel = Arc::new(Channel::new(ours)?);
        channel.try_send(&self.setup, &[])?;
        let mut process = execute(self.argument, theirs)?;
        let (commands, queue) = mpsc::unbounded_channel();
        let children: ChildTable = Arc::new(Mutex::new(Some(HashMap::new())));
        let table = children.clone();
        let weak = Arc::downgrade(&channel);
        let task = tokio::spawn(async move {
            tokio::select! {
                () = send_commands(&channel, queue) => {}
                () = receive_events(&channel, &table) => {}
            }
            drop(channel);
            for status in table.lock().take().unwrap_or_default().into_values() {
                let _ = status.exit.set(Exit::Failed(launcher_died()));
            }
            let _ = tokio::task::spawn_blocking(move || process.wait()).await;
        });
        Ok(Connection { channel: weak, commands, children, task })
    }
}

impl Process {
    /// The child's pid on the host, once the launcher has reported it.
    pub fn pid(&self) -> Option<u32> {
        Some(self.status.pid.load(Ordering::Relaxed)).filter(|pid| *pid != 0)
    }

    pub fn kill(&self) {
        if !self.has_exited() {
            let _ = self.commands.send((Command::Kill { id: self.id }, None));
        }
    }

    /// Once the child has exited, the CPU time of it and of all processes that it has reaped.
    pub fn final_cpu_time(&self) -> Option<Duration> {
        self.status.cpu_time.get().copied()
    }

    pub fn has_exited(&self) -> bool {
        self.status.exit.initialized()
    }

    /// Waits until the child has exited, along with every process that it started.
    pub async fn exited(&self) -> Exit {
        self.status.exit.wait().await.clone()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

async fn send_commands(
    channel: &Channel,
    mut queue: mpsc::UnboundedReceiver<(Command, Option<OwnedFd>)>,
) {
    while let Some((command, fd)) = queue.recv().await {
        let fd = fd.as_ref().map(AsFd::as_fd);
        // If the kernel refuses to pass the descriptor, send the command without it. Then only that
        // one spawn fails, and the launcher stays in use.
        if channel.send(&command, fd.as_slice()).await.is_err()
            && channel.send(&command, &[]).await.is_err()
        {
            return;
        }
    }
}

async fn receive_events(channel: &Channel, children: &ChildTable) {
    while let Ok(Some((event, _))) = channel.receive().await {
        let mut children = children.lock();
        let Some(children) = children.as_mut() else { return };
        match event {
            Event::Spawned { id, pid } => {
                if let Some(status) = children.get(&id) {
                    status.pid.store(pid, Ordering::Relaxed);
                }
            }
            Event::Exited { id, exit, cpu_time } => {
                if let Some(status) = children.remove(&id) {
                    let _ = status.cpu_time.set(cpu_time);
                    let _ = status.exit.set(exit);
                }
            }
        }
    }
}

fn launcher_died() -> Error {
    Error::new("the launcher died, and its instances with it")
}
