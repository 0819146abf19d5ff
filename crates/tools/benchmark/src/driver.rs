//! Sends the measured request to a test server, singly or as load.

use std::cell::Cell;
use std::time::{Duration, Instant, SystemTime};

use errors::{Error, Kind};
use measure::{Client, Conditions, Load, LoadResult, RawRequest, Throughput};
use test_server::{AppUnderTest, RequestTemplate, TestServer};

use crate::cores::CpuSample;
use crate::progress::StepLog;

/// How long a response may take, in addition to the app's `start_timeout`.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);

/// The settings that `bench` and `plan` share.
pub struct Options {
    pub request: RequestTemplate,
    pub step_duration: Duration,
    /// The most requests that may be in flight at once.
    pub connections: usize,
}

pub(crate) struct LoadDriver {
    pub tested: AppUnderTest,
    pub options: Options,
    /// The number of cores that this process could use when the run began.
    pub cores: usize,
    pub log: StepLog,
    users_added: Cell<usize>,
}

impl LoadDriver {
    pub fn new(tested: AppUnderTest, options: Options, log: StepLog) -> Result<LoadDriver, Error> {
        let cores = std::thread::available_parallelism()?.get();
        Ok(LoadDriver { tested, options, cores, log, users_added: Cell::new(0) })
    }

    /// Adds a user, and returns the measured request as that user sends it.
    pub async fn add_user(&self, server: &TestServer) -> Result<RawRequest, Error> {
        let number = self.users_added.get();
        self.users_added.set(number + 1);
        let name = format!("trial{number}");
        let token = server.add_user(&name).await?;
        let request = self.options.request.fill_in(&name, "marker");
        let route = &server.app.route;
        let mut text = format!(
            "{} {}{} HTTP/1.1\r\nhost: {}\r\nauthorization: Bearer {}\r\n",
            request.method,
            route.path,
            request.path,
            route.host,
            token.expose()
        );
        if let Some(content_type) = request.content_type() {
            let length = request.body.len();
            text += &format!("content-type: {content_type}\r\ncontent-length: {length}\r\n");
        }
        text += "\r\n";
        text += &request.body;
        Ok(RawRequest { address: server.server.address, bytes: text.into_bytes() })
    }

    /// Adds users and sends one request as each, so that their instances are running.
    pub async fn add_warm_users(
        &self,
        server: &TestServer,
        count: usize,
    ) -> Result<Vec<RawRequest>, Error> {
        let mut requests = Vec::new();
        for _ in 0..count {
            let request = self.add_user(server).await?;
            self.time_request(&request).await?;
            requests.push(request);
        }
        Ok(requests)
    }

    /// Times one request, without the time to connect.
    pub async fn time_request(&self, raw: &RawRequest) -> Result<Duration, Error> {
        let mut client = Client::connect(raw.clone()).await?;
        // This gives the gateway time to accept the connection.
        tokio::time::sleep(Duration::from_millis(5)).await;
        let request = &self.options.request;
        let start = Instant::now();
        let status = match tokio::time::timeout(self.timeout(), client.send()).await {
            Ok(Ok(..400)) => return Ok(start.elapsed()),
            Ok(Ok(status)) => status,
            Ok(Err(error)) => {
                return Err(
                    Error::wrap(Kind::Upstream, error).prefixed(format_args!("{request} failed"))
                );
            }
            Err(_) => {
                let message = format!("{request} got no whole answer in {:?}", self.timeout());
                return Err(Error::new(Kind::Timeout, message));
            }
        };
        let message = format!("{request} was answered with status {status}");
        Err(match status {
            502 | 504 => {
                Error::new(Kind::Upstream, message + ", as the app failed; ppce has printed why")
            }
            _ => Error::new(Kind::Upstream, message)
                .with_help("name a request that succeeds for a new user, with --path and --role"),
        })
    }

    /// Runs one step of load at a fixed rate, in requests per second.
    pub async fn run_at_rate(
        &self,
        requests: &[RawRequest],
        rate: f64,
    ) -> Result<LoadResult, Error> {
        self.run_load(self.load(requests, self.options.connections, Some(rate))).await
    }

    /// Measures the throughput with every connection kept busy, after a short warm-up.
    pub async fn saturate(
        &self,
        server: &TestServer,
        requests: &[RawRequest],
        connections: usize,
    ) -> Result<Throughput, Error> {
        server.wait_for_starts().await;
        let load = || self.load(requests, connections, None);
        Load { duration: self.options.step_duration / 4, ..load() }.run().await?;
        let before = CpuSample::now()?;
        let LoadResult { answered, first_failure, .. } = self.run_load(load()).await?;
        let busy_cores = before.busy_cores_since()?;
        if let Some(why) = first_failure.filter(|_| answered == 0.0) {
            return Err(Error::new(
                Kind::Upstream,
                format!("under load, {} {why}", self.options.request),
            ));
        }
        Ok(Throughput { rate: answered, busy_cores })
    }

    /// Describes this run for its report.
    pub fn conditions(&self) -> Conditions {
        let app = &self.tested.app;
        Conditions {
            app: app.name.clone(),
            time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            version: env!("CARGO_PKG_VERSION"),
            per: app.policy.per.as_str(),
            clone: app.workload.cloning().is_some(),
            request: self.options.request.to_string(),
            machine_cores: self.cores,
            connections: self.options.connections,
            step_seconds: self.options.step_duration.as_secs_f64(),
        }
    }

    fn load(&self, requests: &[RawRequest], connections: usize, rate: Option<f64>) -> Load {
        Load {
            requests: requests.to_vec(),
            connections,
            rate,
            duration: self.options.step_duration,
            timeout: self.timeout(),
        }
    }

    /// Runs a load, and adds a note to the report if any request fails.
    async fn run_load(&self, load: Load) -> Result<LoadResult, Error> {
        let result = load.run().await?;
        if let Some(why) = &result.first_failure {
            self.log.add_note(format!(
                "In step {}, {} of {} requests failed. The first {why}.",
                self.log.current_step(),
                result.failed,
                result.latency.samples
            ));
        }
        Ok(result)
    }

    fn timeout(&self) -> Duration {
        self.tested.app.lifetimes.start_timeout + RESPONSE_TIMEOUT
    }
}
