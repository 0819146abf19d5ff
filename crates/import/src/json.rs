//! JSON Lines. An object may also run over several lines, or be one of an array.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::Error;
use crate::row::{Cell, Row, Visit};
use crate::text::line_at;

/// An object with its fields in order, and each value as it was written.
struct Object(Vec<(String, Cell)>);

pub(crate) fn each(text: &str, visit: Visit<'_>) -> Result<(), Error> {
    let (mut rest, mut line) = (text, 1);
    let in_array = text.trim_start().starts_with('[');
    if in_array && !text.trim_end().ends_with(']') {
        return Err(Error::at(
            line_at(text, text.trim_end().len()),
            "the array has no end, so the file is cut short",
        ));
    }
    loop {
        let next = rest.trim_start_matches(|c: char| {
            c.is_whitespace() || ",\u{feff}\u{1a}".contains(c) || in_array && "[]".contains(c)
        });
        line += line_at(rest, rest.len() - next.len()) - 1;
        let mut objects = serde_json::Deserializer::from_str(next).into_iter();
        let Some(object) = objects.next() else { return Ok(()) };
        let Object(cells) = object.map_err(|error| {
            let cause = error.to_string();
            Error::at(
                line,
                format!(
                    "it is not a JSON object: {}",
                    cause.split(" at line ").next().unwrap_or_default()
                ),
            )
        })?;
        visit(Row::new(line, cells, None)?)?;
        line += line_at(next, objects.byte_offset()) - 1;
        rest = &next[objects.byte_offset()..];
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Object, D::Error> {
        from.deserialize_map(Object(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Object {
    type Value = Object;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Object, A::Error> {
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            self.0.push((name, Cell::Json(value.get().to_owned())));
        }
        Ok(self)
    }
}
