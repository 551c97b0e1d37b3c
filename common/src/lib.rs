//! What every layer of tagweave shares: the [`Provider`] trait, match bits, CID tables,
//! parameters and errors. Nothing here touches a network.

#![forbid(unsafe_code)]

mod cid_table;
mod component;
mod device;
mod error;
mod ids;
mod layout;
mod log;
pub mod parameters;
mod peer_map;
mod provider;

pub use cid_table::CidTable;
pub use component::{Component, Context, Offer};
pub use device::{Device, Fabric};
pub use error::{Error, Result};
pub use ids::{Envelope, LocalCid, Pattern, PeerId, Rank, RemoteCid, Tag, TagFilter};
pub use layout::{MatchBits, Selector, TagLayout};
pub use log::Log;
pub use parameters::{Parameter, Parameters};
pub use peer_map::PeerMap;
pub use provider::{
    Arm, Capabilities, Completion, Effort, Events, Fault, Found, Handle, Loss, Notice, Peer,
    Properties, Provider, Received, RecvOp, SendMode, SendOp, Sent, Status, Token,
};
pub use tagweave_buffer::{
    Pack, RecvBuffer, SendBuffer, Unpack, copy, field, prefetch_to_read, prefetch_to_write,
};
