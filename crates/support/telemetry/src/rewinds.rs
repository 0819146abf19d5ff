//! How often an app's instances were rewound, and why the others were not, for reports.

use std::fmt;

use serde::Serialize;

#[derive(Serialize)]
pub struct RewindCounts {
    pub rewound: u64,
    pub fallbacks: Vec<Fallback>,
}

/// The instances that were replaced by new ones for one reason.
#[derive(Serialize)]
pub struct Fallback {
    pub reason: &'static str,
    pub meaning: &'static str,
    pub count: u64,
}

impl fmt::Display for RewindCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let replaced: u64 = self.fallbacks.iter().map(|fallback| fallback.count).sum();
        write!(f, "{} of {} instances were rewound.", self.rewound, self.rewound + replaced)?;
        self.fallbacks.iter().try_for_each(|Fallback { reason, meaning, count }| {
            let verb = if *count == 1 { "was" } else { "were" };
            write!(f, " {count} {verb} not, because {meaning} (`{reason}`).")
        })
    }
}
