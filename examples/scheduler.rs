//! A scheduler that starts two jobs, talks to each, and moves a slot from one to the other.
//!
//! `tagweave run --elastic -n 1 target/release/examples/scheduler`, or the same under `prterun`.

use std::env;
use std::time::Duration;

use tagweave::{Communicator, ElasticSet, Error, Rank, Result, Session, Tag};

/// The orders that a job's rank 0 takes.
const GROW: u32 = 0;
const SHRINK: u32 = 1;
const STOP: u32 = 2;

/// With an argument, this process is a worker in the job of that name.
pub fn main() -> Result<()> {
    let session = Session::open()?;
    match env::args().nth(1) {
        Some(job) => work(session.join(&job)?),
        // The jobs would wait for their scheduler for ever.
        None => schedule(&session).or_else(|error| session.abort(1, &error.to_string())),
    }
}

fn schedule(session: &Session) -> Result<()> {
    let program = env::current_exe().map_err(|cause| Error::system("find this program", cause))?;
    let world = session.world()?;
    let start = |name, size| session.spawn(size, &program, [name]).and_then(|()| world.visit(name));
    let (ocean, air) = (start("ocean", 3)?, start("air", 1)?);
    println!("ocean has {} slots and air {}", size(&ocean)?, size(&air)?);

    order(&ocean, SHRINK)?;
    let smaller = size(&ocean)?;
    order(&air, GROW)?;
    println!("ocean has {smaller} slots and air {}", size(&air)?);

    order(&ocean, STOP).and(order(&air, STOP))
}

fn order(job: &Communicator, order: u32) -> Result<()> {
    job.send(&order, Rank(0), Tag(0))
}

fn size(job: &Communicator) -> Result<u32> {
    let mut size = 0;
    job.receive(&mut size, Rank(0), Tag(0)).map(|_| size)
}

fn work(mut set: ElasticSet) -> Result<()> {
    let mut scheduler = None;
    loop {
        let bubble = set.advance()?;
        scheduler = scheduler.or(set.take_visitors());
        let outcome = match &scheduler {
            Some(scheduler) if bubble.rank() == Rank(0) => lead(&set, &bubble, scheduler),
            None if bubble.rank() == Rank(0) => Ok(await_change(&set)),
            _ => follow(&bubble),
        };
        if let Next::Exit = outcome? {
            return Ok(());
        }
    }
}

enum Next {
    Move,
    Exit,
}

/// Tells the scheduler the size of a new version, and carries out its next order.
fn lead(set: &ElasticSet, bubble: &Communicator, scheduler: &Communicator) -> Result<Next> {
    let (size, mut order) = (bubble.size() as u32, STOP);
    scheduler.send_receive(&size, Rank(0), Tag(0), &mut order, Rank(0), Tag(0))?;
    let dismiss = |rank| bubble.send_synchronous(&0u8, rank, Tag(0));
    match order {
        GROW => set.grow(1)?,
        SHRINK => dismiss(Rank(size - 1))?,
        _ => return bubble.ranks().skip(1).try_for_each(dismiss).map(|()| Next::Exit),
    }
    Ok(await_change(set))
}

fn await_change(set: &ElasticSet) -> Next {
    set.wait_for_change(Duration::MAX);
    Next::Move
}

/// Stands for a job's real work, which goes on until rank 0 dismisses it or starts a move.
fn follow(bubble: &Communicator) -> Result<Next> {
    match bubble.receive(&mut 0u8, Rank(0), Tag(0)) {
        Ok(_) => Ok(Next::Exit),
        Err(Error::Revoked) => Ok(Next::Move),
        Err(error) => Err(error),
    }
}
