//! Counts the instructions that one small message takes on shared memory, under callgrind.
//!
//! The ranks take turns, so no polling is counted and the figure is the same on a busy machine.

use std::process::Command;
use std::sync::Barrier;
use std::{env, fs};

use tagweave::{Communicator, Rank, Result, Session, Tag};

const WINDOW: usize = 64;
const ROUNDS: usize = 500;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if env::args().any(|argument| argument == "--counted") {
        return Ok(take_turns()?);
    }
    let profile = env::current_exe()?.with_extension("callgrind");
    for side in ["send_window", "receive_window"] {
        let mut callgrind = Command::new("valgrind");
        callgrind.args(["--quiet", "--tool=callgrind", &format!("--toggle-collect=*{side}")]);
        callgrind.arg(format!("--callgrind-out-file={}", profile.display()));
        let run = callgrind.arg(env::current_exe()?).arg("--counted").output()?;
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
        let text = fs::read_to_string(&profile)?;
        let total: usize = text
            .lines()
            .find_map(|line| line.strip_prefix("totals: "))
            .ok_or("no total")?
            .parse()?;
        println!("{side}: {} instructions a message", total / (WINDOW * ROUNDS));
    }
    Ok(())
}

fn take_turns() -> Result<()> {
    let turn = Barrier::new(2);
    let rank = |session: Session| {
        let world = session.world()?;
        world.barrier()?;
        for _ in 0..ROUNDS {
            if world.rank() == Rank(0) {
                send_window(&world)?;
                // The credit that the receiver returns comes in here.
                world.try_probe(Rank(1), Tag(0))?;
            }
            turn.wait();
            if world.rank() == Rank(1) {
                receive_window(&world)?;
            }
            turn.wait();
        }
        Ok(())
    };
    Session::builder().set("pml", "shm").local(2, rank).map(drop)
}

#[inline(never)]
fn send_window(world: &Communicator) -> Result<()> {
    (0..WINDOW).try_for_each(|value| world.send(&value, Rank(1), Tag(0)))
}

#[inline(never)]
fn receive_window(world: &Communicator) -> Result<()> {
    let mut values = [0usize; WINDOW];
    world.scope(|scope| {
        values.iter_mut().try_for_each(|value| scope.receive(value, Rank(0), Tag(0)).map(drop))
    })?;
    assert_eq!(values[WINDOW - 1], WINDOW - 1);
    Ok(())
}
