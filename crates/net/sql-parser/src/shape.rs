//! Splits SQL text into statements, and takes the values out of each.
//!
//! This follows PostgreSQL's scanner with `standard_conforming_strings` on. Where versions differ, or the
//! text is malformed, it leaves the rest as it is for the real parser.

use memchr::{memchr, memchr2, memmem};

/// A list keeps this many equal items in a row. No construct of the grammar tells more apart.
const MAX_REPEATS: usize = 8;
/// PostgreSQL's grammar allows no deeper nesting either.
const MAX_DEPTH: usize = 10_000;

/// One statement.
#[derive(Debug, PartialEq)]
pub struct Piece<'a> {
    pub text: &'a str,
    /// The text with empty strings and comments, ones for numbers, and long lists cut short.
    pub shape: String,
}

/// The items so far of a list in the shape, between two brackets.
#[derive(Default)]
struct List {
    previous: std::ops::Range<usize>,
    start: usize,
    repeats: usize,
}

/// Returns each statement that has more than white space.
pub fn split(sql: &str) -> impl Iterator<Item = Piece<'_>> {
    let mut rest = sql;
    let pieces = std::iter::from_fn(move || {
        let piece = (!rest.is_empty()).then(|| first(rest))?;
        let piece = piece.unwrap_or_else(|| Piece { text: rest, shape: rest.to_owned() });
        rest = rest.get(piece.text.len() + 1..).unwrap_or_default();
        Some(piece)
    });
    pieces.filter(|piece| !piece.text.trim_ascii().is_empty())
}

fn first(sql: &str) -> Option<Piece<'_>> {
    let bytes = sql.as_bytes();
    let mut shape = String::with_capacity(sql.len().min(4096));
    let mut lists = vec![List::default()];
    // Frameworks give each savepoint a new name.
    let starts_with = |word: &&str| {
        bytes.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word.as_bytes()))
    };
    let names_savepoint = ["SAVEPOINT ", "RELEASE ", "ROLLBACK "].iter().any(starts_with);
    let mut at = 0;
    while at < bytes.len() && bytes[at] != b';' {
        let rest = &bytes[at..];
        let (length, replacement) = match rest {
            [b'-', b'-', ..] => (memchr2(b'\n', b'\r', rest).unwrap_or(rest.len()), Some("--")),
            [b'/', b'*', ..] => (comment(rest)?, Some("/**/")),
            [b'\'', ..] => (quoted(rest)?, Some("''")),
            [b'"', ..] => (quoted(rest)?, names_savepoint.then_some("\"s\"")),
            [b'e' | b'E', b'\'', ..] => (escaped(rest)?, Some("e''")),
            [b'$', b'0'..=b'9', ..] => number(rest, "$1")?,
            [b'0'..=b'9', ..] => number(rest, "1")?,
            [b'$', ..] => (dollar_quoted(rest)?, Some("$$$$")),
            [byte, ..] if is_letter(*byte) => {
                (run(rest, |byte| is_in_word(byte) || byte == b'$'), None)
            }
            _ => (1, None),
        };
        if matches!(rest[0], b',' | b')' | b']') {
            lists.last_mut()?.end_item(&mut shape);
        }
        shape.push_str(replacement.unwrap_or(&sql[at..at + length]));
        match rest[0] {
            b'(' | b'[' if lists.len() > MAX_DEPTH => return None,
            b'(' | b'[' => lists.push(List { start: shape.len(), ..List::default() }),
            b')' | b']' => _ = lists.pop(),
            b',' => lists.last_mut()?.start = shape.len(),
            _ => {}
        }
        at += length;
    }
    Some(Piece { text: &sql[..at], shape })
}

impl List {
    /// Drops the item that has just ended, and the comma before it, if it is one of many equal ones.
    fn end_item(&mut self, shape: &mut String) {
        let is_repeat =
            !self.previous.is_empty() && shape[self.previous.clone()] == shape[self.start..];
        self.repeats = if is_repeat { self.repeats + 1 } else { 0 };
        if self.repeats >= MAX_REPEATS {
            shape.truncate(self.start - 1);
        } else {
            self.previous = self.start..shape.len();
        }
    }
}

fn is_letter(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || !byte.is_ascii()
}

fn is_in_word(byte: u8) -> bool {
    is_letter(byte) || byte.is_ascii_digit()
}

/// The length of the first byte and of those after it that fit.
fn run(bytes: &[u8], fits: impl Fn(u8) -> bool) -> usize {
    1 + bytes[1..].iter().take_while(|byte| fits(**byte)).count()
}

/// Only a plain number is replaced. What directly follows any other could start a string.
fn number(bytes: &[u8], plain: &'static str) -> Option<(usize, Option<&'static str>)> {
    let length = run(bytes, |byte| is_in_word(byte) || byte == b'.');
    let mut others = bytes[1..length].iter().filter(|byte| !byte.is_ascii_digit());
    let replacement = match (others.next(), others.next()) {
        (None, _) => Some(plain),
        (Some(b'.'), None) if bytes[0] != b'$' => Some("1.0"),
        _ => None,
    };
    (!matches!(bytes.get(length), Some(b'\'' | b'$'))).then_some((length, replacement))
}

/// A string or an identifier, in which the quote is written twice.
fn quoted(bytes: &[u8]) -> Option<usize> {
    let mut end = 0;
    while bytes.get(end) == Some(&bytes[0]) {
        end += 2 + memchr(bytes[0], &bytes[end + 1..])?;
    }
    Some(end)
}

/// A string with backslash escapes. A string on a later line could continue it, with the same escapes.
fn escaped(bytes: &[u8]) -> Option<usize> {
    let mut end = 2;
    loop {
        end += memchr2(b'\'', b'\\', bytes.get(end..)?)?;
        if bytes[end] == b'\'' && bytes.get(end + 1) != Some(&b'\'') {
            let next = bytes[end + 1..].iter().find(|byte| **byte > b' ');
            return (!matches!(next, Some(b'\'' | b'-'))).then_some(end + 1);
        }
        end += 2;
    }
}

fn dollar_quoted(bytes: &[u8]) -> Option<usize> {
    let tag = bytes.get(..=run(bytes, is_in_word)).filter(|tag| tag.ends_with(b"$"))?;
    Some(2 * tag.len() + memmem::find(&bytes[tag.len()..], tag)?)
}

fn comment(bytes: &[u8]) -> Option<usize> {
    let (mut end, mut depth) = (2, 1);
    while depth > 0 {
        (end, depth) = match bytes.get(end..end + 2)? {
            b"/*" => (end + 2, depth + 1),
            b"*/" => (end + 2, depth - 1),
            _ => (end + 1, depth),
        };
    }
    Some(end)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shapes(sql: &str) -> Vec<String> {
        split(sql).map(|piece| piece.shape).collect()
    }

    #[test]
    fn a_semicolon_in_a_value_a_name_or_a_comment_ends_no_statement() {
        let sql = "SELECT ';''', E'\\';', $a$;$$;$a$, \";\" /* /* ; */ ; */ -- ;\n; ; END";
        assert_eq!(shapes(sql), ["SELECT '', e'', $$$$, \";\" /**/ --\n", " END"]);
    }

    #[test]
    fn statements_that_differ_in_values_and_lengths_of_lists_have_one_shape() {
        let insert = |rows: usize| {
            let rows: Vec<_> = (0..rows).map(|row| format!("({row}, 'a{row}', 0.{row})")).collect();
            shapes(&format!("INSERT INTO t1 VALUES {}", rows.join(", ")))
        };
        assert_eq!(insert(20), insert(2000));
        assert_ne!(shapes("SELECT f1()"), shapes("SELECT f2()"));
    }

    #[test]
    fn doubtful_text_is_left_whole_for_the_parser() {
        for sql in
            ["SELECT 'a; END", "SELECT 1'; END", "SELECT $a$; END", "SELECT E'a'\n'\\'; END'"]
        {
            assert_eq!(shapes(sql), [sql]);
        }
    }
}
