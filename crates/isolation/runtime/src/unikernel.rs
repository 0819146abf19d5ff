//! Runs Solo5 unikernels, each instance in its own tender.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use config::{Invalid, Unikernel, Workload};
use parking_lot::Mutex;
use privsep::{Context, Error, Exit, Limits, channel};
use rustix::fs::{MemfdFlags, memfd_create};
use solo5::{Attachment, Boot, DeviceKind, Image, Link, Target, Tender};
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::connection::ServiceListeners;
use crate::error::invalid;
use crate::helper::InstanceHelper;
use crate::output::{Output, OutputSource};
use crate::tender::RunningTender;
use crate::{Host, InstanceConnection, Stream, open_image};

const BLOCK_SIZE: u16 = 512;
/// The timeout of one attempt to connect. A TCP stack that is still starting may drop a SYN, and
/// TCP would wait a second before it sent another.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(250);

/// All that is needed to start a unikernel.
pub(crate) struct UnikernelSpec {
    image: Image,
    memory: u64,
    millicores: Option<u32>,
    services: ServiceListeners,
    settings: Unikernel,
    rewinds: bool,
}

pub(crate) struct RunningUnikernel {
    /// A rewound instance takes this over.
    pub tender: Arc<RunningTender>,
    net: NetworkStack,
    /// Asks [`RunningUnikernel::run`] to rewind the guest.
    pub rewind_wanted: Notify,
    /// The end of the link, once the guest has been rewound.
    rewound_link: OnceLock<Arc<AsyncFd<OwnedFd>>>,
    port: u16,
    first: Mutex<Option<FirstConnection>>,
}

/// The connection that showed the unikernel to be ready, which is kept for the first request.
struct FirstConnection {
    stream: Stream,
    /// Whether a spare opened it ahead of time, so that the guest may have died since.
    is_preopened: bool,
}

/// Where the host's side of the guest's TCP connections runs.
enum NetworkStack {
    InProcess(Link),
    /// In an instance helper. The descriptor is the helper's channel to the instance monitor, until
    /// [`RunningUnikernel::run`] hands it over.
    InHelper(InstanceHelper, Mutex<Option<OwnedFd>>),
}

impl UnikernelSpec {
    pub fn new(
        host: &Host,
        settings: &Unikernel,
        workload: &Workload,
        limits: Limits,
        services: ServiceListeners,
    ) -> Result<UnikernelSpec, Invalid> {
        let image = open_image(&settings.image, settings.needs_vm, host.builtins)
            .map_err(|error| invalid("unikernel", error))?;
        let memory = workload.memory.value;
        Boot::check(&image, memory, &[]).map_err(|error| invalid("memory", error))?;
        Boot::check(&image, memory, &settings.args).map_err(|error| invalid("args", error))?;
        let named = |kind| {
            image
                .devices()
                .iter()
                .filter(move |device| device.kind == kind)
                .map(|device| &device.name)
        };
        let nets = named(DeviceKind::Net).count();
        if nets != 1 {
            return Err(Invalid::new(
                "unikernel",
                format!("it has {nets} net devices, and an app needs one"),
            )
            .help("`ppce boot` runs any image in the foreground"));
        }
        if let Some(name) =
            named(DeviceKind::Block).find(|name| !settings.blocks.contains_key(*name))
        {
            return Err(Invalid::new(
                "blocks",
                format!("the image's block device {name:?} has no file"),
            )
            .help(format!("add blocks = {{ {name} = \"FILE\" }}")));
        }
        for (name, path) in &settings.blocks {
            if !named(DeviceKind::Block).any(|known| known == name) {
                return Err(Invalid::new(
                    "blocks",
                    format!("the image has no block device {name:?}"),
                )
                .help("remove it"));
            }
            check_block(path, memory).map_err(|error| {
                invalid(
                    "blocks",
                    Error { message: format!("{}: {}", path.display(), error.message), ..error },
                )
            })?;
        }
        Ok(UnikernelSpec {
            image,
            memory,
            millicores: limits.millicores,
            services,
            settings: settings.clone(),
            rewinds: workload.rewinds,
        })
    }

    pub async fn launch(
        &self,
        host: &Host,
        private_relay: bool,
    ) -> Result<RunningUnikernel, Error> {
        // The tender is requested first, so that its fork overlaps with making the link.
        let tender = host.tender(self.millicores.is_some())?;
        let (ours, theirs) = Link::socket_pair().context("make a link")?;
        let link = self.rewinds.then(|| ours.try_clone()).transpose().context("make a link")?;
        let net = if private_relay {
            self.start_helper(host, ours)?
        } else {
            NetworkStack::InProcess(
                Link::new(ours, &self.services.guest_ports()).context("make a link")?,
            )
        };
        let mut blocks = Vec::new();
        let mut theirs = Some(theirs);
        let mut attachments = Vec::new();
        for device in self.image.devices() {
            attachments.extend(match (device.kind, self.settings.blocks.get(&device.name)) {
                (DeviceKind::Block, Some(path)) => {
                    let block = private_copy(path.clone(), self.memory).await?;
                    if self.rewinds {
                        let copy = block.duplicate().context("copy a block device")?;
                        blocks.push((path.clone(), File::from(copy)));
                    }
                    Some(block)
                }
                _ => theirs.take(),
            });
        }
        let UnikernelSpec { image, memory, millicores, settings, .. } = self;
        tender.boot(Boot {
            image,
            memory: *memory,
            millicores: *millicores,
            is_rewindable: self.rewinds,
            arguments: &settings.args,
            attachments,
        })?;
        let Tender { process, console } = tender;
        let console = OutputSource::new(console);
        let tender = RunningTender { process, console, link, blocks, handle: OnceLock::new() };
        Ok(self.instance(Arc::new(tender), net))
    }

    /// Returns the next instance in a tender whose guest has been rewound, and lets that guest boot.
    pub fn successor(
        &self,
        host: &Host,
        rewound: &RunningUnikernel,
        private_relay: bool,
    ) -> Option<RunningUnikernel> {
        let link = rewound.rewound_link.get()?;
        let net = if private_relay {
            self.start_helper(host, link.get_ref().try_clone().ok()?).ok()?
        } else {
            NetworkStack::InProcess(Link::on(link.clone(), &self.services.guest_ports()))
        };
        Some(self.instance(rewound.tender.clone(), net))
    }

    fn start_helper(&self, host: &Host, link: OwnedFd) -> Result<NetworkStack, Error> {
        let tracks_traffic = false;
        let (helper, channel) =
            InstanceHelper::start(host, &self.services, Some(link), tracks_traffic)?;
        Ok(NetworkStack::InHelper(helper, Mutex::new(Some(channel))))
    }

    fn instance(&self, tender: Arc<RunningTender>, net: NetworkStack) -> RunningUnikernel {
        RunningUnikernel {
            tender,
            net,
            rewind_wanted: Notify::new(),
            rewound_link: OnceLock::new(),
            port: self.settings.port,
            first: Mutex::default(),
        }
    }

    pub fn port(&self) -> u16 {
        self.settings.port
    }

    pub fn is_vm(&self) -> bool {
        self.image.target() == Target::Hvt
    }

    pub fn help(&self) -> String {
        format!(
            "it must listen on 10.0.0.2, port {}; `args` and `port` can change either side",
            self.settings.port
        )
    }
}

impl PartialEq for UnikernelSpec {
    /// Compares only the images, as all other fields follow from the app's settings.
    fn eq(&self, other: &UnikernelSpec) -> bool {
        self.image.fingerprint() == other.image.fingerprint()
    }
}

impl RunningUnikernel {
    /// Runs the link and collects the output, until the guest exits. Returns `None` if it has been rewound
    /// instead.
    pub async fn run(
        &self,
        output: &Output,
        connected: impl Fn(u16, Stream),
        handler: impl Fn(InstanceConnection),
    ) -> Option<Exit> {
        let RunningTender { process, console, .. } = &*self.tender;
        let collect = async {
            if let Some(console) = console {
                output.collect(console).await;
            }
            Ok(())
        };
        let drive = async {
            match &self.net {
                NetworkStack::InProcess(link) => {
                    link.drive(|port, stream| connected(port, Stream::Link(stream))).await
                }
                NetworkStack::InHelper(helper, channel) => {
                    let channel = channel.lock().take();
                    if let Some(channel) = channel {
                        handler(InstanceConnection::Helper(channel));
                    }
                    tokio::select! {
                        () = helper.closed() => {}
                        _ = process.exited() => {}
                    }
                }
            }
        };
        let until_exit = async {
            let must_rewind = tokio::select! {
                biased;
                () = self.rewind_wanted.notified() => true,
                () = drive => false,
            };
            if must_rewind && self.rewind(output).await.is_some() {
                return Err(());
            }
            // The guest has usually exited by now. If not, it has lost its link and is of no use.
            process.kill();
            Ok(process.exited().await)
        };
        // The output of a guest that has been rewound does not end.
        tokio::try_join!(until_exit, collect).ok().map(|(exit, ())| exit)
    }

    async fn rewind(&self, output: &Output) -> Option<()> {
        let link = match &self.net {
            NetworkStack::InProcess(link) => link.close(),
            NetworkStack::InHelper(helper, _) => {
                Box::pin(helper.kill()).await;
                Arc::new(channel::watch(self.tender.link.as_ref()?.try_clone().ok()?).ok()?)
            }
        };
        self.tender.rewind(&link, output).await.ok()?;
        self.rewound_link.set(link).ok()
    }

    /// Returns after the first TCP handshake, and keeps that connection.
    ///
    /// An image built with the `guest` crate accepts the first SYN. Other images may start their
    /// stack before they listen, and give no signal when they are ready, so this retries.
    pub async fn ready(&self, is_preopened: bool) {
        let mut pause = Duration::from_millis(1);
        loop {
            match timeout(CONNECT_TIMEOUT, self.dial()).await {
                Ok(Ok(stream)) => {
                    *self.first.lock() = Some(FirstConnection { stream, is_preopened });
                    return;
                }
                // The guest has ended, and `run` will report how.
                Ok(Err(error)) if error.kind() == ErrorKind::NotConnected => {
                    std::future::pending().await
                }
                Ok(Err(_)) => sleep(pause).await,
                Err(_) => {}
            }
            pause = (2 * pause).min(Duration::from_millis(50));
        }
    }

    pub async fn connect(&self) -> io::Result<Stream> {
        let first = self.first.lock().take();
        match first.filter(|first| !first.is_preopened && first.stream.is_open()) {
            Some(first) => Ok(first.stream),
            None => self.dial().await,
        }
    }

    pub fn take_preopened(&self) -> Option<Stream> {
        let first = self.first.lock().take_if(|first| first.is_preopened && first.stream.is_open());
        first.map(|first| first.stream)
    }

    /// Whether the instance helper has seen a reset. A dead guest's connections are reset, and a
    /// direct stream reports that itself, but a stream through a helper cannot.
    pub async fn has_crashed(&self) -> bool {
        matches!(&self.net, NetworkStack::InHelper(helper, _) if helper.has_seen_reset().await)
    }

    async fn dial(&self) -> io::Result<Stream> {
        match &self.net {
            NetworkStack::InProcess(link) => link.connect(self.port).await.map(Stream::Link),
            NetworkStack::InHelper(helper, _) => Box::pin(helper.connect(self.port)).await,
        }
    }
}

/// Boots `builtin:hello`, and connects to it.
pub(crate) async fn probe(host: &Host, target: Target) -> Result<(), Error> {
    let needs_vm = target == Target::Hvt;
    let settings = Unikernel {
        image: "builtin:hello".into(),
        args: Default::default(),
        blocks: BTreeMap::new(),
        port: 80,
        needs_vm,
    };
    let image = open_image(&settings.image, needs_vm, host.builtins)?;
    let spec = UnikernelSpec {
        image,
        memory: 16 << 20,
        millicores: None,
        services: ServiceListeners::default(),
        settings,
        rewinds: false,
    };
    let private_relay = false;
    let running = spec.launch(host, private_relay).await?;
    let output = Output::default();
    tokio::select! {
        ready = timeout(Duration::from_secs(10), running.ready(false)) => {
            ready.map_err(|_| Error::new("a unikernel did not answer"))
        }
        exit = running.run(&output, |_, _| {}, drop) => {
            let exit = exit.map_or("ended".to_owned(), |exit| exit.to_string());
            Err(Error::new(format!("a unikernel {exit}: {}", output.tail().unwrap_or_default())))
        }
    }
}

fn check_block(path: &Path, memory: u64) -> Result<(), Error> {
    let file = std::fs::metadata(path).context("find it")?;
    if !file.is_file() || file.len() > memory {
        return Err(Error::new(
            "each instance gets a copy in memory, so it must be a file no larger than `memory`",
        )
        .help("raise `memory`, or use a smaller file"));
    }
    Attachment::check_block(file.len(), BLOCK_SIZE)
}

/// Copies a block device into memory for one instance. A shared device would carry data from one
/// user to the next.
async fn private_copy(path: PathBuf, limit: u64) -> Result<Attachment, Error> {
    let copy = move || {
        let mut copy = File::from(memfd_create("block", MemfdFlags::CLOEXEC)?);
        io::copy(&mut io::Read::take(File::open(&path)?, limit), &mut copy).map(|_| copy)
    };
    let copy = tasks::blocking(copy).await;
    Attachment::block(copy.context("copy a block device")?, BLOCK_SIZE)
}
