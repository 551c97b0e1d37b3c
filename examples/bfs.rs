//! Breadth-first search of a random graph whose vertices are dealt out to the ranks.
//!
//! `tagweave run -n 4 target/release/examples/bfs`. Each level is one all-to-all exchange, and the
//! distances must equal those of a serial search.

use std::collections::VecDeque;
use std::time::Instant;

use tagweave::{Communicator, Error, Rank, Result, Session, op};

const VERTICES: usize = 1 << 19;
const DEGREE: usize = 4;
const UNREACHED: u32 = u32::MAX;

/// Searches, checks and reports.
pub fn main() -> Result<()> {
    let world = Session::open()?.world()?;
    let start = Instant::now();
    let own = search(&world)?;
    let elapsed = start.elapsed();

    let counts: Vec<_> = world.ranks().map(|rank| vertices_of(&world, rank).count()).collect();
    let Some(distances) = world.gather_varying(&own, &counts, Rank(0))? else { return Ok(()) };
    let expected = search_serially();
    let in_turn = world.ranks().flat_map(|rank| vertices_of(&world, rank));
    if !in_turn.map(|vertex| expected[vertex]).eq(distances.iter().copied()) {
        return Err(Error::System("the distances differ from a serial search".into()));
    }
    let reached = || distances.iter().filter(|&&distance| distance != UNREACHED);
    let (count, farthest) = (reached().count(), reached().max().unwrap_or(&0));
    println!("{count} of {VERTICES} vertices are within {farthest} edges of the first");
    println!("{} ranks took {elapsed:.1?}; the distances equal a serial search", world.size());
    Ok(())
}

/// The distances of this rank's vertices from vertex 0.
fn search(world: &Communicator) -> Result<Vec<u32>> {
    let size = world.size();
    let mut distances = vec![UNREACHED; vertices_of(world, world.rank()).count()];
    let mut visitors = if world.rank() == Rank(0) { vec![0] } else { Vec::new() };
    for level in 0.. {
        let mut outgoing = vec![Vec::new(); size];
        for vertex in visitors {
            if distances[vertex / size] == UNREACHED {
                distances[vertex / size] = level;
                edges(vertex).for_each(|next| outgoing[next % size].push(next));
            }
        }
        let send_counts: Vec<_> = outgoing.iter().map(Vec::len).collect();
        let mut in_all = [send_counts.iter().sum::<usize>()];
        world.all_reduce(&mut in_all, op::sum)?;
        if in_all == [0] {
            break;
        }
        let receive_counts = world.all_to_all(&send_counts)?;
        visitors = world.all_to_all_varying(&outgoing.concat(), &send_counts, &receive_counts)?;
    }
    Ok(distances)
}

fn search_serially() -> Vec<u32> {
    let mut distances = vec![UNREACHED; VERTICES];
    let mut queue = VecDeque::from([(0, 0)]);
    while let Some((vertex, distance)) = queue.pop_front() {
        if distances[vertex] == UNREACHED {
            distances[vertex] = distance;
            queue.extend(edges(vertex).map(|next| (next, distance + 1)));
        }
    }
    distances
}

fn vertices_of(world: &Communicator, rank: Rank) -> impl Iterator<Item = usize> + use<> {
    (rank.index()..VERTICES).step_by(world.size())
}

/// Edges come from a hash, so no rank holds the graph.
fn edges(vertex: usize) -> impl Iterator<Item = usize> {
    (1..=DEGREE).map(move |edge| {
        let mixed = ((vertex * DEGREE + edge) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as usize % VERTICES
    })
}
