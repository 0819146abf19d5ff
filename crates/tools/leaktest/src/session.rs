//! What one made-up user has received from one server.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use http::Response;
use http::header::{DATE, SET_COOKIE};

use crate::csrf::CsrfTokens;
use crate::users::TestUser;

pub(crate) const INSTANCE_HEADER: &str = "x-ppce-instance";

/// Which of the test's requests a user sends in one round.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Round {
    All,
    /// Only the requests that write nothing.
    ReadOnly,
}

/// A user's cookies and CSRF tokens, as a browser would keep them, and all responses so far.
pub(crate) struct Session<'a> {
    pub user: &'a TestUser,
    pub responses: Vec<RecordedResponse>,
    /// The ids of the instances that have served the user.
    pub instances: BTreeSet<String>,
    pub cookies: BTreeMap<String, String>,
    pub csrf: CsrfTokens,
}

/// The sessions of the first and the second user on the same server.
pub(crate) struct SessionPair<'a> {
    pub first: Session<'a>,
    pub second: Session<'a>,
}

pub(crate) struct RecordedResponse {
    /// The position of the request in the test's list of requests.
    pub request_index: usize,
    pub round: Round,
    pub status: u16,
    /// The headers and the body.
    pub text: String,
    /// The same text without the users' names and markers, and without the `ETag` header.
    pub anonymized: String,
}

impl<'a> Session<'a> {
    pub fn new(user: &'a TestUser) -> Session<'a> {
        Session {
            user,
            responses: Vec::new(),
            instances: BTreeSet::new(),
            cookies: BTreeMap::new(),
            csrf: CsrfTokens::default(),
        }
    }

    /// Remembers a response's instance, cookies and CSRF tokens. Returns its headers and body as text.
    pub fn receive(&mut self, response: &Response<Bytes>) -> String {
        let mut text = String::new();
        for (name, value) in response.headers() {
            let value = String::from_utf8_lossy(value.as_bytes());
            if name == INSTANCE_HEADER {
                self.instances.insert(value.into_owned());
            } else if name != DATE {
                if name == SET_COOKIE
                    && let Some((cookie, content)) =
                        value.split(';').next().and_then(|pair| pair.split_once('='))
                {
                    self.cookies.insert(cookie.to_owned(), content.to_owned());
                }
                text += &format!("{name}: {value}\n");
            }
        }
        let body = String::from_utf8_lossy(response.body());
        self.csrf.collect_from(&body);
        text + &body
    }
}

impl SessionPair<'_> {
    pub fn responses(&self) -> impl Iterator<Item = &RecordedResponse> {
        self.first.responses.iter().chain(&self.second.responses)
    }
}
