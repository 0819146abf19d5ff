//! Resolves the command, user and environment variables of an app that runs from a container image.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use config::{Image, Invalid, Server, Value};
use oci::Pull;
use rustix::fs::OFlags;
use sandbox::{HOME, ImageRoot, ImageViewRequest};

use crate::Host;
use crate::command::{ResolvedCommand, expand_port};
use crate::error::invalid;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The most bytes that are read of /etc/passwd or /etc/group.
const MAX_TABLE_SIZE: u64 = 4 << 20;

struct ImageUser {
    /// The user id and the group id.
    ids: (u32, u32),
    /// The user's name and home directory, if the image's /etc/passwd lists the user.
    name_and_home: Option<(String, String)>,
}

/// Resolves the app's command. This blocks, and pulls the image if it is not in the cache.
pub(crate) fn resolve(
    host: &Host,
    server: &Server,
    image: &Image,
) -> Result<ResolvedCommand, Invalid> {
    let unpacked = host.images.load(image, Pull::IfMissing, &|note| tracing::info!("{note}"));
    let unpacked = unpacked.map_err(|error| Invalid::new("image", error.to_string()))?;
    let config = &unpacked.settings;
    let port = config.port.filter(|_| !image.has_port).unwrap_or(server.port);
    let filled =
        |words: &[String]| Vec::from_iter(words.iter().map(|word| expand_port(word, port)));
    // As in Kubernetes, `command` replaces both the entrypoint and the image's arguments.
    let command = match (&server.command[..], image.args.as_deref().map(filled)) {
        ([], args) => [config.entrypoint.clone(), args.unwrap_or_else(|| config.arguments.clone())],
        (command, args) => [filled(command), args.unwrap_or_default()],
    };
    let command = command.concat();
    let program = command.first().ok_or_else(|| {
        Invalid::new("image", "it has no entrypoint or command").help("give the app a `command`")
    })?;

    let user = image.user.as_deref().unwrap_or(&config.user);
    let ImageUser { ids, name_and_home } = find_user(&unpacked.root, user).ok_or_else(|| {
        let key = if image.user.is_some() { "user" } else { "image" };
        Invalid::new(key, format!("the image has no user or group {user:?}"))
            .help("set `user` to a name in its /etc/passwd, or to a number")
    })?;
    let mut variables = vec![("PATH".to_owned(), PATH.to_owned())];
    if let Some((name, home)) = name_and_home {
        variables.extend([("USER".into(), name), ("HOME".into(), home)]);
    }
    variables.extend(config.variables.iter().cloned());
    let home = variables.iter().rfind(|(name, _)| name == "HOME").map(|(_, value)| value);
    let home = server.env.get("HOME").and_then(Value::text).or(home).filter(|_| server.home);
    let search = variables.iter().rfind(|(name, _)| name == "PATH").map(|(_, value)| value);

    let request = ImageViewRequest {
        // A template captures only the scratch directories, so a cloned app's root is read-only.
        root: ImageRoot {
            path: unpacked.root.clone(),
            user: ids,
            writable: server.cloning.is_none(),
        },
        program,
        search_path: server
            .env
            .get("PATH")
            .and_then(Value::text)
            .or(search)
            .map_or(PATH, String::as_str),
        working_dir: &Path::new("/").join(&config.working_dir),
        home: home.map(Path::new),
        dir: server.dir.as_deref(),
        mounts: &server.mounts,
        files: server.files,
    };
    let plan = host.base.plan_image(request).map_err(|(key, error)| invalid(key, error))?;
    if server.home && plan.image_home.is_none() {
        variables.push(("HOME".to_owned(), HOME.to_owned()));
    }
    Ok(ResolvedCommand {
        plan,
        command,
        port,
        variables: variables.into_iter().map(|(name, value)| (name, value.into())).collect(),
        image: Some(unpacked),
    })
}

/// Looks up `text` in the image. It is empty, USER or USER:GROUP, each by name or by number.
fn find_user(root: &Path, text: &str) -> Option<ImageUser> {
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    let user = if user.is_empty() { "0" } else { user };
    let entry = find_entry(root, "/etc/passwd", user);
    let field = |index: usize| entry.as_ref()?.get(index).map(String::as_str);
    let id = |text: &str| {
        text.parse().ok().filter(|id| *id != u32::MAX).or((text == "root").then_some(0))
    };
    let gid = match group {
        "" => field(3).map_or(Some(0), id),
        _ => id(group).or_else(|| id(find_entry(root, "/etc/group", group)?.get(2)?)),
    };
    let name_and_home =
        field(0).zip(field(5)).map(|(name, home)| (name.to_owned(), home.to_owned()));
    Some(ImageUser { ids: (id(field(2).unwrap_or(user))?, gid?), name_and_home })
}

/// Returns the fields of the line in `table` that has this name or number.
fn find_entry(root: &Path, table: &str, wanted: &str) -> Option<Vec<String>> {
    let file = ImageRoot::open(root, Path::new(table), OFlags::RDONLY)?;
    let mut bytes = Vec::new();
    File::from(file).take(MAX_TABLE_SIZE).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let mut lines = text.lines().map(|line| line.split(':').map(str::to_owned).collect::<Vec<_>>());
    lines.find(|fields| {
        [fields.first(), fields.get(2)].iter().flatten().any(|field| *field == wanted)
    })
}
