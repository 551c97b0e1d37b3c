//! Peers that leave, properly or not.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use tagweave_common::SendMode::{Standard, Synchronous};
use tagweave_common::*;

use crate::setups;
use crate::world::{World, id, open, payload};

const LONG: usize = 24 << 20;

#[test]
fn nothing_is_lost_when_the_sender_closes_straight_after_a_flush() {
    for setup in setups("1g") {
        let mut world = World::new(setup, 2);
        let sends: Vec<_> =
            (0..500).map(|tag| world.send(1, 0, tag, payload(1, 4000), Standard)).collect();
        assert!(sends.into_iter().all(|send| world.wait(send).is_ok()));
        world.flush(1);
        world.ranks[1] = None;
        world.until(|world| world.notices.contains(&Notice::Drained(id(1))).then_some(()));
        assert_eq!(world.notices[world.notices.len() - 2], Notice::Lost(id(1), Loss::Exited));
        for tag in 0..500 {
            let (token, _) = world.receive(Some(1), None, 4000);
            world.expect(token, 1, tag, &payload(1, 4000));
        }
    }
}

#[test]
fn a_flush_does_not_wait_for_a_peer_that_has_stopped_making_calls() {
    for setup in setups("1g") {
        let mut world = World::new(setup, 2);
        world.send(1, 0, 0, payload(0, 8), Standard);
        let resting = world.ranks[0].take();
        world.send(1, 0, 1, payload(1, 8), Standard);
        world.flush(1);
        (world.ranks[0], world.ranks[1]) = (resting, None);
        for tag in 0..2 {
            let (token, _) = world.receive(None, None, 8);
            world.expect(token, 1, tag, &payload(tag as usize, 8));
        }
    }
}

#[test]
fn either_end_can_close_in_the_middle_of_transfers() {
    for setup in setups("1g") {
        for (leaver, polls) in [(0, 3), (1, 3), (0, 6), (1, 6)] {
            let mut world = World::new(setup, 2);
            let ends =
                [world.receive(None, None, LONG).0, world.send(1, 0, 0, vec![1; LONG], Standard)];
            world
                .until(|world| world.notices.contains(&Notice::AddressWanted(id(1))).then_some(()));
            (0..polls).for_each(|_| world.progress());
            world.ranks[leaver as usize] = None;
            world.rank(1 - leaver).lose_peer(id(leaver));
            world.rank(1 - leaver).note_end(id(leaver));
            world.until(|world| world.notices.contains(&Notice::Drained(id(leaver))).then_some(()));
            let ending = world.wait(ends[1 - leaver as usize]);
            assert!(ending.is_ok() || ending == Err(Fault::PeerLost(id(leaver))), "{ending:?}");
        }
    }
}

#[test]
fn a_peer_that_comes_back_touches_no_buffer_of_a_transfer_that_has_failed() {
    const CANARY: u8 = 0xc5;
    for (setup, away) in setups("1g").flat_map(|setup| [(setup, 0), (setup, 1)]) {
        let mut world = World::new(setup, 2);
        let ends =
            [world.receive(None, None, LONG).0, world.send(1, 0, 0, vec![1; LONG], Standard)];
        // The sender gets ahead until the way is full, which is in the middle of a piece.
        world.until(|world| (world.memory(ends[0])[0] == 1).then_some(()));
        let receiver = world.ranks[0].take();
        (0..1000).for_each(|_| world.progress());
        world.ranks[0] = receiver;

        let (stays, resting) = (1 - away, world.ranks[away as usize].take());
        let (end, other_end) = (ends[stays as usize], ends[away as usize]);
        world.rank(stays).lose_peer(id(away));
        world.until(|world| world.notices.contains(&Notice::Drained(id(away))).then_some(()));
        // Only `tcp` without `ofi_rxm` cannot close a connection.
        let is_held = world.result(end).is_none();
        assert_eq!(world.rank(stays).held_for(), Vec::from_iter(is_held.then_some(id(away))));
        assert!(!is_held || setup.0.ends_with("=tcp"));

        world.ranks[away as usize] = resting;
        assert_eq!(world.wait(end), Err(Fault::PeerLost(id(away))));
        world.memory(end).fill(CANARY);
        (0..5000).for_each(|_| world.progress());
        assert!(world.memory(end).iter().all(|byte| *byte == CANARY));
        assert!(!world.memory(other_end).contains(&CANARY));
    }
}

#[test]
fn a_newcomer_is_not_mistaken_for_a_peer_that_has_left() {
    for setup in setups("1g") {
        let mut world = World::new(setup, 1);
        for peer in 1..5 {
            let provider = open(setup, peer).unwrap();
            world.addresses.push(provider.address());
            world.ranks.push(Some(provider));
            world.send(peer, 0, 1, payload(2, 70_000), Standard);
            let (token, _) = world.receive(Some(peer), None, 70_000);
            world.expect(token, peer, 1, &payload(2, 70_000));
            world.ranks[peer as usize] = None;
            world.until(|world| world.notices.contains(&Notice::Drained(id(peer))).then_some(()));
        }
    }
}

#[test]
fn every_transfer_with_a_killed_peer_fails_and_other_peers_carry_on() {
    if let Ok(setup) = std::env::var(VICTIM) {
        return be_the_victim(setup.parse().unwrap());
    }
    for (index, setup) in setups("1g").enumerate() {
        let mut world = World::new(setup, 2);
        let mut victim = start_victim(index, &mut world);
        let (first, _) = world.receive(Some(2), Some(0), 8);
        let mut doomed = vec![
            world.send(0, 2, 0, vec![1; LONG], Standard),
            world.send(0, 2, 1, vec![1; 8], Synchronous),
        ];
        world.expect(first, 2, 0, &payload(0, 8));
        world.flush(0);
        world.send(0, 2, 2, Vec::new(), Standard);
        // The victim stands still from here on, outside libfabric.
        let (last, _) = world.receive(Some(2), Some(4), 0);
        world.expect(last, 2, 4, &[]);
        doomed.push(world.receive(Some(2), Some(1), LONG).0);
        world.progress();
        victim.0.kill().unwrap();
        victim.0.wait().unwrap();

        world.rank(0).lose_peer(id(2));
        world.rank(0).note_end(id(2));
        world.until(|world| world.notices.contains(&Notice::Drained(id(2))).then_some(()));
        doomed.push(world.receive(None, Some(2), LONG).0);
        for token in doomed {
            assert_eq!(world.wait(token), Err(Fault::PeerLost(id(2))));
        }
        let (arrived, _) = world.receive(Some(2), Some(3), 8);
        world.expect(arrived, 2, 3, &payload(3, 8));
        assert_eq!(world.rank(0).flush(), []);

        let send = world.send(1, 0, 9, payload(9, 300_000), Standard);
        let (token, _) = world.receive(Some(1), None, 300_000);
        world.expect(token, 1, 9, &payload(9, 300_000));
        assert!(world.wait(send).is_ok());
        drop(world);
        let its_own = format!("tagweave-ofi-{}-", victim.0.id());
        let mut files = std::fs::read_dir("/dev/shm").unwrap().flatten();
        assert!(!files.any(|file| file.file_name().to_string_lossy().starts_with(&its_own)));
    }
}

const VICTIM: &str = "TAGWEAVE_TEST_VICTIM";

/// Ends with the test, however that ends.
struct Victim(Child);

impl Drop for Victim {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs this test again as rank 2 of `world`. Addresses go through its standard streams.
fn start_victim(setup: usize, world: &mut World) -> Victim {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--nocapture", "with_a_killed_peer"]).env(VICTIM, setup.to_string());
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut victim = Victim(command.spawn().unwrap());
    write_address(victim.0.stdin.as_mut().unwrap(), &world.addresses[0]);
    world.addresses.push(read_address(BufReader::new(victim.0.stdout.as_mut().unwrap())));
    world.ranks.push(None);
    victim
}

fn be_the_victim(setup: usize) {
    let setup = setups("1g").nth(setup).unwrap();
    let (mut world, provider) = (World::new(setup, 0), open(setup, 2).unwrap());
    write_address(std::io::stdout(), &provider.address());
    world.addresses.push(read_address(std::io::stdin().lock()));
    world.ranks.extend([None, None, Some(provider)]);
    for (tag, len) in [(1, LONG), (2, LONG), (3, 8), (0, 8)] {
        world.send(2, 0, tag, payload(tag as usize, len), Standard);
    }
    let told = crate::world::pattern(None, Some(2));
    world.until(|world| world.rank(2).probe(&told, None).unwrap());
    world.send(2, 0, 4, Vec::new(), Standard);
    // Until it is killed, or the test has gone.
    let _ = std::io::stdin().lines().next();
}

fn write_address(mut stream: impl Write, address: &[u8]) {
    let numbers: Vec<_> = address.iter().map(u8::to_string).collect();
    writeln!(stream, "\naddress {}", numbers.join(" ")).unwrap();
}

fn read_address(stream: impl BufRead) -> Vec<u8> {
    let mut lines = stream.lines().map(Result::unwrap);
    let line = lines.find(|line| line.starts_with("address ")).unwrap();
    line.split(' ').skip(1).map(|number| number.parse().unwrap()).collect()
}
