//! Works out what one user can come to see of one person's data.

use std::collections::{BTreeMap, BTreeSet};

use crate::address::Address;
use crate::admission::App;
use crate::ceiling::{AllowReason, Ceiling, Evaluator, Scope};
use crate::flow::Flow;
use crate::label::{Label, Tag};
use crate::proof::ReadProof;
use crate::user::{User, UserId};

/// What a user's rights open of a person's data, for any purpose. A later consent thus adds
/// nothing.
#[derive(Debug, Default)]
pub struct Reach<'a> {
    pub categories: BTreeMap<&'a str, AllowReason<'a>>,
    /// The collections and the tables.
    pub collections: BTreeSet<&'a str>,
    /// The apps that would show the person's data, by `about` or through a service, each with a
    /// category.
    pub apps: BTreeSet<(&'a str, &'a str)>,
    /// The collections that the user would reach with every category, which an emergency gives.
    emergency_collections: BTreeSet<&'a str>,
    /// The apps that would then show the person's data.
    emergency_apps: BTreeSet<(&'a str, &'a str)>,
    /// Whether the user could open the person's data by giving a reason.
    pub emergency: bool,
}

impl Reach<'_> {
    /// Whether an emergency would open something that it would not have opened `before`.
    pub fn opens_more_than(&self, before: &Self) -> bool {
        let is_within = self.emergency_collections.is_subset(&before.emergency_collections)
            && self.emergency_apps.is_subset(&before.emergency_apps);
        self.emergency && !(before.emergency && is_within)
    }
}

impl<'a> Evaluator<'a> {
    /// What `user` can come to see of `person`, in all collections and through `apps`.
    pub fn reach(&self, user: &'a User, person: UserId, apps: &[(&'a str, &'a App)]) -> Reach<'a> {
        if user.disabled {
            return Reach::default();
        }
        let own = Ceiling { evaluator: *self, scope: Scope::User(user), purpose: None };
        let reasons =
            self.policy.categories.keys().filter_map(|category| {
                Some((&**category, own.check_reader(category, person).ok()?))
            });
        let categories: BTreeMap<_, _> = reasons.collect();
        let is_cleared = |label: &Label| own.check(label).is_ok();
        let personal = || {
            self.policy.collections.iter().chain(&self.policy.tables).filter(|(_, collection)| {
                !collection.categories.is_empty() && is_cleared(&collection.label)
            })
        };
        let collections = personal().filter(|(_, collection)| {
            collection.categories.iter().all(|category| categories.contains_key(&**category))
        });
        let admits = |app: &App| {
            is_cleared(&app.label)
                && [None, Some(person)]
                    .into_iter()
                    .any(|person| app.check_allow(&own, person).is_ok())
        };
        let shown = apps.iter().filter(|(_, app)| admits(app)).flat_map(|(name, app)| {
            let services = app
                .uses
                .iter()
                .filter_map(|name| self.policy.services.get(name))
                .filter(|service| is_cleared(&service.label));
            services
                .flat_map(|service| &service.holds)
                .chain(&app.about)
                .map(|category| (*name, &**category))
        });
        let shown: BTreeSet<_> = shown.collect();
        Reach {
            collections: collections.map(|(name, _)| &**name).collect(),
            apps: shown
                .iter()
                .filter(|(_, category)| categories.contains_key(category))
                .copied()
                .collect(),
            emergency_collections: personal().map(|(name, _)| &**name).collect(),
            emergency_apps: shown,
            emergency: own.may_declare_emergency(person),
            categories,
        }
    }

    /// The categories in which `after` opens something that `before` did not.
    pub fn gained(&self, before: &Reach<'a>, after: &Reach<'a>) -> BTreeSet<&'a str> {
        // An emergency expires, so a rule that replaces it is a gain.
        let lasts = |reach: &Reach<'_>, category: &str| {
            matches!(reach.categories.get(category), Some(AllowReason::Rule(_)))
        };
        let whole = after
            .categories
            .keys()
            .filter(|category| lasts(after, category) && !lasts(before, category));
        let collections = after
            .collections
            .difference(&before.collections)
            .filter_map(|name| self.policy.collection_or_table(name));
        let apps = after.apps.difference(&before.apps).map(|(_, category)| category);
        whole
            .chain(apps)
            .copied()
            .chain(collections.flat_map(|collection| &collection.categories).map(String::as_str))
            .collect()
    }

    /// The purposes that a category of a person's data may currently be used for. None stands for
    /// any.
    pub fn purposes(&self, category: &str, person: UserId) -> Option<Vec<&'a str>> {
        let listed =
            self.policy.categories.get(category)?.purposes.as_ref()?.keys().map(String::as_str);
        Some(
            listed
                .filter(|purpose| self.check_purpose(category, person, Some(purpose)).is_ok())
                .collect(),
        )
    }

    /// Whether a new instance of `app` could hold a category of a person's data for `user` now.
    pub fn shows(&self, app: &App, user: &User, category: &str, person: UserId) -> bool {
        let tag = Tag::Personal { category: category.to_owned(), person };
        let named = [None].into_iter().chain(app.subjects(person).map(Some));
        let mut admissions = named.filter_map(|it| self.admit(app, Some(user), it.as_ref()).ok());
        admissions.any(|admission| {
            let Some(scope) = admission.key().scope(Some(user)) else { return false };
            let now = Ceiling { evaluator: *self, scope, purpose: app.purpose.as_deref() };
            let mut flow = Flow::new(&admission);
            for collection in &app.reads {
                let _ = flow.read(&now, app, Address { collection, person: Some(person) });
            }
            let mut services = app.uses.iter().filter_map(|name| self.policy.services.get(name));
            let mut tables = self.policy.tables.iter().filter(|(name, _)| app.has_table(name));
            let is_held = services.any(|service| service.holds.contains(category))
                || tables.any(|(_, table)| {
                    table
                        .label_for(Some(person))
                        .is_ok_and(|it| it.contains(&tag) && now.check(&it).is_ok())
                });
            flow.label().contains(&tag) || now.holds(&tag) && is_held
        })
    }
}

impl Evaluator<'_> {
    /// The right of a user to read their own records, in each collection that they are cleared for.
    pub fn own_records(&self, user: &User) -> Vec<ReadProof> {
        let collections = self.reach(user, user.id, &[]).collections.into_iter();
        collections
            .filter(|name| self.policy.collections.contains_key(*name))
            .map(|collection| ReadProof::new(Address { collection, person: Some(user.id) }))
            .collect()
    }
}
