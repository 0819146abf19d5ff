//! How far each release can still go.

use config::Release;
use errors::Error;
use identity::UserDirectory;
use policy::{Epsilon, Evaluator, Refusal};
use store::{RecordKey, Store};

use crate::handle::PortalHandle;

pub struct ReleaseStatus {
    pub release: Release,
    /// The number of people whom it would cover now.
    pub people: usize,
    /// The most that all releases together have spent on any of those people.
    pub most_spent: Epsilon,
    /// Why it would be refused now, if that is so.
    pub refusal: Option<Refusal>,
    /// When its result was written, in milliseconds since 1970.
    pub published: Option<i64>,
}

impl PortalHandle {
    /// The releases by name.
    pub async fn releases(&self) -> Result<Vec<ReleaseStatus>, Error> {
        let config = self.snapshot().config.clone();
        if config.releases.is_empty() {
            return Ok(Vec::new());
        }
        let describe_all = move |store: &Store| {
            let all_spent = store.spent()?;
            let spent = |id| all_spent.get(&id).copied().unwrap_or_default();
            let people = UserDirectory::load(store)?;
            let evaluator = Evaluator { policy: &config.policy, facts: &people };
            let describe = |release: &Release| {
                let everybody = people.people(None).map(|person| &person.user);
                let covered: Vec<_> =
                    everybody.filter(|user| evaluator.covers(&release.policy, user)).collect();
                let published = match RecordKey::new(&release.name) {
                    Ok(key) => store.published_at(&release.to, &key)?,
                    Err(_) => None,
                };
                Ok(ReleaseStatus {
                    release: release.clone(),
                    people: covered.len(),
                    most_spent: covered.iter().map(|user| spent(user.id)).max().unwrap_or_default(),
                    refusal: evaluator.release(&release.policy, covered, spent).err(),
                    published,
                })
            };
            config.releases.values().map(describe).collect()
        };
        self.store().search(describe_all).await
    }
}
