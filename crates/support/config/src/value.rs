//! Values that are either written in the settings or kept in a secret file.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::context::Context;

/// Text, or a table that names a secret file. A whole number is taken as its digits.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
pub enum ValueSpec {
    Text(String),
    File(SecretSpec),
}

/// A file that holds a secret.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretSpec {
    pub file: String,
    /// Text to put in front of the secret, such as "Bearer ".
    #[serde(default)]
    pub prefix: String,
}

/// The value of an environment variable or a header. A secret is read only when it is needed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Text(String),
    Secret { file: PathBuf, prefix: String },
}

impl Value {
    pub(crate) fn new(spec: &ValueSpec, context: &Context<'_>) -> Value {
        match spec {
            ValueSpec::Text(text) => Value::Text(text.clone()),
            ValueSpec::File(SecretSpec { file, prefix }) => {
                Value::Secret { file: context.path(file), prefix: prefix.clone() }
            }
        }
    }

    pub fn text(&self) -> Option<&String> {
        if let Value::Text(text) = self { Some(text) } else { None }
    }

    pub fn file(&self) -> Option<&Path> {
        if let Value::Secret { file, .. } = self { Some(file) } else { None }
    }

    /// The part of the value that is in the settings.
    pub(crate) fn written(&self) -> &str {
        let (Value::Text(text) | Value::Secret { prefix: text, .. }) = self;
        text
    }
}

impl<'de> Deserialize<'de> for ValueSpec {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<ValueSpec, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = ValueSpec;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_str<E>(self, text: &str) -> Result<ValueSpec, E> {
                Ok(ValueSpec::Text(text.to_owned()))
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<ValueSpec, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<ValueSpec, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<ValueSpec, A::Error> {
                SecretSpec::deserialize(MapAccessDeserializer::new(map)).map(ValueSpec::File)
            }
        }
        from.deserialize_any(Visitor)
    }
}
