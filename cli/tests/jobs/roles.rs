//! The programs that the tests run as ranks.

use std::time::Duration;
use std::{fs, process, thread};

use rustix::process::{Signal, getpid, kill_process};
use tagweave::{Communicator, Rank, Result, Session, Tag};

const TAG: Tag = Tag(0);

pub fn main(role: &str) -> Result<()> {
    let world = Session::open()?.world()?;
    match role {
        "sleep" => sleep(&world),
        "send-and-exit" => send_and_exit(&world),
        "list-files" => list_files(&world),
        "list-files-and-die" => {
            list_files(&world)?;
            kill_process(getpid(), Signal::KILL).map_err(|_| unreachable!())
        }
        "hoard" => (0..).map(|_| world.dup()).collect::<Result<Vec<_>>>().map(drop),
        _ if world.rank() == Rank(0) => {
            world.barrier()?;
            world.receive(&mut 0u8, Rank(1), Tag(1)).map(drop)
        }
        _ => world.barrier().and_then(|()| go_wrong(&world, role)),
    }
}

/// What rank 1 does while rank 0 waits for it.
fn go_wrong(world: &Communicator, role: &str) -> Result<()> {
    match role {
        "wrong-rank" => world.send(&0u8, Rank(2), TAG),
        "wrong-tag" => world.send(&0u8, Rank(0), Tag(i32::MAX)),
        "panic" => panic!("the program has a bug"),
        "panic-while-sending" => world.scope(|scope| {
            scope.send_synchronous(&0u8, Rank(0), TAG)?;
            panic!("the program has a bug")
        }),
        "exit" => process::exit(0),
        "abort" => world.session().abort(42, "the input is wrong"),
        "finish" => Ok(()),
        _ => panic!("there is no role `{role}`"),
    }
}

/// Rank 1 waits for a message, and rank 2 for room to send.
fn sleep(world: &Communicator) -> Result<()> {
    const WAIT: Duration = Duration::from_secs(3);
    let mut large = vec![1u8; 4 << 20];
    world.barrier()?;
    let before = processor_time();
    match world.rank() {
        Rank(0) => {
            thread::sleep(WAIT);
            world.send(&0u8, Rank(1), TAG)?;
            return large
                .chunks_mut(4096)
                .try_for_each(|part| world.receive(part, Rank(2), TAG).map(drop));
        }
        Rank(1) => world.receive(&mut 0u8, Rank(0), TAG).map(drop)?,
        _ => large.chunks(4096).try_for_each(|part| world.send(part, Rank(0), TAG))?,
    }
    let used = processor_time() - before;
    assert!(used < WAIT / 10, "rank {} used {used:?} in a wait of {WAIT:?}", world.rank());
    println!("slept");
    Ok(())
}

/// Of all threads, in the kernel and outside it.
fn processor_time() -> Duration {
    let status = fs::read_to_string("/proc/self/stat").unwrap();
    let fields = status.rsplit(')').next().unwrap().split_whitespace();
    Duration::from_millis(
        fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap() * 10).sum(),
    )
}

/// The receiver starts late, by when the senders have gone if they may.
fn send_and_exit(world: &Communicator) -> Result<()> {
    let message = |from: Rank, len| vec![from.0 as u8; len];
    let sizes = [8, 4000, 60_000, 8];
    if world.rank() != Rank(0) {
        return sizes
            .iter()
            .try_for_each(|&len| world.send(&message(world.rank(), len), Rank(0), TAG));
    }
    thread::sleep(Duration::from_millis(300));
    for (from, len) in world.ranks().skip(1).flat_map(|from| sizes.map(|len| (from, len))) {
        assert!(world.receive_vec::<u8>(from, TAG)?.0 == message(from, len));
    }
    println!("all arrived");
    Ok(())
}

/// Prints the files that this rank shares as memory or holds open, once every link is in use.
fn list_files(world: &Communicator) -> Result<()> {
    world.all_to_all(&vec![0u8; world.size() << 20])?;
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.lines().filter(|line| line.contains(" rw-s "));
    shared
        .filter_map(|line| line.find('/').map(|at| &line[at..]))
        .for_each(|file| println!("{file}"));
    let open =
        fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    open.filter(|file| file.starts_with("/dev/shm"))
        .for_each(|file| println!("{}", file.display()));
    world.barrier()
}
