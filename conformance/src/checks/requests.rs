//! Operations in progress: when they end, and how they are awaited and withdrawn.

use std::time::{Duration, Instant};

use tagweave::{Any, Error, Request, Result, Tag, test_all, test_any, wait_all, wait_any};

use crate::check::{Check, check};
use crate::payload::{BLANK, assert_bytes, payload};
use crate::ring::{Ring, TAG, number};

pub(super) const CHECKS: &[Check] = &[
    check!(owned_buffers_come_back),
    check!(small_send_ends_without_a_receive),
    check!(synchronous_send_waits_for_its_receive),
    check!(blocking_synchronous_send_ends_on_a_posted_receive),
    check!(testing_alone_finishes_a_transfer),
    check!(wait_any_returns_each_request_once_as_it_ends),
    check!(wait_with_a_deadline_leaves_the_receive_running),
    check!(cancelled_receive_leaves_its_message_to_the_next),
    check!(cancel_after_the_match_changes_nothing),
    check!(cancel_racing_its_message_loses_nothing),
    check!(dropping_a_receive_cancels_it),
    check!(scope_left_by_an_error_cancels_its_receives),
    check!(counters_count_messages_and_bytes),
];

fn owned_buffers_come_back(ring: &Ring) -> Result<()> {
    for len in ring.protocol_sizes() {
        let receive = ring.start_receive(vec![0u8; len], ring.left, TAG)?;
        let send = ring.start_send(payload(len, ring.me, len), ring.right, TAG)?;
        let ((sent, _), (received, status)) = (send.finish()?, receive.finish()?);
        assert_eq!(status, ring.status(TAG, len));
        assert_bytes(&sent, &payload(len, ring.me, len), format_args!("{len} bytes sent"));
        assert_bytes(&received, &payload(len, ring.left, len), format_args!("{len} received"));
    }
    Ok(())
}

/// MPI does not promise this, but real programs lean on it.
fn small_send_ends_without_a_receive(ring: &Ring) -> Result<()> {
    for len in [0, 8, 256, 1024] {
        ring.send(&payload(len, ring.me, len), ring.right, TAG)?;
        let (bytes, _) = ring.receive_vec(ring.left, TAG)?;
        assert_bytes(&bytes, &payload(len, ring.left, len), format_args!("{len} bytes"));
    }
    Ok(())
}

fn synchronous_send_waits_for_its_receive(ring: &Ring) -> Result<()> {
    for len in [0].into_iter().chain(ring.protocol_sizes()) {
        let mut send = ring.start_send_synchronous(vec![1u8; len], ring.right, TAG)?;
        // The message has come and has been seen, and any answer to that has had time to return.
        ring.probe(ring.left, TAG)?;
        ring.await_right()?;
        let early = send.test()?;
        ring.await_left()?;
        ring.receive(&mut vec![0u8; len], ring.left, TAG)?;
        send.wait()?;
        assert_eq!(early, None, "a send of {len} bytes ended before its receive");
    }
    Ok(())
}

fn blocking_synchronous_send_ends_on_a_posted_receive(ring: &Ring) -> Result<()> {
    for len in [0].into_iter().chain(ring.protocol_sizes()) {
        let receive = ring.start_receive(vec![0u8; len], Any, Any)?;
        ring.send_synchronous(&payload(len, ring.me, len), ring.right, TAG)?;
        let case = format_args!("{len} bytes");
        assert_bytes(&receive.finish()?.0, &payload(len, ring.left, len), case);
    }
    Ok(())
}

fn testing_alone_finishes_a_transfer(ring: &Ring) -> Result<()> {
    type Ended = fn(&mut Vec<Request<'_, Vec<u8>>>) -> Result<bool>;
    let ways: [Ended; 3] = [
        |requests| Ok(requests[0].test()?.is_some() && requests[1].test()?.is_some()),
        |requests| test_all(requests),
        |requests| {
            if let Some((position, outcome)) = test_any(requests) {
                outcome?;
                requests.remove(position);
            }
            Ok(requests.is_empty())
        },
    ];
    for (ended, len) in ways.into_iter().flat_map(|way| [(way, 8), (way, (1 << 20) + 1)]) {
        let receive = ring.start_receive(vec![0; len], ring.left, TAG)?;
        let mut requests = vec![receive, ring.start_send(vec![1; len], ring.right, TAG)?];
        while !ended(&mut requests)? {
            std::thread::yield_now();
        }
        if let Some(receive) = requests.first_mut() {
            assert_eq!(receive.test()?, Some(ring.status(TAG, len)));
        }
    }
    Ok(())
}

fn wait_any_returns_each_request_once_as_it_ends(ring: &Ring) -> Result<()> {
    let receives = (0..4).map(|tag| ring.start_receive(vec![0u64], ring.left, Tag(tag)));
    let mut receives = receives.collect::<Result<Vec<_>>>()?;
    for tag in [2, 0, 3, 1] {
        assert!(test_any(&mut receives).is_none() && !test_all(&mut receives)?);
        ring.await_right()?;
        ring.send(&0u64, ring.right, Tag(tag))?;
        assert_eq!(wait_any(&mut receives), Some((tag as usize, Ok(ring.status(Tag(tag), 8)))));
    }
    assert_eq!(wait_any(&mut receives), None);
    wait_all(&mut receives)
}

fn wait_with_a_deadline_leaves_the_receive_running(ring: &Ring) -> Result<()> {
    let mut receive = ring.start_receive(vec![0u64], ring.left, TAG)?;
    let deadline = Instant::now() + Duration::from_millis(5);
    assert_eq!(receive.wait_until(deadline)?, None);
    assert!(Instant::now() >= deadline);
    assert_eq!(receive.wait_for(Duration::ZERO)?, None);
    ring.await_right()?;
    ring.send(&9u64, ring.right, TAG)?;
    assert_eq!(receive.wait_for(Duration::from_secs(3600))?, Some(ring.status(TAG, 8)));
    assert_eq!(receive.finish()?.0, [9]);
    Ok(())
}

fn cancelled_receive_leaves_its_message_to_the_next(ring: &Ring) -> Result<()> {
    let mut slots = [0u64; 5];
    ring.scope(|scope| {
        let [a, b, c, d, e] = &mut slots;
        let mut receives = [
            scope.receive(a, Any, Any)?,
            scope.receive(b, ring.left, TAG)?,
            scope.receive(c, ring.left, TAG)?,
            scope.receive(d, Any, TAG)?,
            scope.receive(e, ring.left, Any)?,
        ];
        for receive in receives.iter_mut().step_by(2) {
            receive.cancel();
            assert_eq!(receive.wait(), Err(Error::Cancelled));
        }
        ring.await_right()?;
        [1u64, 2, 3].iter().try_for_each(|value| ring.send(value, ring.right, TAG))
    })?;
    assert_eq!((slots, number(ring, Any, Any)?), ([0, 1, 0, 2, 0], 3));
    Ok(())
}

fn cancel_after_the_match_changes_nothing(ring: &Ring) -> Result<()> {
    for len in ring.protocol_sizes() {
        let mut receive = ring.start_receive(vec![0u8; len], ring.left, Any)?;
        let messages = [(Tag(1), payload(len, ring.me, len)), (Tag(2), Vec::new())];
        ring.with_waiting(&messages, || {
            // The second message cannot be matched before the first.
            ring.receive(&mut [0u8; 0], ring.left, Any)?;
            receive.cancel();
            let case = format_args!("{len} bytes");
            assert_bytes(&receive.finish()?.0, &payload(len, ring.left, len), case);
            Ok(())
        })?;
    }
    Ok(())
}

fn cancel_racing_its_message_loses_nothing(ring: &Ring) -> Result<()> {
    for round in 0..ring.scaled(24, 120) {
        let len = [8, 2000, 8, 300_000][round % 4];
        let (outgoing, mut incoming) = (payload(len, ring.me, round), vec![BLANK; len]);
        ring.scope(|sending| {
            let outcome = ring.scope(|receiving| {
                let mut receive = receiving.receive(&mut incoming, ring.left, TAG)?;
                sending.send(&outgoing, ring.right, TAG)?;
                (0..round % 7).try_for_each(|_| receive.test().map(drop))?;
                receive.cancel();
                Ok(receive.wait())
            })?;
            if outcome != Err(Error::Cancelled) {
                return outcome;
            }
            assert!(incoming.iter().all(|&byte| byte == BLANK), "a cancelled receive wrote");
            ring.receive(&mut incoming, ring.left, TAG)
        })?;
        assert_bytes(&incoming, &payload(len, ring.left, round), format_args!("round {round}"));
    }
    Ok(())
}

fn dropping_a_receive_cancels_it(ring: &Ring) -> Result<()> {
    drop(ring.start_receive(vec![0u64], Any, Any)?);
    next_message_is_free(ring)
}

fn scope_left_by_an_error_cancels_its_receives(ring: &Ring) -> Result<()> {
    let (mut slot, error) = (0u64, Error::argument("the program gives up"));
    let outcome = ring.scope(|scope| {
        scope.receive(&mut slot, Any, Any)?;
        Err::<(), _>(error.clone())
    });
    assert_eq!(outcome, Err(error));
    next_message_is_free(ring)?;
    assert_eq!(slot, 0);
    Ok(())
}

fn counters_count_messages_and_bytes(ring: &Ring) -> Result<()> {
    let before = ring.session().counters();
    for len in [10, 100_000] {
        let (outgoing, mut incoming) = (vec![0u8; len], vec![0u8; len + 5]);
        ring.send_receive(&outgoing, ring.right, TAG, &mut incoming, ring.left, TAG)?;
    }
    let after = ring.session().counters();
    assert_eq!(after.messages_sent - before.messages_sent, 2);
    assert_eq!(after.messages_received - before.messages_received, 2);
    assert_eq!(after.bytes_sent - before.bytes_sent, 100_010);
    assert_eq!(after.bytes_received - before.bytes_received, 100_010);
    Ok(())
}

/// Checks that no receive is left to take a message.
fn next_message_is_free(ring: &Ring) -> Result<()> {
    ring.await_right()?;
    ring.with_waiting(&[(Tag(1), 1u64), (Tag(2), 2)], || {
        assert_eq!(number(ring, Any, Any)?, 1);
        number(ring, Any, Any).map(drop)
    })
}
