//! The errors that an instance can get.

use policy::Refusal;
use store::{AuditError, Conflict, EditError};

/// Why an instance did not get what it asked for. The instance is told the whole message.
#[derive(Clone, Debug, thiserror::Error)]
pub enum InstanceError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(
        "this instance has no user yet, so it has no data or calls; an app that needs them to start needs `spares = 0`"
    )]
    Unclaimed,
    #[error("this instance has lost its right to run")]
    Ended,
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error("{0}")]
    Invalid(String),
    #[error("there is no such app")]
    NoSuchApp,
    #[error("a record holds at most 4 GiB")]
    TooLarge,
    #[error("{}", store::Error::OverQuota)]
    OverQuota,
    /// A chain of calls has a cycle, or is too deep.
    #[error("{0}")]
    Loop(String),
    /// A callee or a service has failed.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    DiskFull(String),
    #[error("{0}")]
    Unavailable(String),
}

/// What could not be stored before an operation was to take effect.
pub(crate) enum NotDurable {
    Entries(AuditError),
    HomeLabel(InstanceError),
}

impl From<NotDurable> for InstanceError {
    fn from(error: NotDurable) -> InstanceError {
        match error {
            NotDurable::Entries(error) => error.into(),
            NotDurable::HomeLabel(error) => error,
        }
    }
}

impl From<&store::Error> for InstanceError {
    fn from(error: &store::Error) -> InstanceError {
        match error {
            store::Error::Conflict(conflict) => InstanceError::Conflict(*conflict),
            store::Error::TooLarge => InstanceError::TooLarge,
            store::Error::OverQuota => InstanceError::OverQuota,
            store::Error::Full => InstanceError::DiskFull(error.to_string()),
            store::Error::Busy => InstanceError::Unavailable(error.to_string()),
            // The details are for the operator only.
            _ => {
                tracing::error!("{error}");
                InstanceError::Unavailable(
                    "ppce's store has failed; the server's log says how".into(),
                )
            }
        }
    }
}

impl From<store::Error> for InstanceError {
    fn from(error: store::Error) -> InstanceError {
        InstanceError::from(&error)
    }
}

impl From<AuditError> for InstanceError {
    fn from(error: AuditError) -> InstanceError {
        match &error {
            AuditError::Failed(cause) if matches!(**cause, store::Error::Full) => {
                InstanceError::DiskFull(error.to_string())
            }
            _ => InstanceError::Unavailable(error.to_string()),
        }
    }
}

impl From<EditError> for InstanceError {
    fn from(error: EditError) -> InstanceError {
        match error {
            EditError::Refused(refusal) => InstanceError::Refused(refusal),
            EditError::InstanceEnded => InstanceError::Ended,
            EditError::Store(error) => InstanceError::from(&*error),
            EditError::Interrupted => InstanceError::Unavailable("the write was broken off".into()),
        }
    }
}
