//! Lets a leak test use the PostgreSQL endpoint without an app in between.

use std::sync::Arc;

use config::DatabaseTarget;
use errors::Error;
use monitor::{EndReason, InstanceControl};
use telemetry::InstanceId;
use tokio::io::DuplexStream;

use crate::dispatcher::Dispatcher;

/// Stands in for the runtime, as there is no process to stop.
struct NoProcess;

impl InstanceControl for NoProcess {
    fn stop(&self, _: EndReason) {}
}

impl Dispatcher {
    /// Connects to a database as a new instance of a user's would. Only the server of a leak test allows this.
    pub fn open_database_as(
        self: &Arc<Self>,
        app: &str,
        user: &str,
        database: &str,
    ) -> Result<DuplexStream, Error> {
        if !self.snapshot().config.inspectable {
            return Err(Error::forbidden("only a leak test can query in a user's name"));
        }
        let monitor = self.monitor.instance_factory().create(
            InstanceId::random(),
            app.into(),
            Box::new(NoProcess),
        );
        self.monitor.admit_user(app, user, |admitted| monitor.bind(admitted))?;
        let (ours, theirs) = tokio::io::duplex(64 << 10);
        let targets = [DatabaseTarget { name: database.to_owned(), server_name: String::new() }];
        let dispatcher = self.clone();
        tokio::spawn(async move {
            postgres::serve(&dispatcher.databases, &monitor, &Default::default(), &targets, ours)
                .await;
            monitor.mark_gone();
        });
        Ok(theirs)
    }
}
