//! Holds the engine to a reference matcher, with two senders and bytes that arrive at random.

#![allow(unsafe_code)]

mod network;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tagweave_common::*;
use tagweave_engine::Engine;

use crate::network::*;

const GUARD: u8 = 0xee;

/// MPI's matching rules, as plainly as they can be written.
#[derive(Default)]
struct Reference {
    posted: Vec<(Pattern, usize)>,
    unexpected: Vec<(Envelope, usize)>,
    /// The message of each receive.
    matches: HashMap<usize, usize>,
}

impl Reference {
    fn arrive(&mut self, envelope: Envelope, message: usize) {
        match self.posted.iter().position(|(pattern, _)| pattern.accepts(&envelope)) {
            Some(at) => drop(self.matches.insert(self.posted.remove(at).1, message)),
            None => self.unexpected.push((envelope, message)),
        }
    }

    fn post(&mut self, pattern: Pattern, receive: usize) {
        match self.find(&pattern) {
            Some(at) => drop(self.matches.insert(receive, self.unexpected.remove(at).1)),
            None => self.posted.push((pattern, receive)),
        }
    }

    fn find(&self, pattern: &Pattern) -> Option<usize> {
        self.unexpected.iter().position(|(envelope, _)| pattern.accepts(envelope))
    }
}

#[derive(Clone, Debug)]
enum Step {
    Send { envelope: Envelope, len: usize, synchronous: bool },
    Receive { pattern: Pattern, capacity: usize, way: Way },
    Cancel(prop::sample::Index),
    Arrive { from: u32, to: u32, bytes: usize },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Post,
    Claim,
    /// With patience, while this many bytes arrive from each sender.
    Await(usize),
}

struct SentMessage {
    envelope: Envelope,
    bytes: Vec<u8>,
    lent: Vec<u8>,
    synchronous: bool,
    outcome: Option<Result<Status, Fault>>,
}

struct PostedReceive {
    memory: Vec<u8>,
    handle: Option<Handle>,
    outcome: Option<Result<Status, Fault>>,
}

/// Rank 0 receives; ranks 1 and 2 send.
struct World {
    engines: Vec<Engine<Simulated>>,
    network: Arc<Mutex<Network>>,
    reference: Reference,
    sends: Vec<SentMessage>,
    in_flight: [VecDeque<usize>; 3],
    receives: Vec<PostedReceive>,
}

impl World {
    fn new(budget: usize) -> Self {
        let (engines, network) = job(3, budget);
        Self {
            engines,
            network,
            reference: Reference::default(),
            sends: Vec::new(),
            in_flight: Default::default(),
            receives: Vec::new(),
        }
    }

    fn step(&mut self, step: Step) {
        match step {
            Step::Send { envelope, len, synchronous } => self.send(envelope, len, synchronous),
            Step::Receive { pattern, capacity, way } => self.receive(pattern, capacity, way),
            Step::Cancel(_) if self.receives.is_empty() => {}
            Step::Cancel(index) => {
                let receive = index.index(self.receives.len());
                if let PostedReceive { handle: Some(handle), outcome: None, .. } =
                    self.receives[receive]
                {
                    self.engines[0].cancel(handle, Token(receive as u32));
                    self.reference.posted.retain(|(_, posted)| *posted != receive);
                    self.progress(0);
                }
            }
            Step::Arrive { from, to, bytes } => drop(self.arrive(from, to, bytes)),
        }
    }

    fn send(&mut self, envelope: Envelope, len: usize, synchronous: bool) {
        let (number, from) = (self.sends.len(), envelope.source.index());
        let bytes: Vec<u8> = (0..len).map(|at| (number * 31 + at) as u8).collect();
        let lent = bytes.clone();
        // SAFETY: the bytes live as long as the engines.
        let buffer = unsafe { SendBuffer::contiguous(lent.as_ptr(), len) };
        let mode = if synchronous { SendMode::Synchronous } else { SendMode::Standard };
        let (engine, token) = (&mut self.engines[from], Token(number as u32));
        let sent = if !synchronous && engine.inject(peer(0), &envelope, &lent) {
            Ok(Sent::Done)
        } else {
            engine.send(&SendOp { peer: peer(0), envelope, buffer, mode, awaited: false, token })
        };
        assert!(!synchronous || sent == Ok(Sent::Posted));
        self.sends.push(SentMessage {
            envelope,
            bytes,
            lent,
            synchronous,
            outcome: (sent == Ok(Sent::Done)).then(|| Ok(Status::default())),
        });
        self.in_flight[from].push_back(number);
    }

    fn receive(&mut self, pattern: Pattern, capacity: usize, way: Way) {
        let waiting =
            self.reference.find(&pattern).map(|at| self.status(self.reference.unexpected[at].1));
        assert_eq!(self.engines[0].probe(&pattern, None), Ok(waiting));
        let (mut memory, token) = (vec![GUARD; capacity + 8], Token(self.receives.len() as u32));
        // SAFETY: the memory lives as long as the engines.
        let buffer = unsafe { RecvBuffer::contiguous(memory.as_mut_ptr(), capacity) };
        let patience = match way {
            Way::Await(bytes) => {
                (1..3).for_each(|from| self.let_through(from, 0, bytes));
                2
            }
            Way::Post | Way::Claim => 0,
        };
        let engine = &mut self.engines[0];
        let received =
            match (way == Way::Claim).then(|| engine.claim(&pattern, None).unwrap()).flatten() {
                Some(found) => engine.receive_claimed(found.handle, buffer, token),
                None => engine.receive(&RecvOp { pattern, peer: None, buffer, patience, token }),
            };
        let (handle, outcome) = match received {
            Ok(Received::Posted(handle)) => (Some(handle), None),
            Ok(Received::Done(status)) => (None, Some(Ok(status))),
            Err(fault) => (None, Some(Err(fault))),
        };
        self.reference.post(pattern, self.receives.len());
        self.receives.push(PostedReceive { memory, handle, outcome });
        if patience > 0 {
            self.progress(0);
        }
    }

    fn let_through(&mut self, from: u32, to: u32, bytes: usize) {
        if let Some(wire) = self.network.lock().unwrap().wires.get_mut(&(from, to)) {
            wire.arrived = bytes.min(wire.bytes.len());
        }
    }

    fn arrive(&mut self, from: u32, to: u32, bytes: usize) -> bool {
        self.let_through(from, to, bytes);
        self.progress(to as usize)
    }

    fn progress(&mut self, rank: usize) -> bool {
        let mut events = Events::default();
        let moved = self.engines[rank].progress(Effort::Thorough, &mut events);
        for envelope in std::mem::take(&mut self.network.lock().unwrap().seen) {
            let message = self.in_flight[envelope.source.index()].pop_front().unwrap();
            assert_eq!(envelope, self.sends[message].envelope, "a message overtook another");
            self.reference.arrive(envelope, message);
        }
        for Completion { token: Token(number), result } in events.completions {
            let number = number as usize;
            let outcome = if rank == 0 {
                &mut self.receives[number].outcome
            } else {
                &mut self.sends[number].outcome
            };
            assert_eq!(outcome.replace(result), None, "it completed twice");
            if rank != 0 {
                // As a program may, now that the send is complete.
                self.sends[number].lent.fill(0);
            }
            let matched = self.reference.matches.values().any(|message| *message == number);
            assert!(
                rank == 0 || !self.sends[number].synchronous || matched,
                "a synchronous send completed unmatched"
            );
        }
        assert!(
            events.notices.iter().all(|notice| matches!(notice, Notice::Drained(_))),
            "{:?}",
            events.notices
        );
        moved
    }

    fn settle(&mut self, senders: &[u32]) {
        while senders.iter().fold(false, |moved, &other| {
            moved | self.arrive(other, 0, usize::MAX) | self.arrive(0, other, usize::MAX)
        }) {}
    }

    /// Receives whatever waits.
    fn sweep(&mut self) {
        while let Some(&(envelope, _)) = self.reference.unexpected.first() {
            self.receive(
                Pattern {
                    cid: LocalCid(envelope.cid.0),
                    source: None,
                    tag: TagFilter::Exactly(envelope.tag),
                },
                1000,
                Way::Post,
            );
        }
    }

    fn status(&self, message: usize) -> Status {
        let SentMessage { envelope, bytes, .. } = &self.sends[message];
        Status { source: envelope.source, tag: envelope.tag, len: bytes.len() }
    }

    /// Each receive got the message that the reference gave it, unless `lost` sent that.
    fn check(&self, lost: Option<u32>) {
        for (number, PostedReceive { memory, outcome, .. }) in self.receives.iter().enumerate() {
            let Some(&message) = self.reference.matches.get(&number) else {
                let waits = self.reference.posted.iter().any(|(_, posted)| *posted == number);
                assert_eq!(*outcome, (!waits).then_some(Err(Fault::Cancelled)));
                assert!(memory.iter().all(|byte| *byte == GUARD));
                continue;
            };
            let status = self.status(message);
            if Some(status.source.0) == lost
                && *outcome == Some(Err(Fault::PeerLost(peer(status.source.0))))
            {
                continue;
            }
            assert_eq!(*outcome, Some(Ok(status)));
            let (filled, rest) = memory.split_at(status.len.min(memory.len() - 8));
            assert_eq!(filled, &self.sends[message].bytes[..filled.len()]);
            assert!(rest.iter().all(|byte| *byte == GUARD));
        }
        let mut survivors = self.sends.iter().filter(|send| Some(send.envelope.source.0) != lost);
        assert!(survivors.all(|send| send.outcome == Some(Ok(Status::default()))));
    }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let len = || prop_oneof![0..40usize, EAGER_LIMIT - 2..EAGER_LIMIT + 3, 0..900usize];
    let way = || prop_oneof![Just(Way::Post), Just(Way::Claim), (0..400usize).prop_map(Way::Await)];
    let envelope = || {
        (0..2u32, 1..3u32, -2..5i32).prop_map(|(cid, source, tag)| Envelope {
            cid: RemoteCid(FIRST_CID + cid),
            source: Rank(source),
            tag: Tag(tag),
        })
    };
    let pattern = (envelope(), 0..3u8, 0..8u8).prop_map(|(like, source, tag)| Pattern {
        cid: LocalCid(like.cid.0),
        source: (source != 0).then_some(like.source),
        tag: [TagFilter::AnyUser, TagFilter::AnyInternal]
            .get(usize::from(tag))
            .copied()
            .unwrap_or(TagFilter::Exactly(like.tag)),
    });
    // Uneven weights make one queue or the other grow past the depth at which it is hashed.
    (1..8u32, 1..8u32).prop_flat_map(move |(sends, receives)| {
        let step = prop_oneof![
            sends => (envelope(), len(), 0..5u8).prop_map(|(envelope, len, mode)| Step::Send { envelope, len, synchronous: mode == 0 }),
            receives => (pattern.clone(), len(), way()).prop_map(|(pattern, capacity, way)| Step::Receive { pattern, capacity, way }),
            1 => any::<prop::sample::Index>().prop_map(Step::Cancel),
            8 => (1..3u32, 1..400usize).prop_map(|(from, bytes)| Step::Arrive { from, to: 0, bytes }),
            4 => (1..3u32, 1..400usize).prop_map(|(to, bytes)| Step::Arrive { from: 0, to, bytes }),
        ];
        prop::collection::vec(step, 0..400)
    })
}

fn budgets() -> impl Strategy<Value = usize> {
    prop::sample::select(vec![0, 4 << 10, 16 << 10, 1 << 20])
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_receive_gets_what_the_reference_gives_it(budget in budgets(), steps in steps()) {
        let mut world = World::new(budget);
        steps.into_iter().for_each(|step| world.step(step));
        world.settle(&[1, 2]);
        world.sweep();
        world.settle(&[1, 2]);
        world.check(None);
        prop_assert!(world.engines[0].unexpected_high_water() <= Some(budget));
    }

    #[test]
    fn a_sender_that_dies_at_any_byte_leaves_no_receive_hanging_or_wrong(budget in budgets(), steps in steps()) {
        let mut world = World::new(budget);
        steps.into_iter().for_each(|step| world.step(step));
        world.engines[0].lose_peer(peer(2));
        world.progress(0);
        world.settle(&[1]);
        world.sweep();
        world.settle(&[1]);
        world.check(Some(2));
    }

    #[test]
    fn no_bytes_from_a_peer_cause_a_panic(
        steps in steps(),
        frames in prop::collection::vec((0..4u32, 0..4u32, 0..11u8, prop_oneof![0..300u64, any::<u64>()]), 1..20),
    ) {
        let mut world = World::new(4 << 10);
        steps.into_iter().for_each(|step| world.step(step));
        for (to, from) in [(0, 1), (1, 0)] {
            let mut network = world.network.lock().unwrap();
            let wire = network.wires.entry((from, to)).or_default();
            for &(transfer, send, kind, len) in &frames {
                wire.bytes.extend([transfer, 1, 0, send].iter().flat_map(|word| word.to_ne_bytes()));
                wire.bytes.extend((len << 8 | u64::from(kind)).to_ne_bytes());
            }
            wire.arrived = wire.bytes.len();
            drop(network);
            world.engines[to as usize].progress(Effort::Quick, &mut Events::default());
        }
        for receive in &world.receives {
            prop_assert_eq!(&receive.memory[receive.memory.len() - 8..], [GUARD; 8]);
        }
    }
}

#[test]
fn a_short_send_without_credit_completes_before_its_receive() {
    let mut world = World::new(4 << 10);
    let envelope = Envelope { cid: RemoteCid(FIRST_CID), source: Rank(1), tag: Tag(0) };
    (0..4).for_each(|_| world.send(envelope, EAGER_LIMIT, false));
    world.settle(&[1]);
    assert!(world.sends.iter().all(|send| send.outcome.is_some()));
}

/// No rank of ours says where a payload lies that is asked for ahead of its receive.
#[test]
fn a_payload_is_fetched_no_further_than_its_receive_has_room() {
    const LOCATION: u64 = 8;
    let mut world = World::new(4 << 10);
    let envelope = Envelope { cid: RemoteCid(FIRST_CID), source: Rank(1), tag: Tag(0) };
    while world.sends.last().is_none_or(|send| send.outcome.is_some()) {
        world.send(envelope, EAGER_LIMIT, false);
    }
    let address = world.sends.last().unwrap().lent.as_ptr().expose_provenance() as u64;
    let frame = [0, 0, address << 8 | LOCATION].into_iter().flat_map(u64::to_ne_bytes);
    world.network.lock().unwrap().wires.get_mut(&(1, 0)).unwrap().bytes.extend(frame);
    world.arrive(1, 0, usize::MAX);
    let pattern = Pattern { cid: LocalCid(FIRST_CID), source: None, tag: TagFilter::AnyUser };
    (0..world.sends.len()).for_each(|_| world.receive(pattern, 10, Way::Post));
    (0..5).for_each(|_| _ = world.progress(0));
    assert!(world.receives.iter().all(|receive| receive.outcome.is_some()));
    world.settle(&[1]);
    world.check(None);
}

/// A long message whose receiver has polled for a while, and whose sender has not.
fn with_an_overdue_send() -> World {
    let mut world = World::new(1 << 20);
    world.send(Envelope { cid: RemoteCid(FIRST_CID), source: Rank(1), tag: Tag(0) }, 900, false);
    world.arrive(1, 0, usize::MAX);
    world.sweep();
    (0..5).for_each(|_| _ = world.progress(0));
    world
}

#[test]
fn a_long_message_arrives_while_its_sender_is_away() {
    let mut world = with_an_overdue_send();
    assert!(world.receives[0].outcome.is_some() && world.sends[0].outcome.is_none());
    world.settle(&[1]);
    world.check(None);
}

#[test]
fn a_patient_receive_takes_the_next_message_only_if_it_matches() {
    let mut world = World::new(1 << 20);
    let envelope = |tag| Envelope { cid: RemoteCid(FIRST_CID), source: Rank(1), tag: Tag(tag) };
    let pattern =
        |tag| Pattern { cid: LocalCid(FIRST_CID), source: None, tag: TagFilter::Exactly(Tag(tag)) };
    for (sent, wanted, is_posted) in [(&[1][..], 1, false), (&[2, 2], 2, false), (&[3, 4], 4, true)]
    {
        sent.iter().for_each(|tag| world.send(envelope(*tag), 20, false));
        world.receive(pattern(wanted), 10, Way::Await(usize::MAX));
        assert_eq!(world.receives.last().unwrap().handle.is_some(), is_posted);
    }
    world.sweep();
    world.check(None);
}

#[test]
fn a_send_that_was_fetched_ends_although_its_receiver_reads_no_more() {
    let mut world = with_an_overdue_send();
    // The sender hears of the fetch only after it has begun to send the payload.
    world.arrive(0, 1, tagweave_engine::Header::LEN);
    assert!(world.receives[0].outcome.is_some() && world.sends[0].outcome.is_none());
    world.arrive(0, 1, usize::MAX);
    assert!(world.sends[0].outcome.is_some());
    world.settle(&[1]);
    world.check(None);
}
