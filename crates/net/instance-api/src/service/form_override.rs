//! Finds the field `_method` in a query or a form, from which Rails, Laravel and others take the method of
//! a request. A body is scanned as it streams past.

use http::HeaderValue;
use percent_encoding::percent_decode;

/// What a part's header has for that field, without white space and quotes. An HTML input with that name
/// has no semicolon in front of it.
const MULTIPART_FIELD: &[u8] = b";name=_method";
/// No spelling of the field's name in a URL-encoded form is longer.
const MAX_NAME: usize = 64;

/// Scans a body in each of the ways in which a server might read it.
pub(super) struct FormScanner {
    urlencoded: Option<Urlencoded>,
    multipart: Option<Multipart>,
}

#[derive(Default)]
struct Urlencoded {
    /// The name of the current field so far.
    name: Vec<u8>,
    is_in_value: bool,
}

/// The last bytes, which are searched again with the next.
#[derive(Default)]
struct Multipart(Vec<u8>);

impl FormScanner {
    pub fn urlencoded() -> FormScanner {
        FormScanner { urlencoded: Some(Urlencoded::default()), multipart: None }
    }

    /// Returns None for a body that is not a form. Some servers take one without a type for a form.
    pub fn for_types<'a>(types: impl IntoIterator<Item = &'a HeaderValue>) -> Option<FormScanner> {
        let types: String = types
            .into_iter()
            .map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase())
            .collect();
        let is_multipart = types.contains("multipart/");
        let is_urlencoded = types.contains("urlencoded")
            || types.trim_start().chars().next().is_none_or(|first| ";,".contains(first));
        (is_multipart || is_urlencoded).then(|| FormScanner {
            urlencoded: is_urlencoded.then(Urlencoded::default),
            multipart: is_multipart.then(Multipart::default),
        })
    }

    /// Scans the next bytes.
    pub fn finds_override(&mut self, chunk: &[u8]) -> bool {
        self.urlencoded.as_mut().is_some_and(|form| form.finds_field(chunk))
            || self.multipart.as_mut().is_some_and(|form| form.finds_field(chunk))
    }
}

impl Urlencoded {
    fn finds_field(&mut self, chunk: &[u8]) -> bool {
        for byte in chunk {
            match byte {
                b'&' | b';' => self.is_in_value = false,
                _ if self.is_in_value => continue,
                b'=' if self.is_method_field() => return true,
                b'=' => self.is_in_value = true,
                _ => {
                    self.name.extend((self.name.len() < MAX_NAME).then_some(byte));
                    // Servers drop the spaces in front of a name.
                    if !matches!(&self.name[..], b" " | b"+" | b"%20") {
                        continue;
                    }
                }
            }
            self.name.clear();
        }
        false
    }

    /// PHP reads a dot in a name as an underscore, and ends the name at a NUL.
    fn is_method_field(&self) -> bool {
        let name: Vec<u8> = percent_decode(&self.name).take_while(|byte| *byte != 0).collect();
        [b"_method", b".method"].iter().any(|field| name.trim_ascii().eq_ignore_ascii_case(*field))
    }
}

impl Multipart {
    fn finds_field(&mut self, chunk: &[u8]) -> bool {
        let counts = |byte: &&u8| !byte.is_ascii_whitespace() && !b"\"'\\".contains(byte);
        let fold = |byte: &u8| if *byte == b'.' { b'_' } else { byte.to_ascii_lowercase() };
        self.0.extend(chunk.iter().filter(counts).map(fold));
        let is_found = memchr::memmem::find(&self.0, MULTIPART_FIELD).is_some();
        self.0.drain(..self.0.len().saturating_sub(MULTIPART_FIELD.len()));
        is_found
    }
}
