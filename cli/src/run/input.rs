//! Brings the launcher's standard input to rank 0.

use std::io::{self, IsTerminal, PipeWriter, Write};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::stdin;

const BACKGROUND_NAP: Duration = Duration::from_millis(200);

/// A file or a pipe is simply inherited. A terminal stops any reader outside its foreground
/// process group, as ranks are, so a thread copies from it.
pub(super) fn for_first_rank() -> io::Result<Stdio> {
    if !io::stdin().is_terminal() {
        return Ok(Stdio::inherit());
    }
    let (reader, writer) = io::pipe()?;
    thread::Builder::new().name("input".into()).spawn(move || copy_terminal(writer))?;
    Ok(reader.into())
}

fn copy_terminal(mut rank: PipeWriter) -> io::Result<()> {
    let mut line = [0; 4096];
    loop {
        let typed = poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None);
        // What is typed while the job is in the background is for the shell.
        if rustix::termios::tcgetpgrp(stdin())
            .is_ok_and(|group| group != rustix::process::getpgrp())
        {
            thread::sleep(BACKGROUND_NAP);
            continue;
        }
        match typed.and_then(|_| rustix::io::read(stdin(), &mut line)) {
            Ok(0) => return Ok(()),
            Ok(len) => rank.write_all(&line[..len])?,
            Err(Errno::INTR | Errno::AGAIN) => {}
            Err(cause) => return Err(cause.into()),
        }
    }
}
