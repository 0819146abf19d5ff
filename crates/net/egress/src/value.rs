//! Reads a value that may be kept in a secret file.

use config::Value;
use errors::Error;

/// Returns the text, or the prefix and the contents of the file. An error never has the secret in it.
pub fn read_value(value: &Value) -> Result<String, Error> {
    match value {
        Value::Text(text) => Ok(text.clone()),
        Value::Secret { file, prefix } => Ok(prefix.clone() + &http_client::secret(file)?),
    }
}
