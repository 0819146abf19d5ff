//! Refuses a TLS handshake that is for another host than the service's. Many hosts may share the service's
//! address, as they do at a content delivery network.

use std::io;
use std::net::IpAddr;

use config::ServiceEndpoint;
use policy::RequestRefusal;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::client::InstanceClient;

/// A fatal `unrecognized_name` alert.
pub(super) const ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];
/// The length of a record's header and of the type of its first message.
const SIGNATURE_LENGTH: usize = 6;

/// The first bytes that an instance has sent on a connection.
pub(super) enum Start {
    Plain(Vec<u8>),
    Tls(Vec<u8>),
    /// The refusal has been audit-logged, and the instance is to get [`ALERT`].
    Refused,
}

/// Reads as much as is needed to tell whether a connection begins with TLS, and for which host.
pub(super) async fn read_start(
    client: &InstanceClient,
    endpoint: &ServiceEndpoint,
    mut from: impl AsyncRead + Unpin,
) -> io::Result<Start> {
    let mut bytes = Vec::with_capacity(4096);
    let mut acceptor = Acceptor::default();
    let mut parsed = 0;
    let is_allowed = loop {
        let has_ended = from.read_buf(&mut bytes).await? == 0;
        if !could_be_client_hello(&bytes) || has_ended && bytes.len() < SIGNATURE_LENGTH {
            return Ok(Start::Plain(bytes));
        } else if has_ended {
            return Err(io::ErrorKind::UnexpectedEof.into());
        } else if bytes.len() < SIGNATURE_LENGTH {
            continue;
        }
        // A service that is known only by its IP address has no name to compare with.
        let Some(host) = endpoint.host.as_ref().filter(|host| host.parse::<IpAddr>().is_err())
        else {
            break true;
        };
        while parsed < bytes.len() {
            parsed += acceptor.read_tls(&mut &bytes[parsed..])?;
        }
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => {
                let hello = accepted.client_hello();
                let name = hello.server_name().map(|name| name.trim_end_matches('.'));
                break name
                    .is_none_or(|name| name.eq_ignore_ascii_case(host) || name == "localhost");
            }
            Err(_) => break false,
        }
    };
    if is_allowed {
        return Ok(Start::Tls(bytes));
    }
    client.refuse(endpoint.service(), RequestRefusal::ServerName).await;
    Ok(Start::Refused)
}

fn could_be_client_hello(bytes: &[u8]) -> bool {
    matches!(
        bytes,
        [] | [22]
            | [22, 3]
            | [22, 3, 0..=4]
            | [22, 3, 0..=4, _]
            | [22, 3, 0..=4, _, _]
            | [22, 3, 0..=4, _, _, 1, ..]
    )
}
