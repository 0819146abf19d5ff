//! The entry point of the fuzz target `wire`.

use config::DatabaseTarget;
use futures_util::FutureExt;

use crate::budget::Budget;
use crate::client::{Client, Request, is_valid_name};
use crate::startup;

/// Decodes any bytes as the start of a connection, and as an instance's messages.
///
/// # Panics
///
/// If ppce would read other names in a `Bind` than the server, which gets that message as it is.
pub fn fuzz(bytes: &[u8]) {
    let with_input = || {
        let mut client = Client::new(Box::new(tokio::io::empty()), Budget::default());
        client.input.extend_from_slice(bytes);
        client
    };
    let targets = [DatabaseTarget { name: "a".to_owned(), server_name: "b".to_owned() }];
    let _ = startup::open(&mut with_input(), &targets, &Budget::default()).now_or_never();
    let mut client = with_input();
    while let Ok(Some(request)) = client.next() {
        if let Request::Bind { portal, statement, frame } = request {
            assert!(is_valid_name(&portal) && is_valid_name(&statement));
            let is_whole = frame[5..].iter().filter(|byte| **byte == 0).count() >= 2;
            assert!(
                !is_whole || frame[5..].starts_with(format!("{portal}\0{statement}\0").as_bytes())
            );
        }
    }
}
