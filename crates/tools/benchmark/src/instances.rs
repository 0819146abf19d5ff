//! Observes the instances of a test server.

use dispatcher::InstanceState;
use test_server::TestServer;

/// Returns the memory, in bytes, of each instance of the app that has served a request.
pub(crate) fn memory_of_each(server: &TestServer) -> Vec<u64> {
    let instances = server.server.dispatcher.local_instances(None);
    instances
        .into_iter()
        .filter(|instance| instance.app == server.app.name)
        .filter(|instance| matches!(instance.state, InstanceState::Idle | InstanceState::Serving))
        .filter_map(|instance| instance.pid)
        .map(sandbox::memory)
        .collect()
}

pub(crate) fn mean(bytes: &[u64]) -> u64 {
    bytes.iter().sum::<u64>().checked_div(bytes.len() as u64).unwrap_or(0)
}
