//! What ppce does in an app's PostgreSQL database as its owner: it reads the catalog, applies and removes
//! the policies, finds drift, and links people to users. The commands and the server both use it.

#![forbid(unsafe_code)]

mod apply;
mod installation;
mod links;
mod owner;
mod propose;
mod scratch;
mod subject;
mod trial_rows;
mod verify;

pub use apply::{Plan, Removed};
pub use links::{ClosedLink, Linked, add_person};
pub use owner::{Owner, tls_config};
pub use propose::{Proposal, propose};
pub use scratch::Scratch;
pub use trial_rows::TrialPerson;
pub use verify::{Signature, Verified};
