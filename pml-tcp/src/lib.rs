//! A [`Link`] on TCP: one connection per pair of processes, made on first use.

mod flusher;
mod handshake;
mod input;
mod output;
mod setup;
mod silence;
mod socket;

use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tagweave_common::parameters::Spec;
use tagweave_common::{Arm, Context, Effort, Error, Parameter, Peer, PeerId, PeerMap, Result};
use tagweave_engine::{Frame, Link, Route, Sink, Written};
use tagweave_host::{Endpoint, HOST_TIMEOUT};

use crate::flusher::Flusher;
use crate::handshake::Secret;
use crate::input::Input;
use crate::output::Output;
use crate::setup::{Outcome, Setup};
use crate::silence::Silence;
use crate::socket::{Poller, Source};

static EAGER_LIMIT: Parameter<usize> = Parameter::size(
    "pml_tcp_eager_limit",
    0,
    1 << 30,
    "1m",
    "The longest message that tcp sends before its receive is known",
);

/// How much one read takes when it is not into a user's buffer.
const SCRATCH: usize = 64 << 10;
/// After this many empty polls, only one quick poll in `QUIET_STRIDE` makes a system call, so
/// that idle connections do not slow shared memory down.
const QUIET_AFTER: u32 = 4096;
const QUIET_STRIDE: u32 = 16;
/// How long a lost peer's connection may stay silent before nothing more is expected from it.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// The TCP link.
pub struct Tcp {
    poller: Poller,
    setup: Setup,
    silence: Silence,
    remotes: PeerMap<Remote>,
    connections: usize,
    /// The peer that was heard last. Reading from it on a guess saves asking which one is ready.
    recent: Option<PeerId>,
    empty_polls: u32,
    /// Counts polls: writes with none between them are a burst.
    round: u64,
    /// The peers that have held frames, and those that a write found no room for.
    holding: Vec<PeerId>,
    blocked: Vec<PeerId>,
    flusher: Flusher,
    scratch: Box<[u8]>,
    eager_limit: usize,
}

#[derive(Clone, Serialize, Deserialize)]
struct Address {
    endpoint: Endpoint,
    port: u16,
    secret: Secret,
}

#[derive(Default)]
struct Remote {
    /// Until a connection is started.
    address: Option<Address>,
    connection: Option<Connection>,
}

struct Connection {
    input: Input,
    output: Output,
    /// Whether the peer is in the link's list of that name.
    holding: bool,
    blocked: bool,
    /// Whether the poller reports room to write.
    watching_room: bool,
    ended: bool,
    /// When the peer was given up.
    lost_at: Option<Instant>,
}

impl Link for Tcp {
    const SPANS_NODES: bool = true;

    fn parameters() -> Vec<&'static Spec> {
        [vec![&EAGER_LIMIT.spec], tagweave_host::parameters()].concat()
    }

    fn open(context: &Context<'_>) -> Result<Self> {
        let poller = Poller::new().map_err(|cause| {
            Error::system("make an epoll descriptor", tagweave_host::explain(cause))
        })?;
        Ok(Self {
            setup: Setup::new(context, &poller)?,
            silence: Silence::new(context.parameters.get(&HOST_TIMEOUT)),
            poller,
            remotes: PeerMap::default(),
            connections: 0,
            recent: None,
            empty_polls: 0,
            round: 0,
            holding: Vec::new(),
            blocked: Vec::new(),
            flusher: Flusher::default(),
            scratch: vec![0; SCRATCH].into(),
            eager_limit: context.parameters.get(&EAGER_LIMIT),
        })
    }

    fn address(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.setup.address()).expect("plain data encodes")
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        vec![("tcp eager limit", format!("{} bytes", self.eager_limit))]
    }

    fn add_peer(&mut self, peer: &Peer<'_>) -> Result<Option<Route>> {
        let address: Address = postcard::from_bytes(peer.address)
            .map_err(|cause| Error::system("read its TCP address", cause))?;
        let description = self.setup.prepare_for(&address, &self.poller)?;
        self.remotes.get_or_insert_with(peer.id, Remote::default).address = Some(address);
        Ok(Some(Route { eager_limit: self.eager_limit, description }))
    }

    #[inline]
    fn write(&mut self, peer: PeerId, frame: &mut Frame) -> Written {
        let Some(remote) = self.remotes.get_mut(peer) else { return Written::NotMine };
        let Some(connection) = &mut remote.connection else {
            if let Some(address) = remote.address.take() {
                self.setup.dial(peer, address, &self.poller);
            }
            return Written::Blocked;
        };
        let (written, holds) = connection.output.write(frame, self.round, &mut self.flusher);
        if holds && !std::mem::replace(&mut connection.holding, true) {
            self.holding.push(peer);
        }
        if connection.blocked != (written == Written::Blocked) {
            connection.blocked = !connection.blocked;
            self.blocked.retain(|other| *other != peer);
            self.blocked.extend(connection.blocked.then_some(peer));
        }
        self.empty_polls = 0;
        written
    }

    #[inline]
    fn push(&mut self, sink: &mut impl Sink) {
        self.round += 1;
        if !self.holding.is_empty() {
            self.push_held(sink);
        }
    }

    #[inline(always)]
    fn poll(&mut self, effort: Effort, sink: &mut impl Sink) -> bool {
        (self.connections > 0 || effort == Effort::Thorough || self.setup.is_dialling())
            && self.poll_sockets(effort, sink)
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Arm {
        descriptors.push(self.poller.as_raw_fd());
        for &peer in self.blocked.iter().chain(&self.holding) {
            if let Some(connection) =
                self.remotes.get_mut(peer).and_then(|remote| remote.connection.as_mut())
            {
                connection.watch_room(peer, true, &self.poller);
            }
        }
        if self.setup.has_timers() { Arm::PollOnly } else { Arm::Sleep }
    }

    fn unflushed(&mut self) -> Vec<PeerId> {
        let owes = |remote: &Remote| {
            remote
                .connection
                .as_ref()
                .is_some_and(|connection| !connection.ended && !connection.output.is_acknowledged())
        };
        self.remotes.iter_mut().filter(|(_, remote)| owes(remote)).map(|(peer, _)| peer).collect()
    }

    fn drain(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        self.setup.abandon(peer, &self.poller);
        let heard = self.read(peer, sink);
        if let Some(connection) = self.connection(peer) {
            let since = *connection.lost_at.get_or_insert_with(Instant::now);
            if !connection.ended && (heard || since.elapsed() < LAST_WORDS) {
                return false;
            }
        }
        if let Some(connection) = self.remotes.remove(peer).and_then(|remote| remote.connection) {
            self.poller.remove(connection.input.socket());
            self.connections -= 1;
        }
        self.holding.retain(|other| *other != peer);
        self.blocked.retain(|other| *other != peer);
        true
    }
}

impl Tcp {
    fn connection(&mut self, peer: PeerId) -> Option<&mut Connection> {
        self.remotes.get_mut(peer)?.connection.as_mut()
    }

    #[inline(never)]
    fn poll_sockets(&mut self, effort: Effort, sink: &mut impl Sink) -> bool {
        self.push(sink);
        self.empty_polls = self.empty_polls.saturating_add(1);
        let thorough = effort == Effort::Thorough || self.setup.is_dialling();
        if !thorough
            && self.empty_polls > QUIET_AFTER
            && !self.round.is_multiple_of(QUIET_STRIDE.into())
        {
            return false;
        }
        let mut moved = self.recent.is_some_and(|peer| self.read(peer, sink));
        if thorough
            || self.recent.is_none()
            || (self.connections > 1 && (!moved || self.round.is_multiple_of(4)))
        {
            moved |= self.poll_all(sink);
        }
        if thorough && self.silence.is_due() {
            self.report_silent(sink);
        }
        if moved {
            self.empty_polls = 0;
        }
        moved
    }

    fn poll_all(&mut self, sink: &mut impl Sink) -> bool {
        let mut moved = false;
        for source in self.poller.ready() {
            match source {
                Source::Connection(peer) => {
                    moved |= self.read(peer, sink);
                    if let Some(connection) =
                        self.remotes.get_mut(peer).and_then(|remote| remote.connection.as_mut())
                    {
                        connection.watch_room(peer, false, &self.poller);
                    }
                }
                Source::Listener => self.setup.accept(&self.poller),
                Source::Handshake(slot) => {
                    let remotes = &self.remotes;
                    self.setup.advance(slot, &self.poller, |peer| {
                        remotes.get(peer).is_some_and(|remote| remote.connection.is_some())
                    });
                    moved |= self.take_outcomes(sink);
                }
            }
        }
        self.setup.run_timers(&self.poller);
        self.take_outcomes(sink) | moved
    }

    #[cold]
    fn report_silent(&mut self, sink: &mut impl Sink) {
        for (peer, remote) in self.remotes.iter_mut() {
            if let Some(connection) = &remote.connection
                && let Some(loss) = self.silence.judge(connection.input.socket())
            {
                sink.broken(peer, loss);
            }
        }
    }

    fn take_outcomes(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = false;
        while let Some((peer, outcome)) = self.setup.next_outcome() {
            any = true;
            match outcome {
                Outcome::Connected(socket) => {
                    self.poller.watch(&socket, Source::Connection(peer), false);
                    self.silence.watch(&socket);
                    let socket = std::sync::Arc::new(socket);
                    let (input, output) = (Input::new(socket.clone()), Output::new(socket));
                    let connection = Connection {
                        input,
                        output,
                        holding: false,
                        blocked: false,
                        watching_room: false,
                        ended: false,
                        lost_at: None,
                    };
                    self.remotes.get_or_insert_with(peer, Remote::default).connection =
                        Some(connection);
                    self.connections += 1;
                }
                Outcome::Unreachable(loss) => sink.broken(peer, loss),
            }
        }
        any
    }

    /// Delivers what has come from one peer. Returns whether anything had.
    #[inline]
    fn read(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        let connection = self.remotes.get_mut(peer).and_then(|remote| remote.connection.as_mut());
        let Some(connection) = connection.filter(|connection| !connection.ended) else {
            return false;
        };
        match connection.input.read(peer, &mut self.scratch, sink) {
            Ok(false) => false,
            Ok(true) => {
                self.recent = Some(peer);
                true
            }
            Err(loss) => {
                connection.ended = true;
                self.poller.remove(connection.input.socket());
                sink.broken(peer, loss);
                true
            }
        }
    }

    #[inline(never)]
    fn push_held(&mut self, sink: &mut impl Sink) {
        self.holding.retain(|&peer| {
            let Some(connection) =
                self.remotes.get_mut(peer).and_then(|remote| remote.connection.as_mut())
            else {
                return false;
            };
            connection.holding = !connection.output.push();
            if !connection.holding {
                sink.flushed(peer);
            }
            connection.holding
        });
    }
}

impl Connection {
    fn watch_room(&mut self, peer: PeerId, wanted: bool, poller: &Poller) {
        if std::mem::replace(&mut self.watching_room, wanted) != wanted && !self.ended {
            poller.watch(self.input.socket(), Source::Connection(peer), wanted);
        }
    }
}
