//! Opens a connection to the database server, with TLS and a password.

use std::io;
use std::sync::Arc;

use bytes::BytesMut;
use config::DatabaseUrl;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::config::Host;
use tokio_rustls::TlsConnector;

use crate::client::Stream;
use crate::error::SqlError;

pub(crate) struct Connector {
    pub url: DatabaseUrl,
    pub tls: Arc<ClientConfig>,
}

/// A connection that is ready for its first query.
pub(crate) struct Started {
    pub stream: Box<dyn Stream>,
    pub parameters: Vec<(String, String)>,
    /// The process id and the key with which a statement can be cancelled.
    pub cancel_key: (i32, i32),
}

impl Connector {
    pub async fn start(
        &self,
        user: &str,
        password: &str,
        settings: &[(String, String)],
    ) -> io::Result<Started> {
        let mut started =
            Started { stream: self.dial().await?, parameters: Vec::new(), cancel_key: (0, 0) };
        let (mut input, mut output) = (BytesMut::new(), BytesMut::new());
        let own = [("user", user), ("database", self.url.database())];
        frontend::startup_message(
            own.into_iter().chain(settings.iter().map(|(key, value)| (&**key, &**value))),
            &mut output,
        )?;
        let mut scram = ScramSha256::new(password.as_bytes(), ChannelBinding::unsupported());
        loop {
            started.stream.write_all_buf(&mut output).await?;
            started.stream.flush().await?;
            let Some(message) = Message::parse(&mut input)? else {
                if started.stream.read_buf(&mut input).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                continue;
            };
            match message {
                Message::AuthenticationCleartextPassword => {
                    frontend::password_message(password.as_bytes(), &mut output)?
                }
                Message::AuthenticationMd5Password(body) => {
                    let hash = md5_hash(user.as_bytes(), password.as_bytes(), body.salt());
                    frontend::password_message(hash.as_bytes(), &mut output)?
                }
                Message::AuthenticationSasl(body)
                    if body.mechanisms().any(|name| Ok(name == SCRAM_SHA_256))? =>
                {
                    frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), &mut output)?
                }
                Message::AuthenticationSaslContinue(body) => {
                    // Deriving the key takes milliseconds.
                    scram =
                        tasks::blocking(move || scram.update(body.data()).map(|()| scram)).await?;
                    frontend::sasl_response(scram.message(), &mut output)?
                }
                Message::AuthenticationSaslFinal(body) => scram.finish(body.data())?,
                Message::ParameterStatus(body) => {
                    started.parameters.push((body.name()?.into(), body.value()?.into()))
                }
                Message::BackendKeyData(body) => {
                    started.cancel_key = (body.process_id(), body.secret_key())
                }
                Message::AuthenticationOk | Message::NoticeResponse(_) => {}
                Message::ReadyForQuery(_) => return Ok(started),
                Message::ErrorResponse(body) => {
                    return Err(io::Error::other(SqlError::from_fields(body.fields()).0.message));
                }
                _ => {
                    return Err(io::Error::other(
                        "it asks for another kind of authentication than a password",
                    ));
                }
            }
        }
    }

    /// Asks the server to cancel a connection's statement, and waits until it has taken note.
    pub async fn cancel(&self, (process, key): (i32, i32)) -> io::Result<()> {
        let mut stream = self.dial().await?;
        let mut request = BytesMut::new();
        frontend::cancel_request(process, key, &mut request);
        stream.write_all(&request).await?;
        stream.flush().await?;
        stream.read(&mut [0]).await.map(drop)
    }

    async fn dial(&self) -> io::Result<Box<dyn Stream>> {
        let port = self.url.port();
        let host = match self.url.host() {
            Host::Unix(directory) => {
                return Ok(Box::new(
                    UnixStream::connect(directory.join(format!(".s.PGSQL.{port}"))).await?,
                ));
            }
            Host::Tcp(host) => host,
        };
        let mut socket = TcpStream::connect((&**host, port)).await?;
        socket.set_nodelay(true)?;
        if !self.url.uses_tls() {
            return Ok(Box::new(socket));
        }
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await?;
        if socket.read_u8().await? != b'S' {
            return Err(io::Error::other("it does not offer TLS"));
        }
        let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
        Ok(Box::new(TlsConnector::from(self.tls.clone()).connect(name, socket).await?))
    }
}
