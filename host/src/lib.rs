//! Facts about the machine that a process runs on, and how other machines reach it.

#![forbid(unsafe_code)]

mod machine;
mod network;

pub use machine::{Machine, core_cache_size, explain, random};
pub use network::{Endpoint, Network, Reach, dial, parameters};
