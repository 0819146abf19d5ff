//! The settings for apps whose instances are copied from a template.

use crate::error::Invalid;
use crate::spec::AppSpec;
use crate::values::paths;

/// How an app's instances are copied from a template.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cloning {
    pub accepts_repeated_random: bool,
    /// The paths that ppce requests from each copy before that serves users.
    pub after_copy: Vec<String>,
    /// Whether a copy is killed without a SIGTERM, as an orderly exit would cost more than making
    /// the copy. This is only so if the copy can have no lasting effect, so that no work is lost
    /// that it does after its response.
    pub ends_abruptly: bool,
}

impl Cloning {
    /// Returns None without `clone = true`. The related keys are still accepted, so that cloning is
    /// easy to turn off.
    pub(crate) fn new(spec: &AppSpec) -> Result<Option<Cloning>, Invalid> {
        let after_copy = paths("after_copy", spec.after_copy.clone().unwrap_or_default())?;
        if spec.clone != Some(true) {
            return Ok(None);
        }
        let per_request =
            spec.per.as_deref().is_some_and(|per| per.eq_ignore_ascii_case("request"));
        let has_effects = [&spec.writes, &spec.uses, &spec.calls]
            .into_iter()
            .flatten()
            .any(|list| !list.is_empty());
        Ok(Some(Cloning {
            accepts_repeated_random: spec.accept_repeated_random.unwrap_or(false),
            after_copy,
            ends_abruptly: per_request && !has_effects && spec.stop_timeout.is_none(),
        }))
    }
}
