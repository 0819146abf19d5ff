//! Finds who could read a person's data now.

use config::Config;
use identity::UserDirectory;
use policy::{AllowReason, Evaluator, User, UserId};

use crate::handle::PortalHandle;

/// The number of users who are checked under one hold of the monitor's lock, which changes need too.
const USERS_PER_BATCH: usize = 500;

/// One user's access to one category of a person's data.
pub struct Reader {
    pub user: String,
    pub category: String,
    pub rule: String,
    /// Whether the rule is one of `[emergency]`, and the user has an emergency open.
    pub emergency: bool,
    /// None stands for any purpose.
    pub purposes: Option<Vec<String>>,
    pub collections: Vec<String>,
    pub apps: Vec<String>,
}

impl PortalHandle {
    /// Lists up to `limit` users whose names come after `after`. If there are more, it also returns the
    /// name to go on after.
    pub async fn readers(
        &self,
        person: UserId,
        mut after: Option<String>,
        limit: usize,
    ) -> (Vec<Reader>, Option<String>) {
        let monitor = self.monitor().clone();
        let search = move |_: &_| {
            let mut found: Vec<Reader> = Vec::new();
            let mut user_count = 0;
            loop {
                let last_checked = monitor.view(|config, people| {
                    let mut last_checked = None;
                    for user in people
                        .people(after.as_deref())
                        .take(USERS_PER_BATCH)
                        .map(|person| &person.user)
                    {
                        let access = access_of(config, people, user, person);
                        user_count += usize::from(!access.is_empty());
                        if user_count > limit {
                            return None;
                        }
                        found.extend(access);
                        last_checked = Some(&user.name);
                    }
                    last_checked.cloned()
                });
                if last_checked.is_none() {
                    let more_after = found
                        .last()
                        .filter(|_| user_count > limit)
                        .map(|reader| reader.user.clone());
                    return (found, more_after);
                }
                after = last_checked;
            }
        };
        self.store().search(search).await
    }
}

fn access_of(config: &Config, people: &UserDirectory, user: &User, person: UserId) -> Vec<Reader> {
    let evaluator = Evaluator { policy: &config.policy, facts: people };
    let reach = evaluator.reach(user, person, &[]);
    let reader = |(&category, ground): (&&str, &AllowReason<'_>)| {
        let (AllowReason::Rule(rule) | AllowReason::Emergency(rule)) = ground else { return None };
        let has_category = |name: &&str| {
            config
                .policy
                .collection_or_table(name)
                .is_some_and(|it| it.categories.contains(category))
        };
        let apps =
            config.apps.values().filter(|app| evaluator.shows(&app.policy, user, category, person));
        let reader = Reader {
            user: user.name.clone(),
            category: category.to_owned(),
            rule: rule.to_string(),
            emergency: matches!(ground, AllowReason::Emergency(_)),
            purposes: evaluator
                .purposes(category, person)
                .map(|all| all.into_iter().map(str::to_owned).collect()),
            collections: reach
                .collections
                .iter()
                .copied()
                .filter(has_category)
                .map(str::to_owned)
                .collect(),
            apps: apps.map(|app| app.name.clone()).collect(),
        };
        let has_purpose = reader.purposes.as_ref().is_none_or(|all| !all.is_empty());
        (has_purpose && reader.collections.len() + reader.apps.len() > 0).then_some(reader)
    };
    reach.categories.iter().filter_map(reader).collect()
}
