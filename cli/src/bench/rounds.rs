//! One round of each workload, written as a program that cares for speed would write it.
//!
//! Every round stamps its payloads and checks them, so a fast wrong answer is an error.

use std::ops::Range;

use tagweave::{Communicator, Error, Group, Rank, Result, Tag};

use super::workload::FOOTPRINT;
use super::{Kind, Workload};

const WINDOW: usize = 64;
const PAGE: usize = 4096;

const PING: Tag = Tag(1);
const STREAM: Tag = Tag(2);
const EXCHANGE: Tag = Tag(3);
const HANDSHAKE: Tag = Tag(30_000);

/// One of two ranks, and the memory that all its workloads share.
pub(super) struct Pair<'a> {
    world: &'a Communicator,
    group: Group,
    peer: Rank,
    leads: bool,
    outgoing: Area,
    incoming: Area,
}

impl<'a> Pair<'a> {
    pub fn new(world: &'a Communicator, workloads: &[Workload]) -> Self {
        let bytes = workloads.iter().map(|&workload| footprint(workload)).max().unwrap_or(0);
        Self {
            world,
            group: world.group(),
            peer: world.around(1),
            leads: world.rank() == Rank(0),
            outgoing: Area::filled(bytes, 1),
            incoming: Area::filled(bytes, 2),
        }
    }

    /// Runs the rounds with these numbers, and returns how many operations they held.
    pub fn run(
        &mut self,
        Workload { kind, argument }: Workload,
        rounds: Range<u64>,
    ) -> Result<usize> {
        match kind {
            Kind::Latency => repeat(rounds, 2, |round| self.ping_pong(argument, round as u8)),
            Kind::Rate | Kind::Bandwidth => {
                let window = window(argument);
                repeat(rounds, window, |round| self.stream(argument, window, round as u8))
            }
            Kind::Exchange => repeat(rounds, 1, |round| self.exchange(argument, round as u8)),
            Kind::Posted => repeat(rounds, argument, |round| self.posted(argument, round)),
            Kind::Unexpected => repeat(rounds, argument, |round| self.unexpected(argument, round)),
            Kind::Dup => repeat(rounds, 1, |_| self.world.dup()?.barrier()),
            Kind::Create => repeat(rounds, 1, |_| self.create().map(drop)),
        }
    }

    pub fn create(&self) -> Result<Communicator> {
        self.world.session().create_from_group(&self.group, "tagweave bench")
    }

    /// Each side returns the bytes that it has just received, so every message is fresh data.
    fn ping_pong(&mut self, bytes: usize, stamp: u8) -> Result<()> {
        let (ball, last) = (self.incoming.first::<u8>(bytes), bytes - 1);
        if self.leads {
            (ball[0], ball[last]) = (stamp, stamp);
            self.world.send(ball, self.peer, PING)?;
            self.world.receive(ball, self.peer, PING)?;
            require(ball[last] == !stamp)
        } else {
            self.world.receive(ball, self.peer, PING)?;
            ball[last] = !ball[0];
            self.world.send(ball, self.peer, PING)
        }
    }

    /// A window of non-blocking messages, each with a buffer of its own.
    fn stream(&mut self, bytes: usize, window: usize, first_stamp: u8) -> Result<()> {
        let stamp = |position: usize| first_stamp.wrapping_add(position as u8);
        if self.leads {
            let messages = self.outgoing.first::<u8>(bytes * window).chunks_exact_mut(bytes);
            self.world.scope(|scope| {
                for (position, message) in messages.enumerate() {
                    message[bytes - 1] = stamp(position);
                    scope.send(message, self.peer, STREAM)?;
                }
                Ok(())
            })?;
        } else {
            let area = self.incoming.first::<u8>(bytes * window);
            self.world.scope(|scope| {
                for message in area.chunks_exact_mut(bytes) {
                    scope.receive(message, self.peer, STREAM)?;
                }
                Ok(())
            })?;
            require((0..window).all(|at| area[(at + 1) * bytes - 1] == stamp(at)))?;
        }
        self.handshake(Rank(1))
    }

    /// Both sides send and receive at once, as in a halo exchange.
    fn exchange(&mut self, bytes: usize, stamp: u8) -> Result<()> {
        let (ours, theirs) = (self.outgoing.first::<u8>(bytes), self.incoming.first::<u8>(bytes));
        ours[bytes - 1] = stamp;
        self.world.send_receive(ours, self.peer, EXCHANGE, theirs, self.peer, EXCHANGE)?;
        require(theirs[bytes - 1] == stamp)
    }

    /// `depth` receives wait with distinct tags, and the messages come in another order.
    fn posted(&mut self, depth: usize, round: u64) -> Result<()> {
        let (world, peer) = (self.world, self.peer);
        if self.leads {
            self.handshake(Rank(1))?;
            return scattered(depth).try_for_each(|tag| world.send(&value(round, tag), peer, tag));
        }
        let slots = self.incoming.first::<u64>(depth);
        world.scope(|scope| {
            for (tag, slot) in tags().zip(&mut *slots) {
                scope.receive(slot, peer, tag)?;
            }
            world.send(&[0u8; 0], peer, HANDSHAKE)
        })?;
        require(tags().zip(slots).all(|(tag, slot)| *slot == value(round, tag)))
    }

    /// `depth` messages wait with distinct tags, and the receives come in another order.
    fn unexpected(&mut self, depth: usize, round: u64) -> Result<()> {
        let (world, peer) = (self.world, self.peer);
        if self.leads {
            let slots = self.outgoing.first::<u64>(depth);
            world.scope(|scope| {
                for (tag, slot) in tags().zip(slots) {
                    *slot = value(round, tag);
                    scope.send(slot, peer, tag)?;
                }
                world.send(&[0u8; 0], peer, HANDSHAKE)
            })?;
        } else {
            self.handshake(Rank(0))?;
            let mut received = 0u64;
            for tag in scattered(depth) {
                world.receive(&mut received, peer, tag)?;
                require(received == value(round, tag))?;
            }
        }
        self.handshake(Rank(1))
    }

    fn handshake(&self, from: Rank) -> Result<()> {
        if from == self.peer {
            self.world.receive(&mut [0u8; 0], from, HANDSHAKE).map(drop)
        } else {
            self.world.send(&[0u8; 0], self.peer, HANDSHAKE)
        }
    }
}

fn repeat(
    mut rounds: Range<u64>,
    operations_each: usize,
    round: impl FnMut(u64) -> Result<()>,
) -> Result<usize> {
    let operations = (rounds.end - rounds.start) as usize * operations_each;
    rounds.try_for_each(round).map(|()| operations)
}

fn window(bytes: usize) -> usize {
    WINDOW.min(FOOTPRINT / bytes)
}

fn footprint(Workload { kind, argument }: Workload) -> usize {
    match kind {
        Kind::Latency | Kind::Exchange => argument,
        Kind::Rate | Kind::Bandwidth => argument * window(argument),
        Kind::Posted | Kind::Unexpected => argument * size_of::<u64>(),
        Kind::Dup | Kind::Create => 0,
    }
}

fn tags() -> impl Iterator<Item = Tag> {
    (0..).map(Tag)
}

/// A fixed permutation of the tags below `depth`, which is a power of two.
fn scattered(depth: usize) -> impl Iterator<Item = Tag> {
    let mask = depth as u32 - 1;
    (0..=mask).map(move |at| Tag((at.wrapping_mul(2_654_435_761).wrapping_add(7) & mask) as i32))
}

fn value(round: u64, tag: Tag) -> u64 {
    round + tag.0 as u64
}

fn require(intact: bool) -> Result<()> {
    if intact {
        return Ok(());
    }
    Err(Error::System("a payload arrived wrong; `tagweave validate` narrows it down".into()))
}

/// Memory that starts on a page and has been touched.
struct Area {
    bytes: Vec<u8>,
    start: usize,
}

impl Area {
    fn filled(len: usize, byte: u8) -> Self {
        let bytes = vec![byte; len + PAGE];
        Self { start: bytes.as_ptr().align_offset(PAGE), bytes }
    }

    fn first<T: tagweave::Pod>(&mut self, count: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.bytes[self.start..][..count * size_of::<T>()])
    }
}
