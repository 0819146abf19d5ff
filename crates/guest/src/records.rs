use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use serde::de::DeserializeOwned;

use crate::api::succeed;
use crate::{Error, Request, Response, encode};

/// The records that share a label: one person's in a collection, or else a whole collection.
/// Reading or writing any of them raises the instance's label to theirs.
///
/// ```no_run
/// use ppce_guest::{Error, Folder, Response};
///
/// fn last_session(player: &str) -> Result<Response, Error> {
///     Ok(match Folder::of("sessions", player).get("last")? {
///         Some(record) => Response::new(record.content_type(), record.body()),
///         None => Response::text("none yet\n").with_status(404),
///     })
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Folder(String);

/// A record, with its whole body.
#[derive(Clone, Debug)]
pub struct Record(Response);

/// The people whose folders in a collection this instance may read, with or without records.
pub fn people(collection: &str) -> Result<Vec<String>, Error> {
    Folder::new(collection).keys()
}

impl Folder {
    /// A collection that is not about people.
    pub fn new(collection: &str) -> Folder {
        Folder(format!("/data/{}/", encode(collection)))
    }

    /// One person's folder in a collection.
    pub fn of(collection: &str, person: &str) -> Folder {
        Folder(format!("/data/{}/{}/", encode(collection), encode(person)))
    }

    /// All its keys, in order.
    pub fn keys(&self) -> Result<Vec<String>, Error> {
        let mut all: Vec<String> = Vec::new();
        loop {
            let after = all.last().map(|last| encode(last)).unwrap_or_default();
            let page = succeed(&Request::new("GET", &format!("{}?after={after}", self.0)))?;
            all.extend(
                serde_json::from_slice::<Vec<String>>(page.body())
                    .map_err(|_| Error::broken("that is not a folder"))?,
            );
            if page.header("link").is_none() {
                return Ok(all);
            }
        }
    }

    /// None if there is no such record.
    pub fn get(&self, key: &str) -> Result<Option<Record>, Error> {
        unless_missing(succeed(&self.request("GET", key)?)).map(|found| found.map(Record))
    }

    /// Stores a record, whatever is there, and returns its ETag.
    pub fn put(
        &self,
        key: &str,
        content_type: &str,
        body: impl Into<Vec<u8>>,
    ) -> Result<String, Error> {
        store(self.request("PUT", key)?, content_type, body.into())
    }

    /// As [`Folder::put`], if the record there has this ETag, or with `None` if there is none.
    /// Otherwise the error has the status 412.
    pub fn put_if(
        &self,
        key: &str,
        etag: Option<&str>,
        content_type: &str,
        body: impl Into<Vec<u8>>,
    ) -> Result<String, Error> {
        let (name, value) = etag.map_or(("If-None-Match", "*"), |etag| ("If-Match", etag));
        store(self.request("PUT", key)?.with_header(name, value), content_type, body.into())
    }

    /// False if there was no such record.
    pub fn delete(&self, key: &str) -> Result<bool, Error> {
        unless_missing(succeed(&self.request("DELETE", key)?)).map(|found| found.is_some())
    }

    fn request(&self, method: &str, key: &str) -> Result<Request, Error> {
        // The path would name the folder.
        if key.is_empty() {
            return Err(Error::wrong("a record needs a key"));
        }
        Ok(Request::new(method, &format!("{}{}", self.0, encode(key))))
    }
}

impl Record {
    /// Its bytes.
    pub fn body(&self) -> &[u8] {
        self.0.body()
    }

    /// Reads its body as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        serde_json::from_slice(self.body())
    }

    /// The type that it was stored with.
    pub fn content_type(&self) -> &str {
        self.0.header("content-type").unwrap_or_default()
    }

    /// What [`Folder::put_if`] takes.
    pub fn etag(&self) -> &str {
        self.0.header("etag").unwrap_or_default()
    }
}

fn store(request: Request, content_type: &str, body: Vec<u8>) -> Result<String, Error> {
    let stored = succeed(&request.with_header("Content-Type", content_type).with_body(body))?;
    Ok(stored.header("etag").unwrap_or_default().into())
}

fn unless_missing(result: Result<Response, Error>) -> Result<Option<Response>, Error> {
    result.map(Some).or_else(|error| if error.status() == 404 { Ok(None) } else { Err(error) })
}
