//! Makes a link selectable.

use std::marker::PhantomData;

use tagweave_common::parameters::Spec;
use tagweave_common::{Component, Context, Error, Offer, Parameter, Provider, Result};

use crate::{Engine, Link};

/// `pml_base_unexpected_budget`.
pub static UNEXPECTED_BUDGET: Parameter<usize> = Parameter::size(
    "pml_base_unexpected_budget",
    0,
    1 << 40,
    "64m",
    "The most memory that a rank gives to payloads that arrive before their receives, on shm and tcp",
);

/// The component of the engine on the link `L`.
pub struct EngineComponent<L> {
    name: &'static str,
    priority: u8,
    reason: &'static str,
    link: PhantomData<fn() -> L>,
}

impl<L> EngineComponent<L> {
    /// A component that bids `priority`, for `reason`, wherever its link reaches the whole job.
    pub const fn new(name: &'static str, priority: u8, reason: &'static str) -> Self {
        Self { name, priority, reason, link: PhantomData }
    }
}

impl<L: Link> Component for EngineComponent<L> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn parameters(&self) -> Vec<&'static Spec> {
        [vec![&UNEXPECTED_BUDGET.spec], L::parameters()].concat()
    }

    fn query(&self, context: &Context<'_>) -> Result<Offer> {
        if !L::SPANS_NODES && context.local_size < context.job_size {
            return Err(Error::unavailable(
                "it works only within a node, and this job has several (`pml = shm,tcp` spans them)",
            ));
        }
        Ok(Offer { priority: self.priority, reason: self.reason.into() })
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Provider>> {
        Ok(Box::new(Engine::new(L::open(context)?, context)?))
    }
}
