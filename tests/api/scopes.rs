//! However a scope or a request is left, no buffer is touched afterwards and nothing hangs.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tagweave::{Any, Communicator, Error, Rank, Result, Session, Tag};

use crate::{TAG, assert_carries, job};

/// Long enough to wait for its receive on every provider.
const LARGE: usize = 4 << 20;

fn on_two_ranks(rank: fn(&Communicator) -> Result<()>) -> Result<()> {
    job(Session::builder(), 2, move |session| rank(&session.world()?)).map(drop)
}

#[test]
fn an_error_or_a_panic_cancels_the_receives() {
    let rank = |world: &Communicator| {
        let mut slots = [0u64; 2];
        let [first, second] = &mut slots;
        let failed = world.scope(|scope| {
            scope.receive(first, Any, Any)?;
            scope.send(&0u8, Rank(9), TAG).map(drop)
        });
        assert!(matches!(failed, Err(Error::RankOutOfRange { .. })));
        let panicked = catch_unwind(AssertUnwindSafe(|| {
            world.scope::<()>(|scope| {
                scope.receive(second, Any, Any)?;
                panic!("the program has a bug")
            })
        }));
        assert!(panicked.is_err());
        world.barrier()?;
        assert_carries(world, 7)?;
        assert_eq!(slots, [0, 0]);
        Ok(())
    };
    on_two_ranks(rank).unwrap();
}

#[test]
fn a_send_that_is_taken_in_time_survives_the_error() {
    let rank = |world: &Communicator| {
        if world.rank() == Rank(0) {
            let message = vec![3u8; LARGE];
            let failed = world.scope(|scope| {
                scope.send(&message, Rank(1), TAG)?;
                Err::<(), _>(Error::Cancelled)
            });
            assert_eq!(failed, Err(Error::Cancelled));
        } else {
            assert!(world.receive_vec::<u8>(Any, Any)?.0 == vec![3; LARGE]);
        }
        assert_carries(world, 1)
    };
    on_two_ranks(rank).unwrap();
}

#[test]
fn a_panic_with_a_send_that_nobody_takes_ends_the_job() {
    let rank = |world: &Communicator| {
        if world.rank() == Rank(1) {
            return world.receive(&mut 0u8, Rank(0), Tag(1)).map(drop);
        }
        let message = vec![3u8; LARGE];
        world.scope(|scope| {
            scope.send(&message, Rank(1), TAG)?;
            panic!("the program has a bug")
        })
    };
    // Either rank's end may come first.
    match catch_unwind(|| on_two_ranks(rank)) {
        Ok(outcome) => assert!(matches!(outcome, Err(Error::PeerLost { .. } | Error::Revoked))),
        Err(panic) => assert_eq!(panic.downcast_ref(), Some(&"the program has a bug")),
    }
}

#[test]
fn a_scope_waits_for_forgotten_requests() {
    let rank = |world: &Communicator| {
        let other = world.around(1);
        let (outgoing, mut incoming) = (vec![world.rank().0; LARGE], vec![9u32; LARGE]);
        world.scope(|scope| {
            mem::forget(scope.receive(&mut incoming, other, TAG)?);
            mem::forget(scope.send(&outgoing, other, TAG)?);
            Ok(())
        })?;
        assert!(incoming == vec![other.0; LARGE]);
        Ok(())
    };
    on_two_ranks(rank).unwrap();
}

#[test]
fn a_scope_reports_the_error_of_a_request_that_nobody_waited_for() {
    let rank = |world: &Communicator| {
        let other = world.around(1);
        for waiting in [false, true] {
            let mut small = 0u8;
            if waiting {
                world.send(&0u64, other, TAG)?;
                world.probe(other, TAG)?;
            }
            let outcome = world.scope(|scope| {
                mem::forget(scope.receive(&mut small, other, TAG)?);
                if !waiting {
                    world.barrier()?;
                    world.send(&0u64, other, TAG)?;
                }
                Ok(())
            });
            assert!(matches!(outcome, Err(Error::Truncated { .. })), "{waiting}: {outcome:?}");
        }
        Ok(())
    };
    on_two_ranks(rank).unwrap();
}

#[test]
fn a_forgotten_receive_takes_nothing_from_the_next_owner_of_its_cid() {
    let rank = |session: Session| {
        let world = session.world()?;
        for round in 0..20 {
            let created = world.dup()?;
            assert_carries(&created, round)?;
            mem::forget(created.start_receive(vec![0u64], Any, Any)?);
        }
        Ok(())
    };
    job(Session::builder().set("pml_base_max_cid", "2"), 2, rank).unwrap();
}

#[test]
fn a_forgotten_send_is_still_delivered() {
    let rank = |world: &Communicator| {
        mem::forget(world.start_send(vec![5u8; LARGE], world.around(1), TAG)?);
        assert!(world.receive_vec::<u8>(Any, Any)?.0 == vec![5; LARGE]);
        world.barrier()
    };
    on_two_ranks(rank).unwrap();
}

#[test]
fn an_error_comes_out_although_a_dropped_send_is_never_received() {
    let outcome = on_two_ranks(|world| {
        if world.rank() == Rank(1) {
            let _pending = world.start_send(vec![0u8; LARGE], Rank(0), TAG)?;
            world.send(&0u8, Rank(0u32.wrapping_sub(1)), TAG)?;
        }
        world.barrier()
    });
    assert!(matches!(outcome, Err(Error::RankOutOfRange { .. })), "{outcome:?}");
}

#[test]
fn a_dropped_send_arrives_although_its_rank_has_finished() {
    on_two_ranks(|world| {
        if world.rank() == Rank(1) {
            drop(world.start_send(vec![7u8; LARGE], Rank(0), TAG)?);
            return world.send(&0u8, Rank(0), Tag(99));
        }
        world.receive(&mut 0u8, Rank(1), Tag(99))?;
        assert!(world.receive_vec::<u8>(Rank(1), TAG)?.0 == vec![7; LARGE]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_barrier_that_was_dropped_on_a_revoked_communicator_does_not_hold_up_the_close() {
    for revoked_first in [false, true] {
        let closed = std::sync::Barrier::new(2);
        job(Session::builder(), 2, move |session| {
            let world = session.world()?;
            if world.rank() == Rank(0) {
                let barrier = world.start_barrier()?;
                if revoked_first {
                    world.revoke();
                }
                drop(barrier);
                world.revoke();
                drop((world, session));
            }
            closed.wait();
            Ok(())
        })
        .unwrap();
    }
}
