//! The provider by itself, on each of libfabric's providers that needs no hardware, and in the
//! situations that only this provider treats specially. MPI's rules are the conformance suite's.

#![allow(unsafe_code)]

mod allocation;
mod endings;
mod world;

use tagweave_common::SendMode::{Standard, Synchronous};
use tagweave_common::*;
use world::{Setup, World, id, open, pattern, payload};

const SHM: &str = "provider_include=shm";

/// Each provider as it is used by default, and one that is made to match.
fn setups(limit: &'static str) -> impl Iterator<Item = Setup> {
    let matching = "provider_include=tcp;ofi_rxm matching=libfabric";
    let all = ["provider_include=tcp", "provider_include=tcp;ofi_rxm", SHM, matching];
    all.into_iter().map(move |settings| (settings, limit))
}

/// As hardware is used: long messages go whole, here out of registered memory.
const LIKE_HARDWARE: Setup =
    ("provider_include=tcp;ofi_rxm matching=libfabric eager_limit=1g registration=always", "16m");

const LENGTHS: [usize; 9] = [0, 8, 1024, 1025, 4096, 4097, 16_385, 70_000, 300_001];

#[test]
fn two_senders_keep_their_order_through_every_protocol() {
    for setup in setups("1g").chain(setups("4k")).chain([LIKE_HARDWARE]) {
        let mut world = World::new(setup, 3);
        for round in 0..8 {
            let (posted_first, mode) = (round & 1 == 0, [Standard, Synchronous][round >> 1 & 1]);
            let post = |world: &mut World| {
                world.packed = round & 4 != 0;
                // Rank 1's messages all fit. Rank 2's are cut at ever different places.
                let named = LENGTHS.map(|len| world.receive(Some(1), None, len + 9).0);
                (named, LENGTHS.map(|len| world.receive(None, Some(2), len * (round % 3) / 3).0))
            };
            let early = posted_first.then(|| post(&mut world));
            world.packed = round >= 3;
            let sends = LENGTHS.map(|len| {
                [1, 2].map(|from| world.send(from, 0, from as i32, payload(len + round, len), mode))
            });
            let (named, any) = early.unwrap_or_else(|| {
                world.flush(1);
                assert!(mode == Standard || world.result(sends[0][0]).is_none());
                post(&mut world)
            });
            for (index, len) in LENGTHS.into_iter().enumerate() {
                world.expect(named[index], 1, 1, &payload(len + round, len));
                world.expect(any[index], 2, 2, &payload(len + round, len));
                assert!(sends[index].iter().all(|&send| world.wait(send).is_ok()));
            }
        }
    }
}

#[test]
fn claimed_messages_report_their_whole_length_and_are_received_in_any_order() {
    for setup in setups("1g").chain(setups("4k")).chain([LIKE_HARDWARE]) {
        let mut world = World::new(setup, 2);
        for (mode, from) in [(Standard, Some(1)), (Synchronous, None)] {
            let sends = LENGTHS.map(|len| world.send(1, 0, 7, payload(len, len), mode));
            let (pattern, peer) = (pattern(from, Some(7)), from.map(id));
            let claims = LENGTHS.map(|len| {
                let probed = world.until(|world| world.rank(0).probe(&pattern, peer).unwrap());
                let found = world.rank(0).claim(&pattern, peer).unwrap().unwrap();
                assert_eq!((probed.len, found.status), (len, probed));
                found
            });
            assert_eq!(world.rank(0).probe(&pattern, peer), Ok(None));
            for (index, Found { status, handle }) in claims.into_iter().enumerate().rev() {
                assert!(mode == Standard || world.result(sends[index]).is_none());
                let (buffer, token) = world.room(status.len / (1 + index % 2));
                let received = world.rank(0).receive_claimed(handle, buffer, token);
                world.note(token, received);
                world.expect(token, 1, 7, &payload(status.len, status.len));
                assert!(world.wait(sends[index]).is_ok());
            }
        }
    }
}

#[test]
fn receives_from_one_and_from_any_source_match_in_the_order_posted() {
    for setup in setups("1g") {
        let mut world = World::new(setup, 2);
        world.add(0, 1);
        let receives =
            [Some(1), None, Some(1), Some(1), None].map(|from| world.receive(from, None, 8).0);
        for (tag, token) in (0..).zip(receives) {
            world.send(1, 0, tag, Vec::new(), Standard);
            world.expect(token, 1, tag, &[]);
        }
    }
}

const DEPTH: i32 = 16_384;

#[test]
fn receives_beyond_the_providers_depth_match_in_order() {
    for setup in setups("1g") {
        let mut world = World::new(setup, 2);
        world.add(0, 1);
        let receives: Vec<_> = (0..DEPTH).map(|tag| world.receive(Some(1), Some(tag), 8)).collect();
        let (wildcard, _) = world.receive(None, None, 8);
        for tag in [0, DEPTH - 2] {
            let (token, handle) = receives[tag as usize];
            world.rank(0).cancel(handle, token);
            assert_eq!(world.wait(token), Err(Fault::Cancelled));
        }
        for tag in (1..DEPTH).rev() {
            world.send(1, 0, tag, payload(tag as usize, 8), Standard);
            let token = if tag == DEPTH - 2 { wildcard } else { receives[tag as usize].0 };
            world.expect(token, 1, tag, &payload(tag as usize, 8));
        }
    }
}

#[test]
fn the_last_of_many_unexpected_messages_can_be_received_first() {
    for setup in setups("1g").chain([LIKE_HARDWARE]) {
        let mut world = World::new(setup, 2);
        let message = |tag| payload(tag as usize, if tag % 64 == 0 { 70_000 } else { 8 });
        let sends: Vec<_> =
            (0..DEPTH).map(|tag| world.send(1, 0, tag, message(tag), Standard)).collect();
        for tag in [DEPTH - 1].into_iter().chain(0..DEPTH - 1) {
            let (token, _) = world.receive(Some(1), Some(tag), message(tag).len());
            world.expect(token, 1, tag, &message(tag));
        }
        assert!(sends.into_iter().all(|send| world.wait(send).is_ok()));
    }
}

#[test]
fn a_message_may_be_longer_than_32_bits_can_say() {
    const LEN: usize = (4 << 30) + 12_345;
    /// Each piece begins with its offset, and the rest is not looked at.
    struct Offsets(usize);
    impl Pack for Offsets {
        fn pack(&self, offset: usize, piece: &mut [u8]) {
            piece[..8].copy_from_slice(&offset.to_ne_bytes());
        }
    }
    impl Unpack for Offsets {
        fn unpack(&mut self, offset: usize, piece: &[u8]) {
            assert_eq!(piece[..8], offset.to_ne_bytes());
            self.0 += piece.len();
        }
    }
    let (source, mut target) = (Offsets(0), Offsets(0));
    let mut world = World::new((SHM, "1g"), 2);
    // SAFETY: both outlive the world.
    let (buffer, room) =
        unsafe { (SendBuffer::packed(&source, LEN), RecvBuffer::unpacked(&mut target, LEN)) };
    let (send, token) = (world.keep(Vec::new()), world.keep(Vec::new()));
    let envelope = Envelope { cid: RemoteCid(5), source: Rank(1), tag: Tag(0) };
    world.start(SendOp {
        peer: id(0),
        envelope,
        buffer,
        mode: Standard,
        awaited: true,
        token: send,
    });
    world
        .rank(0)
        .receive(&RecvOp {
            pattern: pattern(None, None),
            peer: None,
            buffer: room,
            patience: 0,
            token,
        })
        .unwrap();
    assert_eq!(world.wait(token).map(|status| status.len), Ok(LEN));
    assert!(world.wait(send).is_ok());
    assert_eq!(target.0, LEN);
}

#[test]
fn a_peer_with_other_settings_is_refused_by_name() {
    let mut one = open(("provider_include=tcp tag_mode=ofi_tag_1", "1g"), 0).unwrap();
    let address = open(("provider_include=tcp tag_mode=ofi_tag_2", "1g"), 1).unwrap().address();
    let refusal =
        one.add_peer(&Peer { id: id(1), address: &address, same_node: true }).unwrap_err();
    assert!(refusal.to_string().contains("with ofi_tag_2"), "{refusal}");
}
