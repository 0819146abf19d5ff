//! The contents of a record or of a draft. Short contents are in memory, and long ones are in a file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub(crate) enum Contents {
    Bytes(Vec<u8>),
    File(File),
}

impl Contents {
    pub fn read_array<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        match self {
            Contents::Bytes(bytes) => bytes.get(offset as usize..)?.first_chunk().copied(),
            Contents::File(file) => {
                let mut bytes = [0; N];
                file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
            }
        }
    }

    pub fn write_at(&mut self, new: &[u8], offset: u64) -> io::Result<()> {
        match self {
            Contents::Bytes(bytes) => {
                let range = offset as usize..offset as usize + new.len();
                bytes.resize(bytes.len().max(range.end), 0);
                bytes[range].copy_from_slice(new);
                Ok(())
            }
            Contents::File(file) => file.write_all_at(new, offset),
        }
    }

    pub fn set_len(&mut self, length: u64) -> io::Result<()> {
        match self {
            Contents::Bytes(bytes) => bytes.resize(length as usize, 0),
            Contents::File(file) => file.set_len(length)?,
        }
        Ok(())
    }

    /// Copies as much of `part` as `from` has to `offset`, which must be the end. Returns its length.
    pub fn append(&mut self, offset: u64, from: &Contents, part: Range<u64>) -> io::Result<u64> {
        let length = part.end.saturating_sub(part.start);
        let mut file = match from {
            Contents::File(file) => file,
            Contents::Bytes(bytes) => {
                let rest = bytes.get(part.start as usize..).unwrap_or_default();
                let taken = &rest[..rest.len().min(length as usize)];
                return self.write_at(taken, offset).map(|()| taken.len() as u64);
            }
        };
        file.seek(SeekFrom::Start(part.start))?;
        match self {
            Contents::Bytes(bytes) => io::copy(&mut file.take(length), bytes),
            Contents::File(own) => {
                own.seek(SeekFrom::Start(offset))?;
                io::copy(&mut file.take(length), own)
            }
        }
    }
}
