//! What selection knows of a provider before it is opened.

use crate::parameters::Spec;
use crate::{Device, Log, Parameters, PeerId, Provider, Result};

/// Offers and opens one kind of [`Provider`].
pub trait Component: Send + Sync {
    /// Its name in the `pml` parameter. One that joins several lists them: `shm,tcp`.
    fn name(&self) -> &'static str;

    /// The parameters that it reads.
    fn parameters(&self) -> Vec<&'static Spec> {
        Vec::new()
    }

    /// How well it suits this job, or why it does not. This loads no library and opens nothing.
    fn query(&self, context: &Context<'_>) -> Result<Offer>;

    /// Opens the provider, or says why that cannot be done and what would mend it.
    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Provider>>;
}

/// A component's bid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The highest wins. `shm,tcp` bids [`Offer::DEFAULT`].
    pub priority: u8,
    /// Why it bids so.
    pub reason: String,
}

impl Offer {
    /// The priority to beat for a provider that has found its hardware.
    pub const DEFAULT: u8 = 30;
}

/// This process's place in its job.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    /// This process.
    pub me: PeerId,
    /// How many processes were launched with it. More may come.
    pub job_size: u32,
    /// How many of them are on this node.
    pub local_size: u32,
    /// Its position among those.
    pub local_rank: u32,
    /// Whether all of them share one machine, even if it is made to look like several nodes.
    pub one_machine: bool,
    /// The node's RDMA ports, the one that this process should use first.
    pub devices: &'a [Device],
    /// The job's parameters.
    pub parameters: &'a Parameters,
    /// Where `pml_base_verbose` goes.
    pub log: Log,
}

impl<'a> Context<'a> {
    /// The context of a job of one process on a machine without RDMA devices.
    pub fn alone(parameters: &'a Parameters) -> Self {
        Self {
            me: PeerId::default(),
            job_size: 1,
            local_size: 1,
            local_rank: 0,
            one_machine: true,
            devices: &[],
            parameters,
            log: Log::default(),
        }
    }
}
