//! Tag matching in software, and the eager and rendezvous protocols, over any [`Link`].
//!
//! The engine does no I/O. A link carries its frames; together they are a
//! [`Provider`](tagweave_common::Provider).

#![forbid(unsafe_code)]

mod component;
mod credit;
mod fetch;
mod frame;
mod inbound;
mod intercept;
mod link;
pub mod matching;
mod outbound;
mod protocol;
mod provider;

pub use component::{EngineComponent, UNEXPECTED_BUDGET};
pub use frame::{Frame, Header};
pub use link::{Both, Decoder, Flow, Link, Route, Sink, Written};
pub use provider::Engine;
