//! Records, their metadata, and the sets that they belong to.

use policy::{Address, UserId};

use crate::bodies::Body;
use crate::version::Version;

/// The records that share a label: one person's in a collection, or else a whole collection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RecordSet {
    pub collection: String,
    pub person: Option<UserId>,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Meta {
    pub content_type: String,
    pub size: u64,
    pub version: Version,
    /// The name of the user who wrote the record. None for an operator or a release.
    pub author: Option<String>,
    /// When the record was written, in milliseconds since 1970.
    pub modified: i64,
    /// A random number that an append keeps, and that every other write replaces.
    pub lineage: i64,
    pub is_executable: bool,
    /// The modification time that an app has set since the last write, in nanoseconds since 1970.
    pub file_time: Option<i64>,
}

/// New values for the fields of [`Meta`] that an app may set. `None` leaves a field as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    pub is_executable: Option<bool>,
    pub file_time: Option<i64>,
}

pub struct Record {
    pub meta: Meta,
    pub body: Body,
}

/// What a key refers to.
#[derive(Debug)]
pub enum KeyTarget {
    Record(Meta),
    /// Other keys may lie under this one.
    Directory,
}

impl RecordSet {
    pub fn address(&self) -> Address<'_> {
        Address { collection: &self.collection, person: self.person }
    }

    /// The value of the column `person`, which is 0 for a collection without people.
    pub(super) fn id(&self) -> i64 {
        self.person.map_or(0, |person| person.0)
    }
}

impl From<Address<'_>> for RecordSet {
    fn from(address: Address<'_>) -> RecordSet {
        RecordSet { collection: address.collection.to_owned(), person: address.person }
    }
}
