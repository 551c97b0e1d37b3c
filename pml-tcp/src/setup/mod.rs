//! Makes connections: the handshakes under way, at the end that [`dial`]s and the one that [`listen`]s.
//!
//! When two processes dial each other at once, the lower one's connection is kept.

mod dial;
mod listen;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use slab::Slab;
use socket2::Socket;
use tagweave_common::{Context, Error, Log, Loss, PeerId, Result};
use tagweave_host::{Network, Reach, explain};

use self::dial::Dial;
use self::listen::spare;
use crate::Address;
use crate::handshake::{Challenge, Secret};
use crate::socket::{Poller, Source, tune};

/// How long one address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

pub(crate) enum Outcome {
    Connected(Socket),
    Unreachable(Loss),
}

pub(crate) struct Setup {
    me: PeerId,
    network: Network,
    listener: Socket,
    port: u16,
    reach: Reach,
    secret: Secret,
    handshakes: Slab<Handshake>,
    dials: HashMap<PeerId, Dial>,
    outcomes: VecDeque<(PeerId, Outcome)>,
    /// Given up when the program has used all other descriptors, to tell a caller so.
    spare: Option<Socket>,
    log: Log,
}

struct Handshake {
    socket: Socket,
    step: Step,
    /// What has come of the message that `step` waits for.
    received: Vec<u8>,
}

/// The message that a handshake waits for.
#[derive(Clone, Copy)]
enum Step {
    Hello {
        challenge: Challenge,
        since: Instant,
    },
    Challenge {
        peer: PeerId,
        to: SocketAddr,
    },
    Verdict {
        peer: PeerId,
        to: SocketAddr,
        challenge: Challenge,
    },
    /// None: the caller is about to get its verdict.
    Proven,
}

impl Step {
    fn dialled(&self) -> Option<PeerId> {
        match *self {
            Self::Challenge { peer, .. } | Self::Verdict { peer, .. } => Some(peer),
            Self::Hello { .. } | Self::Proven => None,
        }
    }
}

impl Setup {
    pub(crate) fn new(context: &Context<'_>, poller: &Poller) -> Result<Self> {
        let network = Network::survey(context.parameters)?;
        let reach = if context.one_machine { Reach::Loopback } else { Reach::Everywhere };
        let (listener, port) = network.bind(reach, Some(i32::MAX))?;
        poller
            .add(&listener, Source::Listener)
            .map_err(|cause| Error::system("watch a TCP port", cause))?;
        Ok(Self {
            me: context.me,
            network,
            listener,
            port,
            reach,
            secret: Secret(tagweave_host::random()?),
            handshakes: Slab::new(),
            dials: HashMap::new(),
            outcomes: VecDeque::new(),
            spare: spare(),
            log: context.log,
        })
    }

    pub(crate) fn address(&self) -> Address {
        Address { endpoint: self.network.endpoint(), port: self.port, secret: self.secret }
    }

    /// Listens beyond loopback if this peer needs that, and describes the way to it.
    pub(crate) fn prepare_for(&mut self, address: &Address, poller: &Poller) -> Result<String> {
        let routes: Vec<String> = self.routes(address).iter().map(ToString::to_string).collect();
        if routes.is_empty() {
            return Err(Error::unavailable(
                "it offers no address that this host does not have itself (see `pml_tcp_if_include`)",
            ));
        }
        if self.reach == Reach::Loopback && !self.network.is_local(&address.endpoint) {
            self.widen(poller)
                .map_err(|cause| Error::system("listen for other hosts", explain(cause)))?;
        }
        Ok(format!("tcp, at {}", routes.join(" or ")))
    }

    #[inline]
    pub(crate) fn is_dialling(&self) -> bool {
        !self.dials.is_empty() || !self.outcomes.is_empty()
    }

    pub(crate) fn next_outcome(&mut self) -> Option<(PeerId, Outcome)> {
        self.outcomes.pop_front()
    }

    /// Takes the next step of a handshake whose socket is ready.
    pub(crate) fn advance(
        &mut self,
        slot: usize,
        poller: &Poller,
        is_connected: impl Fn(PeerId) -> bool,
    ) {
        let Some(step) = self.handshakes.get(slot).map(|handshake| handshake.step) else { return };
        let outcome = match step {
            Step::Hello { challenge, .. } => {
                self.take_hello(slot, &challenge, poller, is_connected)
            }
            Step::Challenge { peer, to } => self.take_challenge(slot, peer, to, poller),
            Step::Verdict { peer, challenge, .. } => {
                self.take_verdict(slot, peer, &challenge, poller)
            }
            Step::Proven => Ok(()),
        };
        match outcome {
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => {
                let step = self.handshakes[slot].step;
                self.close(slot, poller);
                match step {
                    Step::Verdict { peer, to, .. } if is_hang_up(&cause) => self.redial(peer, to),
                    Step::Challenge { peer, to } | Step::Verdict { peer, to, .. } => {
                        self.note_failure(peer, to, cause)
                    }
                    Step::Hello { .. } | Step::Proven => {}
                }
            }
            _ => {}
        }
        self.spare = self.spare.take().or_else(spare);
    }

    fn give_up(&mut self, peer: PeerId, why: String, poller: &Poller) {
        self.abandon(peer, poller);
        self.outcomes.push_back((peer, Outcome::Unreachable(Loss::Failed(why))));
    }

    fn succeed(&mut self, slot: usize, peer: PeerId, poller: &Poller) {
        let socket = self.handshakes.remove(slot).socket;
        if let Some(address) = socket.peer_addr().ok().and_then(|address| address.as_socket()) {
            self.log.say(format_args!(
                "has a TCP connection with {peer} at {}",
                address.ip().to_canonical()
            ));
        }
        self.abandon(peer, poller);
        self.outcomes.push_back((peer, Outcome::Connected(socket)));
    }

    fn routes(&self, address: &Address) -> VecDeque<SocketAddr> {
        self.network
            .routes_to(&address.endpoint)
            .into_iter()
            .map(|ip| SocketAddr::new(ip, address.port))
            .collect()
    }

    fn begin(&mut self, socket: Socket, step: Step, poller: &Poller) -> io::Result<()> {
        tune(&socket)?;
        poller.add(&socket, Source::Handshake(self.handshakes.vacant_key()))?;
        self.handshakes.insert(Handshake { socket, step, received: Vec::new() });
        Ok(())
    }

    fn close_where(&mut self, poller: &Poller, picked: impl Fn(&Step) -> bool) {
        let slots: Vec<usize> = self
            .handshakes
            .iter()
            .filter(|(_, handshake)| picked(&handshake.step))
            .map(|(slot, _)| slot)
            .collect();
        slots.into_iter().for_each(|slot| self.close(slot, poller));
    }

    fn close(&mut self, slot: usize, poller: &Poller) {
        if let Some(handshake) = self.handshakes.try_remove(slot) {
            poller.remove(&handshake.socket);
        }
    }
}

impl Handshake {
    /// The next message, and not a byte more: frames may follow it.
    fn hear<T: Pod>(&mut self) -> io::Result<T> {
        let mut bytes = vec![0; size_of::<T>() - self.received.len()];
        let (count, _) = recv(&self.socket, &mut *bytes, RecvFlags::empty())?;
        if count == 0 {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        self.received.extend_from_slice(&bytes[..count]);
        let message = bytemuck::try_pod_read_unaligned(&self.received)
            .map_err(|_| io::ErrorKind::WouldBlock)?;
        self.received.clear();
        Ok(message)
    }
}

/// A new connection always has room for one of these.
fn say(socket: &Socket, message: &impl Pod) -> io::Result<()> {
    let whole =
        send(socket, bytemuck::bytes_of(message), SendFlags::NOSIGNAL) == Ok(size_of_val(message));
    if whole { Ok(()) } else { Err(io::ErrorKind::ConnectionAborted.into()) }
}

fn is_hang_up(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::ConnectionReset)
}

fn stranger() -> io::Error {
    io::Error::other("another program answers there")
}
