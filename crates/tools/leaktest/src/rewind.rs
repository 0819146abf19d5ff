//! The part of the test that is for apps with `rewind`: no rewound instance may have the marker of the
//! request that it has just served.

use std::collections::BTreeSet;
use std::io;

use sandbox::Findings;
use serde::Serialize;
use telemetry::RewindCounts;

use crate::findings::contains;
use crate::users::{MARKER, NAME};

#[derive(Serialize)]
pub(crate) struct RewindFindings {
    #[serde(flatten)]
    pub counts: RewindCounts,
    /// How many times an instance that waited for a request was searched.
    pub searches: usize,
    /// The requests after which such an instance had the marker.
    pub kept_after: BTreeSet<String>,
}

/// The instances that waited after each of the first user's requests.
pub(crate) type RewindSearches = Vec<(String, io::Result<Vec<Findings>>)>;

impl RewindFindings {
    /// Adds to `problems` what has kept an instance from being searched.
    pub fn evaluate(
        counts: RewindCounts,
        searches: RewindSearches,
        problems: &mut BTreeSet<String>,
    ) -> RewindFindings {
        let mut findings = RewindFindings { counts, searches: 0, kept_after: BTreeSet::new() };
        for (request, instances) in searches {
            let instances = instances.unwrap_or_else(|error| {
                problems.insert(format!("a rewound instance could not be searched: {error}"));
                Vec::new()
            });
            findings.searches += instances.len();
            if instances.iter().any(|found| contains(found, MARKER) || contains(found, NAME)) {
                findings.kept_after.insert(request);
            }
        }
        findings
    }
}
