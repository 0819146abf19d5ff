//! The report of `ppce bench`.

use charts::{Bars, Chart, Mark, Series, figure};
use serde::Serialize;
use telemetry::RewindCounts;

use crate::latency::Latency;
use crate::layout::{Conditions, ReportLayout, Section, size};
use crate::load::LoadResult;

#[derive(Serialize)]
pub struct BenchReport {
    #[serde(flatten)]
    pub conditions: Conditions,
    /// One measurement for each kind of start that the app supports.
    pub starts: Vec<StartMeasurement>,
    /// Requests per second, with every connection kept busy.
    pub throughput: f64,
    pub load: Vec<LoadResult>,
    /// For an app with `rewind`, what became of the instances under load.
    pub rewinds: Option<RewindCounts>,
    pub notes: Vec<String>,
}

/// How much of an instance is ready when a user's request arrives.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StartKind {
    /// Nothing is ready.
    Cold,
    /// An empty sandbox or tender is ready.
    Prepared,
    /// A started instance is ready.
    Spare,
    /// A template is ready to be copied.
    Cloned,
    /// The user's own instance is already running.
    Warm,
}

#[derive(Serialize)]
pub struct StartMeasurement {
    pub kind: StartKind,
    pub latency: Latency,
    /// The memory of one instance.
    pub memory_bytes: u64,
}

impl StartKind {
    pub fn name(self) -> &'static str {
        match self {
            StartKind::Cold => "cold",
            StartKind::Prepared => "prepared",
            StartKind::Spare => "spare",
            StartKind::Cloned => "cloned",
            StartKind::Warm => "warm",
        }
    }
}

impl BenchReport {
    pub fn layout(&self) -> ReportLayout {
        ReportLayout {
            title: format!("Benchmark of the app {:?}", self.conditions.app),
            lead: vec![self.conditions.sentence()],
            sections: vec![self.starts(), self.load()],
            notes: self.rewinds.iter().map(ToString::to_string).chain(self.notes.clone()).collect(),
        }
    }

    fn starts(&self) -> Section {
        let row = |start: &StartMeasurement| {
            let mut cells = vec![start.kind.name().to_owned()];
            cells.extend(start.latency.cells());
            cells.extend([start.latency.samples.to_string(), size(start.memory_bytes)]);
            cells
        };
        // `bar` returns the length of a bar and its label.
        let bar_chart = |title: &str, bar: fn(&StartMeasurement) -> (f64, String)| {
            let bars = self.starts.iter().map(|start| {
                let (length, label) = bar(start);
                (start.kind.name().to_owned(), length, label)
            });
            Bars { title: title.to_owned(), bars: bars.collect() }.to_string()
        };
        let times = bar_chart("Median time", |start| {
            (start.latency.median_ms, format!("{} ms", figure(start.latency.median_ms)))
        });
        let memory = bar_chart("Memory of an instance", |start| {
            (start.memory_bytes as f64, size(start.memory_bytes))
        });
        let remark = "Cold: nothing is ready. Prepared: an empty sandbox or tender is. \
                      Spare: a started instance is.\n\
                      Cloned: a copy is made of a template. Warm: the user's own instance is running.";
        Section {
            title: "From a request to the end of its answer".to_owned(),
            columns: [&["Instance"][..], &Latency::TITLES, &["Samples", "Memory"]].concat(),
            rows: self.starts.iter().map(row).collect(),
            remark: remark.to_owned(),
            charts: vec![times, memory],
        }
    }

    fn load(&self) -> Section {
        let row = |result: &LoadResult| {
            let mut cells = vec![figure(result.offered), figure(result.answered)];
            cells.extend(result.latency.cells());
            cells.push(result.failed.to_string());
            cells
        };
        let line = |name, hue, value: fn(&LoadResult) -> f64| {
            let points = || self.load.iter().map(|result| (result.offered, value(result)));
            [
                Series::new(name, Mark::Line, hue, points()),
                Series::new("", Mark::Dots, hue, points()),
            ]
        };
        let chart = |title, series| Chart::new(title, "requests offered a second", series);
        let latencies = [
            line("median", 0, |result| result.latency.median_ms),
            line("99 %", 1, |result| result.latency.p99_ms),
        ];
        let latencies =
            chart("Milliseconds to an answer", latencies.into_iter().flatten().collect());
        let responses = chart("Answers a second", line("", 0, |result| result.answered).into());
        let remark = "Requests fall due at random whether or not earlier ones are answered, and are \
                      timed from then.";
        Section {
            title: format!("Throughput: {} requests a second", figure(self.throughput)),
            columns: [&["Offered/s", "Answered/s"][..], &Latency::TITLES, &["Failed"]].concat(),
            rows: self.load.iter().map(row).collect(),
            remark: remark.to_owned(),
            charts: vec![latencies.logarithmic().to_string(), responses.to_string()],
        }
    }
}
