//! Passes values that are too large for a message through memory files.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) fn memory_file() -> io::Result<File> {
    Ok(memfd_create("ppce", MemfdFlags::CLOEXEC)?.into())
}

/// Serialises `value` into a new memory file.
pub(crate) fn pack(value: &impl Serialize) -> io::Result<OwnedFd> {
    let mut file = memory_file()?;
    file.write_all(&postcard::to_stdvec(value).map_err(io::Error::other)?)?;
    Ok(file.into())
}

/// This leaves the file's offset alone, so several processes can read one file.
pub(crate) fn unpack<T: DeserializeOwned>(file: &OwnedFd) -> io::Result<T> {
    let file = File::from(file.try_clone()?);
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
