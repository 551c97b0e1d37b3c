//! Real processes that come, exchange messages and are killed. The test is alone in its program,
//! so that it can count descriptors and mappings.

#![allow(unsafe_code)]

#[allow(dead_code, reason = "the other test program uses the rest")]
#[path = "ucx_provider/job.rs"]
mod job;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use job::{Process, from, into, run};
use tagweave_common::*;

const TEST: &str = "killed_peers_leave_nothing_waiting_and_nothing_behind";
/// Tells a copy of this program its index and the survivor's address.
const VICTIM: &str = "TAGWEAVE_TEST_VICTIM";
const LENGTHS: [usize; 6] = [8, 3000, 20_000, 100_000, 300_000, 2_000_000];
const VICTIMS: u32 = 15;

#[test]
fn killed_peers_leave_nothing_waiting_and_nothing_behind() {
    if let Ok(orders) = std::env::var(VICTIM) {
        return be_killed(&orders);
    }
    let mut survivor = Process::start(0);
    let mut settled = [0; 2];
    for index in 1..=VICTIMS {
        outlive(&mut survivor, index);
        if index == VICTIMS / 3 {
            settled = holdings();
        }
    }
    let [descriptors, mappings] = holdings();
    assert!(descriptors <= settled[0], "descriptors: {} then {descriptors}", settled[0]);
    // UCX's pools may still grow by a few segments.
    assert!(mappings < settled[1] + 8, "mappings: {} then {mappings}", settled[1]);
}

/// Talks to a victim until it is killed, and sees every operation with it end.
fn outlive(survivor: &mut Process, index: u32) {
    let (mut child, address) = spawn(survivor, index);
    let victim = PeerId { job: 1, index };
    survivor.provider.add_peer(&Peer { id: victim, address: &address, same_node: true }).unwrap();
    let mut round = Round::start(survivor, victim);
    run([survivor], |[survivor]| {
        if round.has_ended(survivor) {
            round.check(survivor, victim);
            round = Round::start(survivor, victim);
        }
        child.try_wait().unwrap().is_some()
    });
    survivor.lose(victim);
    round.receives.iter().for_each(|&receive| survivor.cancel(receive));
    run([survivor], |[survivor]| round.has_ended(survivor));
    round.check(survivor, victim);
    assert_eq!(survivor.provider.flush(), []);
}

fn spawn(survivor: &Process, index: u32) -> (Child, Vec<u8>) {
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", TEST, "--nocapture"])
        .env(VICTIM, format!("{index} {}", numbers(&survivor.provider.address())))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let address = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    (child, bytes(&address))
}

/// Exchanges messages until a count of useful polls that differs from victim to victim.
fn be_killed(orders: &str) {
    let (index, address) = orders.split_once(' ').unwrap();
    let mut me = Process::start(index.parse().unwrap());
    eprintln!("{}", numbers(&me.provider.address()));
    let survivor =
        Peer { id: PeerId { job: 1, index: 0 }, address: &bytes(address), same_node: true };
    me.provider.add_peer(&survivor).unwrap();
    let mut life = me.id.index * 37 % 101;
    loop {
        let round = Round::start(&mut me, survivor.id);
        run([&mut me], |[me]| {
            life -= u32::from(me.poll());
            if life == 0 {
                // SAFETY: it takes no pointer.
                unsafe { libc::raise(libc::SIGKILL) };
            }
            round.has_ended(me)
        });
    }
}

/// A message of each length in each direction.
struct Round {
    _out: Vec<u8>,
    rooms: Vec<Vec<u8>>,
    sends: Vec<Token>,
    receives: Vec<Token>,
}

impl Round {
    fn start(me: &mut Process, peer: PeerId) -> Self {
        let out = vec![me.id.index as u8 + 1; LENGTHS[5]];
        let mut rooms = LENGTHS.map(|len| vec![0; len]).to_vec();
        let receives = rooms.iter_mut().map(|room| me.receive(Some(peer), 0, into(room))).collect();
        let sends = LENGTHS.map(|len| me.send(peer, 0, from(&out[..len]), SendMode::Standard));
        Self { _out: out, rooms, sends: sends.into(), receives }
    }

    fn has_ended(&self, me: &Process) -> bool {
        self.sends.iter().chain(&self.receives).all(|&token| me.result(token).is_some())
    }

    fn check(&self, me: &Process, peer: PeerId) {
        for (&receive, room) in self.receives.iter().zip(&self.rooms) {
            match me.result(receive).unwrap() {
                Ok(_) => assert!(*room == vec![peer.index as u8 + 1; room.len()], "wrong bytes"),
                Err(fault) => assert!([Fault::Cancelled, Fault::PeerLost(peer)].contains(&fault)),
            }
        }
        for fault in self.sends.iter().filter_map(|&send| me.result(send).unwrap().err()) {
            assert_eq!(fault, Fault::PeerLost(peer));
        }
    }
}

/// How many descriptors and shared mappings this process has.
fn holdings() -> [usize; 2] {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    [std::fs::read_dir("/proc/self/fd").unwrap().count(), maps.matches(" rw-s ").count()]
}

fn numbers(bytes: &[u8]) -> String {
    bytes.iter().map(u8::to_string).collect::<Vec<_>>().join(",")
}

fn bytes(numbers: &str) -> Vec<u8> {
    numbers.split(',').map(|number| number.parse().expect(numbers)).collect()
}
