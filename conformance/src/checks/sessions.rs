//! Sessions, their process sets, and groups.

use std::sync::{Arc, Mutex};

use tagweave::{Any, Error, Group, Rank, Result, Session};

use crate::check::{Check, check};
use crate::payload::{assert_bytes, payload};
use crate::ring::{Ring, TAG, assert_carries, number};

pub(super) const CHECKS: &[Check] = &[
    check!(process_sets_hold_the_job_and_this_process),
    check!(group_operations_keep_their_order),
    check!(sessions_open_at_once_keep_their_messages_apart),
    check!(later_session_opens_and_closes_without_the_others),
    check!(error_handler_sees_its_own_sessions_errors),
    check!(Unaided, session_opens_after_the_last_has_closed),
    check!(Unaided, send_followed_by_close_is_delivered),
];

fn process_sets_hold_the_job_and_this_process(ring: &Ring) -> Result<()> {
    let session = ring.session();
    let (names, alone) = (session.process_sets()?, session.group("mpi://SELF")?);
    assert_eq!(names[..2], ["mpi://WORLD", "mpi://SELF"]);
    assert_eq!(session.group("mpi://WORLD")?, ring.group());
    assert_eq!((alone.size(), alone.translate(Rank(0), &ring.group())), (1, Some(ring.me)));
    for name in &names {
        assert_ne!(session.group(name)?.size(), 0, "{name} is empty");
    }
    assert_carries(&session.create_from_group(&alone, "alone")?, 0)
}

fn group_operations_keep_their_order(ring: &Ring) -> Result<()> {
    let all = ring.group();
    let ranks = |group: Group| -> Vec<_> {
        (0..).map_while(|rank| group.translate(Rank(rank), &all)).collect()
    };
    let is_even = |rank: &Rank| rank.0.is_multiple_of(2);
    let (even, odd): (Vec<_>, Vec<_>) = ring.ranks().partition(is_even);
    let (evens, backwards) = (all.filter(|rank| is_even(&rank)), all.include(ring.ranks().rev())?);
    let reversed = |ranks: &[Rank]| ranks.iter().rev().copied().collect::<Vec<_>>();

    assert_eq!(backwards.rank(), Some(Rank(ring.last().0 - ring.me.0)));
    assert_eq!(evens.rank(), is_even(&ring.me).then_some(Rank(ring.me.0 / 2)));
    assert_eq!(ranks(all.exclude(even.clone())?), odd);
    assert_eq!(ranks(backwards.intersection(&evens)), reversed(&even));
    assert_eq!(ranks(backwards.difference(&evens)), reversed(&odd));
    assert_eq!(ranks(evens.union(&backwards)), [even, reversed(&odd)].concat());
    assert_eq!(all.difference(&backwards).size(), 0);
    Ok(())
}

fn sessions_open_at_once_keep_their_messages_apart(ring: &Ring) -> Result<()> {
    let (first, second) = (Session::open()?.world()?, Session::open()?.world()?);
    first.send(&1u64, ring.right, TAG)?;
    second.send(&2u64, ring.right, TAG)?;
    assert_eq!(number(&second, Any, Any)?, 2);
    drop(second);
    assert_eq!(number(&first, Any, Any)?, 1);
    Ok(())
}

fn later_session_opens_and_closes_without_the_others(ring: &Ring) -> Result<()> {
    for round in 0..if ring.is_first() { 20 } else { 0 } {
        let session = Session::open()?;
        assert_carries(&session.create_from_group(&session.group("mpi://SELF")?, "own")?, round)?;
    }
    assert_carries(&Session::open()?.world()?, 0)
}

fn error_handler_sees_its_own_sessions_errors(ring: &Ring) -> Result<()> {
    let (session, seen) = (Session::open()?, Arc::new(Mutex::new(Vec::new())));
    let record = seen.clone();
    session.on_error(move |_, error| record.lock().expect("not poisoned").push(error.clone()));
    let world = session.world()?;
    let error = world.send_receive(&0u64, ring.me, TAG, &mut 0u8, ring.me, TAG).err();
    assert!(matches!(error, Some(Error::Truncated { .. })), "{error:?}");
    assert!(ring.send(&0u8, Rank(ring.size() as u32), TAG).is_err());
    assert_eq!(*seen.lock().expect("not poisoned"), error.as_slice());
    Ok(())
}

fn session_opens_after_the_last_has_closed() -> Result<()> {
    (0..5).try_for_each(|round| assert_carries(&Session::open()?.world()?, round))
}

fn send_followed_by_close_is_delivered() -> Result<()> {
    for len in [8, 4000, 60_000, (1 << 20) + 1] {
        let world = Session::open()?.world()?;
        let (me, last) = (world.rank(), world.around(-1 - world.rank().index() as isize));
        if me != last {
            world.send(&payload(len, me, len), last, TAG)?;
            continue;
        }
        let own = world.start_send(payload(len, me, len), me, TAG)?;
        for from in world.ranks() {
            let case = format_args!("{len} bytes from rank {from}");
            assert_bytes(&world.receive_vec(from, TAG)?.0, &payload(len, from, len), case);
        }
        own.finish()?;
    }
    Ok(())
}
