//! The short programs that `tests/launchers/check` starts under each launcher.

use std::{env, process, thread};

use tagweave::{Error, Rank, Result, Session, Tag};

fn main() -> Result<()> {
    let session = Session::open()?;
    match env::args().nth(1).as_deref() {
        Some("open") => Ok(()),
        Some("send") => send_once(&session),
        Some("describe") => describe(&session),
        Some("wait") => wait(&session),
        Some("abort") => abort(&session),
        _ => Err(Error::argument("the argument is open, send, describe, wait or abort")),
    }
}

/// Each rank exits as soon as its one message has gone or come.
fn send_once(session: &Session) -> Result<()> {
    let world = session.world()?;
    if world.rank() != Rank(0) {
        return world.send(&world.rank().0, Rank(0), Tag(0));
    }
    for sender in 1..world.size() as u32 {
        let mut heard = 0u32;
        world.receive(&mut heard, Rank(sender), Tag(0))?;
        assert_eq!(heard, sender);
    }
    Ok(())
}

/// Prints the size of the job, of this rank's node and of each process set that it is in.
fn describe(session: &Session) -> Result<()> {
    let world = session.world()?;
    let mut line =
        format!("{} of {}, {} here", world.rank(), world.size(), world.split_by_node()?.size());
    for name in session.process_sets()?.iter().filter(|name| !name.starts_with("mpi://")) {
        let group = session.group(name)?;
        if group.rank().is_some() {
            line += &format!(", {} in {name}", session.create_from_group(&group, name)?.size());
        }
    }
    println!("{line}");
    Ok(())
}

/// Prints its process id once the whole job is up, and never calls the library again.
fn wait(session: &Session) -> Result<()> {
    session.world()?.barrier()?;
    println!("{}", process::id());
    loop {
        thread::park();
    }
}

fn abort(session: &Session) -> Result<()> {
    if session.world()?.rank() == Rank(1) {
        session.abort(9, "rank 1 gives up");
    }
    loop {
        thread::park();
    }
}
