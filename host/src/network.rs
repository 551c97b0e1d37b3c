//! Chooses the addresses and ports that a process listens on and dials.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use if_addrs::{IfAddr, Interface};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tagweave_common::parameters::Spec;
use tagweave_common::{Error, Parameter, Parameters, Result};

use crate::{Machine, explain, with_descriptor};

static INCLUDE: Parameter<Vec<String>> = Parameter::list(
    "pml_tcp_if_include",
    "",
    "The only interfaces that other hosts may use, as names or CIDR ranges",
);
static EXCLUDE: Parameter<Vec<String>> = Parameter::list(
    "pml_tcp_if_exclude",
    "",
    "Interfaces that other hosts must not use, as names or CIDR ranges",
);
static PORT_MIN: Parameter<usize> = Parameter::size(
    "pml_tcp_port_min",
    0,
    65535,
    "0",
    "The first port to listen on; with 0 the kernel picks",
);
static PORT_RANGE: Parameter<usize> = Parameter::size(
    "pml_tcp_port_range",
    1,
    65535,
    "1024",
    "How many ports from pml_tcp_port_min may be used; a rank takes three",
);

/// `pml_base_host_timeout`.
pub static HOST_TIMEOUT: Parameter<Duration> = Parameter::duration(
    "pml_base_host_timeout",
    "25",
    "How long another host may stay silent before its ranks count as dead; with 0 hosts are not probed",
);

/// The parameters of the network.
pub fn parameters() -> Vec<&'static Spec> {
    vec![&INCLUDE.spec, &EXCLUDE.spec, &PORT_MIN.spec, &PORT_RANGE.spec, &HOST_TIMEOUT.spec]
}

/// This process's view of the network.
#[derive(Clone, Debug)]
pub struct Network {
    machine: Machine,
    /// Every address here. A peer that has one of them too (`docker0`) is not reached by it.
    local: Vec<IpAddr>,
    /// The addresses that other hosts may use.
    offered: Vec<IpNet>,
    loopback: IpAddr,
    ports: RangeInclusive<u16>,
}

/// Who may connect to a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Processes on this machine.
    Loopback,
    /// Other hosts too.
    Everywhere,
}

/// Where a process can be dialled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The machine that it runs on.
    pub machine: Machine,
    loopback: IpAddr,
    addresses: Vec<IpAddr>,
}

impl Network {
    /// Lists the interfaces that are up, and applies the parameters to them.
    pub fn survey(parameters: &Parameters) -> Result<Self> {
        let interfaces = if_addrs::get_if_addrs()
            .map_err(|cause| Error::system("list the network interfaces", cause))?;
        let all: Vec<(&str, IpNet)> = interfaces
            .iter()
            .filter(|interface| {
                (interface.is_oper_up() || interface.is_loopback() || is_stateless(interface))
                    && !interface.is_link_local()
            })
            .filter_map(|interface| Some((interface.name.as_str(), subnet(&interface.addr)?)))
            .collect();
        let usable = choose(&all, &parameters.get(&INCLUDE), &parameters.get(&EXCLUDE))?;
        let local: Vec<IpAddr> = all.iter().map(|(_, subnet)| subnet.addr()).collect();
        let only_ipv6 = !local.contains(&Ipv4Addr::LOCALHOST.into())
            && local.contains(&Ipv6Addr::LOCALHOST.into());
        let first = parameters.get(&PORT_MIN) as u16;
        let count = if first == 0 { 1 } else { parameters.get(&PORT_RANGE) as u16 };
        Ok(Self {
            machine: Machine::here(),
            local,
            offered: usable.into_iter().filter(|subnet| !subnet.addr().is_loopback()).collect(),
            loopback: if only_ipv6 {
                Ipv6Addr::LOCALHOST.into()
            } else {
                Ipv4Addr::LOCALHOST.into()
            },
            ports: first..=first.saturating_add(count - 1),
        })
    }

    /// What peers need, beside a port, to dial this process.
    pub fn endpoint(&self) -> Endpoint {
        let addresses = self.offered.iter().map(IpNet::addr).collect();
        Endpoint { machine: self.machine.clone(), loopback: self.loopback, addresses }
    }

    /// Whether `peer` is reached through loopback.
    pub fn is_local(&self, peer: &Endpoint) -> bool {
        self.machine.shares_network_with(&peer.machine)
            || (peer.machine == self.machine && self.machine == Machine::default())
    }

    /// The addresses that may lead to `peer`, those on a subnet of ours first.
    pub fn routes_to(&self, peer: &Endpoint) -> Vec<IpAddr> {
        if self.is_local(peer) {
            return vec![peer.loopback];
        }
        let mut routes = peer.addresses.clone();
        routes.retain(|address| !self.local.contains(address));
        routes.sort_by_key(|address| !self.offered.iter().any(|subnet| subnet.contains(address)));
        routes
    }

    /// A non-blocking socket on a free port of the range, and that port. With a `backlog` it
    /// listens; without, it only holds the port.
    pub fn bind(&self, reach: Reach, backlog: Option<i32>) -> Result<(Socket, u16)> {
        let mut outcome = Err(io::ErrorKind::AddrInUse.into());
        for port in self.ports.clone() {
            outcome = self.bind_port(reach, port, backlog);
            if !matches!(&outcome, Err(cause) if cause.kind() == io::ErrorKind::AddrInUse) {
                break;
            }
        }
        outcome.map_err(|cause| match (*self.ports.start(), self.ports.end()) {
            (0, _) => Error::system("open a TCP port", explain(cause)),
            (first, last) => Error::system(
                format_args!("open a TCP port from {first} to {last} (`pml_tcp_port_min`, `pml_tcp_port_range`)"),
                cause,
            ),
        })
    }

    /// As [`bind`](Self::bind), on one given port.
    pub fn bind_port(
        &self,
        reach: Reach,
        port: u16,
        backlog: Option<i32>,
    ) -> io::Result<(Socket, u16)> {
        let ip = match reach {
            Reach::Loopback => self.loopback,
            Reach::Everywhere if self.local.iter().any(IpAddr::is_ipv6) => {
                Ipv6Addr::UNSPECIFIED.into()
            }
            Reach::Everywhere => Ipv4Addr::UNSPECIFIED.into(),
        };
        let address = SocketAddr::new(ip, port);
        let socket = stream_socket(address)?;
        if ip.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // A listener may take a port that old connections linger on. A holder must keep others off.
        socket.set_reuse_address(backlog.is_some())?;
        socket.bind(&address.into())?;
        if let Some(backlog) = backlog {
            socket.listen(backlog)?;
        }
        let port = socket.local_addr()?.as_socket().map_or(port, |bound| bound.port());
        Ok((socket, port))
    }
}

/// Starts a connection without waiting for it.
pub fn dial(address: SocketAddr) -> io::Result<Socket> {
    let socket = stream_socket(address)?;
    match socket.connect(&address.into()) {
        Err(cause)
            if cause.raw_os_error() != Some(rustix::io::Errno::INPROGRESS.raw_os_error()) =>
        {
            Err(cause)
        }
        _ => Ok(socket),
    }
}

fn stream_socket(address: SocketAddr) -> io::Result<Socket> {
    with_descriptor(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))
}

/// Tunnels and dummy interfaces work without ever reporting a state.
fn is_stateless(interface: &Interface) -> bool {
    interface.oper_status == if_addrs::IfOperStatus::Unknown
}

fn subnet(address: &IfAddr) -> Option<IpNet> {
    match address {
        IfAddr::V4(v4) => IpNet::new(v4.ip.into(), v4.prefixlen).ok(),
        IfAddr::V6(v6) => IpNet::new(v6.ip.into(), v6.prefixlen).ok(),
    }
}

/// The addresses that the two lists leave. A name that is absent here may exist on another host,
/// so only a list that leaves nothing is an error.
fn choose(all: &[(&str, IpNet)], include: &[String], exclude: &[String]) -> Result<Vec<IpNet>> {
    if let Some(bad) = include
        .iter()
        .chain(exclude)
        .find(|entry| entry.contains('/') && entry.parse::<IpNet>().is_err())
    {
        let why = format!(
            "`{bad}` in `pml_tcp_if_include` or `_exclude` is not a CIDR range such as 10.1.0.0/16"
        );
        return Err(Error::Parameter(why.into()));
    }
    let listed = |list: &[String], name: &str, address: IpAddr| {
        list.iter().any(|entry| {
            entry == name
                || entry.parse() == Ok(address)
                || entry.parse::<IpNet>().is_ok_and(|range| range.contains(&address))
        })
    };
    let chosen: Vec<IpNet> = all
        .iter()
        .filter(|(name, subnet)| include.is_empty() || listed(include, name, subnet.addr()))
        .filter(|(name, subnet)| !listed(exclude, name, subnet.addr()))
        .map(|(_, subnet)| *subnet)
        .collect();
    if chosen.is_empty() && !include.is_empty() {
        let present: Vec<String> =
            all.iter().map(|(name, subnet)| format!("{name} {subnet}")).collect();
        let why = format!(
            "`pml_tcp_if_include = {}` leaves no interface; this host has {}",
            include.join(","),
            present.join(", ")
        );
        return Err(Error::Parameter(why.into()));
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(include: &[&str], exclude: &[&str]) -> Result<Vec<String>> {
        let all = [("eth0", "10.1.2.3/16"), ("eth0", "fd00::3/64"), ("docker0", "172.17.0.1/16")]
            .map(|(name, subnet)| (name, subnet.parse().unwrap()));
        let owned = |list: &[&str]| list.iter().map(|entry| entry.to_string()).collect::<Vec<_>>();
        Ok(choose(&all, &owned(include), &owned(exclude))?
            .iter()
            .map(|subnet| subnet.addr().to_string())
            .collect())
    }

    #[test]
    fn interfaces_are_chosen_by_name_address_or_range() {
        assert_eq!(chosen(&["eth0", "ib0"], &[]).unwrap(), ["10.1.2.3", "fd00::3"]);
        assert_eq!(chosen(&["fd00::/8", "172.17.0.1"], &[]).unwrap(), ["fd00::3", "172.17.0.1"]);
        assert_eq!(chosen(&[], &["docker0", "10.0.0.0/8"]).unwrap(), ["fd00::3"]);
    }

    #[test]
    fn a_list_that_is_malformed_or_leaves_nothing_is_refused() {
        assert!(
            chosen(&["10.0.0.0/40"], &[]).unwrap_err().to_string().contains("not a CIDR range")
        );
        assert!(
            chosen(&["ib0"], &[])
                .unwrap_err()
                .to_string()
                .contains("this host has eth0 10.1.2.3/16")
        );
    }
}
