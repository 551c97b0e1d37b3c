//! A receiver that copies from its sender's memory while the sender is away.

#![allow(unsafe_code)]

use tagweave_common::*;
use tagweave_engine::{Engine, Link};
use tagweave_pml_shm::Shm;

const LEN: usize = 1 << 20;

/// Sends a long message, and returns how its receive has ended without the sender's help.
fn receive_alone(sender_gives_up: bool) -> Vec<Completion> {
    let (message, mut room) = (vec![1u8; LEN], vec![0u8; LEN]);
    let (parameters, ids) = (Parameters::default(), [0, 1].map(|index| PeerId { job: 1, index }));
    let [mut sender, mut receiver] = ids.map(|me| {
        let context = Context { me, job_size: 2, ..Context::alone(&parameters) };
        Engine::new(Shm::open(&context).unwrap(), &context).unwrap()
    });
    sender.add_peer(&Peer { id: ids[1], address: &receiver.address(), same_node: true }).unwrap();
    receiver.add_peer(&Peer { id: ids[0], address: &sender.address(), same_node: true }).unwrap();
    let poll = |engine: &mut Engine<Shm>| {
        let mut events = Events::default();
        (0..20).for_each(|_| _ = engine.progress(Effort::Thorough, &mut events));
        events.completions
    };

    let (envelope, mode, token) = (Envelope::default(), SendMode::Standard, Token(0));
    // SAFETY: the message outlives the engines.
    let buffer = unsafe { SendBuffer::contiguous(message.as_ptr(), LEN) };
    sender.send(&SendOp { peer: ids[1], envelope, buffer, mode, awaited: false, token }).unwrap();
    if sender_gives_up {
        sender.lose_peer(ids[1]);
        assert_eq!(poll(&mut sender), [Completion { token, result: Err(Fault::PeerLost(ids[1])) }]);
    }
    let pattern = Pattern { cid: LocalCid(0), source: None, tag: TagFilter::AnyUser };
    // SAFETY: so does the room.
    let buffer = unsafe { RecvBuffer::contiguous(room.as_mut_ptr(), LEN) };
    receiver.receive(&RecvOp { pattern, peer: None, buffer, token, patience: 0 }).unwrap();
    poll(&mut receiver)
}

#[test]
fn a_message_is_not_taken_from_a_send_that_has_failed() {
    assert_eq!(receive_alone(false)[0].result.map(|status| status.len), Ok(LEN));
    assert_eq!(receive_alone(true), []);
}
