//! Asks libibverbs for its ports.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::path::Path;

use tagweave_common::{Device, Error, Fabric, Result};
use tagweave_loader::Wanted;
use tagweave_rdma_core_sys as sys;

use crate::sysfs::Sysfs;

const LIBIBVERBS: Wanted = Wanted {
    soname: "libibverbs.so.1",
    package: "libibverbs1 ibverbs-providers",
    parameter: crate::LIBRARY.spec.name,
};
const AMAZON: u32 = 0x1d0f;

/// Every port of every device that this process may open.
pub fn ports(library: Option<&Path>, sysfs: &Sysfs) -> Result<Vec<Device>> {
    // SAFETY: the file is libibverbs, whose functions have had these types since version 1.1.
    let verbs = unsafe {
        let library = LIBIBVERBS.open(library).map_err(Error::unavailable)?;
        sys::Verbs::from_library(library).map_err(Error::unavailable)?
    };
    let mut count = 0;
    // SAFETY: the list holds `count` devices until it is freed.
    unsafe {
        let list = verbs.ibv_get_device_list(&mut count);
        if list.is_null() {
            return Err(Error::system("list them", io::Error::last_os_error()));
        }
        let devices = std::slice::from_raw_parts(list, count as usize);
        let ports = devices.iter().flat_map(|&device| ports_of(&verbs, device, sysfs)).collect();
        verbs.ibv_free_device_list(list);
        Ok(ports)
    }
}

/// # Safety
/// `device` is in a list that has not been freed.
unsafe fn ports_of(verbs: &sys::Verbs, device: *mut sys::ibv_device, sysfs: &Sysfs) -> Vec<Device> {
    let mut ports = Vec::new();
    // SAFETY: the device is live, and its context is used only between open and close. The
    // exported `ibv_query_port` fills a prefix of the whole structure.
    unsafe {
        let context = verbs.ibv_open_device(device);
        if context.is_null() {
            return ports;
        }
        let name = CStr::from_ptr(verbs.ibv_get_device_name(device)).to_string_lossy();
        let mut facts = sys::ibv_device_attr::default();
        let described = verbs.ibv_query_device(context, &mut facts) == 0;
        for port in 1..=if described { facts.phys_port_cnt } else { 0 } {
            let mut link = sys::ibv_port_attr::default();
            if verbs.ibv_query_port(context, port, (&raw mut link).cast()) == 0 {
                let vendor = facts.vendor_id;
                ports.push(Device {
                    name: name.to_string(),
                    port,
                    vendor,
                    fabric: fabric(&name, vendor, (*device).transport_type, link.link_layer.into()),
                    active: link.state == sys::IBV_PORT_ACTIVE,
                    numa_node: sysfs.numa_node("infiniband", &name),
                });
            }
        }
        verbs.ibv_close_device(context);
    }
    ports
}

/// EFA and Omni-Path come first, because each passes for InfiniBand in some field.
fn fabric(name: &str, vendor: u32, transport: sys::ibv_transport_type, link_layer: u32) -> Fabric {
    match (transport, link_layer) {
        _ if vendor == AMAZON => Fabric::Efa,
        // The kernel's name, or the one that udev gives.
        _ if name.starts_with("hfi") || name.starts_with("opa") => Fabric::OmniPath,
        (sys::IBV_TRANSPORT_IWARP, _) => Fabric::Iwarp,
        (sys::IBV_TRANSPORT_IB, sys::IBV_LINK_LAYER_ETHERNET) => Fabric::Roce,
        (sys::IBV_TRANSPORT_IB, _) => Fabric::InfiniBand,
        _ => Fabric::Other,
    }
}

#[cfg(test)]
mod tests {
    use sys::{
        IBV_LINK_LAYER_ETHERNET as ETHERNET, IBV_LINK_LAYER_INFINIBAND as INFINIBAND,
        IBV_LINK_LAYER_UNSPECIFIED as UNSPECIFIED, IBV_TRANSPORT_IB as IB,
    };

    use super::*;

    #[test]
    fn each_kind_of_card_is_put_on_its_fabric() {
        for (name, vendor, transport, link_layer, expected) in [
            ("mlx5_0", 0x02c9, IB, INFINIBAND, Fabric::InfiniBand),
            ("mlx5_1", 0x02c9, IB, ETHERNET, Fabric::Roce),
            ("rxe0", 0xffffff, IB, ETHERNET, Fabric::Roce),
            ("rdmap16s27", 0x1d0f, sys::IBV_TRANSPORT_UNSPECIFIED, UNSPECIFIED, Fabric::Efa),
            ("hfi1_0", 0x1175, IB, INFINIBAND, Fabric::OmniPath),
            ("opap24s0", 0x1175, IB, INFINIBAND, Fabric::OmniPath),
            ("cxgb4_0", 0x1425, sys::IBV_TRANSPORT_IWARP, ETHERNET, Fabric::Iwarp),
            ("usnic_0", 0x1137, sys::IBV_TRANSPORT_USNIC_UDP, ETHERNET, Fabric::Other),
        ] {
            assert_eq!(fabric(name, vendor, transport, link_layer), expected, "{name}");
        }
    }
}
