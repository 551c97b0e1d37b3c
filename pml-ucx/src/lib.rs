//! The tagweave provider on UCX, which does the matching and chooses the transports.

mod defaults;
mod links;
mod losses;
mod provider;
mod queue_watch;
mod ucp;

use std::path::PathBuf;

use tagweave_common::parameters::{KEEP_GOING, Spec};
use tagweave_common::{
    Component, Context, Device, Fabric, Offer, Parameter, Provider, Result, TagLayout,
};

use crate::provider::UcxProvider;

static LIBRARY: Parameter<Option<PathBuf>> =
    Parameter::path("pml_ucx_library", "The libucp to load, or its folder");
static ERROR_HANDLING: Parameter<bool> = Parameter::flag(
    "pml_ucx_error_handling",
    "true",
    "Whether UCX reports a failed peer instead of aborting; it offloads matching only without",
);

/// The same fields as Open MPI's pml/ucx, so that programs meet the same limits.
const LAYOUT: TagLayout = TagLayout { protocol_bits: 0, cid_bits: 20, rank_bits: 20, tag_bits: 24 };

const PRIORITY_WITH_HARDWARE: u8 = Offer::DEFAULT + 21;
const PRIORITY_WITHOUT_HARDWARE: u8 = 10;

/// The `ucx` component.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ucx;

impl Component for Ucx {
    fn name(&self) -> &'static str {
        "ucx"
    }

    fn parameters(&self) -> Vec<&'static Spec> {
        vec![&LIBRARY.spec, &ERROR_HANDLING.spec, &KEEP_GOING.spec]
    }

    fn query(&self, context: &Context<'_>) -> Result<Offer> {
        Ok(match ports(context.devices).first() {
            Some(Device { name, port, fabric, .. }) => Offer {
                priority: PRIORITY_WITH_HARDWARE,
                reason: format!("{name}:{port} is an active {} port", network(*fabric)),
            },
            None => Offer {
                priority: PRIORITY_WITHOUT_HARDWARE,
                reason: "no InfiniBand or RoCE port is active".into(),
            },
        })
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Provider>> {
        Ok(Box::new(UcxProvider::open(context)?))
    }
}

/// The active ports of the best network that UCX drives, in the order given.
fn ports(devices: &[Device]) -> Vec<&Device> {
    let on = |fabric| devices.iter().filter(move |device| device.active && device.fabric == fabric);
    let best =
        if on(Fabric::InfiniBand).next().is_some() { Fabric::InfiniBand } else { Fabric::Roce };
    on(best).collect()
}

fn network(fabric: Fabric) -> &'static str {
    if fabric == Fabric::InfiniBand { "InfiniBand" } else { "RoCE" }
}
