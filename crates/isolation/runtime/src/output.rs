//! Collects the standard output and error of an instance. They may contain a user's data, so they stay in
//! memory and out of the server's log.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep_until};

/// How many of the most recent bytes are kept for each instance, and how many more from around failures.
const MAX_BYTES: usize = 64 << 10;
/// A chunk takes about this much memory, however short it is.
const MIN_COST: usize = 32;
/// How much output before a failure is kept, and how much after it.
const AROUND_FAILURE: usize = 16 << 10;
/// For this long after a failure, output still counts as being about it.
const AFTER_FAILURE: Duration = Duration::from_secs(1);
/// An instance that writes faster than this is throttled.
const BYTES_PER_SECOND: usize = 4 << 20;
const LAST_LINES: usize = 12;
const GAP: &str = "\n[ppce: some output was dropped here]\n";

/// Numbers the chunks of all instances, so that one number says how far a reader has come.
static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Output(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    recent: Chunks,
    /// What was written around failures. Only later failures push it out.
    preserved: Chunks,
    /// How many bytes have been written in all.
    length: u64,
    /// Until when, and for how many more bytes, new output is preserved.
    after_failure: Option<(Instant, usize)>,
}

#[derive(Default)]
struct Chunks {
    oldest_first: VecDeque<Chunk>,
    cost: usize,
}

/// The bytes of one read.
#[derive(Clone)]
pub struct Chunk {
    /// Rises with each chunk of any instance.
    pub number: u64,
    /// When it was read, in milliseconds since 1970.
    pub time: i64,
    pub bytes: Vec<u8>,
    offset: u64,
}

/// The pipe or socket that an instance writes its output to. A rewound instance takes it over.
#[derive(Clone)]
pub(crate) struct OutputSource(Arc<AsyncFd<OwnedFd>>);

impl OutputSource {
    pub fn new(fd: OwnedFd) -> Option<OutputSource> {
        privsep::channel::watch(fd).ok().map(|fd| OutputSource(Arc::new(fd)))
    }
}

/// Decodes `bytes`, and replaces the control characters that could manipulate a terminal.
pub fn printable(bytes: &[u8]) -> String {
    let is_unsafe = |c: char| c.is_control() && c != '\n' && c != '\t';
    String::from_utf8_lossy(bytes).replace("\r\n", "\n").replace(is_unsafe, "\u{fffd}")
}

impl Output {
    /// The number of the latest chunk of any instance. Each chunk up to it can be read from now on.
    pub fn last_number() -> u64 {
        LAST_NUMBER.load(SeqCst)
    }

    /// Reads `source` to its end.
    pub(crate) async fn collect(&self, source: &OutputSource) {
        let mut window_start = Instant::now();
        let mut count = 0;
        while let Ok(len @ 1..) = source.0.async_io(Interest::READABLE, |fd| self.read(fd)).await {
            // A write costs about as much as this many bytes, however short it is.
            count += len.max(256);
            if count >= BYTES_PER_SECOND {
                sleep_until(window_start + Duration::from_secs(1)).await;
                window_start = Instant::now();
                count = 0;
            }
        }
    }

    /// Reads all that has been written to `source` so far, so that none of it passes for the output of the
    /// next instance, which has another label.
    pub(crate) fn drain(&self, source: &OutputSource) -> io::Result<()> {
        let mut left = rustix::io::ioctl_fionread(&*source.0)?;
        while left > 0 {
            left = left.saturating_sub(self.read(source.0.get_ref())?.max(1) as u64);
        }
        Ok(())
    }

    fn read(&self, source: &OwnedFd) -> io::Result<usize> {
        let mut buffer = [0; 8 << 10];
        let len = rustix::io::read(source, &mut buffer)?;
        self.push(&buffer[..len]);
        Ok(len)
    }

    /// Keeps what has just been written, and what follows in the next moment, in preference to later output.
    pub fn note_failure(&self) {
        let kept = &mut *self.0.lock();
        let newest = kept.preserved.oldest_first.back().map_or(0, |chunk| chunk.number);
        let mut moved = Vec::new();
        let mut cost = 0;
        while cost < AROUND_FAILURE
            && let Some(chunk) = kept.recent.oldest_first.pop_back_if(|chunk| chunk.number > newest)
        {
            cost += chunk.cost();
            moved.push(chunk);
        }
        kept.recent.cost -= cost;
        moved.into_iter().rev().for_each(|chunk| kept.preserved.push(chunk));
        kept.after_failure = Some((Instant::now() + AFTER_FAILURE, AROUND_FAILURE));
    }

    /// Whether the instance has crashed, or has responded to a request with a server error.
    pub fn has_failure(&self) -> bool {
        self.0.lock().after_failure.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().length == 0
    }

    /// Adds a line of ppce's own about a failure.
    pub fn note(&self, text: impl std::fmt::Display) {
        self.push(format!("[ppce: {text}]\n").as_bytes());
    }

    /// The chunks whose numbers are above `after`, oldest first.
    pub fn chunks(&self, after: u64) -> Vec<Chunk> {
        let kept = self.0.lock();
        let both = kept.preserved.oldest_first.iter().chain(&kept.recent.oldest_first);
        let mut all: Vec<&Chunk> = both.collect();
        all.sort_by_key(|chunk| chunk.number);
        let mut end = None;
        let mut chunks = Vec::new();
        for chunk in all {
            let has_gap = end
                .replace(chunk.offset + chunk.bytes.len() as u64)
                .is_some_and(|end| end != chunk.offset);
            if chunk.number > after {
                let gap = if has_gap { GAP } else { "" };
                chunks.push(Chunk { bytes: [gap.as_bytes(), &chunk.bytes].concat(), ..*chunk });
            }
        }
        chunks
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.chunks(0).into_iter().flat_map(|chunk| chunk.bytes).collect()
    }

    /// Returns the last lines, indented for use in an error message.
    pub(crate) fn tail(&self) -> Option<String> {
        let text = printable(&self.bytes());
        let lines: Vec<&str> = text
            .lines()
            .filter(|line| !line.trim().is_empty() && !line.starts_with("[ppce: "))
            .collect();
        let last = lines[lines.len().saturating_sub(LAST_LINES)..].iter();
        let cut: Vec<String> = last.map(|line| line.chars().take(300).collect()).collect();
        (!cut.is_empty()).then(|| cut.join("\n    "))
    }

    fn push(&self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let kept = &mut *self.0.lock();
        // The number is taken under the lock, so a reader who knows of it finds its chunk.
        let number = LAST_NUMBER.fetch_add(1, SeqCst) + 1;
        let chunk =
            Chunk { number, time: clock::now_ms(), bytes: bytes.to_vec(), offset: kept.length };
        kept.length += bytes.len() as u64;
        match &mut kept.after_failure {
            Some((until, left @ 1..)) if Instant::now() < *until => {
                *left = left.saturating_sub(chunk.cost());
                kept.preserved.push(chunk);
            }
            _ => kept.recent.push(chunk),
        }
    }
}

impl Chunks {
    fn push(&mut self, chunk: Chunk) {
        self.cost += chunk.cost();
        self.oldest_first.push_back(chunk);
        while self.cost > MAX_BYTES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.cost -= oldest.cost();
        }
    }
}

impl Chunk {
    fn cost(&self) -> usize {
        self.bytes.len().max(MIN_COST)
    }
}
