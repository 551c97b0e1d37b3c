//! The components that a process can choose among, and all their parameters.

use std::sync::Arc;

use tagweave_common::parameters::Spec;
use tagweave_common::{Component, Device, Offer, Parameters};
use tagweave_engine::{Both, EngineComponent};
use tagweave_mtl_ofi::Ofi;
use tagweave_pml_shm::Shm;
use tagweave_pml_tcp::Tcp;
use tagweave_pml_ucx::Ucx;

/// A list of components. The default holds the built-in ones.
#[derive(Clone)]
pub struct Registry {
    components: Vec<Arc<dyn Component>>,
}

impl Default for Registry {
    fn default() -> Self {
        let both = EngineComponent::<Both<Shm, Tcp>>::new(
            "shm,tcp",
            Offer::DEFAULT,
            "shared memory within a node, TCP between nodes",
        );
        let shm =
            EngineComponent::<Shm>::new("shm", Offer::DEFAULT - 1, "the whole job is on one node");
        let tcp =
            EngineComponent::<Tcp>::new("tcp", Offer::DEFAULT - 10, "it needs only a network");
        Self {
            components: vec![
                Arc::new(both),
                Arc::new(shm),
                Arc::new(tcp),
                Arc::new(Ucx),
                Arc::new(Ofi),
            ],
        }
    }
}

impl Registry {
    /// Adds a component of your own.
    ///
    /// # Safety
    /// Its provider must not touch an operation's buffer once that operation has completed.
    /// Callers' memory safety rests on that, and no type enforces it.
    #[allow(unsafe_code)]
    pub unsafe fn with(mut self, component: impl Component + 'static) -> Self {
        self.components.push(Arc::new(component));
        self
    }

    /// Every component.
    pub fn components(&self) -> impl Iterator<Item = &dyn Component> {
        self.components.iter().map(|component| &**component)
    }

    /// Every parameter that the layer and the components read.
    pub fn specs(&self) -> Vec<&'static Spec> {
        let mut specs = crate::parameters::all();
        specs.extend(tagweave_host::parameters());
        specs.extend(tagweave_devices::parameters());
        specs.extend(self.components().flat_map(Component::parameters));
        specs.sort_by_key(|spec| spec.name);
        specs.dedup_by_key(|spec| spec.name);
        specs
    }

    /// This node's RDMA ports, as [`Context::devices`](tagweave_common::Context::devices) wants them.
    pub fn devices(&self, parameters: &Parameters, local_rank: u32) -> Vec<Device> {
        tagweave_devices::discover(parameters, local_rank)
    }
}
