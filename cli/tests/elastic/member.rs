//! A member that checks every byte of its traffic, and does what signals tell it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, process};

use rustix::process::Signal;
use tagweave::{Communicator, Error, Result, Session, Version};
use tagweave_conformance::Random;

use crate::{starts, traffic};

pub const LEAVE: Signal = Signal::USR1;
pub const GROW: Signal = Signal::USR2;
/// Start a move, and die at some point of it.
pub const DIE_MOVING: Signal = Signal::ALARM;
/// Return an error from `main`.
pub const FAIL: Signal = Signal::URG;
/// Print the bytes of the heap that are in use.
pub const WEIGH: Signal = Signal::WINCH;
/// The file that ends the job.
pub const STOP: &str = "stop";

pub fn main() -> Result<()> {
    let [leave, grow, die_moving, fail, weigh] =
        [LEAVE, GROW, DIE_MOVING, FAIL, WEIGH].map(|signal| {
            let flag = Arc::new(AtomicBool::new(false));
            signal_hook::flag::register(signal.as_raw(), flag.clone()).unwrap();
            flag
        });
    starts::light_fuse();
    let session = Session::open()?;
    session.on_error(|session, _| session.start_move("crew"));
    let mut set = session.join("crew")?;
    loop {
        let bubble = set.advance()?;
        check(set.version(), &bubble);
        // A message of any other version or round has other bytes.
        let mut serial = set.version().number as usize * 10_000;
        while !set.has_changed() && !leave.load(Relaxed) {
            if fs::exists(STOP).unwrap() {
                return Ok(());
            }
            if fail.load(Relaxed) {
                return Err(Error::argument("it was told to fail"));
            }
            if grow.swap(false, Relaxed) {
                set.grow(1)?;
            }
            if die_moving.swap(false, Relaxed) {
                die_soon();
                break;
            }
            match traffic::round(&bubble, serial) {
                Ok(()) | Err(Error::PeerLost { .. } | Error::Revoked) => serial += 1,
                Err(error) => return Err(error),
            }
            if weigh.swap(false, Relaxed) {
                println!("heap {}", heap_in_use());
            }
            set.wait_for_change(Duration::from_millis(2));
        }
        if leave.load(Relaxed) || set.is_asked_to_leave() {
            set.leave();
            return Ok(());
        }
    }
}

/// Prints the version, for the test to compare with what other members print.
fn check(version: &Version, bubble: &Communicator) {
    let Version { number, members, previous, stayed, joined, left, died, .. } = version;
    assert_eq!((&bubble.group(), &stayed.union(joined)), (members, members));
    assert!(*number == 1 || previous.size() == stayed.size() + left.size() + died.size());
    let names = [members, joined, left, died].map(|group| {
        group.members().map(|peer| format!("{:x}.{}", peer.job, peer.index)).collect::<Vec<_>>()
    });
    println!("version {number} {names:?}");
}

fn die_soon() {
    let mut random = Random::new(process::id().into());
    let longest = 100 << random.below(8);
    starts::die_after(Duration::from_micros(random.below(longest) as u64));
}

#[allow(unsafe_code)]
fn heap_in_use() -> usize {
    // SAFETY: it has no preconditions.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}
