//! What the kernel says of devices and NUMA nodes.

use std::fs;
use std::path::{Path, PathBuf};

use tagweave_common::{Device, Fabric};

use crate::order::Distances;

const CRAY: u32 = 0x17db;

/// A mounted sysfs.
pub struct Sysfs {
    root: PathBuf,
}

impl Sysfs {
    pub fn at(root: &Path) -> Self {
        Self { root: root.into() }
    }

    pub fn has_verbs_devices(&self) -> bool {
        !entries(&self.root.join("class/infiniband")).is_empty()
    }

    /// The NUMA node of a device of a class such as `infiniband`.
    pub fn numa_node(&self, class: &str, device: &str) -> Option<u32> {
        read(&self.root.join("class").join(class).join(device).join("device/numa_node"))
            .parse()
            .ok()
    }

    /// Slingshot cards, which have no verbs device. Each has one port and an Ethernet interface.
    pub fn slingshot_ports(&self) -> Vec<Device> {
        let describe = |(name, folder): (String, PathBuf)| Device {
            port: 1,
            vendor: CRAY,
            fabric: Fabric::Slingshot,
            active: entries(&folder.join("device/net"))
                .iter()
                .all(|(_, interface)| read(&interface.join("operstate")) != "down"),
            numa_node: self.numa_node("cxi", &name),
            name,
        };
        entries(&self.root.join("class/cxi")).into_iter().map(describe).collect()
    }

    /// The distance to each node from the nearest node with a CPU that this process `runs_on`.
    pub fn distances(&self, runs_on: impl Fn(usize) -> bool) -> Distances {
        let mut nodes: Vec<(u32, PathBuf)> = entries(&self.root.join("devices/system/node"))
            .into_iter()
            .filter_map(|(name, folder)| Some((name.strip_prefix("node")?.parse().ok()?, folder)))
            .collect();
        nodes.sort();
        let mut distances = Distances::new();
        for (_, folder) in &nodes {
            if !cpus(&read(&folder.join("cpulist"))).any(&runs_on) {
                continue;
            }
            // The row has one figure per node that exists, whose numbers may have gaps.
            for (&(to, _), figure) in nodes.iter().zip(read(&folder.join("distance")).split(' ')) {
                let distance = figure.parse().unwrap_or(u32::MAX);
                let least = distances.entry(to).or_insert(distance);
                *least = distance.min(*least);
            }
        }
        distances
    }
}

/// The numbers in a list such as `0-3,8`.
fn cpus(list: &str) -> impl Iterator<Item = usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten()
}

fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let listing = fs::read_dir(folder).into_iter().flatten().flatten();
    listing.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect()
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distances_are_from_the_nodes_that_the_process_runs_on() {
        let root = crate::tests::tree(&[
            ("devices/system/node/node0/cpulist", "0-3,8"),
            ("devices/system/node/node0/distance", "10 40"),
            ("devices/system/node/node8/cpulist", "4-7"),
            ("devices/system/node/node8/distance", "40 10"),
            ("devices/system/node/online", "0,8"),
        ]);
        let sysfs = Sysfs::at(root.path());
        assert_eq!(sysfs.distances(|cpu| cpu == 8), [(0, 10), (8, 40)].into());
        assert_eq!(sysfs.distances(|cpu| cpu == 7), [(0, 40), (8, 10)].into());
        assert_eq!(sysfs.distances(|_| true), [(0, 10), (8, 10)].into());
    }
}
