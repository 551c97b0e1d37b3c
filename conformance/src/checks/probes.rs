//! Looking at a message before receiving it.

use tagweave::{Any, Error, Result, Tag};

use crate::check::{Check, check};
use crate::payload::{Guarded, assert_bytes, payload};
use crate::ring::{Ring, TAG, assert_carries, number};

pub(super) const CHECKS: &[Check] = &[
    check!(probe_describes_a_message_and_leaves_it),
    check!(probe_finds_only_what_it_asks_for),
    check!(probe_does_not_see_what_a_posted_receive_takes),
    check!(polling_a_probe_makes_progress),
    check!(matched_probe_is_not_overtaken),
    check!(matched_messages_are_received_in_any_order),
    check!(matched_message_is_truncated_within_the_buffer),
    check!(dropping_a_matched_message_completes_its_sender),
    check!(message_of_unknown_size_fills_a_vector),
];

fn probe_describes_a_message_and_leaves_it(ring: &Ring) -> Result<()> {
    for len in [0].into_iter().chain(ring.protocol_sizes()) {
        ring.with_waiting(&[(TAG, payload(len, ring.me, len))], || {
            let expected = ring.status(TAG, len);
            assert_eq!(ring.probe(Any, Any)?, expected);
            assert_eq!(ring.probe(ring.left, TAG)?, expected);
            let mut incoming = Guarded::new(len);
            assert_eq!(ring.receive(incoming.buffer(), Any, Any)?, expected);
            incoming.assert_holds(&payload(len, ring.left, len), format_args!("{len} bytes"));
            Ok(())
        })?;
    }
    Ok(())
}

fn probe_finds_only_what_it_asks_for(ring: &Ring) -> Result<()> {
    assert_eq!(ring.try_probe(Any, Any)?, None);
    assert!(ring.try_matched_probe(Any, Any)?.is_none());
    ring.await_right()?;
    ring.with_waiting(&[(Tag(1), 1u64), (Tag(2), 2)], || {
        assert_eq!(ring.probe(Any, Tag(2))?.tag, Tag(2));
        assert_eq!(ring.probe(ring.left, Any)?.tag, Tag(1));
        assert_eq!(ring.try_probe(Any, Tag(3))?, None);
        if ring.me != ring.left {
            assert_eq!(ring.try_probe(ring.me, Any)?, None);
        }
        assert_eq!((number(ring, Any, Any)?, number(ring, Any, Any)?), (1, 2));
        assert_eq!(ring.try_probe(Any, Any)?, None);
        Ok(())
    })
}

fn probe_does_not_see_what_a_posted_receive_takes(ring: &Ring) -> Result<()> {
    let receive = ring.start_receive(vec![0u64], Any, Any)?;
    ring.with_waiting(&[(Tag(1), 1u64), (Tag(2), 2)], || {
        assert_eq!(ring.probe(Any, Any)?.tag, Tag(2));
        assert_eq!(number(ring, Any, Any)?, 2);
        assert_eq!(receive.finish()?.0, [1]);
        Ok(())
    })
}

fn polling_a_probe_makes_progress(ring: &Ring) -> Result<()> {
    fn poll<T>(mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        loop {
            match look()? {
                Some(found) => return Ok(found),
                None => std::thread::yield_now(),
            }
        }
    }
    let sends = [ring.start_send(vec![1u8], ring.right, Tag(1))?];
    assert_eq!(poll(|| ring.try_probe(Any, Tag(1)))?, ring.status(Tag(1), 1));
    let second = ring.start_send(vec![2u8], ring.right, Tag(2))?;
    assert_eq!(poll(|| ring.try_matched_probe(Any, Tag(2)))?.receive_vec::<u8>()?.0, [2]);
    assert_eq!(ring.receive_vec::<u8>(Any, Any)?.0, [1]);
    sends.into_iter().chain([second]).try_for_each(|mut send| send.wait().map(drop))
}

fn matched_probe_is_not_overtaken(ring: &Ring) -> Result<()> {
    for len in ring.protocol_sizes() {
        let messages = [0, 1].map(|serial| (TAG, payload(len, ring.me, serial)));
        ring.with_waiting(&messages, || {
            let first = ring.matched_probe(Any, Any)?;
            assert_eq!(first.status(), ring.status(TAG, len));
            let mut incoming = [Guarded::new(len), Guarded::new(len)];
            ring.receive(incoming[1].buffer(), Any, Any)?;
            assert_eq!(first.receive(incoming[0].buffer())?, ring.status(TAG, len));
            for (serial, buffer) in incoming.iter().enumerate() {
                let case = format_args!("message {serial} of {len} bytes");
                buffer.assert_holds(&payload(len, ring.left, serial), case);
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn matched_messages_are_received_in_any_order(ring: &Ring) -> Result<()> {
    let sizes = ring.protocol_sizes();
    let messages: Vec<_> = sizes.iter().map(|&len| (TAG, payload(len, ring.me, len))).collect();
    ring.with_waiting(&messages, || {
        let matched = sizes.iter().map(|_| ring.matched_probe(ring.left, TAG));
        for (message, &len) in matched.collect::<Result<Vec<_>>>()?.into_iter().zip(&sizes).rev() {
            let (bytes, _) = message.receive_vec()?;
            assert_bytes(&bytes, &payload(len, ring.left, len), format_args!("{len} bytes"));
        }
        Ok(())
    })
}

fn matched_message_is_truncated_within_the_buffer(ring: &Ring) -> Result<()> {
    for len in ring.protocol_sizes() {
        ring.with_waiting(&[(TAG, payload(len, ring.me, len))], || {
            let (capacity, mut incoming) = (len / 2, Guarded::new(len / 2));
            let outcome = ring.matched_probe(Any, Any)?.receive(incoming.buffer());
            assert_eq!(
                outcome,
                Err(Error::Truncated { sender: ring.left, tag: TAG, len, capacity })
            );
            incoming.assert_blank_beyond(capacity, format_args!("{len} bytes"));
            Ok(())
        })?;
    }
    Ok(())
}

fn dropping_a_matched_message_completes_its_sender(ring: &Ring) -> Result<()> {
    for len in ring.protocol_sizes() {
        let mut send = ring.start_send_synchronous(vec![0u8; len], ring.right, TAG)?;
        drop(ring.matched_probe(ring.left, TAG)?);
        send.wait()?;
    }
    assert_carries(ring, 0)
}

fn message_of_unknown_size_fills_a_vector(ring: &Ring) -> Result<()> {
    let values = |rank: tagweave::Rank, count: u32| (rank.0..).take(count as usize).collect();
    let counts = [0, 1, 777, 100_000];
    let messages: [(_, Vec<u32>); 4] = counts.map(|count| (TAG, values(ring.me, count)));
    ring.with_waiting(&messages, || {
        for count in counts {
            let (found, status) = ring.receive_vec::<u32>(Any, Any)?;
            assert_eq!(status.count::<u32>(), count as usize);
            assert!(found == values(ring.left, count), "{count} values arrived wrong");
        }
        Ok(())
    })
}
