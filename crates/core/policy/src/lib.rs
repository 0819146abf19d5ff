//! Tags, labels and clearances. Every allow-or-deny decision of ppce is made here, from values
//! alone: there is no I/O, no clock and no `unsafe`.

#![forbid(unsafe_code)]

mod about;
mod address;
mod admission;
mod ceiling;
mod claims;
mod flow;
mod http_rules;
mod label;
mod name;
mod policy;
mod proof;
mod reach;
mod refusal;
mod release;
mod user;

pub use about::{About, AmbiguousPath};
pub use address::Address;
pub use admission::{Admission, Allow, App, InstanceKey, Per, Subject};
pub use ceiling::{AllowReason, Ceiling, Class, DenyReason, Evaluator, Scope};
pub use claims::{ClaimCondition, ClaimRules, ClaimedRights, Claims, LevelRules};
pub use flow::{Effect, Flow};
pub use http_rules::{HttpRules, RequestRefusal};
pub use label::{Label, Tag};
pub use name::{fold, is_among, same_name};
pub use policy::{Basis, Category, Collection, Policy, Rule, Service};
pub use proof::ReadProof;
pub use reach::Reach;
pub use refusal::Refusal;
pub use release::{Epsilon, Privacy, Release, ReleaseProof};
pub use user::{Facts, NoFacts, PortalRole, User, UserId};
