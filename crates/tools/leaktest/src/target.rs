//! A test server that sends users' requests to the app, and keeps every instance alive to be searched.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use config::{AppSpec, Config};
use dispatcher::{InstanceInfo, InstanceState, PausedStops};
use errors::{Error, Kind};
use http::Response;
use http::header::{AUTHORIZATION, CONTENT_TYPE, COOKIE, HOST};
use identity::Secret;
use sandbox::Findings;
use test_server::{AppUnderTest, DemoServer, Launch, RequestTemplate, TestServer, send_request};

use crate::findings::LeakFindings;
use crate::rewind::{RewindFindings, RewindSearches};
use crate::session::{INSTANCE_HEADER, RecordedResponse, Round, Session};
use crate::tables::{self, Policies};
use crate::users::TestUsers;

/// How long one response may take, in addition to the app's `start_timeout`.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
/// The statuses with which frameworks refuse a request that lacks its CSRF token.
const CSRF_FAILURE_STATUSES: [u16; 4] = [400, 403, 419, 422];
const MAX_RESPONSE_BYTES: usize = 64 << 20;

pub(crate) struct Target<'a> {
    test_server: TestServer,
    /// No instance is stopped or rewound once this is set.
    paused_stops: OnceCell<PausedStops>,
    rewind_searches: RefCell<RewindSearches>,
    requests: &'a [RequestTemplate],
    users: &'a TestUsers,
    /// Each user's bearer token, by name.
    tokens: HashMap<&'a str, Secret>,
    demo: DemoServer,
    /// Why some tables have no rows of the made-up users.
    unplanted: Vec<String>,
}

impl<'a> Target<'a> {
    /// Starts a server that runs the app with the settings `spec`, and adds the users to it.
    pub async fn start(
        tested: &AppUnderTest,
        spec: AppSpec,
        requests: &'a [RequestTemplate],
        users: &'a TestUsers,
        launch: Launch,
        policies: Policies,
    ) -> Result<Target<'a>, Error> {
        let mut demo = DemoServer::new("", launch)?;
        let adjust = |config: &mut Config| {
            config.prepared = 0;
            config.inspectable = true;
            if policies == Policies::None {
                tables::open_all(config, &tested.app.policy.label, users);
            }
        };
        let test_server = TestServer::start(tested, &mut demo, spec, adjust).await?;
        let mut tokens = HashMap::new();
        let fill = async {
            for user in users.all() {
                tokens.insert(&*user.name, test_server.add_user(&user.name).await?);
            }
            tables::plant(&test_server, users).await
        };
        let unplanted = match fill.await {
            Ok(problems) => problems,
            Err(error) => return test_server.close().await.and(Err(error)),
        };
        let target = Target {
            test_server,
            paused_stops: OnceCell::new(),
            rewind_searches: RefCell::default(),
            requests,
            users,
            tokens,
            demo,
            unplanted,
        };
        if !target.test_server.app.workload.rewinds {
            target.keep_instances().await;
        }
        Ok(target)
    }

    /// Keeps each later instance alive, so that it can be searched.
    async fn keep_instances(&self) {
        let _ = self.paused_stops.set(self.test_server.server.dispatcher.pause_stops().await);
    }

    /// For an app with `rewind`, ends the rewinding, and returns what was found in rewound instances.
    pub async fn finish_rewinds(&self, problems: &mut BTreeSet<String>) -> Option<RewindFindings> {
        if self.paused_stops.get().is_some() {
            return None;
        }
        self.keep_instances().await;
        let counts = self.test_server.server.dispatcher.rewinds(&self.test_server.app.name);
        Some(RewindFindings::evaluate(counts, self.rewind_searches.take(), problems))
    }

    /// Lets the last request's instance be rewound, and searches all that wait for a request.
    async fn search_rewound(&self) -> io::Result<Vec<Findings>> {
        self.test_server.wait_for_starts().await;
        let all = || self.test_server.server.dispatcher.local_instances(None);
        let mut findings = Vec::new();
        for instance in all().iter().filter(|instance| instance.state == InstanceState::Spare) {
            match self.search_instance(instance) {
                // It has been replaced meanwhile.
                Err(_) if all().iter().all(|other| other.id != instance.id) => {}
                found => findings.push(found?),
            }
        }
        Ok(findings)
    }

    /// Sends one round of requests as the session's user, and records the responses in the session.
    pub async fn send_round(&self, session: &mut Session<'_>, round: Round) -> Result<(), Error> {
        let user = session.user;
        session.cookies.insert("leaktest".to_owned(), user.marker.clone());
        for (request_index, template) in self.requests.iter().enumerate() {
            if round == Round::ReadOnly && !template.is_read_only() {
                continue;
            }
            let request = template.fill_in(&user.name, &user.marker);
            let (mut status, mut text) = self.exchange(&request, session).await?;
            // A real user would have opened the form first, and so would have its CSRF token.
            if !request.method.is_safe() && CSRF_FAILURE_STATUSES.contains(&status) {
                for path in ["/", &request.path] {
                    let open_form =
                        RequestTemplate { path: path.to_owned(), ..RequestTemplate::default() };
                    self.exchange(&open_form, session).await?;
                }
                (status, text) = self.exchange(&request, session).await?;
            }
            if self.paused_stops.get().is_none() {
                // The instance is not kept.
                session.instances.clear();
                let found = self.search_rewound().await;
                self.rewind_searches.borrow_mut().push((template.to_string(), found));
            }
            let anonymized = self.anonymize(&text);
            session.responses.push(RecordedResponse {
                request_index,
                round,
                status,
                text,
                anonymized,
            });
        }
        Ok(())
    }

    /// Searches each instance that has served the session, and each instance that those have called.
    pub fn search(&self, session: &Session<'_>) -> io::Result<Vec<Findings>> {
        let mut unsearched = self.test_server.server.dispatcher.all_local_instances();
        let mut wanted = Vec::from_iter(session.instances.clone());
        let mut findings = Vec::new();
        while let Some(id) = wanted.pop() {
            let index = unsearched.iter().position(|instance| instance.id.to_string() == id);
            let instance = unsearched.swap_remove(index.ok_or_else(ended)?);
            let callees = unsearched.iter().filter(|other| other.caller == Some(instance.id));
            wanted.extend(callees.map(|callee| callee.id.to_string()));
            findings.push(self.search_instance(&instance)?);
        }
        Ok(findings)
    }

    fn search_instance(&self, instance: &InstanceInfo) -> io::Result<Findings> {
        let app = self.demo.config.apps.get(&instance.app);
        let server = app.and_then(|app| app.workload.server());
        let own = server.filter(|server| server.writable).and_then(|server| server.dir.as_ref());
        let own = own.map(|dir| dir.canonicalize()).transpose()?;
        let scratch = sandbox::SCRATCH_DIRS.map(Path::new).into_iter().filter(|_| server.is_some());
        let directories: Vec<&Path> = scratch.chain(own.as_deref()).collect();
        sandbox::search(instance.pid.ok_or_else(ended)?, &directories, &self.users.search_words())
    }

    /// Returns the services that the app and its callees use.
    pub fn services(&self) -> BTreeSet<String> {
        self.demo.config.apps.values().flat_map(|app| app.policy.uses.clone()).collect()
    }

    /// Reads each table as the second user, and notes those that show the first user's marker.
    pub async fn search_tables(&self, findings: &mut LeakFindings) -> Result<(), Error> {
        findings.problems.extend(self.unplanted.iter().cloned());
        tables::search(&self.test_server, &self.demo.config, self.users, findings).await
    }

    pub async fn close(self) -> Result<(), Error> {
        drop(self.paused_stops);
        self.test_server.close().await
    }

    /// Sends one request, and returns the response's status and text.
    async fn exchange(
        &self,
        request: &RequestTemplate,
        session: &mut Session<'_>,
    ) -> Result<(u16, String), Error> {
        let timeout = self.test_server.app.lifetimes.start_timeout + RESPONSE_TIMEOUT;
        let mut response = tokio::time::timeout(timeout, self.send(request, session))
            .await
            .unwrap_or_else(|_| Err(Error::new(Kind::Timeout, "it did not end")))
            .map_err(|error| error.prefixed(format_args!("{request} got no whole answer")))?;
        let route = &self.test_server.app.route;
        let path = request.path.split('?').next().unwrap_or_default();
        let path = if route.strip_path { path.to_owned() } else { format!("{}{path}", route.path) };
        // A cached file comes from an instance that had no user, and that has ended.
        if response.status() == 200 && request.method == "GET" && route.is_static(&path) {
            response.headers_mut().remove(INSTANCE_HEADER);
        }
        Ok((response.status().as_u16(), session.receive(&response)))
    }

    async fn send(
        &self,
        request: &RequestTemplate,
        session: &Session<'_>,
    ) -> Result<Response<Bytes>, Error> {
        let route = &self.test_server.app.route;
        let token = &self.tokens[&*session.user.name];
        let cookies: Vec<String> =
            session.cookies.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let (builder, body) = session.csrf.attach(request, &session.cookies);
        let mut builder = builder
            .method(&request.method)
            .uri(format!("{}{}", route.path, request.path))
            .header(HOST, &route.host)
            .header(AUTHORIZATION, format!("Bearer {}", token.expose()))
            .header(COOKIE, cookies.join("; "))
            .header("x-leaktest", &session.user.marker);
        if let Some(content_type) = request.content_type() {
            builder = builder.header(CONTENT_TYPE, content_type);
        }
        let request =
            builder.body(body.into()).map_err(|error| Error::wrap(Kind::Internal, error))?;
        send_request(self.test_server.server.address, request, MAX_RESPONSE_BYTES).await
    }

    /// Removes what looks random but is not the app's own randomness: the users' names and markers, and
    /// the `ETag`, which is a hash and therefore repeats wherever the body does.
    fn anonymize(&self, text: &str) -> String {
        let mut text: String =
            text.split_inclusive('\n').filter(|line| !line.starts_with("etag: ")).collect();
        for user in self.users.all() {
            text = text.replace(&user.name, "").replace(&user.marker, "");
        }
        text
    }
}

fn ended() -> io::Error {
    io::Error::other("it has ended by itself")
}
