//! Finds a node's RDMA ports, and orders them for one process.

mod order;
mod sysfs;
mod verbs;

use std::path::{Path, PathBuf};

use tagweave_common::parameters::{NameFilter, Spec};
use tagweave_common::{Device, Log, Parameter, Parameters};

use crate::sysfs::Sysfs;

static LIBRARY: Parameter<Option<PathBuf>> =
    Parameter::path("rdma_library", "The libibverbs to load, or its folder");
static DEVICES: Parameter<NameFilter> =
    Parameter::filter("rdma_devices", "The RDMA devices that selection considers, such as mlx5_0");

/// The parameters that [`discover`] reads.
pub fn parameters() -> Vec<&'static Spec> {
    vec![&LIBRARY.spec, &DEVICES.spec]
}

/// The node's RDMA ports, the one that this process should use first: active ones before the
/// others, then the nearest, with ties spread by `local_rank`.
///
/// libibverbs is loaded only if the kernel has a device for it.
pub fn discover(parameters: &Parameters, local_rank: u32) -> Vec<Device> {
    discover_in(&Sysfs::at(Path::new("/sys")), parameters, local_rank)
}

fn discover_in(sysfs: &Sysfs, parameters: &Parameters, local_rank: u32) -> Vec<Device> {
    let mut devices = sysfs.slingshot_ports();
    if sysfs.has_verbs_devices() {
        match verbs::ports(parameters.get(&LIBRARY).as_deref(), sysfs) {
            Ok(ports) => devices.extend(ports),
            // The job would run over TCP beside an idle fabric, which its owner must hear of.
            Err(why) => Log::new(local_rank == 0, local_rank)
                .say(format_args!("warning: this node's RDMA devices are not used: {why}")),
        }
    }
    let wanted = parameters.get(&DEVICES);
    devices.retain(|device| wanted.allows(&device.name.to_ascii_lowercase()));
    if devices.len() > 1 {
        order::arrange(&mut devices, &sysfs.distances(runs_on()), local_rank);
    }
    devices
}

/// Whether this thread may run on a CPU.
fn runs_on() -> impl Fn(usize) -> bool {
    use rustix::thread::{CpuSet, sched_getaffinity};
    let allowed = sched_getaffinity(None).ok();
    move |cpu| allowed.as_ref().is_none_or(|set| cpu < CpuSet::MAX_CPU && set.is_set(cpu))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tagweave_common::Fabric;
    use tagweave_common::parameters::Origin;

    use super::*;

    pub fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        root
    }

    const SLINGSHOT: &[(&str, &str)] = &[
        ("class/cxi/cxi0/device/numa_node", "3"),
        ("class/cxi/cxi0/device/net/hsn0/operstate", "down"),
        ("class/cxi/cxi1/device/numa_node", "-1"),
        ("class/cxi/cxi1/device/net/hsn1/operstate", "up"),
    ];

    #[test]
    fn a_node_without_verbs_devices_does_not_load_libibverbs() {
        let root = tree(&[]);
        assert_eq!(discover_in(&Sysfs::at(root.path()), &Parameters::default(), 0), []);
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs"));
    }

    #[test]
    fn slingshot_is_found_without_a_verbs_device() {
        let root = tree(SLINGSHOT);
        let found = discover_in(&Sysfs::at(root.path()), &Parameters::default(), 0);
        let facts: Vec<_> = found.iter().map(|d| (&*d.name, d.active, d.numa_node)).collect();
        assert_eq!(facts, [("cxi1", true, None), ("cxi0", false, Some(3))]);
        assert!(found.iter().all(|device| device.fabric == Fabric::Slingshot));
    }

    #[test]
    fn a_device_can_be_left_out_by_name() {
        let root = tree(SLINGSHOT);
        let mut settings = Parameters::new(parameters());
        settings.set("rdma_devices", "^cxi1", Origin::Code).unwrap();
        let found = discover_in(&Sysfs::at(root.path()), &settings, 0);
        assert_eq!(found.iter().map(|device| &*device.name).collect::<Vec<_>>(), ["cxi0"]);
    }
}
