//! Finds the field `_method` in a query or a form, from which Rails, Laravel and others take the method of
//! a request. A body is scanned as it streams past.

use http::HeaderValue;
use percent_encoding::percent_decode;

/// How much of the text before a chunk is searched again with it.
const OVERLAP: usize = 64;

pub(super) struct FormScanner {
    is_multipart: bool,
    /// In a multipart form, the last bytes. Otherwise the name of the current field so far.
    carried: Vec<u8>,
    is_in_value: bool,
}

impl FormScanner {
    pub fn urlencoded() -> FormScanner {
        FormScanner { is_multipart: false, carried: Vec::new(), is_in_value: false }
    }

    /// Returns None for a body that is not a form. Some servers take one without a type for a form.
    pub fn for_types<'a>(types: impl IntoIterator<Item = &'a HeaderValue>) -> Option<FormScanner> {
        let types: String = types
            .into_iter()
            .map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase())
            .collect();
        let is_multipart = types.contains("multipart/") && !types.contains("urlencoded");
        let is_form = is_multipart || types.trim().is_empty() || types.contains("urlencoded");
        is_form.then(|| FormScanner { is_multipart, ..FormScanner::urlencoded() })
    }

    /// Scans the next bytes.
    pub fn finds_override(&mut self, chunk: &[u8]) -> bool {
        if self.is_multipart {
            self.carried.extend_from_slice(chunk);
            let is_field = |at: usize| {
                let before = self.carried[at.saturating_sub(OVERLAP / 2)..at].to_ascii_lowercase();
                let before = before.strip_suffix(b"\"").unwrap_or(&before).trim_ascii_end();
                // An HTML input with that name has no semicolon in front of it.
                before
                    .strip_suffix(b"name=")
                    .is_some_and(|rest| rest.trim_ascii_end().ends_with(b";"))
            };
            let is_found = memchr::memmem::find_iter(&self.carried, b"_method").any(is_field);
            self.carried.drain(..self.carried.len().saturating_sub(OVERLAP));
            return is_found;
        }
        for byte in chunk {
            match byte {
                b'&' | b';' => self.is_in_value = false,
                _ if self.is_in_value => continue,
                b'=' if is_method_field(&self.carried) => return true,
                b'=' => self.is_in_value = true,
                // Servers drop the spaces in front of a name.
                b' ' | b'+' if self.carried.is_empty() => {}
                _ => {
                    self.carried.extend((self.carried.len() < OVERLAP).then_some(byte));
                    continue;
                }
            }
            self.carried.clear();
        }
        false
    }
}

/// PHP reads a dot in a name as an underscore.
fn is_method_field(name: &[u8]) -> bool {
    let name: Vec<u8> = percent_decode(name).collect();
    [b"_method", b".method"].iter().any(|field| name.trim_ascii().eq_ignore_ascii_case(*field))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finds(content_type: &'static str, body: &str) -> bool {
        let results = (0..=body.len()).map(|cut| {
            let mut scanner = FormScanner::for_types([&HeaderValue::from_static(content_type)]);
            let parts = [&body[..cut], &body[cut..]];
            parts.iter().any(|part| {
                scanner.as_mut().is_some_and(|scanner| scanner.finds_override(part.as_bytes()))
            })
        });
        let results: Vec<bool> = results.collect();
        assert!(results.iter().all(|result| *result == results[0]), "{body}");
        results[0]
    }

    #[test]
    fn the_field_is_found_wherever_the_body_is_cut() {
        for body in ["_method=DELETE", "a=b&_method=PUT&c", "a=b;%5Fmeth%6Fd=x", "a&+.method=x"] {
            assert!(finds("application/x-www-form-urlencoded", body) && finds("", body), "{body}");
        }
        let part = "--b\r\nContent-Disposition: form-data; name=\"_method\"\r\n\r\nDELETE\r\n--b--";
        assert!(finds("multipart/form-data; boundary=b", part));
    }

    #[test]
    fn the_same_word_elsewhere_is_not_an_override() {
        for body in ["payment_method=card", "text=_method=x", "text=a%26_method%3Dx"] {
            assert!(!finds("application/x-www-form-urlencoded", body), "{body}");
        }
        assert!(!finds("text/plain", "_method=DELETE"));
        assert!(!finds(
            "multipart/form-data; boundary=b",
            "<input name=\"_method\">; name=\"pay_method\""
        ));
    }
}
