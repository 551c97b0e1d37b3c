//! Puts ports in the order that one process should prefer them.

use std::collections::BTreeMap;

use tagweave_common::Device;

/// How far each NUMA node is from a process, on the kernel's scale.
pub type Distances = BTreeMap<u32, u32>;

/// Active ports first, then the nearest. Equals on one fabric are rotated by `local_rank`.
pub fn arrange(devices: &mut [Device], distances: &Distances, local_rank: u32) {
    let merit = |device: &Device| {
        let distance = device.numa_node.and_then(|node| distances.get(&node).copied());
        (!device.active, distance.unwrap_or(u32::MAX), device.fabric as u8)
    };
    devices.sort_by_cached_key(|device| (merit(device), device.name.clone(), device.port));
    for equals in devices.chunk_by_mut(|a, b| merit(a) == merit(b)) {
        equals.rotate_left(turn(local_rank as usize, equals.len()));
    }
}

/// Which of `count` equal ports a rank takes: the sum of its digits in base `count`.
///
/// The remainder alone would give one port to all of a socket's ranks when a launcher deals
/// ranks to the sockets in turn.
fn turn(mut rank: usize, count: usize) -> usize {
    let mut sum = 0;
    while rank > 0 && count > 1 {
        sum += rank % count;
        rank /= count;
    }
    sum % count
}

#[cfg(test)]
mod tests {
    use tagweave_common::Fabric;

    use super::*;

    fn port(name: &str, fabric: Fabric, active: bool, numa_node: u32) -> Device {
        let numa_node = Some(numa_node);
        Device { name: name.into(), port: 1, vendor: 0x02c9, fabric, active, numa_node }
    }

    /// Two InfiniBand cards on each of two sockets, and an Ethernet one for storage.
    fn two_sockets() -> Vec<Device> {
        vec![
            port("mlx5_4", Fabric::Roce, true, 0),
            port("mlx5_3", Fabric::InfiniBand, true, 1),
            port("mlx5_2", Fabric::InfiniBand, true, 1),
            port("mlx5_1", Fabric::InfiniBand, true, 0),
            port("mlx5_0", Fabric::InfiniBand, true, 0),
        ]
    }

    fn on_socket(socket: u32) -> Distances {
        [(socket, 10), (1 - socket, 21)].into()
    }

    fn order(mut devices: Vec<Device>, distances: &Distances, local_rank: u32) -> Vec<String> {
        arrange(&mut devices, distances, local_rank);
        devices.into_iter().map(|device| device.name).collect()
    }

    /// How many of eight ranks put each InfiniBand card first.
    fn load(distances_of: impl Fn(u32) -> Distances) -> [usize; 4] {
        let first = |rank| order(two_sockets(), &distances_of(rank), rank).remove(0);
        std::array::from_fn(|n| (0..8).filter(|&rank| first(rank) == format!("mlx5_{n}")).count())
    }

    #[test]
    fn the_nearest_ports_come_first() {
        let expected = ["mlx5_2", "mlx5_3", "mlx5_0", "mlx5_1", "mlx5_4"];
        assert_eq!(order(two_sockets(), &on_socket(1), 0), expected);
    }

    #[test]
    fn a_port_that_is_down_comes_last_however_near() {
        let devices = vec![
            port("mlx5_0", Fabric::InfiniBand, false, 0),
            port("mlx5_1", Fabric::InfiniBand, true, 1),
        ];
        assert_eq!(order(devices, &on_socket(0), 0), ["mlx5_1", "mlx5_0"]);
    }

    #[test]
    fn ranks_share_the_ports_evenly_however_they_are_placed() {
        assert_eq!(load(|rank| on_socket(rank / 4)), [2; 4], "socket by socket");
        assert_eq!(load(|rank| on_socket(rank % 2)), [2; 4], "dealt in turn");
        assert_eq!(load(|_| [(0, 10), (1, 10)].into()), [2; 4], "unbound");
    }
}
