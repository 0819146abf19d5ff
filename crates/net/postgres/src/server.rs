//! One connection to the database server.

use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::IsNull;
use postgres_protocol::message::backend::{Header, Message};
use postgres_protocol::message::frontend;
use rows::Clearance;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::client::Stream;
use crate::connector::{Connector, Started};
use crate::error::{CONNECTION_FAILURE, SqlError};

/// The name of ppce's own statement and portal. No client can use it.
const OWN: &str = "\u{1}ppce";
const READ_SIZE: usize = 16 << 10;
const MAX_MESSAGE: usize = 256 << 20;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct ServerConnection {
    stream: Box<dyn Stream>,
    input: BytesMut,
    pub output: BytesMut,
    timeout: Duration,
    pub canceller: Arc<Canceller>,
    /// The settings that the server reports to its client.
    pub parameters: BTreeMap<String, String>,
    /// The clearance that it is known to be bound to.
    pub clearance: Option<Arc<Clearance>>,
    /// The statements that it is known to have, each with the id of the session's entry.
    pub prepared: HashMap<String, u64>,
    /// Whether a session has set a setting of its own. The name of that outlasts a reset.
    pub has_custom_settings: bool,
}

pub(crate) struct Canceller {
    connector: Arc<Connector>,
    key: (i32, i32),
    /// A cancellation may arrive late, so a connection that has had one is never used again.
    pub was_used: AtomicBool,
}

impl Canceller {
    pub async fn cancel(&self) {
        let _ = timeout(CLOSE_TIMEOUT, self.connector.cancel(self.key)).await;
    }
}

impl ServerConnection {
    /// `timeout` limits how long the server may be silent.
    pub fn new(started: Started, connector: Arc<Connector>, timeout: Duration) -> ServerConnection {
        ServerConnection {
            stream: started.stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
            timeout,
            canceller: Arc::new(Canceller {
                connector,
                key: started.cancel_key,
                was_used: AtomicBool::new(false),
            }),
            parameters: started.parameters.into_iter().collect(),
            clearance: None,
            prepared: HashMap::new(),
            has_custom_settings: false,
        }
    }

    /// Returns the next message if all of it has arrived.
    pub fn next(&mut self) -> Result<Option<BytesMut>, SqlError> {
        let Some(header) = Header::parse(&self.input).map_err(lost)? else { return Ok(None) };
        let length = header.len() as usize + 1;
        if length > MAX_MESSAGE {
            return Err(SqlError::new("54000", "ppce passes on rows of up to 256 MiB"));
        }
        if self.input.len() < length {
            self.input.reserve(length - self.input.len());
            return Ok(None);
        }
        let frame = self.input.split_to(length);
        if length > 64 * READ_SIZE {
            self.input = BytesMut::from(&self.input[..]);
        }
        if header.tag() == b'S' {
            self.note_parameter(frame.clone())?;
        }
        Ok(Some(frame))
    }

    /// The length of the message that is arriving, if it is a long one.
    pub fn long_message(&self) -> Option<usize> {
        let length = Header::parse(&self.input).ok()??.len() as usize;
        (length > 64 * READ_SIZE).then_some(length)
    }

    /// Makes `frame` the next message again.
    pub fn put_back(&mut self, mut frame: BytesMut) {
        frame.unsplit(std::mem::take(&mut self.input));
        self.input = frame;
    }

    /// Sends what is queued, until something has been received. The server may have to write before it
    /// reads on.
    pub async fn exchange(&mut self) -> Result<(), SqlError> {
        let ServerConnection { stream, input, output, timeout: limit, .. } = self;
        input.reserve(READ_SIZE);
        let exchange = poll_fn(|context| {
            while !output.is_empty() {
                match Pin::new(&mut *stream).poll_write(context, output)? {
                    Poll::Ready(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    Poll::Ready(count) => output.advance(count),
                    Poll::Pending => break,
                }
            }
            let _flushed = Pin::new(&mut *stream).poll_flush(context)?;
            pin!(stream.read_buf(input)).poll(context)
        });
        match timeout(*limit, exchange).await {
            Ok(Ok(1..)) => Ok(()),
            Ok(Ok(0)) => Err(lost("it has closed the connection")),
            Ok(Err(error)) => Err(lost(error)),
            Err(_) => {
                Err(SqlError::new("57014", "the database has not answered within its `timeout`"))
            }
        }
    }

    /// Queues a statement of ppce's own, and leaves the client's unnamed statement and portal alone. The
    /// responses end with `CloseComplete` twice, `ParseComplete`, `BindComplete` and `CommandComplete`.
    pub fn queue_own(&mut self, sql: &str, parameters: &[&str]) {
        let buffer = &mut self.output;
        let text = |value: &&str, buffer: &mut BytesMut| {
            buffer.extend_from_slice(value.as_bytes());
            Ok(IsNull::No)
        };
        // These fail only for a NUL in a name or in `sql`, and for a message of 2 GiB.
        let _ = frontend::close(b'P', OWN, buffer);
        let _ = frontend::close(b'S', OWN, buffer);
        let _ = frontend::parse(OWN, sql, [], buffer);
        let _ = frontend::bind(OWN, OWN, [], parameters, text, [], buffer);
        let _ = frontend::execute(OWN, 0, buffer);
    }

    /// Runs statements of ppce's own while no client's are under way. Returns the rows of all of them.
    pub async fn run(
        &mut self,
        statements: &[(&str, &[&str])],
    ) -> Result<Vec<Vec<Option<String>>>, SqlError> {
        statements.iter().for_each(|(sql, parameters)| self.queue_own(sql, parameters));
        frontend::sync(&mut self.output);
        let mut rows = Vec::new();
        loop {
            let Some(mut frame) = self.next()? else {
                self.exchange().await?;
                continue;
            };
            match Message::parse(&mut frame).map_err(lost)? {
                Some(Message::DataRow(row)) => {
                    let text = |range: Option<std::ops::Range<usize>>| {
                        Ok(range.map(|range| {
                            String::from_utf8_lossy(&row.buffer()[range]).into_owned()
                        }))
                    };
                    rows.push(row.ranges().map(text).collect().map_err(lost)?);
                }
                Some(Message::ErrorResponse(body)) => {
                    return Err(SqlError::from_fields(body.fields()).0);
                }
                Some(Message::ReadyForQuery(_)) => return Ok(rows),
                _ => {}
            }
        }
    }

    /// Whether an idle connection is still open. The server sends nothing to one, unless it ends it.
    pub fn is_alive(&mut self) -> bool {
        let mut byte = [0];
        self.input.is_empty()
            && pin!(self.stream.read(&mut byte))
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
    }

    /// Waits until the server has ended its process, so that the count of connections stays true.
    pub async fn close(mut self, is_busy: bool) {
        if is_busy {
            self.canceller.cancel().await;
        } else {
            frontend::terminate(&mut self.output);
        }
        let close = async {
            if !is_busy {
                self.stream.write_all(&self.output).await?;
            }
            self.stream.shutdown().await?;
            tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await
        };
        let _ = timeout(CLOSE_TIMEOUT, close).await;
    }

    fn note_parameter(&mut self, mut frame: BytesMut) -> Result<(), SqlError> {
        let Ok(Some(Message::ParameterStatus(body))) = Message::parse(&mut frame) else {
            return Ok(());
        };
        let (name, value) = (body.name().map_err(lost)?, body.value().map_err(lost)?);
        // A trusted function could change how the server reads a string literal.
        if rows::AllowList::needs_value(name) {
            rows::AllowList::check_setting(name, Some(value))?;
        }
        self.parameters.insert(name.to_owned(), value.to_owned());
        Ok(())
    }
}

pub(crate) fn lost(cause: impl std::fmt::Display) -> SqlError {
    SqlError::new(
        CONNECTION_FAILURE,
        format!("ppce has lost its connection to the database: {cause}"),
    )
}
