//! Tagged messages between the processes of a parallel job, with MPI's rules and no MPI library.
//!
//! A process opens a [`Session`], builds a [`Communicator`] from a [`Group`], and sends and
//! receives on it. Start the program with `tagweave run -n 4`, `prterun`, `mpirun` or `srun`.
//!
//! ```
//! use tagweave::{Session, Tag};
//!
//! let session = Session::open()?;
//! let world = session.world()?;
//! let (left, right) = (world.around(-1), world.around(1));
//!
//! let mut heard = 0u32;
//! world.send_receive(&world.rank().0, right, Tag(0), &mut heard, left, Tag(0))?;
//! assert_eq!(heard, left.0);
//! # Ok::<(), tagweave::Error>(())
//! ```
//!
//! Without a launcher a program is a job of one rank. [`local`] runs ranks as threads, for tests.

mod collective;
mod communicator;
mod data;
mod elastic;
mod group;
mod launcher;
mod local;
pub mod op;
mod process;
mod request;
mod scope;
mod session;
mod strided;

pub use bytemuck::{Pod, Zeroable};
pub use collective::Barrier;
pub use communicator::{Any, CidExchange, Communicator, Message, Select};
pub use data::{Data, DataMut};
pub use elastic::{ElasticSet, Version};
pub use group::Group;
pub use local::local;
pub use request::{Request, test_all, test_any, wait_all, wait_any};
pub use scope::Scope;
pub use session::{Builder, Session};
pub use strided::Strided;
pub use tagweave_common::{Error, LocalCid, PeerId, Rank, RemoteCid, Result, Status, Tag};
pub use tagweave_pml::{Counters, Registry};

/// What it takes to write a provider. `docs/providers.md` is the guide.
pub mod provider {
    pub use tagweave_common::*;
    pub use tagweave_engine::{
        Both, Decoder, EngineComponent, Flow, Frame, Header, Link, Route, Sink, Written,
    };
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
