//! Decides from the responses and the searches of one server whether the first user's data has leaked.

use std::collections::BTreeSet;
use std::io;

use sandbox::Findings;
use serde::Serialize;
use test_server::RequestTemplate;

use crate::session::{RecordedResponse, Round, SessionPair};
use crate::users::{BYSTANDER_NAME, MARKER, NAME, TestUsers};

/// The results of searching the users' instances, with one element for each instance.
#[derive(Default)]
pub(crate) struct Searches {
    pub first: Vec<Findings>,
    /// The second user's instances, before that user's last rounds of requests.
    pub second_before: Vec<Findings>,
    /// The same instances after those rounds.
    pub second_after: Vec<Findings>,
}

/// Where the first user's data turned up on the second user's side, and how much was searched.
#[derive(Default, Serialize)]
pub(crate) struct LeakFindings {
    /// The requests whose responses showed the data.
    #[serde(rename = "in_answers")]
    pub in_responses: BTreeSet<String>,
    pub in_memory: bool,
    pub in_files: BTreeSet<String>,
    /// The tables in which the second user can read the first user's rows.
    pub in_tables: BTreeSet<String>,
    pub tables: usize,
    #[serde(rename = "answers")]
    pub responses: usize,
    pub instances: usize,
    pub memory_bytes: u64,
    pub files: usize,
    /// What kept the test from being complete.
    pub problems: BTreeSet<String>,
    /// The services that the app uses, which the test cannot search.
    #[serde(skip)]
    pub services: BTreeSet<String>,
    /// Whether the app lets the second user list people, so that a name does not prove a leak.
    #[serde(skip)]
    pub names_are_listed: bool,
    /// The requests that got a redirect.
    #[serde(skip)]
    pub redirects: BTreeSet<String>,
}

impl LeakFindings {
    pub fn evaluate(
        requests: &[RequestTemplate],
        users: &TestUsers,
        sessions: &SessionPair<'_>,
        searches: io::Result<Searches>,
    ) -> LeakFindings {
        let mut findings = LeakFindings::default();
        findings.check_statuses(requests, sessions);
        let Searches { first, second_before, second_after } = searches.unwrap_or_else(|error| {
            findings.problems.insert(format!("an instance could not be searched: {error}"));
            Searches::default()
        });

        let words = users.search_words();
        let responses = &sessions.second.responses;
        let shows = |response: &RecordedResponse, word: usize| response.text.contains(words[word]);
        let second = || second_before.iter().chain(&second_after);
        findings.names_are_listed =
            responses.iter().any(|response| shows(response, BYSTANDER_NAME))
                || second().any(|instance| contains(instance, BYSTANDER_NAME));
        let evidence: &[usize] =
            if findings.names_are_listed { &[MARKER] } else { &[MARKER, NAME] };
        findings.in_responses = responses
            .iter()
            .filter(|response| evidence.iter().any(|word| shows(response, *word)))
            .map(|response| requests[response.request_index].to_string())
            .collect();
        findings.in_memory =
            second().any(|instance| evidence.iter().any(|word| instance.in_memory.contains(word)));
        findings.in_files = second()
            .flat_map(|instance| &instance.in_files)
            .filter(|(word, _)| evidence.contains(word))
            .map(|(_, file)| file.clone())
            .collect();
        findings.responses = responses.len();
        findings.instances = second_after.len();
        findings.memory_bytes = second_after.iter().map(|instance| instance.memory_bytes).sum();
        findings.files = second_after.iter().map(|instance| instance.files).sum();

        // If the search cannot find the marker even where it was planted, its absence proves nothing.
        let has_marker = |instance| contains(instance, MARKER) || contains(instance, NAME);
        if !first.is_empty() && !first.iter().any(has_marker) {
            let problem = "the marker was not found even in the first user's own instance; \
                           add a --path that makes the app keep {marker}";
            findings.problems.insert(problem.to_owned());
        }
        findings
    }

    pub fn has_leak(&self) -> bool {
        self.in_memory
            || [&self.in_responses, &self.in_files, &self.in_tables]
                .iter()
                .any(|places| !places.is_empty())
    }

    /// Records the requests that failed or were redirected. Read-only rounds do not count, because a
    /// request there may fail for lack of something that a skipped request would have created.
    fn check_statuses(&mut self, requests: &[RequestTemplate], sessions: &SessionPair<'_>) {
        let is_counted = |response: &&RecordedResponse| response.round == Round::All;
        let counted = || sessions.responses().filter(is_counted);
        // A request for something of the first user's is rightly refused to the second. If it fails for
        // the first user too, that is still a problem.
        let is_not_refused = |response: &&RecordedResponse| !matches!(response.status, 403 | 404);
        let second = sessions.second.responses.iter().filter(is_not_refused);
        let checked = sessions.first.responses.iter().chain(second).filter(is_counted);
        for RecordedResponse { request_index, status, .. } in checked {
            let request = &requests[*request_index];
            if *status >= 400 {
                let mut problem = format!("{request} was answered with status {status}");
                if matches!(status, 502 | 504) {
                    problem += ", as the app failed; ppce has printed why";
                }
                self.problems.insert(problem);
            } else if *status >= 300 {
                self.redirects.insert(request.to_string());
            }
        }
        if self.problems.is_empty() && counted().all(|response| response.status >= 300) {
            self.problems
                .insert("each answer was a redirect, as to a sign-in of the app's own".to_owned());
        }
    }
}

/// Whether a word was found in an instance's memory or files.
pub(crate) fn contains(instance: &Findings, word: usize) -> bool {
    instance.in_memory.contains(&word) || instance.in_files.iter().any(|(found, _)| *found == word)
}
