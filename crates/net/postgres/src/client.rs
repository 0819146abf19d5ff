//! Reads an instance's messages, and holds what is to be sent to it.

use bytes::BytesMut;
use pgwire::messages::extendedquery::{Bind, Close, Describe, Execute, Parse};
use pgwire::messages::simplequery::Query;
use pgwire::messages::{DecodeContext, Message};
use postgres_protocol::message::backend::Header;
use snapshot::sql_session::FREEZE_TAG;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::budget::{Budget, Charge};
use crate::error::{Fatal, SqlError};

const READ_SIZE: usize = 8 << 10;
/// A message beyond this size counts against the instance's budget.
const SMALL: usize = 64 << 10;
/// PostgreSQL cuts longer names short, so two could stand for one statement.
const MAX_NAME: usize = 63;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(crate) struct Client {
    pub stream: Box<dyn Stream>,
    pub input: BytesMut,
    /// Nothing in here may be sent until its reads are in the audit log.
    pub output: BytesMut,
    /// Whether a part of a message may have been sent.
    pub is_sending: bool,
    /// For a long row in `output`.
    pub long_row: Option<Charge>,
    budget: Budget,
    /// For a long message that is being received, and for one that is being served.
    long_message: Option<Charge>,
    long_request: Option<Charge>,
}

/// A message from an instance. An empty name is that of the unnamed statement or portal.
pub(crate) enum Request {
    Query(String),
    Parse {
        name: String,
        text: String,
        types: Vec<u32>,
    },
    /// `frame` is the whole message, which is passed on as it is.
    Bind {
        portal: String,
        statement: String,
        frame: BytesMut,
    },
    Describe {
        variant: u8,
        name: String,
    },
    Close {
        variant: u8,
        name: String,
    },
    Execute {
        portal: String,
        max_rows: i32,
    },
    Flush,
    Sync,
    Freeze,
    /// Responses that the sandbox has taken from the socket as it asked for the state, and wants back there.
    Echo(BytesMut),
    Terminate,
    /// Data for a `COPY` that has been refused. PostgreSQL ignores it too.
    Ignored,
    /// A well-formed message that cannot be served. `is_complete` says whether no `Sync` will follow.
    Refused {
        error: SqlError,
        is_complete: bool,
    },
}

impl Client {
    pub fn new(stream: Box<dyn Stream>, budget: Budget) -> Client {
        Client {
            stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
            is_sending: false,
            budget,
            long_message: None,
            long_request: None,
            long_row: None,
        }
    }

    /// Returns the next message if all of it has arrived.
    pub fn next(&mut self) -> Result<Option<Request>, SqlError> {
        self.long_request = None;
        let Some(header) = Header::parse(&self.input).map_err(SqlError::protocol)? else {
            return Ok(None);
        };
        let length = header.len() as usize + 1;
        if self.input.len() < length {
            if length > SMALL && self.long_message.is_none() {
                self.long_message = Some(self.budget.charge(length)?);
                self.input.reserve(length - self.input.len());
            }
            return Ok(None);
        }
        let frame = self.input.split_to(length);
        self.long_request = self.long_message.take();
        if self.long_request.is_some() {
            self.input = BytesMut::from(&self.input[..]);
        }
        decode(frame).map(Some)
    }

    /// This is safe to cancel.
    pub async fn receive(&mut self) -> Result<(), Fatal> {
        if self.long_message.is_none() {
            self.input.reserve(READ_SIZE);
        }
        match self.stream.read_buf(&mut self.input).await {
            Ok(1..) => Ok(()),
            _ => Err(Fatal::Closed),
        }
    }

    /// This is safe to cancel.
    pub async fn send(&mut self) -> Result<(), Fatal> {
        let is_large = self.output.len() > SMALL;
        self.is_sending = true;
        self.stream.write_all_buf(&mut self.output).await.map_err(|_| Fatal::Closed)?;
        self.stream.flush().await.map_err(|_| Fatal::Closed)?;
        self.is_sending = false;
        if is_large {
            (self.output, self.long_row) = (BytesMut::new(), None);
        }
        Ok(())
    }

    pub fn push(&mut self, message: &impl Message) {
        let _ = message.encode(&mut self.output);
    }
}

fn decode(mut frame: BytesMut) -> Result<Request, SqlError> {
    let tag = frame[0];
    let refused = |code, message: &str| {
        Ok(Request::Refused {
            error: SqlError::new(code, message),
            is_complete: matches!(tag, b'Q' | b'F'),
        })
    };
    // The library would replace invalid bytes, and the server would then store other text than was sent.
    let texts = frame[5..].split(|byte| *byte == 0).take(match tag {
        b'Q' | b'E' | b'D' | b'C' => 1,
        b'P' | b'B' => 2,
        _ => 0,
    });
    if texts.into_iter().any(|text| std::str::from_utf8(text).is_err()) {
        return refused("22021", "invalid byte sequence for encoding \"UTF8\"");
    }
    let request = match tag {
        b'Q' => Request::Query(body::<Query>(frame)?.query),
        b'P' => {
            let Parse { name, query, type_oids, .. } = body(frame)?;
            Request::Parse { name: name.unwrap_or_default(), text: query, types: type_oids }
        }
        b'B' => {
            let Bind { portal_name, statement_name, .. } = body(frame.clone())?;
            Request::Bind {
                portal: portal_name.unwrap_or_default(),
                statement: statement_name.unwrap_or_default(),
                frame,
            }
        }
        b'D' => body(frame).map(|it: Describe| Request::Describe {
            variant: it.target_type,
            name: it.name.unwrap_or_default(),
        })?,
        b'C' => body(frame).map(|it: Close| Request::Close {
            variant: it.target_type,
            name: it.name.unwrap_or_default(),
        })?,
        b'E' => body(frame).map(|it: Execute| Request::Execute {
            portal: it.name.unwrap_or_default(),
            max_rows: it.max_rows,
        })?,
        b'H' => Request::Flush,
        b'S' => Request::Sync,
        b'X' => Request::Terminate,
        b'd' | b'c' | b'f' => Request::Ignored,
        b'F' => {
            return refused(
                "42501",
                "ppce does not allow fast-path function calls, such as those for large objects",
            );
        }
        FREEZE_TAG if frame.len() == 5 => Request::Freeze,
        FREEZE_TAG => Request::Echo(frame.split_off(5)),
        _ => return Err(SqlError::protocol(format_args!("unknown message type {tag}"))),
    };
    let names = match &request {
        Request::Describe { variant, .. } | Request::Close { variant, .. }
            if !b"SP".contains(variant) =>
        {
            return Err(SqlError::protocol("a message names neither a statement nor a portal"));
        }
        Request::Parse { name, .. }
        | Request::Describe { name, .. }
        | Request::Close { name, .. } => [name, name],
        Request::Bind { portal, statement, .. } => [portal, statement],
        Request::Execute { portal, .. } => [portal, portal],
        _ => return Ok(request),
    };
    if !names.into_iter().all(|name| is_valid_name(name)) {
        return refused(
            "42602",
            "the name of a statement or a portal has at most 63 bytes, and no control character",
        );
    }
    Ok(request)
}

/// ppce's own statements have a control character in their name.
pub(crate) fn is_valid_name(name: &str) -> bool {
    name.len() <= MAX_NAME && !name.contains(char::is_control)
}

pub(crate) fn body<M: Message>(mut frame: BytesMut) -> Result<M, SqlError> {
    let decoded = M::decode(&mut frame, &DecodeContext::default()).map_err(SqlError::protocol)?;
    decoded.ok_or_else(|| SqlError::protocol("a message is cut short"))
}
