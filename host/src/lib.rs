//! Facts about the machine that a process runs on, and how other machines reach it.

#![forbid(unsafe_code)]

mod machine;
mod network;

pub use machine::{
    Machine, core_cache_size, cores, explain, is_oversubscribed, other_threads, random,
    room_for_shared_files, with_descriptor,
};
pub use network::{Endpoint, HOST_TIMEOUT, Network, Reach, dial, parameters};
