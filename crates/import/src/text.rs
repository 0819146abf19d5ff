//! From bytes to text.

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::Error;

/// UTF-8 or UTF-16, with or without a byte-order mark, or else Windows-1252. Lines end in `\n`.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, Error> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or_else(|| (guess(bytes), 0));
    let (text, is_malformed) = encoding.decode_without_bom_handling(&bytes[mark..]);
    let text = if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text.into_owned()
    };
    // Windows-1252 leaves five bytes without a letter, and they come out as control characters.
    let is_wrong = |c: char| {
        c == '\0'
            || is_malformed && c == char::REPLACEMENT_CHARACTER
            || encoding == WINDOWS_1252 && ('\u{80}'..'\u{a0}').contains(&c)
    };
    match text.find(is_wrong) {
        None => Ok(text),
        Some(at) => {
            let cause = format!(
                "it is not {} text, or mixes encodings\n  help: save it as CSV in UTF-8",
                encoding.name()
            );
            Err(Error::at(line_at(&text, at), cause))
        }
    }
}

pub(crate) fn line_at(text: &str, offset: usize) -> u64 {
    1 + text.as_bytes()[..offset].iter().filter(|byte| **byte == b'\n').count() as u64
}

fn guess(bytes: &[u8]) -> &'static Encoding {
    match bytes {
        [1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, ..] => UTF_16BE,
        // One letter in UTF-8 shows that all of it is meant to be.
        _ if bytes.is_ascii() || bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii()) => {
            UTF_8
        }
        _ => WINDOWS_1252,
    }
}
