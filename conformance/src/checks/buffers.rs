//! Every byte of a message arrives, and no other byte is touched.

use tagweave::{Communicator, Error, Rank, Result, Strided, op};

use crate::Scale;
use crate::check::{Check, check};
use crate::payload::{BLANK, Guarded, assert_bytes, payload};
use crate::ring::{ARRIVALS, Arrival, NOTHING, Ring, TAG};

pub(super) const CHECKS: &[Check] = &[
    check!(empty_message_has_a_source_and_a_tag),
    check!(every_small_size_arrives_intact),
    check!(sizes_around_each_power_of_two_arrive_intact),
    check!(unaligned_buffers_arrive_intact),
    check!(short_message_leaves_the_rest_of_the_buffer_alone),
    check!(messages_to_self_arrive_intact),
    check!(every_pair_of_ranks_trades_messages),
    check!(buffer_may_change_once_its_send_returns),
    check!(long_message_is_truncated_within_the_buffer),
    check!(truncated_synchronous_send_completes_the_sender),
    check!(strided_and_contiguous_buffers_match_each_other),
    check!(truncation_leaves_the_gaps_of_a_strided_buffer_alone),
    check!(message_over_2_gib_arrives_intact).needs_scale(Scale::Large).unless(memory_is_short),
    check!(message_over_4_gib_arrives_intact).needs_scale(Scale::Large).unless(memory_is_short),
];

fn empty_message_has_a_source_and_a_tag(ring: &Ring) -> Result<()> {
    for arrival in ARRIVALS {
        assert_eq!(ring.pass(arrival, &NOTHING, &mut [0u8; 0])??, ring.status(TAG, 0));
    }
    Ok(())
}

/// All are under way at once, so they also start at every position in a provider's queue.
fn every_small_size_arrives_intact(ring: &Ring) -> Result<()> {
    let sizes = 0..ring.scaled(140, 600);
    let messages: Vec<_> = sizes.clone().map(|len| (TAG, payload(len, ring.me, len))).collect();
    ring.with_waiting(&messages, || {
        for len in sizes {
            let mut incoming = Guarded::misaligned(len, len % 16);
            assert_eq!(ring.receive(incoming.buffer(), ring.left, TAG)?, ring.status(TAG, len));
            incoming.assert_holds(&payload(len, ring.left, len), format_args!("{len} bytes"));
        }
        Ok(())
    })
}

fn sizes_around_each_power_of_two_arrive_intact(ring: &Ring) -> Result<()> {
    let powers = (3..=ring.scaled(20, 22)).map(|exponent| 1 << exponent);
    let sizes = powers.flat_map(|power| [power - 1, power, power + 1]);
    let longest = sizes.clone().max().unwrap_or(0);
    let (ours, theirs) = (payload(longest, ring.me, 0), payload(longest, ring.left, 0));
    for (len, arrival) in cases(sizes) {
        let mut incoming = Guarded::new(len);
        let status = ring.pass(arrival, &ours[longest - len..], incoming.buffer())??;
        assert_eq!(status, ring.status(TAG, len));
        incoming.assert_holds(&theirs[longest - len..], format_args!("{len} bytes, {arrival:?}"));
    }
    Ok(())
}

fn unaligned_buffers_arrive_intact(ring: &Ring) -> Result<()> {
    for (len, arrival) in cases(ring.protocol_sizes()) {
        let (ours, theirs) = (payload(len + 64, ring.me, len), payload(len + 64, ring.left, len));
        for (from, into) in [(1, 0), (0, 63), (13, 7)] {
            let mut incoming = Guarded::misaligned(len, into);
            ring.pass(arrival, &ours[from..][..len], incoming.buffer())??;
            let case = format_args!("{len} bytes from offset {from} to {into}, {arrival:?}");
            incoming.assert_holds(&theirs[from..][..len], case);
        }
    }
    Ok(())
}

fn short_message_leaves_the_rest_of_the_buffer_alone(ring: &Ring) -> Result<()> {
    for (len, arrival) in cases([0].into_iter().chain(ring.protocol_sizes())) {
        let mut incoming = Guarded::new(len + 300_000);
        let status = ring.pass(arrival, &payload(len, ring.me, len), incoming.buffer())??;
        assert_eq!(status, ring.status(TAG, len));
        let case = format_args!("{len} bytes, {arrival:?}");
        incoming.assert_holds(&payload(len, ring.left, len), case);
    }
    Ok(())
}

fn messages_to_self_arrive_intact(ring: &Ring) -> Result<()> {
    for len in ring.protocol_sizes() {
        let outgoing = payload(len, ring.me, len);
        let (mut expected, mut unexpected) = (Guarded::new(len), Guarded::new(len));
        ring.send_receive(&outgoing, ring.me, TAG, expected.buffer(), ring.me, TAG)?;
        ring.scope(|scope| {
            scope.send_synchronous(&outgoing, ring.me, TAG)?;
            ring.probe(ring.me, TAG)?;
            ring.receive(unexpected.buffer(), ring.me, TAG)
        })?;
        expected.assert_holds(&outgoing, format_args!("{len} bytes, expected"));
        unexpected.assert_holds(&outgoing, format_args!("{len} bytes, unexpected"));
    }
    Ok(())
}

fn every_pair_of_ranks_trades_messages(ring: &Ring) -> Result<()> {
    for distance in 0..ring.size() as isize {
        let (to, from) = (ring.around(distance), ring.around(-distance));
        for len in [16, 300_000] {
            let mut incoming = Guarded::new(len);
            let outgoing = payload(len, ring.me, to.index());
            ring.send_receive(&outgoing, to, TAG, incoming.buffer(), from, TAG)?;
            let case = format_args!("{len} bytes from rank {from}");
            incoming.assert_holds(&payload(len, from, ring.me.index()), case);
        }
    }
    Ok(())
}

fn buffer_may_change_once_its_send_returns(ring: &Ring) -> Result<()> {
    for len in ring.protocol_sizes() {
        let (mut outgoing, mut incoming) = (payload(len, ring.me, len), Guarded::new(len));
        ring.scope(|scope| {
            scope.receive(incoming.buffer(), ring.left, TAG)?;
            ring.send(&outgoing, ring.right, TAG)?;
            outgoing.iter_mut().rev().for_each(|byte| *byte = 0);
            Ok(())
        })?;
        incoming.assert_holds(&payload(len, ring.left, len), format_args!("{len} bytes"));
    }
    Ok(())
}

fn long_message_is_truncated_within_the_buffer(ring: &Ring) -> Result<()> {
    for (len, arrival) in cases(ring.protocol_sizes()) {
        let outgoing = payload(len, ring.me, len);
        for capacity in [0, len / 3, len - 1] {
            let mut incoming = Guarded::new(capacity);
            let outcome = ring.pass(arrival, &outgoing, incoming.buffer())?;
            assert_eq!(outcome, Err(truncated(ring, len, capacity)), "{arrival:?}");
            let case = format_args!("{len} bytes into {capacity}, {arrival:?}");
            incoming.assert_blank_beyond(capacity, case);
        }
        // What did not fit must not turn up in the next message.
        let mut next = Guarded::new(100);
        ring.pass(arrival, &payload(100, ring.me, 0), next.buffer())??;
        next.assert_holds(&payload(100, ring.left, 0), format_args!("after {len} bytes"));
    }
    Ok(())
}

fn truncated_synchronous_send_completes_the_sender(ring: &Ring) -> Result<()> {
    for len in ring.protocol_sizes() {
        let outgoing = payload(len, ring.me, len);
        ring.scope(|scope| {
            let mut send = scope.send_synchronous(&outgoing, ring.right, TAG)?;
            let outcome = ring.receive(&mut vec![0u8; len / 2], ring.left, TAG);
            assert_eq!(outcome, Err(truncated(ring, len, len / 2)));
            send.wait()
        })?;
    }
    Ok(())
}

fn strided_and_contiguous_buffers_match_each_other(ring: &Ring) -> Result<()> {
    for (len, arrival) in cases(ring.protocol_sizes()) {
        // Blocks of odd lengths straddle the pieces that a provider cuts a message into.
        let (block, stride) = if len % 2 == 0 { (8, 24) } else { (37, 41) };
        let count = len.div_ceil(block);
        let (ours, theirs) =
            (payload(count * stride, ring.me, len), payload(count * stride, ring.left, len));
        let view = Strided::new(&ours, count, block, stride)?;
        let case = format_args!("{count} blocks of {block}, {arrival:?}");
        let blocks = || theirs.chunks(stride).map(|row| &row[..block]);

        let mut packed = Guarded::new(count * block);
        ring.pass(arrival, &view, packed.buffer())??;
        packed.assert_holds(&blocks().collect::<Vec<_>>().concat(), case);

        let mut expected = vec![BLANK; count * (block + 3)];
        for (row, theirs) in expected.chunks_mut(block + 3).zip(blocks()) {
            row[..block].copy_from_slice(theirs);
        }
        let mut spread = Guarded::new(expected.len());
        let mut into = Strided::new_mut(spread.buffer(), count, block, block + 3)?;
        ring.pass(arrival, &view, &mut into)??;
        spread.assert_holds(&expected, case);

        let mut spread = Guarded::new(expected.len());
        let mut into = Strided::new_mut(spread.buffer(), count, block, block + 3)?;
        let own: Vec<_> = ours.chunks(stride).map(|row| &row[..block]).collect();
        ring.pass(arrival, &own.concat(), &mut into)??;
        spread.assert_holds(&expected, case);
    }
    Ok(())
}

fn truncation_leaves_the_gaps_of_a_strided_buffer_alone(ring: &Ring) -> Result<()> {
    for (len, arrival) in cases(ring.protocol_sizes()) {
        let count = len / 2 / 5;
        let mut incoming = Guarded::new(count * 8);
        let mut view = Strided::new_mut(incoming.buffer(), count, 5, 8)?;
        let outcome = ring.pass(arrival, &vec![!BLANK; len], &mut view)?;
        assert_eq!(outcome, Err(truncated(ring, len, count * 5)));
        assert!(incoming.buffer().chunks(8).all(|row| row[5..] == [BLANK; 3]), "{len} bytes");
        incoming.assert_blank_beyond(count * 8, format_args!("{len} bytes, {arrival:?}"));
    }
    Ok(())
}

fn message_over_2_gib_arrives_intact(ring: &Ring) -> Result<()> {
    huge_message(ring, (2 << 30) + 12_345)
}

fn message_over_4_gib_arrives_intact(ring: &Ring) -> Result<()> {
    huge_message(ring, (4 << 30) + 12_345)
}

/// From the first rank to the last. Most of the sender's pages are never written, and cost nothing.
fn huge_message(ring: &Ring, len: usize) -> Result<()> {
    const STRETCH: usize = (32 << 20) + 1;
    let mark = |stretch: &mut [u8], serial| {
        stretch[..4096].copy_from_slice(&payload(4096, Rank(0), serial));
        stretch[stretch.len() - 1] = 1;
    };
    let mut outgoing = vec![0u8; if ring.is_first() { len } else { 0 }];
    outgoing.chunks_mut(STRETCH).zip(0..).for_each(|(stretch, serial)| mark(stretch, serial));
    let mut incoming = vec![BLANK; if ring.me == ring.last() { len + 1 } else { 0 }];
    ring.scope(|scope| {
        if ring.is_first() {
            scope.send(&outgoing, ring.last(), TAG)?;
        }
        if ring.me == ring.last() {
            assert_eq!(ring.probe(Rank(0), TAG)?.len, len);
            assert_eq!(ring.receive(&mut incoming, Rank(0), TAG)?.len, len);
            assert_eq!(incoming.pop(), Some(BLANK));
        }
        Ok(())
    })?;
    for (serial, stretch) in incoming.chunks(STRETCH).enumerate() {
        let mut expected = vec![0; stretch.len()];
        mark(&mut expected, serial);
        assert_bytes(stretch, &expected, format_args!("from byte {}", serial * STRETCH));
    }
    Ok(())
}

fn memory_is_short(world: &Communicator) -> Result<Option<String>> {
    const GIB_NEEDED: u64 = 6;
    let facts = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let field = facts.split_whitespace().skip_while(|word| *word != "MemAvailable:").nth(1);
    let mut kib = [field.and_then(|number| number.parse().ok()).unwrap_or(u64::MAX)];
    world.all_reduce(&mut kib, op::min)?;
    Ok((kib[0] >> 20 < GIB_NEEDED).then(|| format!("needs {GIB_NEEDED} GiB of free memory")))
}

fn cases(sizes: impl IntoIterator<Item = usize>) -> impl Iterator<Item = (usize, Arrival)> {
    sizes.into_iter().flat_map(|len| ARRIVALS.map(|arrival| (len, arrival)))
}

fn truncated(ring: &Ring, len: usize, capacity: usize) -> Error {
    Error::Truncated { sender: ring.left, tag: TAG, len, capacity }
}
