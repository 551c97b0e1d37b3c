//! Operations that all members call.

use tagweave::{Any, Rank, Result, op};

use crate::check::{Check, check};
use crate::payload::{assert_bytes, payload};
use crate::ring::{NOTHING, Ring, TAG, assert_carries};

pub(super) const CHECKS: &[Check] = &[
    check!(barrier_holds_everyone_until_the_last_has_come).needs_ranks(2),
    check!(non_blocking_barrier_ends_only_once_all_have_entered).needs_ranks(2),
    check!(non_blocking_barriers_overlap_each_other_and_messages),
    check!(broadcast_reaches_everyone_from_any_root),
    check!(usual_operations_reduce),
    check!(all_reduce_keeps_rank_order),
    check!(all_reduce_gives_every_rank_the_same_bits),
    check!(reduce_keeps_rank_order_for_any_root),
    check!(scans_keep_rank_order),
    check!(gathers_put_blocks_in_rank_order),
    check!(scatters_give_each_rank_its_block),
    check!(all_to_all_transposes),
];

/// The late rank asks each of the others, and none may have left the barrier by then.
fn barrier_holds_everyone_until_the_last_has_come(ring: &Ring) -> Result<()> {
    for late in roots(ring) {
        if ring.me == late {
            let mut report = ring.start_receive(vec![0u8; 0], Any, TAG)?;
            let early = report.wait_for(std::time::Duration::from_millis(10))?;
            ring.barrier()?;
            assert_eq!(early, None, "a rank left the barrier before rank {late} came");
            report.wait()?;
            (2..ring.size()).try_for_each(|_| ring.receive(&mut [0u8; 0], Any, TAG).map(drop))?;
        } else {
            ring.barrier()?;
            ring.send(&NOTHING, late, TAG)?;
        }
    }
    Ok(())
}

fn non_blocking_barrier_ends_only_once_all_have_entered(ring: &Ring) -> Result<()> {
    if ring.is_first() {
        ring.ranks().skip(1).try_for_each(|from| ring.receive(&mut 0u8, from, TAG).map(drop))?;
        return ring.start_barrier()?.wait();
    }
    let mut barrier = ring.start_barrier()?;
    for _ in 0..100 {
        assert!(!barrier.test()?, "it ended before rank 0 had entered");
    }
    ring.send(&0u8, Rank(0), TAG)?;
    while !barrier.test()? {
        std::thread::yield_now();
    }
    Ok(())
}

fn non_blocking_barriers_overlap_each_other_and_messages(ring: &Ring) -> Result<()> {
    let barriers = (0..4).map(|_| ring.start_barrier()).collect::<Result<Vec<_>>>()?;
    assert_carries(ring, 0)?;
    ring.barrier()?;
    barriers.into_iter().rev().try_for_each(|barrier| barrier.wait())
}

fn broadcast_reaches_everyone_from_any_root(ring: &Ring) -> Result<()> {
    for (root, len) in roots(ring).flat_map(|root| [0, 5, 300_001].map(|len| (root, len))) {
        let mut bytes = payload(len, ring.me, 0);
        ring.broadcast(&mut bytes, root)?;
        assert_bytes(&bytes, &payload(len, root, 0), format_args!("from rank {root}"));
    }
    Ok(())
}

fn usual_operations_reduce(ring: &Ring) -> Result<()> {
    let value = |rank: Rank| [3.0, -1.0, 0.5][rank.index() % 3];
    let operations: [fn(f64, f64) -> f64; 4] = [op::sum, op::product, op::min, op::max];
    for operation in operations {
        let mut values = [value(ring.me)];
        ring.all_reduce(&mut values, operation)?;
        let expected = ring.ranks().map(value).reduce(operation).unwrap_or_default();
        assert!((values[0] - expected).abs() <= expected.abs() * 1e-9, "{values:?} != {expected}");
    }
    Ok(())
}

/// Long vectors take another algorithm, which halves them, so some lengths are odd.
fn all_reduce_keeps_rank_order(ring: &Ring) -> Result<()> {
    for count in [0, 1, 7, 1024, ring.scaled(1027, 20_011)] {
        let mut values = maps(ring.me, count);
        ring.all_reduce(&mut values, compose)?;
        assert!(Some(values) == composed(ring.size(), count), "{count} values came out wrong");
    }
    Ok(())
}

fn all_reduce_gives_every_rank_the_same_bits(ring: &Ring) -> Result<()> {
    for count in [3, 5000] {
        let term = |at: usize| (1.0 + at as f64).powi(ring.me.0 as i32 % 9 - 4) / 3.0;
        let mut sums: Vec<_> = (0..count).map(term).collect();
        ring.all_reduce(&mut sums, op::sum)?;
        let mut first_ranks = sums.clone();
        ring.broadcast(&mut first_ranks, Rank(0))?;
        assert!(sums == first_ranks, "the sums of {count} values differ from rank 0's");
    }
    Ok(())
}

fn reduce_keeps_rank_order_for_any_root(ring: &Ring) -> Result<()> {
    for (root, count) in roots(ring).flat_map(|root| [(root, 1), (root, 5000)]) {
        let result = ring.reduce(&maps(ring.me, count), root, compose)?;
        let expected = composed(ring.size(), count).filter(|_| ring.me == root);
        assert!(result == expected, "{count} values to rank {root} came out wrong");
    }
    Ok(())
}

fn scans_keep_rank_order(ring: &Ring) -> Result<()> {
    for count in [1, 5000] {
        let mut values = maps(ring.me, count);
        let below = ring.exclusive_scan(&values, compose)?;
        assert!(
            below == composed(ring.me.index(), count),
            "the exclusive scan of {count} is wrong"
        );
        ring.scan(&mut values, compose)?;
        assert!(
            Some(values) == composed(ring.me.index() + 1, count),
            "the scan of {count} is wrong"
        );
    }
    Ok(())
}

fn gathers_put_blocks_in_rank_order(ring: &Ring) -> Result<()> {
    let all = |counts: &[usize]| joined(ring, |from| payload(counts[from.index()], from, 0));
    let (even, uneven) = (vec![3; ring.size()], uneven_counts(ring, 0));
    let (block, own) = (payload(3, ring.me, 0), payload(uneven[ring.me.index()], ring.me, 0));
    assert_eq!(ring.all_gather(&block)?, all(&even));
    assert_bytes(&ring.all_gather_varying(&own, &uneven)?, &all(&uneven), format_args!("to all"));
    for root in roots(ring) {
        assert_eq!(ring.gather(&block, root)?, (ring.me == root).then(|| all(&even)));
        let gathered = ring.gather_varying(&own, &uneven, root)?;
        assert!(gathered == (ring.me == root).then(|| all(&uneven)), "to rank {root}");
    }
    Ok(())
}

fn scatters_give_each_rank_its_block(ring: &Ring) -> Result<()> {
    for root in roots(ring) {
        let all = |counts: &[usize]| match ring.me == root {
            true => joined(ring, |to| payload(counts[to.index()], root, to.index())),
            false => Vec::new(),
        };
        let (counts, mut block) = (uneven_counts(ring, root.index()), [0u8; 3]);
        ring.scatter(&all(&vec![3; ring.size()]), &mut block, root)?;
        assert_eq!(block[..], payload(3, root, ring.me.index()));
        let mut own = vec![0; counts[ring.me.index()]];
        ring.scatter_varying(&all(&counts), &counts, &mut own, root)?;
        let expected = payload(own.len(), root, ring.me.index());
        assert_bytes(&own, &expected, format_args!("from rank {root}"));
    }
    Ok(())
}

fn all_to_all_transposes(ring: &Ring) -> Result<()> {
    let me = ring.me.index();
    let incoming = ring.all_to_all(&joined(ring, |to| payload(5, ring.me, to.index())))?;
    assert_eq!(incoming, joined(ring, |from| payload(5, from, me)));

    // The count between two ranks depends on their sum, so it is the same both ways.
    let counts = uneven_counts(ring, me);
    let outgoing = joined(ring, |to| payload(counts[to.index()], ring.me, to.index()));
    let expected = joined(ring, |from| payload(counts[from.index()], from, me));
    let incoming = ring.all_to_all_varying(&outgoing, &counts, &counts)?;
    assert_bytes(&incoming, &expected, format_args!("uneven blocks"));
    Ok(())
}

/// The first, a middle and the last rank.
fn roots(ring: &Ring) -> impl Iterator<Item = Rank> + use<> {
    let last = ring.last().0;
    ring.ranks().filter(move |rank| [0, last / 2, last].contains(&rank.0))
}

fn uneven_counts(ring: &Ring, shift: usize) -> Vec<usize> {
    (0..ring.size()).map(|rank| [70_001, 0, 13, 5000][(rank + shift) % 4]).collect()
}

fn joined(ring: &Ring, block: impl FnMut(Rank) -> Vec<u8>) -> Vec<u8> {
    ring.ranks().map(block).collect::<Vec<_>>().concat()
}

/// The map `x -> a * x + b`. Composing them is associative, and does not commute.
type Map = [u64; 2];

fn compose([a, b]: Map, [c, d]: Map) -> Map {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
}

fn maps(rank: Rank, count: usize) -> Vec<Map> {
    let rank = u64::from(rank.0);
    (0..count as u64).map(|at| [2 * (rank + at) + 3, rank * rank + 7 * at + 1]).collect()
}

/// What the first `ranks` ranks' maps come to.
fn composed(ranks: usize, count: usize) -> Option<Vec<Map>> {
    let each = (0..ranks as u32).map(|rank| maps(Rank(rank), count));
    each.reduce(|sum, next| sum.into_iter().zip(next).map(|(a, b)| compose(a, b)).collect())
}
