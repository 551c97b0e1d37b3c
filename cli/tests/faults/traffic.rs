//! Mixed traffic in which every byte is checked.

use tagweave::{Any, Communicator, Rank, Result, Tag};
use tagweave_conformance::{Random, payload};

/// On both sides of each provider's changes of protocol.
const LONGEST: [usize; 8] = [1, 40, 40, 3000, 9000, 70_000, 300_000, 1_500_000];
/// The messages from each rank to each other in a round.
const BURST: usize = 4;

/// Runs `count` rounds.
pub fn rounds(comm: &Communicator, count: usize) -> Result<()> {
    (0..count).try_for_each(|serial| round(comm, serial))
}

/// A reduction, then messages between all pairs. An error revokes `comm`.
pub fn round(comm: &Communicator, serial: usize) -> Result<()> {
    let others = || comm.ranks().filter(|rank| *rank != comm.rank());
    let mut sends = Vec::new();
    let mut work = || {
        reduce(comm, serial)?;
        for (to, number) in others().flat_map(|to| burst(serial).map(move |number| (to, number))) {
            let (bytes, tag) = (message(comm.rank(), to, number), Tag(number as i32 % 1000));
            sends.push(match number % 5 {
                0 => comm.start_send_synchronous(bytes, to, tag)?,
                _ => comm.start_send(bytes, to, tag)?,
            });
        }
        for from in others() {
            burst(serial).try_for_each(|number| receive(comm, from, number))?;
        }
        tagweave::wait_all(&mut sends)
    };
    // Before the sends are dropped, which waits for them.
    work().inspect_err(|_| comm.revoke())
}

fn burst(serial: usize) -> std::ops::Range<usize> {
    serial * BURST..(serial + 1) * BURST
}

fn message(from: Rank, to: Rank, number: usize) -> Vec<u8> {
    let serial = number << 8 | to.index();
    let mut random = Random::new((serial << 8 | from.index()) as u64);
    let longest = LONGEST[random.below(LONGEST.len())];
    payload(random.below(longest), from, serial)
}

fn reduce(comm: &Communicator, serial: usize) -> Result<()> {
    let mut values = vec![serial + comm.rank().index(); [1, 50_000, 1000][serial % 3]];
    comm.all_reduce(&mut values, |a, b| a + b)?;
    let sum: usize = comm.ranks().map(|rank| serial + rank.index()).sum();
    assert!(values.iter().all(|value| *value == sum), "reduction {serial} is wrong");
    Ok(())
}

/// It takes any tag, so that a message that was skipped or overtaken shows.
fn receive(comm: &Communicator, from: Rank, number: usize) -> Result<()> {
    let expected = message(from, comm.rank(), number);
    let (bytes, status) = match number % 3 {
        0 => comm.receive_vec(from, Any)?,
        _ => comm.start_receive(vec![0u8; expected.len()], from, Any)?.finish()?,
    };
    let right = status.len == expected.len() && bytes == expected;
    assert!(right, "message {number} from rank {from} is wrong: {status:?}");
    Ok(())
}
