//! Reads a value that may be kept in a secret file.

use config::{Invalid, Value};

/// Returns the text, or the prefix and the contents of the file. An error is about the setting `key`, and never
/// has the secret in it.
pub fn read_value(key: &str, value: &Value) -> Result<String, Invalid> {
    let unreadable = |error: errors::Error| {
        Invalid::new(key, error.message())
            .help("name a file that ppce can read, with only the secret in it")
    };
    match value {
        Value::Text(text) => Ok(text.clone()),
        Value::Secret { file, prefix } => {
            Ok(prefix.clone() + &http_client::secret(file).map_err(unreadable)?)
        }
    }
}
