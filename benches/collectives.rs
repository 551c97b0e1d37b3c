//! Times the crate's collectives as `compare/workloads.c` times MPI's, and prints them alike.

use std::hint::black_box;
use std::time::Instant;

use tagweave::{Communicator, Rank, Session, op};

const SAMPLES: usize = 5;
const SHORTEST_SAMPLE: f64 = 5e-3;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let world = Session::open()?.world()?;
    for workload in std::env::args().skip(1) {
        let (name, bytes) = workload.split_once(':').ok_or("a workload is NAME:BYTES")?;
        let bytes: usize = bytes.parse()?;
        let seconds = match name {
            "alltoall" => {
                let blocks = vec![1u8; bytes * world.size()];
                measure(&world, || world.all_to_all(&blocks).map(|all| drop(black_box(all))))?
            }
            "allreduce" => {
                let mut values = vec![1u64; bytes / 8];
                measure(&world, || world.all_reduce(&mut values, |left, right| left ^ right))?
            }
            "broadcast" => {
                let (mut values, mut root) = (vec![1u8; bytes], 0);
                measure(&world, || {
                    root = (root + 1) % world.size() as u32;
                    world.broadcast(&mut values, Rank(root))
                })?
            }
            _ => return Err(format!("no collective is called `{name}`").into()),
        };
        if world.rank() == Rank(0) {
            println!("{workload} {:.4} us", seconds * 1e6);
        }
    }
    Ok(())
}

/// Doubles the rounds until they take long enough to time, and returns the median of a few.
fn measure(
    world: &Communicator,
    mut round: impl FnMut() -> tagweave::Result<()>,
) -> tagweave::Result<f64> {
    let (mut samples, mut rounds) = (Vec::new(), 1);
    round()?;
    while samples.len() < SAMPLES {
        let start = Instant::now();
        (0..rounds).try_for_each(|_| round())?;
        let mut seconds = [start.elapsed().as_secs_f64()];
        world.all_reduce(&mut seconds, op::max)?;
        if samples.is_empty() && seconds[0] < SHORTEST_SAMPLE {
            rounds *= 2;
        } else {
            samples.push(seconds[0] / f64::from(rounds));
        }
    }
    samples.sort_by(f64::total_cmp);
    Ok(samples[SAMPLES / 2])
}
