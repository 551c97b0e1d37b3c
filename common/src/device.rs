//! The RDMA ports of a node, which components rank themselves by.

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The device's name, such as `mlx5_0`.
    pub name: String,
    /// The port's number, from one.
    pub port: u8,
    /// The vendor's id as libibverbs reports it.
    pub vendor: u32,
    /// The network that it is on.
    pub fabric: Fabric,
    /// Whether the port is up.
    pub active: bool,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
}

/// A kind of RDMA network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// InfiniBand.
    InfiniBand,
    /// RDMA over converged Ethernet.
    Roce,
    /// RDMA over TCP.
    Iwarp,
    /// Amazon's Elastic Fabric Adapter.
    Efa,
    /// HPE Slingshot.
    Slingshot,
    /// Cornelis Omni-Path.
    OmniPath,
    /// None of the above.
    Other,
}
