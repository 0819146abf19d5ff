//! The Unix socket through which commands reach a running server. Whoever can open it is the operator.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::Router;
use config::Config;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};
use tower_service::Service;

const NAME: &str = "control.sock";
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

/// The directory with the control socket and the sandboxes' working files. It is made anew at each start.
pub(crate) fn run_directory(config: &Config) -> PathBuf {
    config.state.join("run")
}

pub async fn connect(config: &Config) -> io::Result<UnixStream> {
    let directory = File::open(run_directory(config))?;
    UnixStream::connect(socket_in(&directory, NAME)).await
}

/// Makes the directory anew, open to its owner alone, and listens in it.
pub(crate) fn bind(directory: &Path) -> io::Result<UnixListener> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    DirBuilder::new().mode(0o700).create(directory)?;
    UnixListener::bind(socket_in(&File::open(directory)?, NAME))
}

pub(crate) async fn serve(listener: UnixListener, router: Router) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let router = router.clone();
        let service = service_fn(move |request| router.clone().call(request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

/// A socket's path is limited to 107 bytes, and the directory's own path may be longer.
pub(crate) fn socket_in(directory: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", directory.as_raw_fd())
}
