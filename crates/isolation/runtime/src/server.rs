//! Runs unmodified Linux servers, each instance in its own sandbox.

use std::borrow::Cow;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use config::{API_PORT, Invalid, Server, Workload};
use egress::Authority;
use privsep::{Context, Error, Exit, Ids, Limits};
use sandbox::{
    AppFiles, AppSpec, DATA, Endpoint, RewindProgress, Sandbox, SandboxEvent, TemporaryDirectory,
    ViewPlan,
};
use snapshot::Template;
use tokio::sync::{SetOnce, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::command::ResolvedCommand;
use crate::connection::loopback;

use crate::error::invalid;
use crate::output::{Output, OutputSource};
use crate::{Host, Launch, Stream, container, environment, home, trust};

/// The range of the delay after an app first listens. See [`RunningServer::ready`].
const LISTEN_DELAY: RangeInclusive<Duration> =
    Duration::from_micros(200)..=Duration::from_millis(25);
/// This is far longer than a copy takes, even behind a full queue of other copies.
const COPY_TIMEOUT: Duration = Duration::from_secs(30);

/// All that is needed to start a Linux server.
#[derive(PartialEq)]
pub(crate) struct ServerSpec {
    run: AppSpec,
    name: String,
    /// Whether the app may be frozen only if its runtime has hooks that reseed each copy.
    needs_hooks: bool,
    keeps_home: bool,
    loaded: LoadTime,
    pub files: AppFiles,
    /// Keeps the copy of `dir` that is under each instance's writable layer.
    _copy: Option<Arc<TemporaryDirectory>>,
    /// Keeps the image from being pruned.
    _image: Option<oci::Unpacked>,
}

pub(crate) struct RunningServer {
    /// A rewound instance takes this over.
    pub sandbox: Arc<Sandbox>,
    pub is_copy: bool,
    /// The template of a copy, and when the copy was made.
    pub origin: Option<(Weak<Template>, Instant)>,
    /// The latest response to a request for a rewind.
    pub rewind_progress: watch::Sender<Option<RewindProgress>>,
    is_rewound: bool,
    /// Whether it runs a command in place of the app.
    pub is_command: bool,
    /// Whether it was started without the persistent home that it is to have.
    pub awaits_home: bool,
    /// The other end of a command's terminal.
    pub terminal: SetOnce<OwnedFd>,
    /// Stands in for a persistent home, in an instance that has none and must write to `keep`.
    _home: Option<TemporaryDirectory>,
    /// The pipe that carries the app's output, once the sandbox is prepared. It is `None` if there is none.
    pipe: SetOnce<Option<OutputSource>>,
    /// Set to true each time that the app listens on its port, and to false once the app has ended.
    listening: watch::Sender<bool>,
    connected: AtomicBool,
    other_port: OnceLock<u16>,
}

/// A moment before the app was loaded, by the coarse clock of files too. It tells no two versions apart.
struct LoadTime(SystemTime);

impl PartialEq for LoadTime {
    fn eq(&self, _: &LoadTime) -> bool {
        true
    }
}

impl ServerSpec {
    pub fn new(
        host: &Host,
        server: &Server,
        workload: &Workload,
        limits: Limits,
        authority: Option<&Authority>,
    ) -> Result<ServerSpec, Invalid> {
        let ResolvedCommand { mut plan, command, port, variables: resolved, image } =
            match &server.image {
                Some(image) => container::resolve(host, server, image)?,
                None => ResolvedCommand::on_host(host, server)?,
            };
        if port == API_PORT || workload.services.keys().any(|address| address.port() == port) {
            return Err(Invalid::new(
                "image",
                format!("it listens on {port}, which a service or $PPCE_URL has"),
            )
            .help("set `port`, for the app or for the service"));
        }
        if let Some(path) = plan.visible.iter().find(|path| server.files && path.starts_with(DATA))
        {
            return Err(Invalid::new(
                "files",
                format!("the app also sees {}, and {DATA} is for records", path.display()),
            )
            .help(format!("move its files out of {DATA} on the host")));
        }

        let copy =
            server.writable.then(|| host.copies.make_writable(&host.base, &mut plan, &host.ids));
        let copy = copy.transpose().map_err(|error| invalid("writable", error))?;
        for path in &server.keep {
            host.base.keep(&mut plan, path, &host.ids).map_err(|error| invalid("keep", error))?;
        }
        let mut files = AppFiles::new(limits, trust::host_names(&workload.services));
        if let Some(authority) = authority {
            trust::add_trust_stores(&mut files, authority, plan.image.as_ref());
        }
        host.base.add_app_files(&mut plan, &files);
        let environment = environment::build(
            server,
            &resolved,
            &workload.services,
            port,
            limits,
            authority.is_some(),
        )?;
        let arguments = command.iter().map(OsString::from);
        let run = AppSpec {
            arguments: arguments.collect(),
            environment,
            plan,
            port,
            forwarded: workload.services.keys().copied().chain([loopback(API_PORT)]).collect(),
            home: None,
            late_home: None,
            scratch: server.scratch,
            limits: Limits { processes: Some(server.processes), ..limits },
        };
        let needs_hooks =
            server.cloning.as_ref().is_some_and(|cloning| !cloning.accepts_repeated_random);
        Ok(ServerSpec {
            run,
            name: command[0].clone(),
            needs_hooks,
            keeps_home: server.home,
            loaded: LoadTime(SystemTime::now() - Duration::from_secs(1)),
            files,
            _copy: copy,
            _image: image,
        })
    }

    pub async fn launch(
        &self,
        host: &Host,
        Launch { awaited, home, awaits_home, streams, command, term, .. }: Launch<'_>,
    ) -> Result<RunningServer, Error> {
        let needs_stand_in = home.is_none() && !self.run.plan.kept.is_empty();
        let stand_in = needs_stand_in.then(|| host.base.temporary_directory());
        let home = home.or_else(|| Some(stand_in.as_ref()?.0.join("home")));
        if let Some(home) = &home {
            self.make_home(host, home.clone()).await?;
        }
        let (sandbox, pipe) = host.sandbox(self.run.plan.image.as_ref())?;
        let mut run = self.with_late_home(awaits_home);
        if home.is_some() {
            run.to_mut().home = home;
        }
        if let Some(command @ [program, ..]) = command {
            run.to_mut().plan.program = program.into();
            run.to_mut().environment.extend(term.map(|term| format!("TERM={term}").into()));
            run.to_mut().arguments = command.iter().map(OsString::from).collect();
        }
        sandbox.run(&run, awaited, streams).await?;
        Ok(RunningServer {
            _home: stand_in,
            is_command: command.is_some(),
            awaits_home,
            ..RunningServer::new(Arc::new(sandbox), pipe.and_then(OutputSource::new))
        })
    }

    /// Creates a persistent home, or brings it up to date.
    async fn make_home(&self, host: &Host, home: PathBuf) -> Result<(), Error> {
        let ViewPlan { image, image_home, .. } = &self.run.plan;
        let skeleton = image
            .as_ref()
            .zip(image_home.as_ref())
            .map(|(image, home)| image.path.join(home.strip_prefix("/").unwrap_or(home)));
        let ids = host.ids.clone();
        let kept = self.run.plan.kept.clone();
        let step = format!("make {}", home.display());
        let make = move || {
            home::make(&home, skeleton.as_deref(), ids.file_owner())?;
            home::seed_kept(&home, &kept, &ids)
        };
        tasks::blocking(make).await.context(step)
    }

    /// Gives a persistent home to an instance that awaits one.
    pub async fn attach_home(
        &self,
        host: &Host,
        running: &RunningServer,
        home: PathBuf,
    ) -> Result<(), Error> {
        self.make_home(host, home.clone()).await?;
        running.sandbox.attach_home(&self.run, &home).await
    }

    fn with_late_home(&self, awaits_home: bool) -> Cow<'_, AppSpec> {
        let mut run = Cow::Borrowed(&self.run);
        if awaits_home {
            run.to_mut().late_home = Some(self.loaded.0);
        }
        run
    }

    /// Starts an instance as a copy of `template`. Returns when the copy no longer depends on the
    /// template.
    pub async fn copy(
        &self,
        host: &Host,
        template: &Template,
        awaited: bool,
    ) -> Result<RunningServer, Error> {
        let (sandbox, mut pipe) = host.sandbox(self.run.plan.image.as_ref())?;
        sandbox.copy(&self.with_late_home(self.keeps_home), awaited, template).await?;
        let restored = async {
            loop {
                match sandbox.next_event().await {
                    SandboxEvent::Prepared(output) => pipe = Some(output),
                    SandboxEvent::Restored => return Ok(()),
                    SandboxEvent::Ended(Exit::Failed(error)) => return Err(error),
                    SandboxEvent::Ended(exit) => {
                        return Err(Error::new(format!("its sandbox {exit}")));
                    }
                    _ => return Err(Error::new("its sandbox spoke out of turn")),
                }
            }
        };
        timeout(COPY_TIMEOUT, restored)
            .await
            .map_err(|_| Error::new("its template does not answer"))??;
        // A copy listens from the start, so a refused connection is a real failure.
        Ok(RunningServer {
            is_copy: true,
            awaits_home: self.keeps_home,
            connected: true.into(),
            ..RunningServer::new(Arc::new(sandbox), pipe.and_then(OutputSource::new))
        })
    }

    pub fn ids<'a>(&self, host: &'a Host) -> Cow<'a, Ids> {
        host.ids.with_inner_user(self.run.plan.image.as_ref().map(|image| image.user))
    }

    pub fn port(&self) -> u16 {
        self.run.port
    }

    pub fn needs_hooks(&self) -> bool {
        self.needs_hooks
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn visible(&self) -> &[PathBuf] {
        &self.run.plan.visible
    }

    /// The host directories from which `keep` fills each user's home.
    pub fn copied_directories(&self) -> Vec<PathBuf> {
        self.run.plan.kept.iter().map(|kept| kept.seed.path.clone()).collect()
    }

    /// Suggests what to change after a failed start.
    pub fn help(&self, running: &RunningServer, host: &Host, has_exited: bool) -> String {
        let port = self.run.port;
        if running.is_copy {
            return "see that the app's own hooks work, or try it without `clone`".to_owned();
        }
        if let Some(other) = running.other_port.get() {
            return format!(
                "it listens on port {other} and not on {port}; give it {{port}}, or set `port = {other}`"
            );
        }
        if let Some(image) = &self.run.plan.image {
            let user = match image.user.0 {
                0 => "; its root has no privileges, so set `user` if it tries to become another",
                _ => "",
            };
            let written =
                if image.writable { "" } else { "; with `clone`, it writes only to /tmp" };
            return format!(
                "{}{user}{written}",
                if has_exited {
                    "its image must run a server that stays in the foreground".to_owned()
                } else {
                    format!("it must listen on port {port}, or else set `port`")
                }
            );
        }
        let seen: String =
            self.visible().iter().map(|path| format!(", {}", path.display())).collect();
        let user = if host.ids.switch { ", as a user who reads only what all may" } else { "" };
        let port = if has_exited { "" } else { "it must listen on {port} or $PORT; " };
        if self._copy.is_some() {
            return format!("{port}it sees /usr{seen}{user}; add other directories to `mounts`");
        }
        format!(
            "{port}it sees /usr{seen}{user}, and writes only to /tmp \
             and $HOME; add other directories to `mounts`, or set `writable = true`"
        )
    }
}

impl RunningServer {
    fn new(sandbox: Arc<Sandbox>, pipe: Option<OutputSource>) -> RunningServer {
        RunningServer {
            sandbox,
            is_copy: false,
            origin: None,
            rewind_progress: watch::Sender::default(),
            is_rewound: false,
            is_command: false,
            awaits_home: false,
            terminal: SetOnce::new(),
            _home: None,
            pipe: SetOnce::new_with(pipe.map(Some)),
            listening: watch::Sender::new(false),
            connected: false.into(),
            other_port: OnceLock::new(),
        }
    }

    /// Notes the template that this new copy is from.
    pub fn of(self, template: &Arc<Template>) -> RunningServer {
        RunningServer { origin: Some((Arc::downgrade(template), Instant::now())), ..self }
    }

    /// Returns the next instance in the sandbox, which must have been rewound.
    pub fn successor(&self) -> RunningServer {
        RunningServer {
            is_copy: true,
            origin: self.origin.clone(),
            is_rewound: true,
            connected: true.into(),
            ..RunningServer::new(self.sandbox.clone(), self.pipe.get().cloned().flatten())
        }
    }

    /// Takes the connection that a rewound instance has had since it became ready. The app may be blocked
    /// on that, so it must be used or closed before another.
    pub fn take_preopened(&self) -> Option<Stream> {
        let stream = self.is_rewound.then(|| self.sandbox.take_early_connection())??;
        Some(Stream::Socket(stream)).filter(Stream::is_open)
    }

    /// Waits until the app listens on its port.
    ///
    /// Some apps, such as Jupyter, listen for an instant to check that the port is free, and open
    /// their real socket later. A request must not be queued on that first socket, so the app gets
    /// a hundredth of its start-up time to close it.
    pub async fn ready(&self) {
        let start = Instant::now();
        let _ = self.listening.subscribe().wait_for(|listening| *listening).await;
        let delay = start.elapsed() / 100;
        if delay >= *LISTEN_DELAY.start() && !self.is_copy {
            sleep(delay.min(*LISTEN_DELAY.end())).await;
        }
    }

    /// Connects to the app. Until one connection has succeeded, a refusal means that the app has
    /// yet to open its real socket, so this waits and retries.
    pub async fn connect(&self) -> io::Result<Stream> {
        if let Some(stream) = self.take_preopened() {
            return Ok(stream);
        }
        let mut listening = self.listening.subscribe();
        loop {
            match self.sandbox.connect().await {
                Err(error)
                    if error.kind() == ErrorKind::ConnectionRefused
                        && !self.connected.load(Ordering::Relaxed) =>
                {
                    listening.changed().await.map_err(|_| error)?;
                }
                result => {
                    let stream = result?;
                    self.connected.store(true, Ordering::Relaxed);
                    return Ok(Stream::Socket(stream));
                }
            }
        }
    }

    /// Handles the sandbox's events and collects its output, until it exits. Returns `None` if it has been
    /// rewound instead.
    pub async fn run<F: Future<Output = ()>>(
        &self,
        output: &Output,
        on_connection: impl Fn(Endpoint, OwnedFd) -> F,
        on_out_of_memory: impl Fn(),
    ) -> Option<Exit> {
        let listen = async {
            loop {
                match self.sandbox.next_event().await {
                    SandboxEvent::Prepared(pipe) => _ = self.pipe.set(OutputSource::new(pipe)),
                    SandboxEvent::Rewind(RewindProgress::Done) => {
                        let pipe = self.pipe.get().and_then(Option::as_ref);
                        match pipe.map(|pipe| output.drain(pipe)) {
                            Some(Ok(())) => return None,
                            _ => self.sandbox.process().kill(),
                        }
                    }
                    SandboxEvent::Rewind(progress) => {
                        _ = self.rewind_progress.send_replace(Some(progress))
                    }
                    SandboxEvent::Restored => {}
                    SandboxEvent::Terminal(terminal) => _ = self.terminal.set(terminal),
                    SandboxEvent::OutOfMemory => on_out_of_memory(),
                    SandboxEvent::Listening => _ = self.listening.send_replace(true),
                    SandboxEvent::ListeningElsewhere(port) => _ = self.other_port.set(port),
                    SandboxEvent::InstanceConnection(door, socket) => {
                        on_connection(door, socket).await
                    }
                    SandboxEvent::Ended(exit) => {
                        self.listening.send_replace(false);
                        let _ = self.pipe.set(None);
                        return Some(exit);
                    }
                }
            }
        };
        let collect = async {
            if let Some(pipe) = self.pipe.wait().await {
                output.collect(pipe).await;
            }
            Ok(())
        };
        // The output of a sandbox that has been rewound does not end.
        let exit = tokio::try_join!(async { listen.await.ok_or(()) }, collect);
        exit.ok().map(|(exit, ())| exit)
    }
}
