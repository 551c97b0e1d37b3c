//! Asks another host's kernel whether it is there, and whether one of its processes is.
//!
//! Each process holds two ports and never serves them. The *closed* one refuses every connection
//! for as long as the host is up. The *open* one refuses only once the process has ended.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use socket2::Socket;
use tagweave_common::{Context, Loss, Result};
use tagweave_host::{Endpoint, HOST_TIMEOUT, Network, Reach, dial};

/// How long the answers to one round of connections may take, and how much longer after each
/// silent one, since the way may be long.
const ROUND: Duration = Duration::from_millis(300);
/// Silence counts only over several rounds, since this process may itself have been stopped.
const SILENT_ROUNDS: u32 = 3;
/// Refusals at an address that has never shown life count only after so many rounds in a row.
const DOUBTFUL_ROUNDS: u32 = 8;

pub(super) struct Lifeline {
    network: Network,
    /// The addresses that have answered as a living process's do.
    proven: HashSet<IpAddr>,
    /// The first address of each host that has had a trial.
    tried: HashSet<IpAddr>,
    /// Whether the job itself runs on TCP. If not, a firewall may well stand before any host that
    /// has never shown life, and neither its silence nor its refusal is believed.
    tcp_gets_through: bool,
    ports: Ports,
    timeout: Duration,
    _held: [Socket; 2],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Ports {
    endpoint: Endpoint,
    loopback_only: bool,
    open: u16,
    closed: u16,
}

impl Lifeline {
    pub(super) fn new(context: &Context<'_>, tcp_gets_through: bool) -> Result<Self> {
        let network = Network::survey(context.parameters)?;
        let reach = if context.one_machine { Reach::Loopback } else { Reach::Everywhere };
        let (listener, open) = network.bind(reach, Some(1))?;
        let (holder, closed) = network.bind(reach, None)?;
        let ports = Ports {
            endpoint: network.endpoint(),
            loopback_only: context.one_machine,
            open,
            closed,
        };
        Ok(Self {
            network,
            proven: HashSet::new(),
            tried: HashSet::new(),
            tcp_gets_through,
            ports,
            timeout: context.parameters.get(&HOST_TIMEOUT),
            _held: [listener, holder],
        })
    }

    pub(super) fn ports(&self) -> Ports {
        self.ports.clone()
    }

    /// Whether a process id means the same to the owner of `ports`.
    pub(super) fn shares_pids_with(&self, ports: &Ports) -> bool {
        self.ports.endpoint.machine.shares_pids_with(&ports.endpoint.machine)
    }

    /// Whether it is unknown if probes reach the host of `ports`. It says so once for each host.
    pub(super) fn needs_trial(&mut self, ports: &Ports) -> bool {
        !self.tcp_gets_through
            && !self.network.is_local(&ports.endpoint)
            && self.routes_to(ports).first().is_some_and(|ip| self.tried.insert(*ip))
    }

    fn routes_to(&self, ports: &Ports) -> Vec<IpAddr> {
        let may_probe = self.network.is_local(&ports.endpoint)
            || !(ports.loopback_only || self.timeout.is_zero());
        if may_probe { self.network.routes_to(&ports.endpoint) } else { Vec::new() }
    }
}

impl Ports {
    pub(super) fn shares_host_with(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint
    }
}

/// The watch on one peer.
pub(super) struct Probe {
    /// Per address, the connections to the closed and to the open port.
    round: Vec<[io::Result<Socket>; 2]>,
    /// When the latest round started, or else the watch.
    round_started: Instant,
    judged: bool,
    /// The start of the first of the latest rounds that nobody answered, and their number.
    silent_since: Option<Instant>,
    silent_rounds: u32,
    refused_rounds: u32,
}

#[derive(PartialEq)]
enum Answer {
    Accepted,
    Refused,
    Nothing,
}

impl Probe {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            round: Vec::new(),
            round_started: now,
            judged: false,
            silent_since: None,
            silent_rounds: 0,
            refused_rounds: 0,
        }
    }

    pub(super) fn is_undecided(&self) -> bool {
        !self.judged || self.is_suspect()
    }

    fn is_suspect(&self) -> bool {
        self.silent_rounds + self.refused_rounds > 0
    }

    pub(super) fn is_under_way(&self) -> bool {
        !self.round.is_empty()
    }

    /// Sorts a round in progress first, then suspects, then whoever has waited longest for one.
    pub(super) fn turn(&self) -> (bool, bool, Instant) {
        (self.round.is_empty(), !self.is_suspect(), self.round_started)
    }

    /// Starts a round, or judges one that has had its time.
    pub(super) fn advance(
        &mut self,
        own: &mut Lifeline,
        ports: &Ports,
        now: Instant,
    ) -> Option<Loss> {
        if self.round.is_empty() {
            let knock = |ip| [ports.closed, ports.open].map(|port| dial(SocketAddr::new(ip, port)));
            self.round = own.routes_to(ports).into_iter().map(knock).collect();
            self.round_started = now;
            self.judged |= self.round.is_empty();
            return None;
        }
        let patience = ROUND * (1 + self.silent_rounds.min(SILENT_ROUNDS));
        if now - self.round_started < patience {
            return None;
        }
        self.judged = true;
        // Running out of descriptors here says nothing about the peer.
        let asked = self
            .round
            .iter()
            .flatten()
            .all(|attempt| attempt.as_ref().err().is_none_or(is_from_the_network));
        let routes = own.routes_to(ports);
        let answers = routes.iter().zip(self.round.drain(..).map(|pair| pair.map(answer)));
        let mut reached: Vec<_> =
            answers.filter(|(_, [closed, _])| *closed != Answer::Nothing).collect();
        // A firewall that rejects, or another machine, refuses both ports alike.
        let shows_life =
            |[closed, open]: &[Answer; 2]| *closed == Answer::Refused && *open != Answer::Refused;
        own.proven.extend(reached.iter().filter(|(_, pair)| shows_life(pair)).map(|(ip, _)| **ip));
        let sure = own.network.is_local(&ports.endpoint)
            || routes.iter().any(|ip| own.proven.contains(ip));
        if !own.network.is_local(&ports.endpoint) && sure {
            reached.retain(|(ip, _)| own.proven.contains(ip));
        }
        if !asked || !(sure || own.tcp_gets_through) {
            (self.silent_since, self.silent_rounds) = (None, 0);
            return None;
        }
        if !reached.is_empty() {
            let refused = reached.iter().all(|(_, [_, open])| *open == Answer::Refused);
            self.refused_rounds = if refused { self.refused_rounds + 1 } else { 0 };
            (self.silent_since, self.silent_rounds) = (None, 0);
            return (self.refused_rounds >= if sure { 1 } else { DOUBTFUL_ROUNDS })
                .then_some(Loss::Exited);
        }
        self.silent_rounds += 1;
        let silence = now - *self.silent_since.get_or_insert(self.round_started);
        (self.silent_rounds >= SILENT_ROUNDS && !own.timeout.is_zero() && silence >= own.timeout)
            .then(|| {
                let tried: Vec<String> =
                    own.routes_to(ports).iter().map(IpAddr::to_string).collect();
                Loss::Failed(format!(
                    "is on a host that has not answered at {} for {} s (`pml_base_host_timeout`)",
                    tried.join(" or "),
                    silence.as_secs()
                ))
            })
    }
}

fn is_from_the_network(cause: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(
        cause.kind(),
        ConnectionRefused | HostUnreachable | NetworkUnreachable | NetworkDown | AddrNotAvailable
    )
}

fn answer(attempt: io::Result<Socket>) -> Answer {
    let connected = attempt.and_then(|socket| {
        // A reset leaves no state behind on either host.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.take_error()?.map_or_else(|| socket.peer_addr(), Err)
    });
    match connected {
        Ok(_) => Answer::Accepted,
        Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => Answer::Refused,
        Err(_) => Answer::Nothing,
    }
}
