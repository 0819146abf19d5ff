//! Results go to standard output, and all else to standard error.

use std::fmt::Arguments;
use std::io::{ErrorKind, Write};

use serde::Serialize;

use crate::Error;

macro_rules! say {
    ($($argument:tt)*) => { $crate::print::out(format_args!("{}\n", format_args!($($argument)*))) };
}

macro_rules! note {
    ($($argument:tt)*) => { $crate::print::err(format_args!($($argument)*)) };
}

/// A reader that has stopped, as `head` does, is no error. A result that is lost otherwise is.
pub fn out(text: Arguments<'_>) -> Result<(), Error> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_fmt(text).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::failed(format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}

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
    if json {
        return say!("{}", serde_json::to_string_pretty(rows)?);
    }
    let dashed = |row| cells(row).map(|cell| if cell.is_empty() { "-".to_owned() } else { cell });
    let lines: Vec<[String; N]> =
        [titles.map(str::to_owned)].into_iter().chain(rows.iter().map(dashed)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    lines.iter().try_for_each(|line| {
        let padded: String =
            line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        say!("{}", padded.trim_end())
    })
}
