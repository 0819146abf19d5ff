//! Validates what an app runs, and the resources that its instances get.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::balance::{Backend, Health};
use crate::cloning::Cloning;
use crate::context::Context;
use crate::error::Invalid;
use crate::image::{Image, Images};
use crate::service::Service;
use crate::service_endpoints::{ServiceEndpoints, endpoints};
use crate::spec::AppSpec;
use crate::value::Value;
use crate::values::{number, paths};
use crate::{names, units};

const MIB: u64 = 1 << 20;

/// Everything that goes into an instance. A change here makes a new version of the app.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub program: Program,
    pub memory: Limit,
    /// The CPU limit, in cores.
    pub cpu: Option<f64>,
    pub warm: Vec<String>,
    pub health: Health,
    /// The path that must succeed before an instance gets a request.
    pub ready: Option<String>,
    /// The services that the app uses, by their addresses inside an instance.
    pub services: ServiceEndpoints,
    /// Whether an instance is returned to its first state after a request, for the same user's next one.
    pub rewinds: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Program {
    Server(Server),
    Unikernel(Unikernel),
    /// The app runs on servers elsewhere, and has no instances.
    Backends(Vec<Backend>),
}

/// An unmodified Linux server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    /// Empty if the image's own command is used.
    pub command: Vec<String>,
    pub image: Option<Box<Image>>,
    pub dir: Option<PathBuf>,
    pub mounts: Vec<PathBuf>,
    /// Whether each instance gets a layer of its own over `dir`.
    pub writable: bool,
    /// The directories that are kept in each user's home. A relative one is in the working directory.
    pub keep: Vec<PathBuf>,
    pub env: BTreeMap<String, Value>,
    pub port: u16,
    pub home: bool,
    pub files: bool,
    pub scratch: u64,
    pub processes: u32,
    pub cloning: Option<Cloning>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unikernel {
    /// A path, or `builtin:NAME`.
    pub image: PathBuf,
    pub args: Vec<String>,
    pub blocks: BTreeMap<String, PathBuf>,
    pub port: u16,
    /// Whether it must run in a virtual machine, with no fallback to weaker isolation.
    pub needs_vm: bool,
}

/// A resource limit. One that is `written` in the settings must be enforced; a default may fall
/// back to a weaker mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub value: u64,
    pub written: bool,
}

impl Workload {
    pub fn server(&self) -> Option<&Server> {
        if let Program::Server(server) = &self.program { Some(server) } else { None }
    }

    pub fn image(&self) -> Option<&Image> {
        self.server()?.image.as_deref()
    }

    pub fn cloning(&self) -> Option<&Cloning> {
        self.server()?.cloning.as_ref()
    }
}

pub(crate) fn workload(
    spec: &AppSpec,
    policy: &policy::App,
    backends: Option<Vec<Backend>>,
    context: &Context<'_>,
    images: &Images,
    services: &BTreeMap<String, Service>,
) -> Result<Workload, Invalid> {
    if spec.port == Some(0) {
        return Err(Invalid::new("port", "ppce must know the app's port")
            .help("leave it out: each instance has a network of its own, so ports never clash"));
    }
    if spec.image.is_none() {
        refuse(&[("user", spec.user.is_some())], "an `image`")?;
    }
    let program = match (spec.command.is_some() || spec.image.is_some(), &spec.unikernel) {
        (true, None) => Program::Server(server(spec, context, images)?),
        (false, Some(image)) => Program::Unikernel(unikernel(image, spec, context)?),
        (true, Some(_)) => {
            let other = if spec.image.is_some() { "an `image`" } else { "a `command`" };
            return Err(Invalid::new("unikernel", format!("the app also has {other}"))
                .help("keep one of the two"));
        }
        (false, None) => backends.map(Program::Backends).ok_or_else(|| {
            let help = "add `command = [\"program\", \"--port\", \"{port}\"]`, \
                `image = \"NAME:TAG\"` or `unikernel = \"FILE\"`";
            Invalid::new("command", "the app has nothing to run").help(help)
        })?,
    };
    let memory = spec.memory.as_ref().map(|text| units::size("memory", text)).transpose()?;
    if spec.cpu.is_some_and(|cpu| !(0.01..=1024.0).contains(&cpu)) {
        return Err(Invalid::new("cpu", "it is out of range").help("give cores, from 0.01 to 1024"));
    }
    // Cloned apps are warmed by default, because each copy repeats whatever its template has not
    // done.
    let is_warmed = spec.clone == Some(true) && spec.tcp.is_none();
    let usual = || is_warmed.then(|| "/".to_owned()).into_iter().collect();
    let warm = paths("warm", spec.warm.clone().unwrap_or_else(usual))?;
    let memory = Limit { value: memory.unwrap_or(512 * MIB), written: memory.is_some() };
    let app_port = if let Program::Server(server) = &program { Some(server.port) } else { None };
    Ok(Workload {
        rewinds: rewinds(spec, policy, &program)?,
        program,
        memory,
        cpu: spec.cpu,
        warm,
        health: Health::new(spec)?,
        ready: paths("ready", spec.ready.iter().cloned().collect())?.pop(),
        services: endpoints(policy, app_port, services, context.databases)?,
    })
}

fn rewinds(spec: &AppSpec, policy: &policy::App, program: &Program) -> Result<bool, Invalid> {
    let (cause, help) = match program {
        _ if spec.rewind != Some(true) => return Ok(false),
        Program::Backends(_) => ("ppce runs nothing for this app", "remove it"),
        _ if policy.per != policy::Per::Request => (
            "only an instance that ends after one request is rewound",
            "set `per = \"request\"`, or remove `rewind`",
        ),
        _ if spec.tcp.is_some() => (
            "a client over `tcp` is a visitor, and a visitor gets no rewound instance",
            "remove it",
        ),
        Program::Server(Server { cloning: None, .. }) => {
            ("a server is rewound to its template", "add `clone = true`")
        }
        Program::Server(_) | Program::Unikernel(_) => return Ok(true),
    };
    Err(Invalid::new("rewind", cause).help(help))
}

fn server(spec: &AppSpec, context: &Context<'_>, images: &Images) -> Result<Server, Invalid> {
    refuse(&[("blocks", spec.blocks.is_some())], "a `unikernel`")?;
    refuse(
        &[("args", spec.args.is_some() && spec.image.is_none())],
        "a `unikernel` or an `image`",
    )?;
    if needs_vm(spec)? {
        return Err(Invalid::new("isolation", "a `command` runs in a sandbox, which is weaker")
            .help("only a `unikernel` runs in a virtual machine; use one, or remove `isolation`"));
    }
    spec.command.as_deref().map(check_command).transpose()?;
    let writable = spec.writable.unwrap_or(false);
    refuse(&[("writable", writable && spec.dir.is_none())], "a `dir`")?;
    if writable && spec.clone == Some(true) {
        return Err(Invalid::new(
            "writable",
            "a copy gets only what its template has in /tmp and $HOME",
        )
        .help("remove `writable` or `clone`, or have the app write to /tmp"));
    }
    let keep: Vec<PathBuf> = spec.keep.iter().flatten().map(PathBuf::from).collect();
    if !keep.is_empty() && spec.home != Some(true) {
        return Err(Invalid::new("keep", "its directories are kept in each user's home")
            .help("add `home = true`"));
    }
    let env =
        spec.env.iter().flatten().map(|(name, value)| (name.clone(), Value::new(value, context)));
    let env: BTreeMap<String, Value> = env.collect();
    for (name, value) in &env {
        if name.is_empty() || name.contains(['=', '\0']) || value.written().contains('\0') {
            return Err(Invalid::new("env", format!("{name:?} cannot be set"))
                .help("a name has no = in it, and neither name nor value a NUL character"));
        }
    }
    let scratch = spec.scratch.as_ref().map(|text| units::size("scratch", text)).transpose()?;
    let processes = number("processes", spec.processes, 512, 1..=1_000_000)?;
    Ok(Server {
        command: spec.command.clone().unwrap_or_default(),
        image: spec
            .image
            .as_ref()
            .map(|image| Image::new(image, spec, context, images).map(Box::new))
            .transpose()?,
        dir: spec.dir.as_deref().map(|dir| context.path(dir)),
        mounts: spec.mounts.iter().flatten().map(|path| context.path(path)).collect(),
        writable,
        keep,
        env,
        port: spec.port.unwrap_or(8000),
        home: spec.home.unwrap_or(false),
        files: spec.files.unwrap_or(false),
        scratch: scratch.unwrap_or(256 * MIB),
        processes,
        cloning: Cloning::new(spec)?,
    })
}

fn unikernel(image: &str, spec: &AppSpec, context: &Context<'_>) -> Result<Unikernel, Invalid> {
    let for_servers = [
        ("dir", spec.dir.is_some()),
        ("mounts", spec.mounts.is_some()),
        ("writable", spec.writable == Some(true)),
        ("keep", spec.keep.is_some()),
        ("env", spec.env.is_some()),
        ("home", spec.home == Some(true)),
        ("files", spec.files == Some(true)),
        ("clone", spec.clone == Some(true)),
        ("scratch", spec.scratch.is_some()),
        ("processes", spec.processes.is_some()),
    ];
    refuse(&for_servers, "a `command`")?;
    let blocks =
        spec.blocks.iter().flatten().map(|(name, file)| (name.clone(), context.path(file)));
    Ok(Unikernel {
        image: if image.starts_with("builtin:") { image.into() } else { context.path(image) },
        args: spec.args.clone().unwrap_or_default(),
        blocks: blocks.collect(),
        port: spec.port.unwrap_or(80),
        needs_vm: needs_vm(spec)?,
    })
}

fn needs_vm(spec: &AppSpec) -> Result<bool, Invalid> {
    names::is_second("isolation", spec.isolation.as_deref(), ["process", "vm"])
}

/// Refuses the first of `keys` that is set, as only an app with `owner` takes it.
pub(crate) fn refuse(keys: &[(&str, bool)], owner: &str) -> Result<(), Invalid> {
    match keys.iter().find(|(_, set)| *set) {
        Some((key, _)) => {
            Err(Invalid::new(key, format!("only an app with {owner} takes it")).help("remove it"))
        }
        None => Ok(()),
    }
}

pub(crate) fn check_command(words: &[String]) -> Result<(), Invalid> {
    if words.first().is_none_or(String::is_empty) || words.concat().contains('\0') {
        return Err(Invalid::new("command", "it is empty or holds a NUL character")
            .help("write a list of words: command = [\"program\", \"argument\"]"));
    }
    Ok(())
}
