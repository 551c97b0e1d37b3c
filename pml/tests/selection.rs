//! Which provider a node's devices lead to. No library is loaded, and no device is needed.

use tagweave_common::parameters::Origin;
use tagweave_common::{Capabilities, Context, Device, Fabric, Parameters};
use tagweave_pml::Registry;
use tagweave_pml::select::Selection;

const MELLANOX: u32 = 0x02c9;

fn port(name: &str, vendor: u32, fabric: Fabric) -> Device {
    Device { name: name.into(), port: 1, vendor, fabric, active: true, numa_node: Some(0) }
}

fn infiniband() -> Device {
    port("mlx5_0", MELLANOX, Fabric::InfiniBand)
}

fn roce() -> Device {
    port("mlx5_1", MELLANOX, Fabric::Roce)
}

fn efa() -> Device {
    port("rdmap16s27", 0x1d0f, Fabric::Efa)
}

fn down(device: Device) -> Device {
    Device { active: false, ..device }
}

/// The providers in the order that they would be tried.
fn ranking(devices: &[Device], pml: &str) -> Vec<&'static str> {
    let registry = Registry::default();
    let mut parameters = Parameters::new(registry.specs());
    parameters.set("pml", pml, Origin::Code).unwrap();
    let context = Context { devices, ..Context::alone(&parameters) };
    Selection::new(&registry, &context, Capabilities::empty()).unwrap().ranking().collect()
}

#[test]
fn infiniband_and_roce_favour_ucx() {
    for devices in [&[infiniband()][..], &[roce()], &[down(infiniband()), roce()]] {
        assert_eq!(ranking(devices, "")[0], "ucx", "{devices:?}");
    }
}

#[test]
fn efa_slingshot_and_omni_path_favour_ofi() {
    let slingshot = port("cxi0", 0x17db, Fabric::Slingshot);
    // Such nodes often have an Ethernet card that speaks RoCE as well, for storage.
    for own in [efa(), slingshot, port("hfi1_0", 0x1175, Fabric::OmniPath)] {
        assert_eq!(ranking(std::slice::from_ref(&own), "")[0], "ofi", "{own:?}");
        assert_eq!(ranking(&[roce(), own.clone()], "")[0], "ofi", "{own:?} beside RoCE");
    }
}

#[test]
fn without_an_active_port_the_libraries_come_last() {
    for devices in [&[][..], &[down(infiniband())], &[down(efa())]] {
        let ranking = ranking(devices, "");
        assert_eq!(ranking[0], "shm,tcp", "{devices:?}");
        assert!(ranking.contains(&"ucx") && ranking.contains(&"ofi"), "{ranking:?}");
    }
}

#[test]
fn a_provider_that_is_named_is_the_only_one_tried() {
    assert_eq!(ranking(&[], "ucx"), ["ucx"]);
    assert_eq!(ranking(&[infiniband()], "ofi"), ["ofi"]);
    assert!(!ranking(&[infiniband()], "^ucx").contains(&"ucx"));
}
