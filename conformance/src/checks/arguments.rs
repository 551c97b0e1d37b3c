//! A wrong argument is an error that names the limit, and leaves the communicator as it was.

use std::fmt::Debug;

use tagweave::{Any, Error, Rank, Result, Tag, op};

use crate::check::{Check, check};
use crate::ring::{Ring, TAG, assert_carries};

pub(super) const CHECKS: &[Check] = &[
    check!(rank_out_of_range_is_refused),
    check!(tag_out_of_range_is_refused_not_masked),
    check!(counts_that_do_not_fit_are_refused),
    check!(message_that_splits_a_value_is_refused),
    check!(creation_by_an_outsider_is_refused),
    check!(unknown_process_set_names_the_nearest),
];

fn rank_out_of_range_is_refused(ring: &Ring) -> Result<()> {
    let size = ring.size();
    for rank in [Rank(size as u32), Rank(1 << 20), Rank(u32::MAX - 1)] {
        let errors = [
            ring.send(&0u8, rank, TAG).err(),
            ring.receive(&mut 0u8, rank, TAG).err(),
            ring.start_send(vec![0u8], rank, TAG).err(),
            ring.probe(rank, TAG).err(),
            ring.try_matched_probe(rank, Any).err(),
            ring.broadcast(&mut [0u8], rank).err(),
            ring.reduce(&[0u8], rank, op::sum).err(),
            ring.group().include([rank]).err(),
        ];
        assert_eq!(errors[..], vec![Some(Error::RankOutOfRange { rank, size }); errors.len()]);
    }
    assert_carries(ring, 0)
}

fn tag_out_of_range_is_refused_not_masked(ring: &Ring) -> Result<()> {
    let max = ring.session().properties().layout.max_tag();
    for tag in [-1, i32::MIN].into_iter().chain(max.0.checked_add(1)).map(Tag) {
        let errors = [
            ring.send(&0u8, ring.right, tag).err(),
            ring.send_synchronous(&0u8, ring.right, tag).err(),
            ring.receive(&mut 0u8, Any, tag).err(),
            ring.start_receive(vec![0u8], Any, tag).err(),
            ring.try_probe(Any, tag).err(),
        ];
        assert_eq!(errors[..], vec![Some(Error::TagOutOfRange { tag, max }); errors.len()]);
    }
    assert_carries(ring, 0)?;
    assert_eq!(ring.try_probe(Any, Any)?, None);
    Ok(())
}

fn counts_that_do_not_fit_are_refused(ring: &Ring) -> Result<()> {
    let (ones, too_many) = (vec![1; ring.size()], vec![1; ring.size() + 1]);
    assert_says(ring.all_gather_varying(&[0u8], &too_many), "counts for");
    assert_says(ring.all_gather_varying(&[0u8; 2], &ones), "does not fit");
    assert_says(ring.all_to_all_varying(&too_many, &ones, &ones), "does not fit");
    assert_carries(ring, 0)
}

fn message_that_splits_a_value_is_refused(ring: &Ring) -> Result<()> {
    ring.with_waiting(&[(TAG, [0u8; 6])], || {
        assert_says(ring.receive_vec::<u32>(Any, Any), "6 bytes");
        Ok(())
    })?;
    assert_carries(ring, 0)
}

fn creation_by_an_outsider_is_refused(ring: &Ring) -> Result<()> {
    let (session, all) = (ring.session(), ring.group());
    assert_says(session.create_from_group(&all.exclude([ring.me])?, "tag"), "not in the group");
    assert_says(session.create_intercommunicator(&all, &all, "tag"), "no member in common");
    assert_says(all.include([ring.me, ring.me]), "twice");
    assert_says(ring.merge(false), "needs an intercommunicator");
    assert_carries(&ring.dup()?, 0)
}

fn unknown_process_set_names_the_nearest(ring: &Ring) -> Result<()> {
    assert_says(ring.session().group("mpi://WORD"), "the nearest is `mpi://WORLD`");
    Ok(())
}

#[track_caller]
fn assert_says(outcome: Result<impl Debug>, words: &str) {
    let error = outcome.expect_err(words).to_string();
    assert!(error.contains(words), "`{error}` lacks `{words}`");
}
