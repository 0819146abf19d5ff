/// Why a command did not succeed, and the status to exit with.
#[derive(Debug)]
pub struct Error {
    pub message: String,
    pub status: u8,
}

impl Error {
    /// A failure or a refusal.
    pub fn failed(message: impl ToString) -> Error {
        Error { message: message.to_string(), status: 1 }
    }

    /// Wrong usage or configuration.
    pub fn usage(message: impl ToString) -> Error {
        Error { message: message.to_string(), status: 2 }
    }
}

macro_rules! convert {
    ($make:ident: $($from:ty),*) => {$(
        impl From<$from> for Error {
            fn from(error: $from) -> Error {
                Error::$make(error)
            }
        }
    )*};
}

convert!(usage: config::Error, config::Invalid);
convert!(failed: std::io::Error, serde_json::Error, hyper::Error, http::Error, sandbox::Error);

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Error {
        if matches!(error, store::Error::Unfit(_)) {
            Error::usage(error)
        } else {
            Error::failed(error)
        }
    }
}

impl From<cluster::Error> for Error {
    fn from(error: cluster::Error) -> Error {
        match error {
            cluster::Error::Store(error) => error.into(),
            cluster::Error::Unfit(why) => Error::usage(why),
            other => Error::failed(other),
        }
    }
}

impl From<identity::Error> for Error {
    fn from(error: identity::Error) -> Error {
        if matches!(error, identity::Error::Invalid(_)) {
            Error::usage(error)
        } else {
            Error::failed(error)
        }
    }
}

impl From<monitor::Error> for Error {
    fn from(error: monitor::Error) -> Error {
        if matches!(error, monitor::Error::Invalid(_)) {
            Error::usage(error)
        } else {
            Error::failed(error)
        }
    }
}
