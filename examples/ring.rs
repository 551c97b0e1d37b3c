//! Passes a token round all ranks: `tagweave run -n 4 target/release/examples/ring`.

use tagweave::{Rank, Result, Session, Tag};

/// Each rank adds one to the token.
pub fn main() -> Result<()> {
    let session = Session::open()?;
    let world = session.world()?;
    let (left, right) = (world.around(-1), world.around(1));

    let mut token = 0usize;
    if world.rank() == Rank(0) {
        world.send_receive(&1usize, right, Tag(0), &mut token, left, Tag(0))?;
        println!("the token passed {token} of {} ranks over {}", world.size(), session.provider());
    } else {
        world.receive(&mut token, left, Tag(0))?;
        world.send(&(token + 1), right, Tag(0))?;
    }
    Ok(())
}
