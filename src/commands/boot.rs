//! `ppce boot`: runs one unikernel in the foreground.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use errors::{Error, Kind};
use privsep::{Cgroups, Context, Exit, Ids, Launcher};
use runtime::TENDER_LAUNCHER;
use solo5::{Attachment, Boot, Device, DeviceKind, Tender};
use tokio::io::AsyncReadExt;

use crate::builtins::BUILTINS;
use crate::cli::BootArgs;

const DEFAULT_BLOCK_SIZE: u16 = 512;

/// Returns the guest's exit status.
pub async fn run(args: &BootArgs) -> Result<u8, Error> {
    let image = runtime::open_image(&args.image, args.isolation == "vm", BUILTINS)?;
    refuse_unknown_devices(args, image.devices())?;
    let attachments =
        image.devices().iter().zip(0..).map(|(device, index)| attach(device, index, args));
    let attachments = attachments.collect::<Result<Vec<_>, _>>()?;
    let memory = args.mem << 20;
    Boot::check(&image, memory, &args.args).map_err(|error| {
        Error::invalid(format!("cannot boot {}: {error}", args.image.display()))
    })?;

    let launcher = Launcher::new(TENDER_LAUNCHER, Ids::for_instances(false)?, Cgroups::default());
    let tender = Tender::spawn(&launcher, false)?;
    tender.boot(Boot {
        is_rewindable: false,
        image: &image,
        memory,
        millicores: None,
        arguments: &args.args,
        attachments,
    })?;
    let Tender { process, console } = tender;
    copy_console(console.into()).await?;
    let exit = process.exited().await;
    if !matches!(exit, Exit::Status(_)) {
        errln!("ppce: the unikernel {exit}");
    }
    Ok(exit.code() as u8)
}

/// Fails if a flag names a device that the image does not declare.
fn refuse_unknown_devices(args: &BootArgs, declared: &[Device]) -> Result<(), Error> {
    let device = |name: &String, kind| Device { name: name.clone(), kind };
    let blocks = args.block.iter().map(|(name, _)| device(name, DeviceKind::Block));
    let sizes = args.block_size.iter().map(|(name, _)| device(name, DeviceKind::Block));
    let nets = args.net.iter().map(|(name, _)| device(name, DeviceKind::Net));
    let Some(unknown) = blocks.chain(sizes).chain(nets).find(|device| !declared.contains(device))
    else {
        return Ok(());
    };
    let flags: Vec<String> = declared.iter().map(flag_for).collect();
    let flags = if flags.is_empty() { "no devices".to_owned() } else { flags.join(" ") };
    Err(Error::invalid(format!("the image has no such device as {:?}", unknown.name))
        .with_help(format!("it takes {flags}")))
}

/// Copies the console to standard output until the guest has exited.
async fn copy_console(console: UnixStream) -> io::Result<()> {
    console.set_nonblocking(true)?;
    let mut console = tokio::net::UnixStream::from_std(console)?;
    let mut buffer = [0; 8 << 10];
    while let Ok(len @ 1..) = console.read(&mut buffer).await {
        let mut stdout = io::stdout().lock();
        stdout.write_all(&buffer[..len])?;
        stdout.flush()?;
    }
    Ok(())
}

fn attach(device: &Device, index: u8, args: &BootArgs) -> Result<Attachment, Error> {
    /// If a flag is repeated for one device, the last one counts.
    fn value<'a, T>(pairs: &'a [(String, T)], device: &Device) -> Option<&'a T> {
        pairs.iter().rfind(|(name, _)| *name == device.name).map(|(_, value)| value)
    }
    let name = &device.name;
    let not_attached = || {
        Error::invalid(format!("the image's device {name:?} is not attached"))
            .with_help(format!("add {}", flag_for(device)))
    };
    let attached = match device.kind {
        DeviceKind::Block => {
            let path = value(&args.block, device).ok_or_else(not_attached)?;
            let file = File::options()
                .read(true)
                .write(true)
                .open(path)
                .context(format_args!("open {}", path.display()));
            file.and_then(|file| {
                Attachment::block(
                    file,
                    value(&args.block_size, device).copied().unwrap_or(DEFAULT_BLOCK_SIZE),
                )
            })
        }
        DeviceKind::Net => {
            Attachment::tap(value(&args.net, device).ok_or_else(not_attached)?, index)
        }
    };
    attached.map_err(|error| {
        Error::from(error).with_kind(Kind::Internal).prefixed(format_args!("device {name:?}"))
    })
}

fn flag_for(device: &Device) -> String {
    let name = device.name.escape_debug();
    match device.kind {
        DeviceKind::Block => format!("--block {name}=FILE"),
        DeviceKind::Net => format!("--net {name}=TAP"),
    }
}
