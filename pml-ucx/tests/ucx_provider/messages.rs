//! Messages in each of UCX's protocols.

use tagweave_common::*;

use crate::job::{connect, from, into, pass, processes, run};

/// Inline, one fragment, several, and rendezvous.
const LENGTHS: [usize; 5] = [8, 2000, 20_000, 300_000, 3_000_000];

/// Bytes that are their own offsets, checked where a piece starts so that gigabytes are cheap.
#[derive(Default)]
struct Offsets {
    unpacked: usize,
}

fn stamp(offset: usize) -> u8 {
    (offset % 251) as u8
}

impl Pack for Offsets {
    fn pack(&self, offset: usize, piece: &mut [u8]) {
        piece[0] = stamp(offset);
    }
}

impl Unpack for Offsets {
    fn unpack(&mut self, offset: usize, piece: &[u8]) {
        assert_eq!(piece[0], stamp(offset));
        self.unpacked += piece.len();
    }
}

#[test]
fn a_truncated_receive_reports_the_length_sent_and_stays_in_its_buffer() {
    let [mut a, mut b] = processes();
    connect(&mut a, &mut b);
    for (len, early) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
        let (out, mut room) = (vec![1; len], vec![0; len]);
        let sent = a.send(b.id, 5, from(&out), SendMode::Standard);
        let pattern = Pattern { cid: LocalCid(0), source: None, tag: TagFilter::AnyUser };
        run([&mut a, &mut b], |[_, b]| !early || b.provider.probe(&pattern, None) != Ok(None));
        let received = b.receive(Some(a.id), 5, into(&mut room[..len / 2]));
        run([&mut a, &mut b], |[a, b]| a.result(sent).is_some() && b.result(received).is_some());
        assert_eq!(a.result(sent), Some(Ok(Status::default())));
        assert_eq!(b.result(received), Some(Ok(Status { source: Rank(0), tag: Tag(5), len })));
        assert!(room[len / 2..].iter().all(|&byte| byte == 0));
    }
}

#[test]
fn a_packed_message_of_over_four_gibibytes_arrives_whole() {
    const LEN: usize = (4 << 30) + 12345;
    let [mut a, mut b] = processes();
    connect(&mut a, &mut b);
    let (source, mut target) = (Offsets::default(), Offsets::default());
    // SAFETY: both outlive the transfer.
    let (out, room) =
        unsafe { (SendBuffer::packed(&source, LEN), RecvBuffer::unpacked(&mut target, LEN)) };
    assert_eq!(pass(&mut a, &mut b, out, room).len, LEN);
    assert_eq!(target.unpacked, LEN);
}

#[test]
fn a_message_wakes_a_receiver_that_sleeps() {
    let [mut a, mut b] = processes();
    connect(&mut a, &mut b);
    let mut descriptors = Vec::new();
    run([&mut a, &mut b], |[_, b]| b.provider.arm(&mut descriptors) == Arm::Sleep);
    a.send(b.id, 0, SendBuffer::EMPTY, SendMode::Standard);
    let mut wait = libc::pollfd { fd: descriptors[0], events: libc::POLLIN, revents: 0 };
    // SAFETY: it is given one entry.
    assert_eq!(unsafe { libc::poll(&mut wait, 1, 30_000) }, 1);
}

#[test]
fn an_address_of_another_kind_is_refused() {
    let [mut a] = processes();
    let peer =
        Peer { id: PeerId { job: 1, index: 1 }, address: b"tcp://127.0.0.1", same_node: true };
    assert!(a.provider.add_peer(&peer).unwrap_err().to_string().contains("not one of UCX"));
}

#[test]
fn reporting_failures_does_not_cost_the_local_transports() {
    let [mut a, b] = processes();
    let details = a.provider.properties().details;
    let (_, offered) = details.iter().find(|(name, _)| *name == "transports").unwrap();
    let way = a.add(&b);
    assert!(offered.contains('/') && way.contains('/'), "{way} of {offered}");
    assert_eq!(way.contains("cma/"), offered.contains("cma/"), "{way} of {offered}");
    assert_eq!(way.contains("sysv/") || way.contains("posix/"), offered.contains("sysv/"), "{way}");
}
