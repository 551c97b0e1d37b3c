//! Safe handles on UCP. Each owns its parent, so they close in the right order.

#![allow(unsafe_code)]

mod context;
mod datatype;
mod endpoint;
mod library;
mod requests;
mod sockets;
mod tagged;
mod worker;

pub use context::{Config, Context, Scale};
pub use endpoint::{Endpoint, Errand};
pub use library::{Failure, Library};
pub use requests::{Message, Transfer};
pub use worker::{Card, Note, Signal, Worker};

// SAFETY: a provider holds every `Rc` of its context and workers, so they all move together,
// and its workers are made for use by one thread at a time, whichever that is.
unsafe impl Send for crate::provider::UcxProvider {}
