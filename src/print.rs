//! Prints a command's output. Results go to standard output, and everything else to standard error.

use std::fmt::{Arguments, Display};
use std::io::{BufWriter, ErrorKind, Write};

use errors::{Context, Error, Kind};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;

/// Columns are padded to at most this width, so that one long cell does not push the next column of every
/// row off the screen.
const MAX_PADDING: usize = 60;

/// Like `println!`, but returns an error instead of panicking. See [`out`].
macro_rules! outln {
    ($($argument:tt)*) => { $crate::print::out(format_args!("{}\n", format_args!($($argument)*))) };
}

/// Like `eprintln!`, but ignores errors instead of panicking.
macro_rules! errln {
    ($($argument:tt)*) => { $crate::print::err(format_args!($($argument)*)) };
}

/// Writes to standard output. It is not an error if the reader has closed the pipe, as `head` does.
pub fn out(text: Arguments<'_>) -> Result<(), Error> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_fmt(text).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the result"),
    }
}

/// Like [`out`], but buffered, for a result that is long or is not text.
pub fn stream(write: impl FnOnce(&mut dyn Write) -> Result<(), Error>) -> Result<(), Error> {
    let mut stdout = BufWriter::new(std::io::stdout().lock());
    let result = write(&mut stdout).and_then(|()| Ok(stdout.flush()?));
    result.or_else(|error| if is_stdout_closed() { Ok(()) } else { Err(error) })
}

pub fn is_stdout_closed() -> bool {
    let mut stdout = [PollFd::from_borrowed_fd(rustix::stdio::stdout(), PollFlags::empty())];
    poll(&mut stdout, Some(&Timespec::default())) == Ok(1)
        && stdout[0].revents().contains(PollFlags::ERR)
}

pub fn json(value: &impl Serialize) -> Result<String, Error> {
    serde_json::to_string(value).map_err(|error| Error::wrap(Kind::Internal, error))
}

pub fn pretty_json(value: &impl Serialize) -> Result<String, Error> {
    serde_json::to_string_pretty(value).map_err(|error| Error::wrap(Kind::Internal, error))
}

/// Formats a size, as in "1.50 MiB".
pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// Prints a warning with what to do about it, in the same layout as an error.
pub fn warn_with_help(message: impl Display, help: impl Display) {
    errln!("warning: {}", Error::invalid(message).with_help(help));
}

/// Writes a line to standard error in one call, so that other output cannot split it.
pub fn err(text: Arguments<'_>) {
    let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Prints rows as one JSON array, or as a table under `titles`.
pub fn list<T: Serialize, const N: usize>(
    rows: &[T],
    json: bool,
    titles: [&str; N],
    cells: impl Fn(&T) -> [String; N],
) -> Result<(), Error> {
    let mut listing = Listing::new(json, titles);
    rows.iter().try_for_each(|row| listing.push(row, || cells(row)))?;
    listing.finish()
}

/// Like [`list`], but prints the rows in batches, so that they need not all be in memory.
pub struct Listing<const N: usize> {
    json: bool,
    /// The table rows that have not been printed yet.
    lines: Vec<[String; N]>,
    /// The formatted output that has not been printed yet.
    text: String,
    widths: [usize; N],
    count: usize,
}

impl<const N: usize> Listing<N> {
    /// Column widths are chosen for this many rows at a time, and never shrink.
    const BATCH_ROWS: usize = 1000;

    pub fn new(json: bool, titles: [&str; N]) -> Listing<N> {
        let lines = if json { Vec::new() } else { vec![titles.map(str::to_owned)] };
        Listing { json, lines, text: String::new(), widths: [0; N], count: 0 }
    }

    pub fn push(
        &mut self,
        row: &impl Serialize,
        cells: impl FnOnce() -> [String; N],
    ) -> Result<(), Error> {
        if self.json {
            self.text += if self.count == 0 { "[\n  " } else { ",\n  " };
            self.text += &json(row)?;
        } else {
            let shown = |cell: String| {
                if cell.is_empty() { "-".to_owned() } else { cell.replace(char::is_control, " ") }
            };
            self.lines.push(cells().map(shown));
        }
        self.count += 1;
        if self.count.is_multiple_of(Self::BATCH_ROWS) { self.flush() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<(), Error> {
        if self.json {
            self.text += if self.count == 0 { "[]\n" } else { "\n]\n" };
        }
        self.flush()
    }

    fn flush(&mut self) -> Result<(), Error> {
        for (column, width) in self.widths.iter_mut().enumerate() {
            *width = self
                .lines
                .iter()
                .map(|line| line[column].chars().count())
                .fold(*width, usize::max)
                .min(MAX_PADDING);
        }
        for line in self.lines.drain(..) {
            let padded: String = line
                .iter()
                .zip(self.widths)
                .map(|(cell, width)| format!("{cell:width$}  "))
                .collect();
            self.text.extend([padded.trim_end(), "\n"]);
        }
        out(format_args!("{}", std::mem::take(&mut self.text)))
    }
}

/// Returns a callback that draws a progress bar if standard error is a terminal. Dropping the callback
/// clears the bar.
pub fn progress_bar(doing: &'static str) -> impl FnMut(u64, u64) {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::no_length()
        .with_style(style)
        .with_message(doing)
        .with_finish(ProgressFinish::AndClear);
    move |done, total| {
        if bar.length() != Some(total) {
            bar.set_length(total);
        }
        bar.set_position(done);
    }
}
