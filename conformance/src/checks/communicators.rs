//! Making communicators, and what each one holds.

use tagweave::{Any, Communicator, Error, Rank, Result, Status};

use crate::check::{Check, check};
use crate::payload::{assert_bytes, payload};
use crate::ring::{Ring, TAG, assert_carries, number};

pub(super) const CHECKS: &[Check] = &[
    check!(duplicate_keeps_its_messages_apart),
    check!(ranks_follow_the_order_of_the_group),
    check!(subgroup_is_created_without_the_others).needs_ranks(2),
    check!(one_string_tag_serves_disjoint_groups).needs_ranks(2),
    check!(split_ranks_by_key_and_then_by_rank),
    check!(split_leaves_out_a_rank_without_a_colour),
    check!(split_by_node_joins_the_ranks_of_a_node),
    check!(derived_communicator_outlives_its_parent),
    check!(creation_keeps_a_large_send_moving).needs_ranks(2),
    check!(intercommunicator_joins_sides_of_different_sizes).needs_ranks(2),
    check!(merge_puts_the_high_side_last).needs_ranks(2),
    check!(revoke_frees_every_waiting_member),
];

fn duplicate_keeps_its_messages_apart(ring: &Ring) -> Result<()> {
    let copy = ring.dup()?;
    assert_eq!((copy.rank(), copy.group()), (ring.me, ring.group()));
    let on_the_original = ring.start_receive(vec![0u64], Any, Any)?;
    copy.send(&1u64, ring.right, TAG)?;
    ring.send(&2u64, ring.right, TAG)?;
    assert_eq!(on_the_original.finish()?.0, [2]);
    assert_eq!(number(&copy, Any, Any)?, 1);
    Ok(())
}

fn ranks_follow_the_order_of_the_group(ring: &Ring) -> Result<()> {
    let backwards = ring.group().include(ring.ranks().rev())?;
    let created = ring.session().create_from_group(&backwards, "backwards")?;
    assert_members(ring, &created, ring.ranks().rev())
}

fn subgroup_is_created_without_the_others(ring: &Ring) -> Result<()> {
    if !ring.is_first() {
        let others = ring.group().exclude([Rank(0)])?;
        let created = ring.session().create_from_group(&others, "others")?;
        assert_members(ring, &created, ring.ranks().skip(1))?;
    }
    assert_carries(ring, 0)
}

fn one_string_tag_serves_disjoint_groups(ring: &Ring) -> Result<()> {
    for parts in [2, 3, 2] {
        let alike = |rank: &Rank| rank.0 % parts == ring.me.0 % parts;
        let group = ring.group().filter(|rank| alike(&rank));
        let created = ring.session().create_from_group(&group, "the same tag")?;
        assert_members(ring, &created, ring.ranks().filter(alike))?;
    }
    Ok(())
}

fn split_ranks_by_key_and_then_by_rank(ring: &Ring) -> Result<()> {
    let (colour, key) = (|rank: Rank| rank.0 % 2 * 1000, |rank: Rank| -(rank.0 as i32 / 4));
    let part = ring.split(Some(colour(ring.me)), key(ring.me))?.expect("it gave a colour");
    let mut expected: Vec<_> =
        ring.ranks().filter(|&rank| colour(rank) == colour(ring.me)).collect();
    expected.sort_by_key(|&rank| key(rank));
    assert_members(ring, &part, expected)
}

fn split_leaves_out_a_rank_without_a_colour(ring: &Ring) -> Result<()> {
    let part = ring.split((!ring.is_first()).then_some(5), 0)?;
    assert_eq!(part.is_none(), ring.is_first());
    part.map_or(Ok(()), |part| assert_members(ring, &part, ring.ranks().skip(1)))
}

fn split_by_node_joins_the_ranks_of_a_node(ring: &Ring) -> Result<()> {
    let nodes = ring.all_gather(&[ring.session().node()])?;
    let neighbours = ring.ranks().filter(|rank| nodes[rank.index()] == nodes[ring.me.index()]);
    assert_members(ring, &ring.split_by_node()?, neighbours)
}

fn derived_communicator_outlives_its_parent(ring: &Ring) -> Result<()> {
    let mut latest = ring.dup()?;
    for _ in 0..4 {
        let backwards = -(latest.rank().0 as i32);
        latest = latest.split(Some(0), backwards)?.expect("it gave a colour").dup()?;
    }
    assert_members(ring, &latest, ring.ranks())
}

/// Each odd rank joins only once it has received, which needs its sender's help.
fn creation_keeps_a_large_send_moving(ring: &Ring) -> Result<()> {
    let (len, receives) = (ring.scaled(2 << 20, 6 << 20), ring.me.0 % 2 == 1);
    // No other check has this membership, so it goes through PMIx where that can be done.
    let group = ring.group().include(ring.ranks().skip(1).chain([Rank(0)]))?;
    let outgoing = payload(if receives { 0 } else { len }, ring.me, 0);
    let created = ring.scope(|scope| {
        if receives {
            let (bytes, _) = ring.receive_vec(ring.left, TAG)?;
            assert_bytes(&bytes, &payload(len, ring.left, 0), format_args!("the large message"));
        } else {
            scope.send(&outgoing, ring.along(1), TAG)?;
        }
        ring.session().create_from_group(&group, "while sending")
    })?;
    assert_carries(&created, 0)
}

fn intercommunicator_joins_sides_of_different_sizes(ring: &Ring) -> Result<()> {
    let (across, _) = intercommunicator(ring)?;
    for across in [&across, &across.dup()?] {
        let far_side = across.remote_group().expect("it has two groups");
        assert_eq!(across.size() + far_side.size(), ring.size());
        let own = u64::from(ring.me.0);
        across.scope(|scope| {
            (0..far_side.size() as u32)
                .try_for_each(|to| scope.send(&own, Rank(to), TAG).map(drop))?;
            for _ in 0..far_side.size() {
                let mut sender = 0u64;
                let Status { source, .. } = across.receive(&mut sender, Any, TAG)?;
                assert_eq!(far_side.translate(source, &ring.group()), Some(Rank(sender as u32)));
            }
            Ok(())
        })?;
        let (rank, size) = (Rank(far_side.size() as u32), far_side.size());
        assert_eq!(across.send(&own, rank, TAG), Err(Error::RankOutOfRange { rank, size }));
        across.barrier()?;
    }
    Ok(())
}

fn merge_puts_the_high_side_last(ring: &Ring) -> Result<()> {
    let (across, [small, large]) = intercommunicator(ring)?;
    let is_small = small.contains(&ring.me);
    assert_members(ring, &across.merge(is_small)?, [&large[..], &small].concat())?;
    assert_members(ring, &across.merge(!is_small)?, [small, large].concat())
}

fn revoke_frees_every_waiting_member(ring: &Ring) -> Result<()> {
    let doomed = ring.dup()?;
    let mut pending = doomed.start_receive(vec![0u8], Any, Any)?;
    ring.barrier()?;
    if ring.me == ring.last() {
        doomed.revoke();
    }
    assert_eq!(pending.wait(), Err(Error::Revoked));
    assert_eq!(doomed.send(&0u8, ring.right, TAG), Err(Error::Revoked));
    assert_carries(ring, 0)
}

/// Between every third rank, from rank 1, and the rest. It also returns those two sides.
fn intercommunicator(ring: &Ring) -> Result<(Communicator, [Vec<Rank>; 2])> {
    let (small, large): (Vec<_>, Vec<_>) = ring.ranks().partition(|rank| rank.0 % 3 == 1);
    let group = |ranks: &[Rank]| ring.group().include(ranks.iter().copied());
    let (own, other) = if small.contains(&ring.me) { (&small, &large) } else { (&large, &small) };
    let across = ring.session().create_intercommunicator(&group(own)?, &group(other)?, "across")?;
    Ok((across, [small, large]))
}

/// Checks, by asking them, that the members of `created` are these ranks of the ring, in order.
fn assert_members(
    ring: &Ring,
    created: &Communicator,
    expected: impl IntoIterator<Item = Rank>,
) -> Result<()> {
    let expected: Vec<_> = expected.into_iter().collect();
    assert_eq!(created.all_gather(&[ring.me])?, expected);
    assert_eq!(created.group(), ring.group().include(expected)?);
    assert_carries(created, 0)
}
