//! Runs the parser in a confined process, and caches what it finds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use privsep::channel::Channel;
use privsep::{Helper, rpc};
use rows::Statement;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::describe::describe;
use crate::shape::Piece;

const MAX_PROCESSES: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(10);
/// The longest text that is parsed. Values do not count, and neither do the repeated items of a list.
const MAX_TEXT: usize = 2 << 20;
/// The cache is emptied when the texts behind it have this many bytes, counting a fixed cost for each.
const MAX_CACHED: usize = 16 << 20;
const ENTRY_COST: usize = 512;
/// How the parser's messages start when a statement is nested too deeply. It returns no SQLSTATE.
const TOO_DEEP: [&str; 3] =
    ["stack depth limit exceeded", "parse tree is nested too deeply", "memory exhausted"];

type Spawn = Box<dyn Fn() -> Result<Helper, privsep::Error> + Send + Sync>;

pub struct Parser {
    spawn: Spawn,
    processes: Semaphore,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    by_hash: HashMap<[u8; 32], Arc<Statement>>,
    bytes: usize,
}

#[derive(Debug)]
pub enum ParseError {
    /// The text is not valid SQL. This is the parser's message.
    Syntax(String),
    /// The parser has run out of memory, stack or time.
    TooComplex,
    Unavailable(privsep::Error),
}

impl Parser {
    /// `spawn` starts a helper that runs [`parser_main`].
    pub fn new(
        spawn: impl Fn() -> Result<Helper, privsep::Error> + Send + Sync + 'static,
    ) -> Parser {
        Parser {
            spawn: Box::new(spawn),
            processes: Semaphore::new(MAX_PROCESSES),
            cache: Mutex::default(),
        }
    }

    pub async fn parse(&self, piece: &Piece<'_>) -> Result<Arc<Statement>, ParseError> {
        match self.cached(&piece.shape).await {
            Ok(statement) if !statement.depends_on_literals => Ok(statement),
            Ok(_) | Err(ParseError::Syntax(_)) => self.cached(piece.text).await,
            Err(error) => Err(error),
        }
    }

    async fn cached(&self, text: &str) -> Result<Arc<Statement>, ParseError> {
        let hash: [u8; 32] = Sha256::digest(text).into();
        if let Some(statement) = self.cache.lock().by_hash.get(&hash) {
            return Ok(statement.clone());
        }
        let statement = Arc::new(Box::pin(self.in_new_process(text)).await?);
        let mut cache = self.cache.lock();
        if cache.bytes > MAX_CACHED {
            *cache = Cache::default();
        }
        cache.bytes += text.len() + ENTRY_COST;
        cache.by_hash.insert(hash, statement.clone());
        Ok(statement)
    }

    async fn in_new_process(&self, text: &str) -> Result<Statement, ParseError> {
        if text.len() > MAX_TEXT {
            return Err(ParseError::TooComplex);
        }
        let _turn = self.processes.acquire().await;
        let Helper { process: _process, channel } =
            (self.spawn)().map_err(ParseError::Unavailable)?;
        let failed =
            |error: std::io::Error| ParseError::Unavailable(privsep::Error::new(error.to_string()));
        let channel = Arc::new(Channel::new(channel).map_err(failed)?);
        rpc::notify(&channel, &text, &[]).map_err(failed)?;
        match timeout(TIMEOUT, rpc::receive::<Result<Statement, String>>(&channel)).await {
            Ok(Some((_, (Ok(statement), _)))) => Ok(statement),
            Ok(Some((_, (Err(message), _))))
                if !TOO_DEEP.iter().any(|start| message.starts_with(start)) =>
            {
                Err(ParseError::Syntax(message))
            }
            _ => Err(ParseError::TooComplex),
        }
    }
}

/// The main function of a parser process. It describes one statement.
pub async fn parser_main(channel: Channel) {
    if let Some((_, (text, _))) = rpc::receive::<String>(&channel).await {
        let _ = rpc::try_notify(&channel, &describe(&text));
    }
}
