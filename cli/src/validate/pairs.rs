//! Times pairs of nodes, and points out those that are much slower than the others.

use std::fmt;

use serde::Serialize;
use tagweave::{Communicator, Rank, Result};

use crate::bench::{Bench, Kind, Workload};

const WORKLOADS: [Workload; 2] = [
    Workload { kind: Kind::Latency, argument: 8 },
    Workload { kind: Kind::Bandwidth, argument: 1 << 20 },
];

/// Up to this many nodes all pairs meet. Beyond, each node meets about as many others.
const MOST_ROUNDS: usize = 16;

/// How many times worse than a good pair a slow one is. A few more switches cost less than that.
const SLOW: f64 = 2.0;

#[derive(Debug, Serialize)]
pub(super) struct Pair<'a> {
    hosts: [&'a str; 2],
    ranks: [Rank; 2],
    latency_us: f64,
    bandwidth_gb_per_s: f64,
    slow: bool,
}

/// Times pairs of `ends`, which are ranks and their hosts. All ranks call this.
pub(super) fn measure<'a>(world: &Communicator, ends: &[(Rank, &'a str)]) -> Result<Vec<Pair<'a>>> {
    let mut pairs = Vec::new();
    for round in tournament(ends.len()).take(MOST_ROUNDS) {
        let meetings: Vec<_> = round.iter().map(|places| places.map(|place| ends[place])).collect();
        let own = meetings.iter().position(|ends| ends.iter().any(|end| end.0 == world.rank()));
        let mut figures = [0.0; 2];
        if let Some(two) = world.split(own.map(|meeting| meeting as u32), 0)? {
            let mut bench = Bench::new(&two, &WORKLOADS)?;
            figures = [bench.measure(WORKLOADS[0])?.value, bench.measure(WORKLOADS[1])?.value];
        }
        let figures = world.all_gather(&[figures])?;
        pairs.extend(meetings.into_iter().map(|ends| {
            let [latency_us, bandwidth_gb_per_s] = figures[ends[0].0.index()];
            let (ranks, hosts) = (ends.map(|end| end.0), ends.map(|end| end.1));
            Pair { hosts, ranks, latency_us, bandwidth_gb_per_s, slow: false }
        }));
    }
    pairs.sort_by_key(|pair| pair.ranks);
    mark_slow(&mut pairs);
    Ok(pairs)
}

pub(super) fn summary(pairs: &[Pair<'_>]) -> Vec<String> {
    let Some((latency, bandwidth)) = good_figures(pairs) else {
        return vec!["one rank has no pair to time".into()];
    };
    let mut lines = vec![format!(
        "pairs timed: {}; a good one has {latency:.2} us and {bandwidth:.2} GB/s",
        pairs.len()
    )];
    lines.extend(pairs.iter().filter(|pair| pair.slow).map(|pair| format!("slow: {pair}")));
    lines
}

/// Rounds in which nobody plays twice, and in the course of which all pairs meet once.
fn tournament(players: usize) -> impl Iterator<Item = Vec<[usize; 2]>> {
    let round = move |sum| {
        let pairs = (0..players).map(move |one| [one, (sum + players - one) % players]);
        pairs.filter(|[one, other]| one < other).collect::<Vec<_>>()
    };
    (0..players).map(round).filter(|pairs| !pairs.is_empty())
}

fn mark_slow(pairs: &mut [Pair<'_>]) {
    let Some((latency, bandwidth)) = good_figures(pairs) else { return };
    for pair in pairs {
        pair.slow = pair.latency_us > latency * SLOW || pair.bandwidth_gb_per_s < bandwidth / SLOW;
    }
}

/// The better quartile. The median would not do: one bad node of three is in most pairs.
fn good_figures(pairs: &[Pair<'_>]) -> Option<(f64, f64)> {
    let quartile = |badness: fn(&Pair<'_>) -> f64| {
        let mut values: Vec<_> = pairs.iter().map(badness).collect();
        values.sort_by(f64::total_cmp);
        values.get(pairs.len() / 4).copied()
    };
    Some((quartile(|pair| pair.latency_us)?, -quartile(|pair| -pair.bandwidth_gb_per_s)?))
}

impl fmt::Display for Pair<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hosts: [a, b], ranks: [r, s], latency_us, bandwidth_gb_per_s, .. } = self;
        write!(f, "{a} (rank {r}) and {b} (rank {s}): ")?;
        write!(f, "{latency_us:.2} us, {bandwidth_gb_per_s:.2} GB/s")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_pair_meets_once_and_nobody_plays_twice_in_a_round() {
        for players in 1..=MOST_ROUNDS {
            let mut met = HashSet::new();
            for round in tournament(players).take(MOST_ROUNDS) {
                assert_eq!(round.iter().flatten().collect::<HashSet<_>>().len(), 2 * round.len());
                assert!(round.into_iter().all(|pair| met.insert(pair)));
            }
            assert_eq!(met.len(), players * (players - 1) / 2);
        }
    }

    #[test]
    fn one_bad_node_of_three_is_pointed_out_by_either_figure() {
        let pair = |hosts, latency_us, bandwidth_gb_per_s| {
            let ranks = [Rank(0), Rank(1)];
            Pair { hosts, ranks, latency_us, bandwidth_gb_per_s, slow: false }
        };
        let mut pairs =
            [pair(["a", "b"], 1.0, 12.0), pair(["a", "c"], 9.0, 11.0), pair(["b", "c"], 1.4, 3.0)];
        mark_slow(&mut pairs);
        assert_eq!(pairs.each_ref().map(|pair| pair.slow), [false, true, true]);
        assert_eq!(summary(&pairs)[1], "slow: a (rank 0) and c (rank 1): 9.00 us, 11.00 GB/s");
    }
}
