//! Collects what the access log says about one request.

use std::time::Instant;

use dispatcher::{GatewayConfig, Routes};
use http::request::Parts;
use web::{Authenticator, Endpoints};

use crate::diagnostics::{AccessLine, CLIENT_CLOSED, Report, clip};
use crate::monitor_client::MonitorClient;
use crate::sign_in;

/// Writes a request's line when it is dropped, so that a request that gets no response has one too.
pub(crate) struct AccessEntry<'a> {
    monitor: &'a MonitorClient,
    began: Instant,
    line: AccessLine,
}

impl<'a> AccessEntry<'a> {
    pub async fn begin(
        monitor: &'a MonitorClient,
        config: &GatewayConfig,
        head: &Parts,
        endpoints: &Endpoints,
        apps: Option<&Routes>,
    ) -> Box<AccessEntry<'a>> {
        let line = AccessLine {
            client: endpoints.peer,
            user_id: None,
            method: clip(head.method.as_str()).to_owned(),
            host: clip(&endpoints.host).to_owned(),
            path: clip(head.uri.path()).to_owned(),
            status: CLIENT_CLOSED,
            microseconds: 0,
        };
        let mut entry = Box::new(AccessEntry { monitor, began: Instant::now(), line });
        if let Ok(Some(presented)) =
            web::presented_credential(monitor, config, head, endpoints, &sign_in::origins_of(apps))
                .await
        {
            entry.line.user_id = monitor.user_of(&presented.credential).await.ok().map(|id| id.0);
        }
        entry
    }

    pub fn set_status(&mut self, status: u16) {
        self.line.status = status;
    }
}

impl Drop for AccessEntry<'_> {
    fn drop(&mut self) {
        self.line.microseconds = self.began.elapsed().as_micros() as u64;
        self.monitor.report(Report::Access(self.line.clone()));
    }
}
