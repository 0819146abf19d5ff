//! The report of a leak test. It serializes as JSON, and displays as Markdown for a non-technical reader.

use std::collections::BTreeSet;
use std::fmt;
use std::time::SystemTime;

use config::App;
use policy::Per;
use serde::Serialize;
use test_server::{RequestTemplate, pluralize};

use crate::findings::LeakFindings;
use crate::random::RandomComparison;
use crate::rewind::RewindFindings;

/// The most items that a list in the report names.
const MAX_LISTED: usize = 5;

#[derive(Serialize)]
pub struct Report {
    app: String,
    time: String,
    version: &'static str,
    per: &'static str,
    clone: bool,
    steps: Vec<String>,
    result: Verdict,
    shared: LeakFindings,
    configured: LeakFindings,
    random: RandomComparison,
    rewind: Option<RewindFindings>,
    #[serde(skip)]
    notes: Vec<String>,
    /// Whether the test ran without problems, apart from being unable to search the app's services.
    #[serde(skip)]
    is_complete_except_services: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Pass,
    Leak,
    Incomplete,
}

impl Report {
    pub(crate) fn new(
        app: &App,
        requests: &[RequestTemplate],
        shared: LeakFindings,
        mut configured: LeakFindings,
        random: RandomComparison,
        rewind: Option<RewindFindings>,
    ) -> Report {
        let is_complete_except_services = configured.problems.is_empty();
        for service in &configured.services {
            configured.problems.insert(format!(
                "the app uses the service {service}, and what that keeps and gives to whom was not \
                 searched"
            ));
        }
        let is_kept = rewind.as_ref().is_some_and(|rewind| !rewind.kept_after.is_empty());
        let result = if configured.has_leak() || !random.repeated.is_empty() || is_kept {
            Verdict::Leak
        } else if configured.problems.is_empty() {
            Verdict::Pass
        } else {
            Verdict::Incomplete
        };
        let notes = notes(app, &shared, &configured, &random);
        Report {
            app: app.name.clone(),
            time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            version: env!("CARGO_PKG_VERSION"),
            per: app.policy.per.as_str(),
            clone: app.workload.cloning().is_some(),
            steps: requests.iter().map(ToString::to_string).collect(),
            result,
            shared,
            configured,
            random,
            rewind,
            notes,
            is_complete_except_services,
        }
    }

    fn advice(&self) -> &'static str {
        if !self.configured.has_leak() && self.random.repeated.is_empty() {
            "Next: turn `rewind` off, and report this as a fault in ppce."
        } else if !self.configured.has_leak() {
            "Next: have the app reseed what makes those values after each copy, or turn `clone` off."
        } else if !self.configured.in_tables.is_empty() {
            "Next: give those tables a `person` and a category in their `label`, and see who may read that category."
        } else if self.per == Per::Class.as_str() {
            "Next: give each user a separate instance, with `per = \"user\"`."
        } else {
            "Next: see what the app keeps in its services and collections, through which alone data can pass between instances."
        }
    }

    /// Whether the test was complete and found no leak in the app as configured.
    pub fn passed(&self) -> bool {
        self.result == Verdict::Pass
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { app, time, version, per, shared, configured, random, .. } = self;
        writeln!(f, "# Leak test of the app \"{app}\"\n\n{time}, with ppce {version}.\n")?;
        let verdict = match self.result {
            Verdict::Pass => {
                "Passed.** As configured, nothing of one user was found to reach another."
            }
            Verdict::Leak if configured.has_leak() => {
                "Failed.** As configured, one user's data is within reach of another."
            }
            Verdict::Leak if random.repeated.is_empty() => {
                "Failed.** As configured, a rewound instance keeps data of its last request."
            }
            Verdict::Leak => "Failed.** As configured, two users get the same random values.",
            Verdict::Incomplete if self.is_complete_except_services => {
                "Incomplete.** No leak was found in the app's instances, but the test cannot see into its services."
            }
            Verdict::Incomplete => {
                "Incomplete.** The test did not run in full, so it shows nothing. See the notes."
            }
        };
        writeln!(f, "**{verdict}")?;
        let (without, how, title) = match configured.tables {
            0 => (
                "When users share one instance of this app",
                "with one instance for both",
                "One instance for both",
            ),
            _ => (
                "Without ppce's policies in the database of this app",
                "without the database's policies",
                "Without the policies",
            ),
        };
        if !shared.in_responses.is_empty() {
            writeln!(f, "{without}, it shows one user's data to another.")?;
        }
        if self.result == Verdict::Leak {
            writeln!(f, "{}", self.advice())?;
        }
        let copied = if self.clone { ", copied from a template" } else { "" };
        writeln!(
            f,
            "\n## What was done\n\n\
             Two made-up users with the same rights each made these requests several times: {}.\n\
             The first carried a random marker in the user name, a cookie and a header, and wherever a request asks for it.\n\
             It was then looked for in all that the second user got, and in the running app that served him.\n\
             This was done {how}, as on an ordinary server, and as configured, with\n\
             one instance per {per}{copied}. ppce's real users and records were not used.\n\n\
             ## What was found\n\n\
             | The first user's marker, in | {title} | As configured |\n|---|---|---|",
            self.steps.iter().map(|step| code(step)).collect::<Vec<_>>().join(", ")
        )?;
        let places = ["the second user's answers", "the memory of his instances", "their files"];
        for ((place, shared), configured) in places.iter().zip(cells(shared)).zip(cells(configured))
        {
            writeln!(f, "| {place} | {shared} | {configured} |")?;
        }
        if configured.tables > 0 {
            let [shared, configured] =
                [shared, configured].map(|it| cell(&it.in_tables, pluralize(it.tables, "table")));
            writeln!(
                f,
                "| the rows that any SQL of his could read | {shared} | {configured} |\n\n\
                 Only the last column decides the result. The test used a scratch copy of the database's schema,\n\
                 in which each user had a row with their marker in every table that leads to a person."
            )?;
        } else {
            writeln!(
                f,
                "\nOnly the last column decides the result. The other shows what the isolation prevents: in a shared\n\
                 instance that user's data is in memory as a rule, where any bug can bring it out."
            )?;
        }
        let compared = pluralize(random.compared, "changing value");
        match random.compared {
            0 => writeln!(f, "\nThe answers showed no random values to compare between instances."),
            _ if random.repeated.is_empty() => writeln!(
                f,
                "\nOf {compared} in the answers, none was the same in both users' instances."
            ),
            _ => writeln!(
                f,
                "\n**Random values were the same in both users' instances**: {}.",
                list(&random.repeated)
            ),
        }?;
        if let Some(RewindFindings { counts, searches, kept_after }) = &self.rewind {
            let found = cell(kept_after, pluralize(*searches, "waiting instance"));
            writeln!(f, "\n{counts}\nAfter the requests, the marker was {found}.")?;
        }
        writeln!(f, "\n## Notes\n")?;
        self.notes.iter().try_for_each(|note| writeln!(f, "- {note}"))?;
        write!(
            f,
            "- The test covers these requests only, and finds a marker only where it stands as plain text."
        )
    }
}

fn notes(
    app: &App,
    shared: &LeakFindings,
    configured: &LeakFindings,
    random: &RandomComparison,
) -> Vec<String> {
    let mut notes = Vec::new();
    for problem in &configured.problems {
        notes.push(format!("As configured, {}.", escape_markdown(problem)));
    }
    for problem in &shared.problems {
        notes.push(format!("When shared, {}.", escape_markdown(problem)));
    }
    if app.policy.per == Per::Class {
        notes.push(
            "The app is set up for users with the same rights to share an instance.".to_owned(),
        );
    }
    if !random.from_the_start.is_empty() {
        notes.push(format!(
            "A value made as the app starts is the same for all users, as on any shared server: \
             see {}.",
            list(&random.from_the_start)
        ));
    }
    if app.workload.cloning().is_some_and(|cloning| cloning.accepts_repeated_random) {
        let note = "The app's settings accept that its instances may draw the same random numbers.";
        notes.push(note.to_owned());
    }
    if !configured.redirects.is_empty() {
        notes.push(format!(
            "These were answered with a redirect, which was not followed: {}.",
            list(&configured.redirects)
        ));
    }
    if configured.names_are_listed {
        let note = "The second user may list people by name, so the first user's name did not \
                    count as a marker.";
        notes.push(note.to_owned());
    }
    notes
}

/// Returns one column of the table: the findings in responses, in memory and in files.
fn cells(findings: &LeakFindings) -> [String; 3] {
    if findings.instances == 0 && !findings.has_leak() {
        return ["not found", "not searched", "not searched"].map(str::to_owned);
    }
    let memory = if findings.in_memory {
        "**found**".to_owned()
    } else {
        format!("not found in {:.1} MB", findings.memory_bytes as f64 / 1e6)
    };
    [
        cell(&findings.in_responses, pluralize(findings.responses, "answer")),
        memory,
        cell(&findings.in_files, pluralize(findings.files, "file")),
    ]
}

fn cell(places: &BTreeSet<String>, searched: String) -> String {
    if places.is_empty() {
        format!("not found in {searched}")
    } else {
        format!("**found**: {}", list(places))
    }
}

fn list(items: &BTreeSet<String>) -> String {
    let named: Vec<String> = items.iter().take(MAX_LISTED).map(|item| code(item)).collect();
    let more = items.len().saturating_sub(MAX_LISTED);
    named.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

fn code(text: &str) -> String {
    format!("`{}`", sanitize(text))
}

fn escape_markdown(text: &str) -> String {
    sanitize(text).replace('<', "\\<").replace('[', "\\[")
}

/// Replaces the characters that could control a terminal or break the table. The app chooses the names of
/// its files, so they cannot be trusted.
fn sanitize(text: &str) -> String {
    text.replace(|c: char| c.is_control() || "`|".contains(c), "\u{fffd}")
}
