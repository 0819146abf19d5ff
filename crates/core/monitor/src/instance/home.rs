//! Persistent home directories. A home has the label of all that its instances have held.

use std::path::PathBuf;

use audit::{Entry, Event};

use super::error::InstanceError;
use super::monitor::InstanceMonitor;
use super::state::OpenHome;

impl InstanceMonitor {
    /// Opens the user's home, raises the label by the home's, and returns the directory.
    ///
    /// A home that the user is no longer cleared for is set aside, and the user gets an empty one.
    pub async fn open_home(&self) -> Result<PathBuf, InstanceError> {
        let storage = &self.monitor.storage;
        let user = self.with(|context, _| context.user.cloned().ok_or(InstanceError::Unclaimed))?;
        loop {
            let home = storage.home(self.app.clone(), user.id).await?;
            if let Some(node) = home
                .node
                .as_deref()
                .filter(|node| Some(*node) != self.monitor.placement.node_name())
            {
                return Err(InstanceError::Unavailable(format!("it is on node {node:?}")));
            }
            let opened = self.with(|context, state| {
                let effect = state.flow.raise(&context.ceiling, &home.label)?;
                state.close_services(|permit| effect.disconnect.contains(&permit.service));
                state.has_had_data = true;
                state.home = Some(OpenHome { id: home.id, durable_label: home.label.clone() });
                Ok(state.flow.label().clone())
            });
            match opened {
                Ok(label) => {
                    self.raise_home(&label).await?;
                    self.settle_reads().await?;
                    return Ok(home.directory);
                }
                Err(InstanceError::Refused(refusal)) => {
                    let mut entry =
                        Entry::new(Event::Manage, "home set aside").by(Some(&user)).about(user.id);
                    entry.app = Some(home.app.clone());
                    let entry = entry.on(format!("home {}", home.id)).because(refusal);
                    storage.set_home_aside(home, entry).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }
}
