//! Collects what the policies report, until the monitor has been told.

use std::collections::{BTreeMap, BTreeSet};

use policy::UserId;
use rows::{Read, Report, RowPerson};

#[derive(Default)]
pub(super) struct Reports {
    /// What the running statement has read, by table.
    current: BTreeMap<usize, TableUse>,
    /// What earlier statements have read.
    finished: Vec<Read>,
    /// In the order in which they first came, so a cascade follows its cause.
    writes: Vec<WrittenRow>,
    distinct_writes: BTreeSet<WrittenRow>,
    /// The size of the reports that have come since the writes were last taken.
    pub unjudged_bytes: usize,
    /// Whether the running statement has returned a row.
    pub has_rows: bool,
    /// Where its output starts in the client's buffer.
    pub output_start: usize,
    /// Whether a result is waiting whose policies have not been seen to run.
    pub needs_verification: bool,
}

#[derive(Default)]
struct TableUse {
    /// What the monitor has yet to be told.
    unsettled: Option<Read>,
    /// The people of the first row.
    first: Option<Vec<UserId>>,
    is_search: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WrittenRow {
    pub table: usize,
    pub is_old: bool,
    pub is_delete: bool,
    pub is_excepted: bool,
    pub people: Vec<RowPerson>,
}

impl Reports {
    pub fn add(&mut self, table: usize, report: Report) {
        let used = self.current.entry(table).or_default();
        let (mut people, stored) = match report {
            Report::Scan => return,
            Report::Open => (Vec::new(), None),
            Report::Row(people) => (people, None),
            Report::Search(people) => {
                used.is_search = true;
                (people, None)
            }
            Report::Private(label) => {
                used.is_search |= label.people().len() > 1;
                (label.people().into_iter().collect(), Some(label))
            }
            Report::Write { is_old, is_delete, is_excepted, people } => {
                let row = WrittenRow { table, is_old, is_delete, is_excepted, people };
                self.writes.extend(self.distinct_writes.insert(row.clone()).then_some(row));
                return;
            }
        };
        people.sort_unstable();
        if !people.is_empty() && !used.is_search {
            used.is_search = *used.first.get_or_insert_with(|| people.clone()) != people;
        }
        let read = used.unsettled.get_or_insert_with(|| Read { table, ..Read::default() });
        match stored {
            Some(label) => read.stored.raise(&label),
            None => read.people.extend(people),
        }
    }

    /// Notes whether the policies of all these tables have run in the running statement.
    pub fn require(&mut self, tables: &BTreeSet<usize>) {
        self.needs_verification |= !tables.iter().all(|table| self.current.contains_key(table));
    }

    pub fn take_reads(&mut self) -> Vec<Read> {
        self.move_reads();
        std::mem::take(&mut self.finished)
    }

    pub fn has_writes(&self) -> bool {
        !self.writes.is_empty()
    }

    pub fn take_writes(&mut self) -> Vec<WrittenRow> {
        self.unjudged_bytes = 0;
        std::mem::take(&mut self.writes)
    }

    pub fn end_statement(&mut self, output_end: usize) {
        self.move_reads();
        self.current.clear();
        self.writes.clear();
        self.distinct_writes.clear();
        self.has_rows = false;
        self.unjudged_bytes = 0;
        self.output_start = output_end;
    }

    fn move_reads(&mut self) {
        let take = |used: &mut TableUse| {
            Some(Read { is_search: used.is_search, ..used.unsettled.take()? })
        };
        self.finished.extend(self.current.values_mut().filter_map(take));
    }
}
