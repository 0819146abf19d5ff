//! The certificates and credentials for services with a `url`, to which ppce itself speaks HTTP.
//!
//! The app's TLS connection ends at ppce, under a certificate from an [`Authority`] that only its
//! sandbox trusts. ppce then sends the request on as an [`Upstream`] describes.
#![forbid(unsafe_code)]

mod authority;
mod trust_store;
mod upstream;
mod value;

pub use authority::{Authority, Identity};
pub use trust_store::TrustStore;
pub use upstream::{ClientTls, RequestSettings, Upstream};
pub use value::read_value;
