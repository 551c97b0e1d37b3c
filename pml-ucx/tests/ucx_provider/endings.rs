//! Peers that leave, or stop dead at the worst moment.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use tagweave_common::*;

use crate::job::{Process, connect, from, into, pass, pattern, processes, run};

/// A process that does nothing more is as a killed one, without UCX's finding out.
fn kill(process: Process) -> PeerId {
    let id = process.id;
    std::mem::forget(process);
    id
}

/// Sends until the way is full, so that the last message is cut off between two fragments.
/// Returns how many were started.
fn send_until_stuck(sender: &mut Process, to: PeerId, message: &[u8]) -> usize {
    let stuck = |_: &usize| {
        let sent = sender.send(to, 1, from(message), SendMode::Standard);
        sender.result(sent).is_none()
    };
    (1..).find(stuck).unwrap()
}

#[test]
fn an_exit_straight_after_a_flush_loses_nothing() {
    let [mut a, mut b] = processes();
    a.add(&b);
    let sends: Vec<Token> =
        (0..1000).map(|tag| a.send(b.id, tag, from(&[7; 500]), SendMode::Standard)).collect();
    run([&mut a, &mut b], |[a, _]| {
        sends.iter().all(|&sent| a.result(sent).is_some()) && a.provider.flush().is_empty()
    });
    let sender = a.id;
    drop(a);
    b.lose(sender);
    for tag in 0..1000 {
        let mut room = [0; 500];
        let received = b.receive(Some(sender), tag, into(&mut room));
        assert_eq!((b.result(received).unwrap().unwrap().len, room), (500, [7; 500]));
    }
}

#[test]
fn a_peer_that_has_left_is_not_reported_as_failed() {
    for connected in [false, true] {
        let [mut a, mut b] = processes();
        if connected {
            connect(&mut a, &mut b);
        }
        let (id, address) = (b.id, b.provider.address());
        drop(b);
        a.provider.add_peer(&Peer { id, address: &address, same_node: true }).unwrap();
        // Only the network tells of the end of a connection.
        if !connected || std::env::var("UCX_TLS").is_ok_and(|names| names.starts_with("tcp")) {
            a.send(id, 0, SendBuffer::EMPTY, SendMode::Synchronous);
            run([&mut a], |[a]| !a.notices.is_empty());
            assert_eq!(a.notices, [Notice::Lost(id, Loss::Exited)]);
        }
    }
}

#[test]
fn sends_to_a_killed_peer_fail() {
    let [mut a, mut b] = processes();
    connect(&mut a, &mut b);
    let (large, dead) = (vec![0; 4 << 20], kill(b));
    let mut sends = vec![
        a.send(dead, 0, from(&large), SendMode::Standard),
        a.send(dead, 0, SendBuffer::EMPTY, SendMode::Synchronous),
    ];
    send_until_stuck(&mut a, dead, &large[..4000]);
    let queued = a.send(dead, 0, SendBuffer::EMPTY, SendMode::Standard);
    a.lose(dead);
    assert!(a.result(queued).is_some(), "a card may still take it, but it must end");
    sends.push(a.send(dead, 0, SendBuffer::EMPTY, SendMode::Standard));
    for sent in sends {
        assert_eq!(a.result(sent), Some(Err(Fault::PeerLost(dead))));
    }
    assert_eq!(a.provider.flush(), []);
}

#[test]
fn a_rendezvous_with_a_killed_peer_that_was_never_added_fails() {
    let [mut a, mut b] = [3, 4].map(Process::start);
    connect(&mut a, &mut b);
    let (large, mut room) = (vec![0; 4 << 20], vec![0; 4 << 20]);
    a.send(b.id, 1, from(&large), SendMode::Standard);
    a.send(b.id, 1, from(&large), SendMode::Standard);
    let dead = kill(a);
    b.lose(dead);
    for (source, fault) in [(Some(dead), Fault::PeerLost(dead)), (None, Fault::SenderLost(Rank(3)))]
    {
        let received = b.receive(source, 1, into(&mut room));
        run([&mut b], |[b]| b.result(received).is_some());
        assert_eq!(b.result(received), Some(Err(fault)));
    }
}

#[test]
fn a_message_cut_off_between_fragments_fails_its_receive() {
    const LEN: usize = 100_000;
    for (named, posted_first) in [(true, true), (true, false), (false, true), (false, false)] {
        let [mut a, mut b] = processes();
        let in_memory = connect(&mut a, &mut b).contains("/memory");
        let (message, mut room) = (vec![9; LEN], vec![0; LEN]);
        let count = send_until_stuck(&mut a, b.id, &message);
        let dead = kill(a);
        if !posted_first {
            b.lose(dead);
        }
        let receives: Vec<Token> =
            (0..count).map(|_| b.receive(named.then_some(dead), 1, into(&mut room))).collect();
        if posted_first {
            b.lose(dead);
        }
        // As the caller does. It has no effect on a receive that a fragment has matched.
        receives.iter().for_each(|&receive| b.cancel(receive));
        run([&mut b], |[b]| receives.iter().all(|&receive| b.result(receive).is_some()));
        let lengths = receives.iter().map(|&receive| b.result(receive).unwrap().map(|got| got.len));
        let rest: Vec<_> = lengths.skip_while(|length| *length == Ok(LEN)).collect();
        // A socket may fill at any byte, so there the cut can fall elsewhere.
        let (cut, unmatched) = (Err(Fault::PeerLost(dead)), Err(Fault::Cancelled));
        assert!(
            rest == [cut] || !in_memory && (rest == [unmatched] || rest == [cut, unmatched]),
            "{rest:?}"
        );
    }
}

/// Polls both for long enough that all that can arrive has. Each gives up whom it is told is lost.
fn settle(a: &mut Process, b: &mut Process) {
    let end = Instant::now() + Duration::from_millis(200);
    let mut idle = 0;
    run([a, b], |both| {
        for process in both {
            idle = if process.poll() { 0 } else { idle + 1 };
            for notice in std::mem::take(&mut process.notices) {
                if let Notice::Lost(peer, _) = notice {
                    process.provider.lose_peer(peer);
                }
            }
        }
        idle > 1000 && Instant::now() > end
    });
}

#[test]
fn the_rest_of_a_message_does_not_land_once_its_receive_has_failed() {
    lose_in_mid_message(Process::give_up);
    // The sender here plays a kernel or a card that delivers what an ended process left to it.
    lose_in_mid_message(Process::lose);
}

fn lose_in_mid_message(lose: fn(&mut Process, PeerId)) {
    const LEN: usize = 100_000;
    const CANARY: u8 = 0xc5;
    let [mut a, mut b] = processes();
    connect(&mut a, &mut b);
    let (message, mut room) = (vec![9; LEN], vec![0; LEN]);
    let count = send_until_stuck(&mut a, b.id, &message);
    let receives: Vec<Token> =
        (0..count).map(|_| b.receive(Some(a.id), 1, into(&mut room))).collect();
    lose(&mut b, a.id);
    receives.iter().for_each(|&receive| b.cancel(receive));
    b.poll();
    let have_ended = |b: &Process| receives.iter().all(|&receive| b.result(receive).is_some());
    if !have_ended(&b) {
        assert_eq!(b.provider.held_for(), [a.id]);
        run([&mut a, &mut b], |[_, b]| have_ended(b));
    }
    room.fill(CANARY);
    settle(&mut a, &mut b);
    assert!(room.iter().all(|byte| *byte == CANARY));
}

#[test]
fn a_live_peer_cannot_read_a_send_that_has_failed() {
    let [mut a, mut b] = processes();
    let in_memory = connect(&mut a, &mut b).contains("/memory");
    let (mut message, mut room) = (vec![9; 4 << 20], vec![0; 4 << 20]);
    let sent = a.send(b.id, 1, from(&message), SendMode::Standard);
    run([&mut b], |[b]| b.provider.probe(&pattern(None, 1), None).unwrap().is_some());
    a.give_up(b.id);
    assert_eq!(a.result(sent).is_none(), in_memory);
    assert_eq!(a.provider.held_for(), Vec::from_iter(in_memory.then_some(b.id)));
    if !in_memory {
        message.fill(0xc5);
    }
    let received = b.receive(Some(a.id), 1, into(&mut room));
    settle(&mut a, &mut b);
    assert_eq!((a.result(sent), a.provider.held_for()), (Some(Err(Fault::PeerLost(b.id))), vec![]));
    assert!(!room.contains(&0xc5), "{:?}", b.result(received));
}

#[test]
fn a_process_sleeps_again_after_giving_up_a_peer_that_never_answers() {
    let [mut a, mut b] = processes();
    connect(&mut a, &mut b);
    a.give_up(kill(b));
    run([&mut a], |[a]| a.provider.arm(&mut Vec::new()) == Arm::Sleep);
}

/// Stops its thread for good in the middle of a send.
struct Fatal(mpsc::Sender<()>);

impl Pack for Fatal {
    fn pack(&self, _: usize, _: &mut [u8]) {
        self.0.send(()).unwrap();
        loop {
            std::thread::park();
        }
    }
}

#[test]
fn a_sender_killed_while_it_writes_leaves_nobody_waiting() {
    let [mut a, mut b, mut c] = processes();
    connect(&mut a, &mut b);
    let shares_queue = connect(&mut c, &mut b).contains("/memory");
    let (dead, target, (stopped, has_stopped)) = (a.id, b.id, mpsc::channel());
    std::thread::spawn(move || {
        let fatal = Fatal(stopped);
        // SAFETY: the send never returns.
        a.send(target, 0, unsafe { SendBuffer::packed(&fatal, 1000) }, SendMode::Standard);
    });
    has_stopped.recv().unwrap();
    b.lose(dead);

    let sent = c.send(b.id, 0, SendBuffer::EMPTY, SendMode::Synchronous);
    let received = b.receive(Some(c.id), 0, RecvBuffer::EMPTY);
    run([&mut b, &mut c], |[b, c]| {
        let told = c.notices.iter().any(|notice| matches!(notice, Notice::Lost(..)));
        b.result(received).is_some() && (told || c.result(sent).is_some())
    });
    match b.result(received).unwrap() {
        Err(Fault::Transport(why)) => assert!(shares_queue && why.contains("queue"), "{why}"),
        other => assert!(!shares_queue && other.is_ok(), "{other:?}"),
    }
}

#[test]
fn a_full_queue_at_a_live_peer_is_not_taken_for_a_blocked_one() {
    let [mut a, mut b, gone] = processes();
    connect(&mut a, &mut b);
    send_until_stuck(&mut a, b.id, &[0; 4000]);
    a.lose(kill(gone));
    // The watch ticks every 2 ms and gives its verdict within 600 ticks.
    for _ in 0..600 {
        std::thread::sleep(Duration::from_millis(2));
        a.poll();
    }
    assert_eq!(pass(&mut a, &mut b, from(&[1; 8]), into(&mut [0; 8])).len, 8);
}
