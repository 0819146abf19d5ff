//! Stands in for `bindgen` in the build script of `pg_query`.
//!
//! The real `bindgen` needs libclang, and ppce promises to build with only Rust and a C compiler. The
//! build script asks for the declarations of one small header, so this crate writes them out as they are
//! in `bindings.txt`. They are for the exact version of `pg_query` in the workspace's manifest. Before
//! you change that version, compare them with its `pg_query.h` and `postgres_deparse.h`.

#![forbid(unsafe_code)]

use std::io;
use std::path::Path;

/// The version of PostgreSQL in the header that the declarations are for.
const VERSION: &str = "#define PG_VERSION_NUM 180006";

#[derive(Default)]
pub struct Builder {
    header: String,
}

pub struct Bindings;

impl Builder {
    pub fn header(self, path: &str) -> Builder {
        Builder { header: path.to_owned() }
    }

    pub fn generate(self) -> io::Result<Bindings> {
        let is_known = std::fs::read_to_string(&self.header)?.contains(VERSION);
        let unknown = || io::Error::other(format!("{} lacks `{VERSION}`", self.header));
        is_known.then_some(Bindings).ok_or_else(unknown)
    }
}

impl Bindings {
    pub fn write_to_file(&self, path: impl AsRef<Path>) -> io::Result<()> {
        std::fs::write(path, include_str!("bindings.txt"))
    }
}
