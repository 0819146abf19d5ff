//! The first packets on a connection from an instance.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, BytesMut};
use config::DatabaseTarget;
use pgwire::messages::startup::{NegotiateProtocolVersion, Startup};
use rows::AllowList;
use serde::{Deserialize, Serialize};
use snapshot::sql_session::MAX_SAVED;

use crate::budget::Budget;
use crate::client::{Client, body};
use crate::error::{Fatal, SqlError};
use crate::instance::CancelKey;

const CANCEL: i32 = 80877102;
const TLS: i32 = 80877103;
const GSS: i32 = 80877104;
/// In place of a protocol version, this starts a packet with a [`SavedSession`].
const RESUME: i32 = 80877777;
const MAX_STARTUP: usize = 10_000;

pub(crate) enum Opening {
    New(SavedSession),
    /// A copy of a template continues one of the template's sessions.
    Resumed(SavedSession),
    Cancel(CancelKey),
}

/// The state of a session between two transactions. It comes from the instance, and is trusted no more
/// than the messages that built it up.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SavedSession {
    pub database: String,
    pub cancel_key: CancelKey,
    /// The settings that the client has asked for as it connected.
    pub initial_settings: BTreeMap<String, String>,
    pub settings: BTreeMap<String, String>,
    /// The parameters that the client has been told.
    pub parameters: BTreeMap<String, String>,
    pub statements: Vec<SavedStatement>,
    /// Set for a transaction that has only read. It says whether that is `READ ONLY`.
    pub suspended: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedStatement {
    pub name: String,
    pub text: String,
    /// None if `text` is a `PREPARE` statement.
    pub types: Option<Vec<u32>>,
}

impl SavedSession {
    /// The packet with which a copy opens its connection.
    pub fn to_packet(&self) -> Option<BytesMut> {
        let state = postcard::to_stdvec(self).ok().filter(|state| state.len() + 8 <= MAX_SAVED)?;
        let mut packet = BytesMut::new();
        packet.put_i32(state.len() as i32 + 8);
        packet.put_i32(RESUME);
        packet.put_slice(&state);
        Some(packet)
    }
}

pub(crate) async fn open(
    client: &mut Client,
    targets: &[DatabaseTarget],
    budget: &Budget,
) -> Result<Opening, Fatal> {
    // A client may try both kinds of encryption. The connection never leaves the machine, so it gets neither.
    for _ in 0..3 {
        fill(client, 8).await?;
        let mut head = &client.input[..];
        let (length, code) = (head.get_i32() as usize, head.get_i32());
        if !(8..=if code == RESUME { MAX_SAVED } else { MAX_STARTUP }).contains(&length) {
            return Err(SqlError::protocol("the startup packet has an invalid length").into());
        }
        let _charge = budget.charge(length)?;
        fill(client, length).await?;
        let packet = client.input.split_to(length);
        let mut rest = &packet[8..];
        let opening = match code {
            TLS | GSS => {
                client.output.put_u8(b'N');
                client.send().await?;
                continue;
            }
            CANCEL if length == 16 => Opening::Cancel((rest.get_i32(), rest.get_i32())),
            RESUME => Opening::Resumed(postcard::from_bytes(rest).map_err(SqlError::protocol)?),
            _ if code >> 16 == 3 => Opening::New(new_session(client, body(packet)?, targets)?),
            _ => return Err(SqlError::new("0A000", "ppce speaks version 3 of the protocol").into()),
        };
        if let Opening::New(session) | Opening::Resumed(session) = &opening {
            for (name, value) in session.settings.iter().chain(&session.initial_settings) {
                AllowList::check_setting(&name.to_lowercase(), Some(value))?;
            }
        }
        return Ok(opening);
    }
    Err(SqlError::protocol("the client keeps asking for encryption").into())
}

async fn fill(client: &mut Client, length: usize) -> Result<(), Fatal> {
    while client.input.len() < length {
        client.receive().await?;
    }
    Ok(())
}

fn new_session(
    client: &mut Client,
    startup: Startup,
    targets: &[DatabaseTarget],
) -> Result<SavedSession, SqlError> {
    let Startup { protocol_number_minor, mut parameters, .. } = startup;
    let extensions: Vec<String> = parameters
        .extract_if(.., |name, _| name.starts_with("_pq_."))
        .map(|(name, _)| name)
        .collect();
    if protocol_number_minor > 0 || !extensions.is_empty() {
        client.push(&NegotiateProtocolVersion::new(3 << 16, extensions));
    }
    let user = parameters.remove("user");
    let wanted = parameters.remove("database").or(user).unwrap_or_default();
    let named = targets
        .iter()
        .find(|it| it.server_name == wanted)
        .or(targets.iter().find(|it| it.name == wanted));
    let target = match (named, targets) {
        (Some(target), _) | (None, [target]) => target,
        _ => {
            return Err(SqlError::new(
                "3D000",
                format!("database \"{wanted}\" is not in the app's `uses`"),
            ));
        }
    };
    let options =
        parameters.remove("options").map(|text| options(&text)).transpose()?.unwrap_or_default();
    let lower = |(name, value): (String, String)| (name.to_lowercase(), value);
    let mut settings: BTreeMap<_, _> = options.into_iter().chain(parameters).map(lower).collect();
    for (name, value) in settings.extract_if(.., |name, _| AllowList::needs_value(name)) {
        // libpq derives SQL_ASCII from the C locale. It means that bytes pass as they are, and they do.
        if !value.eq_ignore_ascii_case("SQL_ASCII") {
            AllowList::check_setting(&name, Some(&value))?;
        }
    }
    Ok(SavedSession {
        database: target.name.clone(),
        cancel_key: (fastrand::i32(1..), fastrand::i32(..)),
        initial_settings: settings.clone(),
        settings,
        ..SavedSession::default()
    })
}

/// Reads `-c NAME=VALUE` and `--NAME=VALUE`, in which a backslash escapes a space.
fn options(text: &str) -> Result<Vec<(String, String)>, SqlError> {
    let text = text.replace("\\\\", "\0").replace("\\ ", "\u{1}");
    let words = text.split_ascii_whitespace().filter(|word| *word != "-c");
    let setting = |word: &str| {
        let assignment = word.strip_prefix("--").or(word.strip_prefix("-c")).unwrap_or(word);
        let (name, value) = assignment
            .split_once('=')
            .ok_or_else(|| SqlError::new("42601", "`options` takes only -c NAME=VALUE"))?;
        Ok((name.replace('-', "_"), value.replace('\u{1}', " ").replace('\0', "\\")))
    };
    words.map(setting).collect()
}
