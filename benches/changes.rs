//! Times the changes of a versioned set: `tagweave run --elastic -n 3 changes [ROUNDS]`.
//!
//! In each round rank 0 has the set grow by one, and then kills the newcomer.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tagweave::{Any, ElasticSet, Error, Rank, Result, Session, Tag};

/// Long enough for all members to fall asleep, as they would between real changes.
const CALM: Duration = Duration::from_millis(30);

fn main() -> Result<()> {
    let rounds = std::env::args().nth(1).map_or(Ok(30), |text| {
        text.parse().map_err(|_| Error::argument("usage: changes [ROUNDS]"))
    })?;
    let session = Session::open()?;
    let mut set = session.join("changes")?;
    let mut bubble = set.advance()?;
    if set.version().number > 1 {
        bubble.send(&std::process::id(), Rank(0), Tag(0))?;
        return bubble.receive(&mut 0u8, Any, Any).map(drop);
    }
    let leads = bubble.rank() == Rank(0);
    let (mut growths, mut deaths) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        let (mut start, mut pid) = (calm(), 0);
        if leads {
            set.grow(1)?;
        }
        await_change(&set);
        bubble = set.advance()?;
        if leads {
            bubble.receive(&mut pid, Any, Any)?;
            growths.push(start.elapsed());
            start = calm();
            kill_process(Pid::from_raw(pid).expect("it is a process id"), Signal::KILL)
                .map_err(|cause| Error::system("kill the newcomer", cause))?;
        }
        await_change(&set);
        set.advance()?.barrier()?;
        deaths.push(start.elapsed());
    }
    if leads {
        let provider = session.provider();
        println!("{provider}: grow to the newcomer's first message: {}", summary(growths));
        println!("{provider}: SIGKILL to a barrier in the new bubble: {}", summary(deaths));
    }
    Ok(())
}

fn calm() -> Instant {
    std::thread::sleep(CALM);
    Instant::now()
}

fn await_change(set: &ElasticSet) {
    set.wait_for_change(Duration::MAX);
}

fn summary(mut times: Vec<Duration>) -> String {
    times.sort_unstable();
    let [median, worst] = [times.get(times.len() / 2), times.last()].map(|time| time.copied());
    format!("median {:.1?}, worst {:.1?}", median.unwrap_or_default(), worst.unwrap_or_default())
}
