use std::io;

use rustix::process::{Gid, Uid, getegid, geteuid};
use serde::{Deserialize, Serialize};

/// Far from any account. The second is for containers, which map only 65,536 ids.
const UNPRIVILEGED: [u32; 2] = [1_900_000_000, 65_533];

/// The user and group that instances run as.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
    /// Whether these differ from the server's own on the host, which takes root.
    pub switch: bool,
    /// Whether the operator may read the memory of tenders and first processes, as a leak test does.
    pub inspectable: bool,
    uid_map: String,
    gid_map: String,
}

impl Ids {
    pub fn of_instances(inspectable: bool) -> io::Result<Ids> {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let own = |inside_uid, inside_gid| Ids {
            uid: inside_uid,
            gid: inside_gid,
            switch: false,
            inspectable,
            uid_map: format!("{inside_uid} {uid} 1"),
            gid_map: format!("{inside_gid} {gid} 1"),
        };
        if uid != 0 {
            return Ok(own(uid, gid));
        }
        let (uids, gids) = (ranges("uid_map")?, ranges("gid_map")?);
        let holds = |ranges: &[(u32, u32)], id: u32| {
            ranges.iter().any(|(first, count)| id.checked_sub(*first).is_some_and(|n| n < *count))
        };
        // Each id maps to itself, so that set-up can reach any folder that the operator names.
        let same = |ranges: &[(u32, u32)]| {
            ranges.iter().map(|(first, count)| format!("{first} {first} {count}\n")).collect()
        };
        match UNPRIVILEGED.into_iter().find(|id| holds(&uids, *id) && holds(&gids, *id)) {
            Some(id) => Ok(Ids {
                uid: id,
                gid: id,
                switch: true,
                inspectable,
                uid_map: same(&uids),
                gid_map: same(&gids),
            }),
            // Root only in name, as under `unshare -r`. Apps such as Jupyter refuse uid 0.
            None if !owns_the_system() => Ok(own(1000, 1000)),
            None => Err(io::Error::other("ppce runs as root, and has no other user id to take")),
        }
    }

    /// Sets up the user namespace of a new child.
    pub(crate) fn map(&self, pid: i32) -> io::Result<()> {
        let write = |file: &str, text: &str| std::fs::write(format!("/proc/{pid}/{file}"), text);
        if !self.switch {
            write("setgroups", "deny")?;
        }
        write("uid_map", &self.uid_map)?;
        write("gid_map", &self.gid_map)
    }

    /// Gives up root, if this single-threaded process has it.
    pub(crate) fn assume(&self) -> rustix::io::Result<()> {
        if self.switch {
            let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
            rustix::thread::set_thread_groups(&[])?;
            rustix::thread::set_thread_res_gid(gid, gid, gid)?;
            rustix::thread::set_thread_res_uid(uid, uid, uid)?;
        }
        Ok(())
    }
}

fn owns_the_system() -> bool {
    rustix::fs::stat("/usr").is_ok_and(|stat| stat.st_uid == 0)
}

/// The first id and the count of each range that exists in this process's user namespace.
fn ranges(file: &str) -> io::Result<Vec<(u32, u32)>> {
    let text = match std::fs::read_to_string(format!("/proc/self/{file}")) {
        // A kernel without user namespaces has all ids.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(vec![(0, u32::MAX)]),
        result => result?,
    };
    let range = |line: &str| {
        let mut numbers = line.split_whitespace().map(|number| number.parse().ok());
        Some((numbers.next()??, numbers.nth(1)??))
    };
    Ok(text.lines().filter_map(range).collect())
}
