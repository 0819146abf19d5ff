//! Returns a copy to its snapshot in place, so that it can serve another request.
//!
//! This code runs in the sandbox's init process, which traces every thread of the copy. It assumes
//! that the request has run arbitrary code. That code can change the kernel's state only by system
//! calls, and [`calls`] puts each of them in one of three groups:
//!
//! 1. The call changes nothing that outlasts it, except memory and registers.
//! 2. The call changes state that each rewind examines: descriptors, scratch files and mappings.
//! 3. Seccomp stops the call for the init process. [`changes`] notes what to undo, or else that the
//!    copy cannot be rewound. This is the default, so a call that nobody has considered ends the copy.
//!
//! [`Rewinder::reset`] has the steps of a rewind in order.

mod calls;
mod changes;
mod descriptors;
mod handover;
mod memory;
mod obstacle;
mod rewinder;
mod scratch;
mod script;
mod settings;
mod sleepers;
mod thread_watch;
mod tracer;

pub(crate) use handover::{Handover, SnapshotFiles};
pub use obstacle::Obstacle;
pub use rewinder::Rewinder;
