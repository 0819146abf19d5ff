//! Describes a failed start to the operator.

use errors::{Error, Kind};

/// Why an instance did not start. The message is for the operator.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub struct StartFailure {
    pub kind: FailureKind,
    pub error: Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum FailureKind {
    Failed,
    TimedOut,
    /// The host is out of processes, file descriptors or memory.
    Exhausted,
    /// The instance has exceeded its own memory limit.
    OutOfMemory,
}

/// What a machine knows about why it did not start.
#[derive(Default)]
pub struct Diagnosis {
    /// Evidence to show below the cause, such as the instance's last output.
    pub detail: Option<String>,
    pub help: Option<String>,
}

impl Diagnosis {
    /// Appends the diagnosis to `cause`. Any help of the cause's own stays in front of it.
    pub fn add_to(self, cause: Error) -> Error {
        let message = match (&self.detail, &self.help) {
            (None, None) => return cause,
            (None, Some(_)) => cause.to_string(),
            (Some(detail), _) => format!("{cause}\n  {detail}"),
        };
        Error::new(cause.kind(), message).with_optional_help(self.help)
    }
}

impl From<FailureKind> for Kind {
    fn from(kind: FailureKind) -> Kind {
        match kind {
            FailureKind::Failed | FailureKind::OutOfMemory => Kind::Upstream,
            FailureKind::TimedOut => Kind::Timeout,
            FailureKind::Exhausted => Kind::Unavailable,
        }
    }
}

impl From<StartFailure> for Error {
    fn from(failure: StartFailure) -> Error {
        failure.error.with_kind(failure.kind.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diagnosis_follows_the_cause_and_its_help() {
        let cause = Error::internal("a").with_help("b");
        assert_eq!(Diagnosis::default().add_to(cause.clone()).help(), Some("b"));
        let diagnosis = Diagnosis { detail: Some("c".into()), help: Some("d".into()) };
        assert_eq!(diagnosis.add_to(cause).to_string(), "a\n  help: b\n  c\n  help: d");
    }
}
