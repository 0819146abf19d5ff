//! The copy in memory of all that a decision depends on, so that no decision waits for a database.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use audit::Entry;
use config::{App, Config};
use identity::UserDirectory;
use parking_lot::Mutex;
use policy::{AmbiguousPath, Evaluator, Label, Subject, Tag, User, UserId};
use tokio::sync::watch;

type CategoriesAndPurpose = (BTreeSet<String>, Option<String>);

pub(crate) struct Rules {
    pub config: Arc<Config>,
    /// The apps of `config`, in a form that a permit can keep.
    apps: BTreeMap<String, Arc<App>>,
    pub people: UserDirectory,
    /// The collections that a command has stored under another label. They are unusable until a reload.
    pub relabelled: BTreeSet<String>,
    /// The people whom a reader by role sees. Each change empties it.
    pub read_by_role: Mutex<HashMap<CategoriesAndPurpose, Arc<rows::People>>>,
    /// Signals each change to the configuration or the users.
    pub changes: watch::Sender<()>,
}

impl Rules {
    /// Rules that know no app until [`Rules::set_config`] is called.
    pub fn new(config: Arc<Config>, people: UserDirectory) -> Rules {
        Rules {
            config,
            apps: BTreeMap::new(),
            people,
            relabelled: BTreeSet::new(),
            read_by_role: Mutex::default(),
            changes: watch::Sender::new(()),
        }
    }

    pub fn set_config(&mut self, config: Arc<Config>) {
        self.apps =
            config.apps.iter().map(|(name, app)| (name.clone(), Arc::new(app.clone()))).collect();
        self.config = config;
        self.note_change();
    }

    pub fn note_change(&mut self) {
        self.read_by_role.get_mut().clear();
        self.changes.send_replace(());
    }

    pub fn app(&self, name: &str) -> Option<&Arc<App>> {
        self.apps.get(name)
    }

    pub fn evaluator(&self) -> Evaluator<'_> {
        Evaluator { policy: &self.config.policy, facts: &self.people }
    }

    /// The level that a user, or an anonymous visitor, counts as having.
    pub fn level_of(&self, user: Option<&User>) -> &str {
        self.config.policy.effective_level(user.and_then(|user| user.level.as_deref()))
    }

    pub fn tag_names(&self, label: &Label) -> Vec<String> {
        label.names(|id| self.people.name_of(id))
    }

    /// Gives an audit entry the tags of `label`. A long label takes several entries.
    pub fn tagged(&self, entry: Entry, label: &Label) -> Vec<Entry> {
        entry.tagged(label, |id| self.people.name_of(id))
    }

    /// The person whom a path names, by the app's `about` setting. `path` is as the app will receive it.
    ///
    /// The patterns that match must agree on the person, because an instance may be for one person only.
    pub fn subject_of(&self, app: &App, path: &str) -> Result<Option<Subject>, AmbiguousPath> {
        let mut found = None;
        for pattern in &app.about {
            let Some(name) = pattern.matcher.person(path)? else { continue };
            let by_name =
                || if pattern.needs_alias { UserId::UNKNOWN } else { self.people.id_of(&name) };
            let person = self.people.with_alias(&name).unwrap_or_else(by_name);
            let subject =
                found.get_or_insert_with(|| Subject { person, categories: BTreeSet::new() });
            if subject.person != person {
                return Err(AmbiguousPath);
            }
            subject.categories.insert(pattern.category.clone());
        }
        Ok(found)
    }
}

/// The app's `about` patterns for the categories in `label`, as the target of an audit entry.
pub(crate) fn patterns_about(app: &App, label: &Label) -> String {
    let has = |name: &str| {
        label.tags().any(|tag| matches!(tag, Tag::Personal { category, .. } if category == name))
    };
    let patterns = app.about.iter().filter(|pattern| has(&pattern.category));
    patterns.map(|pattern| &*pattern.path).collect::<Vec<_>>().join(" ")
}
