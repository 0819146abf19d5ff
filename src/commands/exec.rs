//! `ppce exec`.
//!
//! The command gets pipes, or a terminal inside its sandbox, and this process copies to and from those. The
//! operator's own streams never enter the sandbox, where a process could reopen a file or type into a terminal.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::thread::{self, JoinHandle};

use config::Config;
use dispatcher::Command;
use errors::{Context, Error, Kind};
use privsep::rpc;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};
use sandbox::TerminalSize;
use server::exec_socket::{self, ExecEvent, ExecRequest};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::ExecArgs;
use crate::control::{ControlClient, unix_account};

/// Restores the terminal's settings when it is dropped.
struct RawMode(Termios);

/// Returns the command's exit status.
pub async fn run(
    config: &Config,
    ExecArgs { app, user, home, command: words }: ExecArgs,
) -> Result<u8, Error> {
    // This explains a server that is not running.
    ControlClient::connect(config).await?;
    let channel = exec_socket::connect(config).context("cannot reach the server")?;
    let has_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
    let term = || std::env::var("TERM").unwrap_or_else(|_| "xterm".to_owned());
    let terminal = has_terminal.then(|| (terminal_size(), term()));
    let mut outputs = Vec::new();
    let mut streams = Vec::new();
    if !has_terminal {
        let (reader, writer) = io::pipe()?;
        copy(duplicate(stdin())?, writer);
        streams.push(OwnedFd::from(reader));
        for own in [stdout(), stderr()] {
            let (reader, writer) = io::pipe()?;
            outputs.push(copy(reader, duplicate(own)?));
            streams.push(writer.into());
        }
    }
    let request = ExecRequest {
        command: Command { app, user, words, with_home: home, terminal },
        operator: unix_account(),
    };
    rpc::notify(&channel, &request, &Vec::from_iter(streams.iter().map(AsFd::as_fd)))
        .context("cannot reach the server")?;
    drop(streams);

    let mut signals = server::signals()?;
    let mut resized = signal(SignalKind::window_change())?;
    let mut terminal: Option<(OwnedFd, RawMode)> = None;
    let result = loop {
        let event = tokio::select! {
            event = rpc::receive(&channel) => event.map(|(_, received)| received),
            _ = resized.recv() => {
                terminal.iter().for_each(|(terminal, _)| _ = tcsetwinsize(terminal, terminal_size().into()));
                continue;
            }
            _ = signals.interrupt.recv() => return Ok(130),
            _ = signals.terminate.recv() => return Ok(143),
            _ = signals.hangup.recv() => return Ok(129),
        };
        match event {
            Some((ExecEvent::Terminal, mut fds)) => {
                let other_end =
                    fds.pop().ok_or_else(|| Error::internal("the terminal did not arrive"))?;
                let raw_mode = RawMode::enter()?;
                copy(duplicate(stdin())?, duplicate(&other_end)?);
                outputs.push(copy(duplicate(&other_end)?, duplicate(stdout())?));
                terminal = Some((other_end, raw_mode));
            }
            Some((ExecEvent::Exited(status), _)) => break Ok(status as u8),
            Some((ExecEvent::Failed { message, is_invalid }, _)) => {
                break Err(Error::new(
                    if is_invalid { Kind::Invalid } else { Kind::Upstream },
                    message,
                ));
            }
            None => {
                return Err(Error::unavailable("the server has stopped before the command ended"));
            }
        }
    };
    outputs.into_iter().for_each(|output| _ = output.join());
    result
}

fn terminal_size() -> TerminalSize {
    let (rows, columns) =
        tcgetwinsize(stdout()).map_or((24, 80), |size| (size.ws_row, size.ws_col));
    TerminalSize { rows, columns }
}

fn duplicate(fd: impl AsFd) -> io::Result<File> {
    fd.as_fd().try_clone_to_owned().map(File::from)
}

/// Copies in a thread of its own, and closes both ends when either fails or ends.
fn copy(
    mut from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
) -> JoinHandle<()> {
    // The trait objects keep `io::copy` from using `splice`, which would lock a pipe while it waits for input.
    thread::spawn(move || _ = io::copy(&mut from as &mut dyn Read, &mut to as &mut dyn Write))
}

impl RawMode {
    fn enter() -> io::Result<RawMode> {
        let usual = tcgetattr(stdin())?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        Ok(RawMode(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
