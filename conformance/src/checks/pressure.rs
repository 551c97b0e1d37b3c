//! Deep queues, long streams and floods, which outlast a provider's pools and credit.

use tagweave::provider::Capabilities;
use tagweave::{Any, Communicator, Error, Rank, Result, Tag};

use crate::Scale;
use crate::check::{Check, check};
use crate::payload::{assert_bytes, payload};
use crate::ring::{Ring, TAG, number};

pub(super) const CHECKS: &[Check] = &[
    check!(last_of_many_posted_receives_is_matched_first),
    check!(last_of_many_unexpected_messages_is_received_first),
    check!(many_posted_receives_match_in_order),
    check!(many_posted_receives_are_cancelled),
    check!(many_synchronous_sends_are_pending_at_once),
    check!(order_holds_past_65536_messages).needs_scale(Scale::Standard),
    check!(order_holds_when_credit_runs_out),
    check!(all_ranks_flood_one_that_receives_from_each_in_turn).needs_ranks(2),
    check!(flood_of_a_gibibyte_holds_bounded_memory)
        .needs_scale(Scale::Large)
        .unless(memory_is_unbounded),
];

fn depth(ring: &Ring) -> usize {
    ring.scaled(2500, 16_384)
}

/// The others are not sent until the last has arrived, so it must not be parked behind them.
fn last_of_many_posted_receives_is_matched_first(ring: &Ring) -> Result<()> {
    let mut slots = vec![u64::MAX; depth(ring)];
    let last = slots.len() as u64 - 1;
    ring.scope(|scope| {
        let mut newest = None;
        for (tag, slot) in (0..).zip(&mut slots) {
            newest = Some(scope.receive(slot, ring.left, Tag(tag))?);
        }
        ring.await_right()?;
        ring.send(&last, ring.right, Tag(last as i32))?;
        newest.expect("the queue is not empty").wait()?;
        ring.await_right()?;
        (0..last).try_for_each(|serial| ring.send(&serial, ring.right, Tag(serial as i32)))
    })?;
    assert!(slots.into_iter().eq(0..=last), "a receive got another's message");
    Ok(())
}

fn last_of_many_unexpected_messages_is_received_first(ring: &Ring) -> Result<()> {
    let messages: Vec<_> = (0..depth(ring)).map(|at| (Tag(at as i32), at as u64)).collect();
    ring.with_waiting(&messages, || {
        let (newest, others) = messages.split_last().expect("the queue is not empty");
        for (tag, value) in [newest].into_iter().chain(others) {
            assert_eq!(number(ring, ring.left, *tag)?, *value);
        }
        Ok(())
    })
}

fn many_posted_receives_match_in_order(ring: &Ring) -> Result<()> {
    let mut slots = vec![u64::MAX; depth(ring)];
    let serials = 0..slots.len() as u64;
    ring.scope(|scope| {
        for (serial, slot) in slots.iter_mut().enumerate() {
            match serial % 7 {
                0 => scope.receive(slot, Any, Any)?,
                1 => scope.receive(slot, Any, TAG)?,
                _ => scope.receive(slot, ring.left, TAG)?,
            };
        }
        serials.clone().try_for_each(|serial| ring.send(&serial, ring.right, TAG))
    })?;
    assert!(slots.into_iter().eq(serials), "the receives matched out of order");
    Ok(())
}

fn many_posted_receives_are_cancelled(ring: &Ring) -> Result<()> {
    let receives = (0..2500).map(|_| ring.start_receive(vec![0u64], ring.left, TAG));
    let mut receives = receives.collect::<Result<Vec<_>>>()?;
    let survivor = receives.pop().expect("the queue is not empty");
    receives.iter_mut().for_each(|receive| receive.cancel());
    assert!(receives.iter_mut().all(|receive| receive.wait() == Err(Error::Cancelled)));
    ring.await_right()?;
    ring.send(&5u64, ring.right, TAG)?;
    assert_eq!(survivor.finish()?.0, [5]);
    Ok(())
}

fn many_synchronous_sends_are_pending_at_once(ring: &Ring) -> Result<()> {
    let serials: Vec<u64> = (0..ring.scaled(300, 3000)).collect();
    ring.scope(|scope| {
        for serial in &serials {
            scope.send_synchronous(serial, ring.right, Tag(*serial as i32))?;
        }
        for &serial in serials.iter().rev() {
            assert_eq!(number(ring, ring.left, Tag(serial as i32))?, serial);
        }
        Ok(())
    })
}

/// A sequence number of 16 bits wraps on the way, with messages waiting on both sides of it.
fn order_holds_past_65536_messages(ring: &Ring) -> Result<()> {
    const BURST: u64 = 5000;
    for first in (0..70_000).step_by(BURST as usize) {
        let messages: Vec<_> = (first..first + BURST).map(|serial| (TAG, serial)).collect();
        ring.with_waiting(&messages, || {
            for (_, serial) in &messages {
                assert_eq!(number(ring, Any, Any)?, *serial);
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The second flood finds the credit that the first gave back.
fn order_holds_when_credit_runs_out(ring: &Ring) -> Result<()> {
    let (to, from) = (ring.right, [ring.left]);
    flood(ring, ring.scaled(4 << 20, (160 << 20) / ring.size().clamp(2, 8)), to, &from)?;
    flood(ring, 1 << 20, to, &from)
}

fn all_ranks_flood_one_that_receives_from_each_in_turn(ring: &Ring) -> Result<()> {
    let senders: Vec<_> = ring.ranks().rev().filter(|_| ring.is_first()).collect();
    flood(ring, ring.scaled(2 << 20, 24 << 20) / ring.size(), Rank(0), &senders)
}

fn flood_of_a_gibibyte_holds_bounded_memory(ring: &Ring) -> Result<()> {
    let senders: Vec<_> = ring.ranks().filter(|_| ring.is_first()).collect();
    flood(ring, (1 << 30) / ring.size(), Rank(0), &senders)?;
    let held = ring.session().counters().unexpected_high_water;
    assert!(held.is_some_and(|bytes| bytes < 512 << 20), "unexpected messages held {held:?} bytes");
    Ok(())
}

/// Every rank sends about `bytes` to `to`, in messages small enough to go eagerly. Once all have
/// come, it receives the floods of `senders`, one after another.
fn flood(ring: &Ring, bytes: usize, to: Rank, senders: &[Rank]) -> Result<()> {
    const SIZES: [usize; 4] = [4000, 16, 60_000, 1500];
    const END: Tag = Tag(TAG.0 + 1);
    // The messages are overlapping windows on one payload, so the sender needs no memory for them.
    let count = bytes / SIZES.iter().sum::<usize>() * SIZES.len();
    let window = |serial: usize| serial..serial + SIZES[serial % SIZES.len()];
    let source = |rank| payload(count + 60_000, rank, 0);
    let (ours, mut incoming) = (source(ring.me), vec![0u8; 60_000]);
    ring.scope(|scope| {
        (0..count).try_for_each(|serial| scope.send(&ours[window(serial)], to, TAG).map(drop))?;
        scope.send(&ours[..0], to, END)?;
        senders.iter().try_for_each(|&from| ring.receive(&mut [0u8; 0], from, END).map(drop))?;
        for (&from, theirs) in senders.iter().map(|from| (from, source(*from))) {
            for serial in 0..count {
                let len = ring.receive(&mut incoming, from, TAG)?.len;
                let case = format_args!("message {serial} from rank {from}");
                assert_bytes(&incoming[..len], &theirs[window(serial)], case);
            }
        }
        Ok(())
    })
}

fn memory_is_unbounded(world: &Communicator) -> Result<Option<String>> {
    let capabilities = world.session().properties().capabilities;
    let bounded = capabilities.contains(Capabilities::BOUNDED_UNEXPECTED);
    Ok((!bounded).then(|| "needs a provider with BOUNDED_UNEXPECTED".into()))
}
