//! Several threads of one rank at work at once.

use std::panic::resume_unwind;
use std::thread;
use std::time::Duration;

use tagweave::{Any, Result, Tag, op};

use crate::check::{Check, check};
use crate::payload::{assert_bytes, payload};
use crate::ring::{Ring, TAG, assert_carries, number};

pub(super) const CHECKS: &[Check] = &[
    check!(waiting_thread_does_not_hold_up_another),
    check!(threads_share_a_communicator_and_keep_their_order),
    check!(matched_probes_give_each_message_to_one_thread),
    check!(request_is_finished_by_another_thread),
    check!(threads_run_collectives_on_communicators_of_their_own),
    check!(threads_create_communicators_at_once),
];

const THREADS: usize = 3;

/// The first thread has long been asleep when the second sends what it waits for.
fn waiting_thread_does_not_hold_up_another(ring: &Ring) -> Result<()> {
    let heard = on_threads(ring, |thread| match thread {
        0 => number(ring, ring.me, Tag(0)),
        1 => number(ring, ring.left, Tag(1)),
        _ => {
            thread::sleep(Duration::from_millis(20));
            ring.send(&10u64, ring.me, Tag(0))?;
            ring.send_synchronous(&11u64, ring.right, Tag(1)).map(|()| 12)
        }
    })?;
    assert_eq!(heard, [10, 11, 12]);
    Ok(())
}

fn threads_share_a_communicator_and_keep_their_order(ring: &Ring) -> Result<()> {
    let work = |thread: usize| {
        let tag = Tag(thread as i32);
        for round in 0..ring.scaled(8, 40) {
            let (len, serial) = ([8, 3000, 40, 300_000][round % 4], round * THREADS + thread);
            let (outgoing, mut incoming) = (payload(len, ring.me, serial), vec![0; len]);
            ring.send_receive(&outgoing, ring.right, tag, &mut incoming, Any, tag)?;
            let case = format_args!("round {round} of thread {thread}");
            assert_bytes(&incoming, &payload(len, ring.left, serial), case);
        }
        Ok(())
    };
    on_threads(ring, work).map(drop)
}

fn matched_probes_give_each_message_to_one_thread(ring: &Ring) -> Result<()> {
    const EACH: usize = 100;
    let messages: Vec<_> =
        (1..=EACH * THREADS).map(|len| (TAG, payload(len, ring.me, len))).collect();
    let take = |_| {
        let (bytes, status) = ring.matched_probe(Any, Any)?.receive_vec()?;
        let case = format_args!("{} bytes", status.len);
        assert_bytes(&bytes, &payload(status.len, ring.left, status.len), case);
        Ok(status.len)
    };
    let taken: Vec<Vec<usize>> =
        ring.with_waiting(&messages, || on_threads(ring, |_| (0..EACH).map(take).collect()))?;
    assert!(taken.iter().all(|lengths| lengths.is_sorted()), "a thread went back in the queue");
    let mut lengths = taken.concat();
    lengths.sort_unstable();
    assert!(lengths.into_iter().eq(1..=EACH * THREADS), "a message was lost or taken twice");
    Ok(())
}

fn request_is_finished_by_another_thread(ring: &Ring) -> Result<()> {
    let len = 300_000;
    let receive = ring.start_receive(vec![0u8; len], ring.left, TAG)?;
    let (bytes, _) = thread::scope(|threads| {
        let waiter = threads.spawn(|| receive.finish());
        ring.send(&payload(len, ring.me, 0), ring.right, TAG)?;
        waiter.join().unwrap_or_else(|panic| resume_unwind(panic))
    })?;
    assert_bytes(&bytes, &payload(len, ring.left, 0), format_args!("{len} bytes"));
    Ok(())
}

fn threads_run_collectives_on_communicators_of_their_own(ring: &Ring) -> Result<()> {
    let own = (0..THREADS).map(|_| ring.dup()).collect::<Result<Vec<_>>>()?;
    let work = |thread: usize| {
        for round in 0..10 {
            let mut total = [round * THREADS + thread];
            own[thread].all_reduce(&mut total, op::sum)?;
            assert_eq!(total, [(round * THREADS + thread) * ring.size()]);
        }
        Ok(())
    };
    on_threads(ring, work).map(drop)
}

fn threads_create_communicators_at_once(ring: &Ring) -> Result<()> {
    let work = |thread: usize| {
        for round in 0..ring.scaled(2, 5) {
            let created = ring.session().create_from_group(&ring.group(), &thread.to_string())?;
            assert_carries(&created, (round * THREADS + thread) as u64)?;
            assert_carries(&created.dup()?, thread as u64)?;
        }
        Ok(())
    };
    on_threads(ring, work).map(drop)
}

/// Runs `work` on several threads. One that fails frees the others.
fn on_threads<T: Send>(ring: &Ring, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let guarded = |thread| {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(thread)));
        if !matches!(outcome, Ok(Ok(_))) {
            ring.give_up();
        }
        outcome
    };
    let outcomes = thread::scope(|threads| {
        let running: Vec<_> = (0..THREADS).map(|at| threads.spawn(move || guarded(at))).collect();
        running.into_iter().map(|thread| thread.join()?).collect::<thread::Result<Vec<_>>>()
    });
    outcomes.unwrap_or_else(|panic| resume_unwind(panic)).into_iter().collect()
}
