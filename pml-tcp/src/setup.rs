//! Makes connections: listens, dials every address that may lead to a peer, and shakes hands.
//!
//! When two processes dial each other at once, the lower one's connection is kept.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::process::{Resource, getrlimit};
use slab::Slab;
use socket2::Socket;
use tagweave_common::{Context, Error, Log, Loss, PeerId, Result};
use tagweave_host::{Network, Reach, explain, with_descriptor};

use crate::Address;
use crate::handshake::{Challenge, Hello, Ruling, Secret, Verdict};
use crate::socket::{Poller, Source, tune};

/// How long one address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// How long another host's refusals are tried again. It may not yet listen beyond loopback.
const PERSISTENCE: Duration = Duration::from_secs(3);
/// The most connections that may be waiting to prove the secret. The oldest makes room.
const MOST_STRANGERS: u64 = 256;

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

/// The effort to reach one peer.
struct Dial {
    address: Address,
    untried: VecDeque<SocketAddr>,
    failures: Vec<String>,
    began: Instant,
    /// When to try another address; never, while a hello is out or the peer's own dial is awaited.
    next_try: Option<Instant>,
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

    pub(crate) fn dial(&mut self, peer: PeerId, address: Address, poller: &Poller) {
        let (untried, now) = (self.routes(&address), Instant::now());
        self.dials.insert(
            peer,
            Dial { address, untried, failures: Vec::new(), began: now, next_try: Some(now) },
        );
        self.run_timers(poller);
    }

    #[inline]
    pub(crate) fn is_dialling(&self) -> bool {
        !self.dials.is_empty() || !self.outcomes.is_empty()
    }

    pub(crate) fn has_timers(&self) -> bool {
        !self.outcomes.is_empty() || self.dials.values().any(|dial| dial.next_try.is_some())
    }

    pub(crate) fn next_outcome(&mut self) -> Option<(PeerId, Outcome)> {
        self.outcomes.pop_front()
    }

    /// Stops dialling a peer.
    pub(crate) fn abandon(&mut self, peer: PeerId, poller: &Poller) {
        self.dials.remove(&peer);
        self.close_where(poller, |step| step.dialled() == Some(peer));
    }

    /// Dials the addresses whose turn has come, and gives up where none is left.
    pub(crate) fn run_timers(&mut self, poller: &Poller) {
        let is_due = |dial: &Dial| dial.next_try.is_some_and(|time| time <= Instant::now());
        while let Some((&peer, dial)) = self.dials.iter_mut().find(|(_, dial)| is_due(dial)) {
            if let Some(to) = dial.untried.pop_front() {
                dial.next_try = Some(Instant::now() + HEAD_START);
                if let Err(cause) = tagweave_host::dial(to)
                    .and_then(|socket| self.begin(socket, Step::Challenge { peer, to }, poller))
                {
                    self.note_failure(peer, to, cause);
                }
            } else if self
                .handshakes
                .iter()
                .any(|(_, handshake)| handshake.step.dialled() == Some(peer))
            {
                // A peer that computes answers late. The kernel ends an attempt that leads nowhere.
                dial.next_try = None;
            } else {
                self.start_over(peer);
            }
        }
    }

    /// Greets the connections that have come.
    pub(crate) fn accept(&mut self, poller: &Poller) {
        let most =
            MOST_STRANGERS.min(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4).max(1);
        for _ in 0..most {
            let accept = || self.listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
            let socket = match with_descriptor(accept) {
                Ok((socket, _)) => socket,
                Err(cause)
                    if Errno::from_io_error(&cause) == Some(Errno::MFILE)
                        && (self.spare.take().is_some()
                            || self.drop_stranger(0, HEAD_START, poller)) =>
                {
                    continue;
                }
                Err(_) => break,
            };
            self.drop_stranger(most as usize - 1, Duration::ZERO, poller);
            let Ok(nonce) = tagweave_host::random() else { continue };
            let challenge = self.secret.challenge(nonce);
            // A connection that fails here is dialled again, if it was a peer's.
            let _ = say(&socket, &challenge).and_then(|()| {
                self.begin(socket, Step::Hello { challenge, since: Instant::now() }, poller)
            });
        }
        self.spare = self.spare.take().or_else(spare);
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

    fn take_challenge(
        &mut self,
        slot: usize,
        peer: PeerId,
        to: SocketAddr,
        poller: &Poller,
    ) -> io::Result<()> {
        let (handshake, dial) =
            (&mut self.handshakes[slot], self.dials.get_mut(&peer).ok_or_else(stranger)?);
        let challenge: Challenge = handshake.hear()?;
        let hello = dial.address.secret.hello(&challenge, self.me).ok_or_else(stranger)?;
        handshake.step = Step::Verdict { peer, to, challenge };
        say(&handshake.socket, &hello)?;
        dial.next_try = None;
        self.close_where(
            poller,
            |step| matches!(step, Step::Challenge { peer: other, .. } if *other == peer),
        );
        Ok(())
    }

    fn take_hello(
        &mut self,
        slot: usize,
        challenge: &Challenge,
        poller: &Poller,
        is_connected: impl Fn(PeerId) -> bool,
    ) -> io::Result<()> {
        let hello: Hello = self.handshakes[slot].hear()?;
        let peer = self.secret.caller(challenge, &hello).ok_or_else(stranger)?;
        // It has proved itself, and is no longer a stranger to drop.
        self.handshakes[slot].step = Step::Proven;
        let is_own_hello =
            |step: &Step| matches!(step, Step::Verdict { peer: other, .. } if *other == peer);
        let own_wins = self.me < peer
            && self.handshakes.iter().any(|(_, handshake)| is_own_hello(&handshake.step));
        let ruling = if own_wins || is_connected(peer) {
            Ruling::Duplicate
        } else if self.recover_spare(poller) {
            Ruling::Welcome
        } else {
            Ruling::Full
        };
        say(&self.handshakes[slot].socket, &self.secret.verdict(challenge, ruling))?;
        match ruling {
            Ruling::Welcome => self.succeed(slot, peer, poller),
            Ruling::Duplicate => self.close(slot, poller),
            Ruling::Full => {
                self.close(slot, poller);
                self.give_up(
                    peer,
                    format!("cannot be let in: {}", explain(Errno::MFILE.into())),
                    poller,
                );
            }
        }
        Ok(())
    }

    fn take_verdict(
        &mut self,
        slot: usize,
        peer: PeerId,
        challenge: &Challenge,
        poller: &Poller,
    ) -> io::Result<()> {
        let verdict: Verdict = self.handshakes[slot].hear()?;
        let dial = self.dials.get(&peer).ok_or_else(stranger)?;
        match dial.address.secret.ruling(challenge, &verdict).ok_or_else(stranger)? {
            Ruling::Welcome => self.succeed(slot, peer, poller),
            // The peer's own connection has its hello on the way.
            Ruling::Duplicate => self.close(slot, poller),
            Ruling::Full => self.give_up(
                peer,
                "has run out of file descriptors (raise `ulimit -n`)".into(),
                poller,
            ),
        }
        Ok(())
    }

    fn give_up(&mut self, peer: PeerId, why: String, poller: &Poller) {
        self.abandon(peer, poller);
        self.outcomes.push_back((peer, Outcome::Unreachable(Loss::Failed(why))));
    }

    /// Makes sure of the spare descriptor, at a stranger's cost if need be.
    fn recover_spare(&mut self, poller: &Poller) -> bool {
        self.spare = self.spare.take().or_else(spare);
        if self.spare.is_none() && self.drop_stranger(0, Duration::ZERO, poller) {
            self.spare = spare();
        }
        self.spare.is_some()
    }

    /// The peer itself answered and then hung up, as a listener with too many strangers does.
    fn redial(&mut self, peer: PeerId, to: SocketAddr) {
        if let Some(dial) = self.dials.get_mut(&peer) {
            dial.untried.push_front(to);
            dial.next_try = Some(Instant::now());
        }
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

    fn note_failure(&mut self, peer: PeerId, to: SocketAddr, cause: io::Error) {
        let Some(dial) = self.dials.get_mut(&peer) else { return };
        dial.next_try = Some(Instant::now());
        if cause.kind() == io::ErrorKind::ConnectionRefused
            && self.network.is_local(&dial.address.endpoint)
        {
            self.dials.remove(&peer);
            return self.outcomes.push_back((peer, Outcome::Unreachable(Loss::Exited)));
        }
        dial.failures.push(format!("{to}: {}", explain(cause)));
    }

    /// Every address has failed.
    fn start_over(&mut self, peer: PeerId) {
        let Some(mut dial) = self.dials.remove(&peer) else { return };
        if dial.began.elapsed() < PERSISTENCE {
            let (untried, next_try) =
                (self.routes(&dial.address), Some(Instant::now() + HEAD_START));
            self.dials.insert(peer, Dial { untried, next_try, failures: Vec::new(), ..dial });
        } else {
            dial.failures.dedup();
            let why = format!("cannot be reached over TCP; tried {}", dial.failures.join("; "));
            self.outcomes.push_back((peer, Outcome::Unreachable(Loss::Failed(why))));
        }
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

    /// Drops the oldest unproven connection if there are more than `allowed` and it has had `time`.
    fn drop_stranger(&mut self, allowed: usize, time: Duration, poller: &Poller) -> bool {
        let strangers =
            self.handshakes.iter().filter_map(|(slot, handshake)| match handshake.step {
                Step::Hello { since, .. } => Some((since, slot)),
                _ => None,
            });
        let strangers: Vec<_> = strangers.collect();
        let oldest = strangers
            .iter()
            .min()
            .filter(|(since, _)| strangers.len() > allowed && since.elapsed() >= time);
        oldest.map(|&(_, slot)| self.close(slot, poller)).is_some()
    }

    fn widen(&mut self, poller: &Poller) -> io::Result<()> {
        self.accept(poller);
        poller.remove(&self.listener);
        self.listener.shutdown(std::net::Shutdown::Read)?;
        (self.listener, _) =
            self.network.bind_port(Reach::Everywhere, self.port, Some(i32::MAX))?;
        self.reach = Reach::Everywhere;
        poller.add(&self.listener, Source::Listener)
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

fn spare() -> Option<Socket> {
    with_descriptor(|| Socket::new(socket2::Domain::UNIX, socket2::Type::DGRAM, None)).ok()
}
