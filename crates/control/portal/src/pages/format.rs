//! Formatting helpers for the templates.

/// Shortens an RFC 3339 time to the form "2026-03-01 08:15".
pub(super) fn minute(time: &str) -> String {
    time.get(..16).unwrap_or(time).replace('T', " ")
}

pub(super) fn size(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub(super) fn seconds(seconds: f64) -> String {
    format!("{seconds:.2} s")
}
