//! One rank of a job that times its own start. `make bench-startup` runs it at several sizes.

use std::time::Instant;

use tagweave::{Rank, Result, Session, op};

const CREATIONS: u32 = 20;

fn main() -> Result<()> {
    let began = Instant::now();
    let session = Session::open()?;
    let opened = began.elapsed();
    let world = session.world()?;
    let first = began.elapsed() - opened;
    world.barrier()?;
    let again = Instant::now();
    (0..CREATIONS).try_for_each(|_| session.world().map(drop))?;
    let later = again.elapsed() / CREATIONS;
    let meeting = Instant::now();
    world.all_to_all(&vec![0u64; world.size()])?;

    let mut figures = [
        opened.as_secs_f64() * 1e3,
        first.as_secs_f64() * 1e3,
        later.as_secs_f64() * 1e6,
        meeting.elapsed().as_secs_f64() * 1e3,
        memory(),
    ];
    world.all_reduce(&mut figures, op::max)?;
    if let (Rank(0), [open, first, later, meeting, memory]) = (world.rank(), figures) {
        println!(
            "{:4} ranks: open {open:7.1} ms, first creation {first:7.1} ms, later ones {later:8.1} us, first all-to-all {meeting:7.1} ms, {memory:5.1} MiB",
            world.size()
        );
    }
    Ok(())
}

/// This process's share of the memory that it uses, in MiB.
fn memory() -> f64 {
    let summary = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap_or_default();
    let kibibytes = summary
        .lines()
        .find_map(|line| line.strip_prefix("Pss:")?.trim_end_matches("kB").trim().parse().ok());
    kibibytes.unwrap_or(f64::NAN) / 1024.0
}
