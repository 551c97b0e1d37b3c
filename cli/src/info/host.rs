//! A machine's name, its PMIx and its RDMA ports.

use std::fmt;

use serde::{Deserialize, Serialize};
use tagweave::provider::{Device, Parameters};
use tagweave_pmix::Library;

use super::fact;

#[derive(Serialize, Deserialize)]
pub(crate) struct Host {
    pub name: String,
    /// The kernel's release and the processor's kind.
    system: String,
    /// The version of this program.
    tagweave: String,
    /// The library's version and file, or why there is none.
    pmix: String,
    devices: Vec<Port>,
}

#[derive(Serialize, Deserialize)]
struct Port {
    name: String,
    port: u8,
    fabric: String,
    vendor: u32,
    active: bool,
    numa_node: Option<u32>,
}

impl Host {
    pub fn here(parameters: &Parameters, devices: &[Device]) -> Self {
        let names = rustix::system::uname();
        let [name, release, processor] =
            [names.nodename(), names.release(), names.machine()].map(|it| it.to_string_lossy());
        let pmix = match Library::open(parameters) {
            Ok(library) => format!("{} in {}", library.version(), library.path().display()),
            Err(why) => format!("unavailable: {why}"),
        };
        let port = |device: &Device| {
            let Device { name, port, vendor, fabric, active, numa_node } = device.clone();
            Port { name, port, fabric: format!("{fabric:?}"), vendor, active, numa_node }
        };
        Self {
            name: name.into(),
            system: format!("Linux {release}, {processor}"),
            tagweave: env!("CARGO_PKG_VERSION").into(),
            pmix,
            devices: devices.iter().map(port).collect(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "tagweave {} on {} ({})", self.tagweave, self.name, self.system)?;
        fact(f, "PMIx", &self.pmix)?;
        let ports: Vec<_> = self.devices.iter().map(Port::to_string).collect();
        fact(f, "RDMA ports", if ports.is_empty() { "none".into() } else { ports.join("\n") })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, port, fabric, vendor, active, numa_node } = self;
        let state = if *active { "active" } else { "down" };
        write!(f, "{name}:{port}, {fabric}, {state}, vendor {vendor:#x}")?;
        numa_node.map_or(Ok(()), |node| write!(f, ", NUMA node {node}"))
    }
}
