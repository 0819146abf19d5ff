//! Tracks an instance's label, and decides each operation that could raise or leak it.

use std::collections::BTreeSet;

use crate::address::Address;
use crate::admission::{Admission, Allow, App, Subject};
use crate::ceiling::{Ceiling, Scope};
use crate::label::{Label, Tag};
use crate::policy::{Collection, Rule, Service};
use crate::proof::ReadProof;
use crate::refusal::Refusal;
use crate::user::UserId;

/// The label of one instance, shared with the instances that it calls. The label can only rise.
///
/// Each operation takes the current ceiling, and changes nothing when it refuses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flow {
    label: Label,
    connected: BTreeSet<String>,
}

/// What must happen before an allowed operation takes effect.
#[must_use]
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Effect {
    /// The services whose connections must be closed, because the label has risen above theirs.
    pub disconnect: Vec<String>,
}

impl Flow {
    pub fn new(admission: &Admission) -> Flow {
        Flow { label: admission.label().clone(), connected: BTreeSet::new() }
    }

    pub fn label(&self) -> &Label {
        &self.label
    }

    /// Raises the label for a further admitted request.
    pub fn request(&mut self, ceiling: &Ceiling<'_>, next: &Admission) -> Result<Effect, Refusal> {
        self.raise(ceiling, next.label())
    }

    /// Decides a read or a listing at an address. The label rises whether or not a record exists
    /// there.
    pub fn read(
        &mut self,
        ceiling: &Ceiling<'_>,
        app: &App,
        address: Address<'_>,
    ) -> Result<(Effect, ReadProof), Refusal> {
        let collection = declared(ceiling, &app.reads, "reads", address.collection)?;
        let effect = self.raise(ceiling, &collection.label_for(address.person)?)?;
        Ok((effect, ReadProof::new(address)))
    }

    /// Keeps those of `people` whose records in a collection are within the ceiling. The label does
    /// not rise, because the result depends on no record.
    pub fn people(
        ceiling: &Ceiling<'_>,
        app: &App,
        collection: &str,
        people: impl IntoIterator<Item = UserId>,
    ) -> Result<Vec<UserId>, Refusal> {
        let collection = declared(ceiling, &app.reads, "reads", collection)?;
        let within = |person: &UserId| {
            collection.label_for(Some(*person)).and_then(|label| ceiling.check(&label)).is_ok()
        };
        Ok(people.into_iter().filter(within).collect())
    }

    /// Checks that an address is within the ceiling, in a collection that the app reads or writes.
    /// Like [`Flow::people`], the result depends on no record.
    pub fn reaches(ceiling: &Ceiling<'_>, app: &App, address: Address<'_>) -> Result<(), Refusal> {
        let collection = declared(ceiling, &app.writes, "writes", address.collection)
            .or_else(|_| declared(ceiling, &app.reads, "reads", address.collection))?;
        ceiling.check(&collection.label_for(address.person)?)
    }

    /// Decides a write or a delete. Call this when the write commits, as the label may rise until
    /// then.
    pub fn write(
        &mut self,
        ceiling: &Ceiling<'_>,
        app: &App,
        address: Address<'_>,
    ) -> Result<Effect, Refusal> {
        let label = self.may_write(ceiling, app, address)?;
        self.raise(ceiling, &label)
    }

    /// The label of the address, if a write to it would be allowed now.
    pub fn may_write(
        &self,
        ceiling: &Ceiling<'_>,
        app: &App,
        address: Address<'_>,
    ) -> Result<Label, Refusal> {
        let collection = declared(ceiling, &app.writes, "writes", address.collection)?;
        let label = collection.label_for(address.person)?;
        // This check comes first, so that a forbidden person cannot be told from an unknown one.
        ceiling.check(&label)?;
        if matches!(ceiling.scope, Scope::Class(_))
            || !ceiling.matches(&collection.write, address.person)
        {
            return Err(Refusal::NoWriteRule);
        }
        self.check_covered(ceiling, app, &label).map(|()| label)
    }

    /// Checks that all that the instance holds may be written where `label` applies.
    pub fn check_covered(
        &self,
        ceiling: &Ceiling<'_>,
        app: &App,
        label: &Label,
    ) -> Result<(), Refusal> {
        let is_mixed = |tag: &Tag| {
            tag.category().is_some() && label.tags().any(|own| own.category() == tag.category())
        };
        let is_covered = |tag: &&Tag| label.contains(tag) || app.mixes_people && is_mixed(tag);
        refuse_leak(ceiling, self.label.tags().find(|tag| !is_covered(tag)))
    }

    /// Decides a move of a record: a read and a delete at `from`, and a write at `to`. Whether the
    /// source is deleted depends on what is at the destination, so both must have the same label.
    pub fn rename(
        &mut self,
        ceiling: &Ceiling<'_>,
        app: &App,
        from: Address<'_>,
        to: Address<'_>,
    ) -> Result<Effect, Refusal> {
        declared(ceiling, &app.reads, "reads", from.collection)?;
        let label = self.may_write(ceiling, app, from)?;
        let other = self.may_write(ceiling, app, to)?;
        refuse_leak(ceiling, label.beyond(&other).join(&other.beyond(&label)).tags().next())?;
        self.raise(ceiling, &label)
    }

    /// Decides a connection to a service.
    pub fn connect(
        &mut self,
        ceiling: &Ceiling<'_>,
        app: &App,
        name: &str,
    ) -> Result<Effect, Refusal> {
        let service =
            ceiling.evaluator.policy.services.get(name).filter(|_| app.uses.contains(name));
        let service =
            service.ok_or_else(|| Refusal::Undeclared { list: "uses", name: name.to_owned() })?;
        // A `per = "person"` instance for a path that names nobody is cleared for no personal data.
        if let (Scope::Person(_, None), Some(category)) = (ceiling.scope, service.holds.first()) {
            return Err(Refusal::NotClearedForPerson(category.clone()));
        }
        refuse_leak(ceiling, service.first_refused(&self.label))?;
        let effect = self.raise(ceiling, &service.label)?;
        self.connected.insert(name.to_owned());
        Ok(effect)
    }

    /// Decides whether a connection that a spare has made may stay open now that the spare has this flow.
    pub fn keep_connection(&mut self, name: &str, service: &Service) -> bool {
        let is_kept = service.label.flows_to(&self.label) && service.accepts(&self.label);
        self.connected.extend(is_kept.then(|| name.to_owned()));
        is_kept
    }

    /// Decides a call to the app `name`, on a path that names `subject`. The callee then shares this
    /// flow.
    pub fn call(
        &mut self,
        ceiling: &Ceiling<'_>,
        caller: &App,
        (name, callee): (&str, &App),
        subject: Option<&Subject>,
    ) -> Result<Effect, Refusal> {
        if !caller.calls.contains(name) {
            return Err(Refusal::Undeclared { list: "calls", name: name.to_owned() });
        }
        callee.check_allow(ceiling, subject.map(|subject| subject.person))?;
        self.raise(ceiling, &callee.label_about(subject))
    }

    /// Checks that the instance may keep running after a change of user, consent or policy.
    pub fn recheck(&self, ceiling: &Ceiling<'_>, app: &App) -> Result<(), Refusal> {
        let personal = |rules: &[Rule]| rules.iter().any(|rule| !matches!(rule, Rule::Role(_)));
        match (&app.allow, ceiling.scope) {
            // A class has no single user to match such a rule against. Admission checks each
            // request.
            (Allow::Rules(rules), Scope::Class(_)) if personal(rules) => {}
            (_, Scope::Person(_, person)) => app.check_allow(ceiling, person)?,
            // The user may have been admitted by a relation to a person whom a path named.
            _ => app.check_allow(ceiling, None).or_else(|refusal| {
                let mut people = self.label.tags().filter_map(Tag::person);
                people
                    .any(|person| app.check_allow(ceiling, Some(person)).is_ok())
                    .then_some(())
                    .ok_or(refusal)
            })?,
        }
        ceiling.check(&self.label)
    }

    /// Decides whether the instance may hold data under `by`, such as a home or rows, and raises the label.
    ///
    /// Only the new tags are checked, as a label can name thousands of people. [`Flow::recheck`] checks
    /// the old ones whenever the ceiling may have fallen.
    pub fn raise(&mut self, ceiling: &Ceiling<'_>, by: &Label) -> Result<Effect, Refusal> {
        ceiling.check(by)?;
        let services = &ceiling.evaluator.policy.services;
        let outgrown =
            |name: &String| !services.get(name).is_some_and(|service| service.accepts(by));
        let disconnect = self.connected.extract_if(.., outgrown).collect();
        self.label.raise(by);
        Ok(Effect { disconnect })
    }
}

impl Service {
    /// Whether an instance of `app` may use the service before it has a user. Its label must be the
    /// same afterwards, whoever claims the instance, and the service may have no personal data.
    pub fn admits_spares_of(&self, app: &App) -> bool {
        self.holds.is_empty() && self.receives.is_empty() && self.label == app.label
    }

    fn accepts(&self, label: &Label) -> bool {
        self.first_refused(label).is_none()
    }

    /// A tag of `label` that the service may not be sent.
    fn first_refused<'a>(&self, label: &'a Label) -> Option<&'a Tag> {
        label.tags().find(|tag| match tag {
            Tag::Personal { category, .. } => !self.holds.contains(category),
            _ => !self.label.contains(tag) && !self.receives.contains(tag),
        })
    }
}

fn refuse_leak(ceiling: &Ceiling<'_>, tag: Option<&Tag>) -> Result<(), Refusal> {
    let name_of = |person| ceiling.evaluator.facts.name_of(person);
    tag.map_or(Ok(()), |tag| Err(Refusal::WouldLeak(tag.name(name_of))))
}

fn declared<'a>(
    ceiling: &Ceiling<'a>,
    names: &BTreeSet<String>,
    list: &'static str,
    name: &str,
) -> Result<&'a Collection, Refusal> {
    let collection =
        ceiling.evaluator.policy.collections.get(name).filter(|_| names.contains(name));
    collection.ok_or_else(|| Refusal::Undeclared { list, name: name.to_owned() })
}
