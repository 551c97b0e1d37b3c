//! Looks in on a running `elastic_heat`, which does not depend on it in any way.
//!
//! `tagweave attach target/release/examples/monitor [READINGS]`

use std::thread;
use std::time::Duration;

use tagweave::{Error, Rank, Result, Session, Tag};

/// Prints a reading five times a second.
pub fn main() -> Result<()> {
    let readings = std::env::args().nth(1).map_or(Ok(u64::MAX), |text| {
        text.parse().map_err(|_| Error::argument("usage: monitor [READINGS]"))
    })?;
    let world = Session::open()?.world()?;
    let mut solver = world.visit("heat")?;
    for _ in 0..readings {
        let mut answer = [0f64; 2];
        match solver.send_receive(&0u8, Rank(0), Tag(0), &mut answer, Rank(0), Tag(0)) {
            Ok(_) => println!("monitor: step {}, total heat {:.0}", answer[0], answer[1]),
            // That member has gone, but the set may go on.
            Err(Error::PeerLost { .. } | Error::Revoked) => solver = world.visit("heat")?,
            Err(error) => return Err(error),
        }
        thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}
