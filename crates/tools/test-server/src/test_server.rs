//! A server on loopback that runs one app of a real installation for made-up users.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use audit::Actor;
use config::{App, AppSpec, Config};
use databases::Scratch;
use dispatcher::InstanceState;
use errors::Error;
use identity::{Fields, Secret, TokenOptions};
use server::Server;

use crate::app_under_test::AppUnderTest;
use crate::demo_server::DemoServer;

/// This pause also lets the server replace what a start has used up, and clean up ended instances.
const POLL_INTERVAL: Duration = Duration::from_millis(15);

pub struct TestServer {
    pub server: Server,
    /// The app under test, with the settings that this server runs it with.
    pub app: App,
    /// The operator in whose name changes to this server are audit-logged.
    pub operator: Actor,
    /// The copies that stand in for the real databases.
    pub scratches: Vec<Scratch>,
    user_fields: Fields,
}

impl TestServer {
    /// Starts a server that runs the app with the settings `spec`, along with the apps that it calls.
    ///
    /// The server has the real policy and services, but no TLS, DNS, single sign-on, metrics, jobs, releases or
    /// cluster. It uses the state directory of `demo`, whose configuration it replaces. `adjust` can make
    /// further changes to that configuration. Each database is replaced by a scratch copy of its schema.
    pub async fn start(
        tested: &AppUnderTest,
        demo: &mut DemoServer,
        spec: AppSpec,
        adjust: impl FnOnce(&mut Config),
    ) -> Result<TestServer, Error> {
        let real = &tested.config;
        let name = &*tested.app.name;
        let needed = with_callees(real, name);
        let mut config = real.clone();
        config.apps.retain(|other, _| needed.contains(&&**other));
        config.replace(name, spec)?;
        config.jobs.clear();
        config.releases.clear();
        config.dns = None;
        config.tls = None;
        config.oidc = None;
        config.metrics = None;
        config.cluster = None;
        config.state.clone_from(&demo.config.state);
        adjust(&mut config);
        let mut scratches = Vec::new();
        let started = async {
            let used =
                |name: &String| config.apps.values().any(|app| app.policy.databases.contains(name));
            for (name, adjusted) in config.databases.iter().filter(|(name, _)| used(name)) {
                scratches.push(Scratch::create(&real.databases[name], &adjusted.rules).await?);
            }
            let copies = scratches.iter().map(|scratch| Arc::clone(scratch.settings()));
            config.databases = copies.map(|copy| (copy.name.clone(), copy)).collect();
            demo.config = config;
            start_apps(real, demo).await
        };
        let server = match started.await {
            Ok(server) => server,
            Err(error) => return Scratch::remove_all(scratches).await.and(Err(error)),
        };
        Ok(TestServer {
            server,
            app: demo.config.apps[name].clone(),
            operator: demo.operator().clone(),
            scratches,
            user_fields: tested.user_fields.clone(),
        })
    }

    pub async fn close(self) -> Result<(), Error> {
        self.server.close().await;
        Scratch::remove_all(self.scratches).await
    }

    /// Waits until no instance is starting, or until the app's `start_timeout` has passed.
    pub async fn wait_for_starts(&self) {
        let deadline = Instant::now() + self.app.lifetimes.start_timeout;
        let is_any_starting = || {
            let instances = self.server.dispatcher.local_instances(None);
            instances.iter().any(|instance| instance.state == InstanceState::Starting)
        };
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            if Instant::now() > deadline || !is_any_starting() {
                return;
            }
        }
    }

    /// Adds a made-up user, and returns a bearer token for that user.
    pub async fn add_user(&self, name: &str) -> Result<Secret, Error> {
        let editor = self.server.portal.editor(self.operator.clone());
        let user = editor.add_user(name.to_owned(), self.user_fields.clone()).await?;
        let (token, _) = editor.create_token(user, TokenOptions::default()).await?;
        Ok(token)
    }
}

async fn start_apps(real: &Config, demo: &mut DemoServer) -> Result<Server, Error> {
    let hidden: Vec<PathBuf> =
        real.secret_files().into_iter().chain([&*real.state]).map(Path::to_owned).collect();
    let server = demo.start(Some((Ipv4Addr::LOCALHOST, 0).into()), &hidden).await?;
    let failed = server
        .dispatcher
        .snapshot()
        .apps()
        .find_map(|(app, failure)| Some((app.name.clone(), failure?)));
    if let Some((app, why)) = failed {
        server.close().await;
        return Err(Error::invalid(format!("app {app:?} cannot be started: {why}")));
    }
    Ok(server)
}

/// Returns the name of an app, and those of all apps that it calls directly or indirectly.
fn with_callees<'a>(config: &'a Config, name: &'a str) -> Vec<&'a str> {
    let mut names = vec![name];
    let mut next = 0;
    while let Some(app) = names.get(next).and_then(|name| config.apps.get(*name)) {
        for callee in &app.policy.calls {
            if !names.contains(&callee.as_str()) {
                names.push(callee);
            }
        }
        next += 1;
    }
    names
}
