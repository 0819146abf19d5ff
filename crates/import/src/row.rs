//! One row of a file, whichever its format.

use crate::{Error, Progress, delimited, json, text};

/// What the rows of a file are meant to hold.
pub(crate) struct Columns<'a> {
    pub known: &'a [&'a str],
    /// A header has one of these.
    pub needed: &'a [&'a str],
    /// Whether a row may leave out its last cells.
    pub may_be_short: bool,
}

pub(crate) struct Row {
    pub line: u64,
    /// By the names of their columns, in order.
    pub cells: Vec<(String, Cell)>,
    /// What stands between cells. None in JSON.
    pub delimiter: Option<u8>,
}

pub(crate) enum Cell {
    Text(String),
    /// As it was written.
    Json(String),
}

pub(crate) type Visit<'a> = &'a mut dyn FnMut(Row) -> Result<(), Error>;

pub(crate) fn each(
    bytes: &[u8],
    columns: &Columns<'_>,
    progress: Progress<'_>,
    visit: Visit<'_>,
) -> Result<(), Error> {
    let text = text::decode(bytes)?;
    let lines = text::line_at(&text, text.len());
    let mut visit = |row: Row| {
        progress(row.line, lines);
        visit(row)
    };
    if text.trim_start().trim_start_matches('[').trim_start().starts_with('{') {
        json::each(&text, &mut visit)
    } else {
        delimited::each(&text, columns, &mut visit)
    }
}

/// The name of a column as it is compared: "Content Type" is `content_type`.
pub(crate) fn plain(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

impl Row {
    /// Refuses a row with two cells for one column.
    pub fn new(line: u64, cells: Vec<(String, Cell)>, delimiter: Option<u8>) -> Result<Row, Error> {
        let mut names: Vec<&str> = cells.iter().map(|(name, _)| &**name).collect();
        names.sort_unstable();
        match names.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(Error::at(line, format!("{:?} is there twice", pair[0]))),
            None => Ok(Row { line, cells, delimiter }),
        }
    }

    pub fn take(&mut self, column: &str) -> Option<Cell> {
        let index =
            self.cells.iter().position(|(name, _)| name == column || plain(name) == column)?;
        Some(self.cells.remove(index).1)
    }

    /// Its text exactly. None if it is missing or null.
    pub fn exact(&mut self, column: &str) -> Result<Option<String>, Error> {
        match self.take(column) {
            None => Ok(None),
            Some(Cell::Text(text)) => Ok(Some(text)),
            Some(Cell::Json(json)) if json.starts_with(|c: char| c.is_ascii_digit()) => {
                Ok(Some(json))
            }
            Some(Cell::Json(json)) => serde_json::from_str(&json)
                .map_err(|_| self.fault(format!("{column:?} must be text"))),
        }
    }

    /// Its text without space around it. None if that leaves nothing.
    pub fn text(&mut self, column: &str) -> Result<Option<String>, Error> {
        Ok(self.exact(column)?.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()))
    }

    /// A JSON array, or text with any of `separators` between its items. None if there is no such column.
    pub fn list(
        &mut self,
        column: &str,
        separators: &[char],
    ) -> Result<Option<Vec<String>>, Error> {
        let Some(cell) = self.take(column) else { return Ok(None) };
        let wrong = |_| self.fault(format!("{column:?} must be text, or a list of texts"));
        let text = match cell {
            Cell::Json(json) | Cell::Text(json) if json.trim_start().starts_with('[') => {
                return serde_json::from_str(&json).map_err(wrong);
            }
            Cell::Json(json) => {
                serde_json::from_str::<Option<String>>(&json).map_err(wrong)?.unwrap_or_default()
            }
            Cell::Text(text) => text,
        };
        Ok(Some(
            text.split(separators)
                .map(str::trim)
                .filter(|it| !it.is_empty())
                .map(str::to_owned)
                .collect(),
        ))
    }

    pub fn fault(&self, cause: impl ToString) -> Error {
        Error::at(self.line, cause)
    }
}
