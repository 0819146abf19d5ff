//! CSV, with commas, semicolons, tabs or bars, and anything above its header.

use csv::{ReaderBuilder, StringRecord};

use crate::Error;
use crate::row::{Cell, Columns, Row, Visit, plain};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header is among the first so many lines.
const MAX_TITLE: usize = 100;

struct Header {
    line: u64,
    /// Where the line after it starts.
    end: usize,
    delimiter: u8,
    /// In small letters.
    names: Vec<String>,
}

pub(crate) fn each(text: &str, columns: &Columns<'_>, visit: Visit<'_>) -> Result<(), Error> {
    let header = find_header(text, columns)?;
    Row::new(
        header.line,
        header
            .names
            .iter()
            .filter(|it| !it.is_empty())
            .map(|it| (it.clone(), Cell::Text(String::new())))
            .collect(),
        None,
    )?;
    let body = text[header.end..].trim_end_matches('\u{1a}');
    let (mut reader, mut record) = (reader(body, header.delimiter), StringRecord::new());
    let (mut line, mut start) = (header.line + 1, 0);
    while reader.read_record(&mut record).map_err(|error| Error::at(line, error))? {
        let end = reader.position().byte() as usize;
        let (raw, own) = (&body[start..end], body[start..end].trim_start_matches('\n'));
        let at = line + (raw.len() - own.len()) as u64;
        (line, start) = (line + raw.matches('\n').count() as u64, end);
        // The reader would take all that follows such a quote for one cell.
        if own.matches('"').count() % 2 == 1
            && (record.iter().any(|cell| cell.contains('\n'))
                || end == body.len() && !is_inside(&record))
        {
            return Err(Error::at(at, "a quotation mark opens a cell, and none closes it"));
        }
        // Files that were joined repeat their header.
        if record.iter().any(|cell| !cell.trim().is_empty()) && names(&record) != header.names {
            visit(header.row(at, &record, columns)?)?;
        }
    }
    Ok(())
}

impl Header {
    fn row(&self, line: u64, record: &StringRecord, columns: &Columns<'_>) -> Result<Row, Error> {
        let wanted =
            self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let named = |index: usize| self.names.get(index).filter(|name| !name.is_empty());
        let stray = record
            .iter()
            .enumerate()
            .any(|(index, cell)| named(index).is_none() && !cell.trim().is_empty());
        if stray || record.len() < wanted && (record.len() == 1 || !columns.may_be_short) {
            let (cells, between) = (record.len(), char::from(self.delimiter));
            return Err(Error::at(
                line,
                format!(
                    "its {cells} cells do not fit the header on line {}, which names {}\n  help: give each column a name and \
                 each row a cell for it, and put a cell that holds {between:?} in quotation marks",
                    self.line,
                    self.names.iter().filter(|name| !name.is_empty()).count(),
                ),
            ));
        }
        let cell = |(index, name): (usize, &String)| {
            (name.clone(), Cell::Text(unquote(record.get(index).unwrap_or_default()).to_owned()))
        };
        let cells = self.names.iter().enumerate().filter(|(_, name)| !name.is_empty()).map(cell);
        Ok(Row { line, cells: cells.collect(), delimiter: Some(self.delimiter) })
    }
}

/// The line, and the delimiter, that give the most known columns.
fn find_header(text: &str, columns: &Columns<'_>) -> Result<Header, Error> {
    let (mut best, mut end): (Option<(usize, Header)>, usize) = (None, 0);
    for (own, line) in text.split_inclusive('\n').take(MAX_TITLE).zip(1..) {
        end += own.len();
        for delimiter in DELIMITERS {
            let Some(Ok(record)) = reader(own, delimiter).into_records().next() else { continue };
            let names = names(&record);
            let count = |wanted: &[&str]| {
                names.iter().filter(|name| wanted.contains(&&*plain(name))).count()
            };
            let known = count(columns.known);
            if count(columns.needed) > 0 && best.as_ref().is_none_or(|(most, _)| known > *most) {
                best = Some((known, Header { line, end, delimiter, names }));
            }
        }
    }
    best.map(|(_, header)| header).ok_or_else(|| {
        let (needed, known) = (columns.needed.join(" or "), columns.known.join(", "));
        Error::at(
            1,
            format!(
                "no line is a header with the column {needed}\n  help: the columns are {known}"
            ),
        )
    })
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
}

fn names(record: &StringRecord) -> Vec<String> {
    record
        .iter()
        .map(|cell| {
            unquote(cell)
                .trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
                .to_lowercase()
        })
        .collect()
}

/// Whether a lone quotation mark is plain text in a cell, as in 5'11".
fn is_inside(record: &StringRecord) -> bool {
    record.iter().any(|cell| cell.contains('"'))
}

/// The reader leaves the quotation marks on a cell that has a space before them.
fn unquote(cell: &str) -> &str {
    let inner =
        cell.strip_prefix(' ').and_then(|cell| cell.trim().strip_prefix('"')?.strip_suffix('"'));
    inner.unwrap_or(cell)
}
