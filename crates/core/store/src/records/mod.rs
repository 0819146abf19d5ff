//! Records. A directory is an empty row whose key ends in a slash.

mod key;
mod lookup;
mod read;
mod scrub;
mod types;
mod write;

pub use key::RecordKey;
pub use types::{Attributes, KeyTarget, Meta, Record, RecordSet};
pub use write::{CONTENT_TYPE_RULE, Expect, NewRecord, is_content_type};
