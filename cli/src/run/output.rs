//! Copies the ranks' output to the launcher's, on threads that may block for as long as it takes.

use std::io::{self, BufWriter, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

use super::lines::{Merged, Stream};

/// The most that is read or written at once, which is what a pipe holds by default.
const BLOCK: usize = 64 << 10;

/// How long a line stays unfinished before a terminal shows it: it may be a prompt.
const PROMPT_DELAY: Duration = Duration::from_millis(200);

/// The launcher's standard output and error.
pub(super) struct Output {
    /// One if both are the same file, where two threads would tear each other's lines.
    pumps: Vec<Handle>,
    tagged: bool,
}

impl Output {
    /// Starts the threads. Each calls `ended` once, when it is finished or its file has failed.
    pub fn start(
        tagged: bool,
        ended: impl Fn(io::Result<()>) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let identity = |file| rustix::fs::fstat(file).map(|facts| (facts.st_dev, facts.st_ino));
        let files = if identity(stdout()) == identity(stderr()) {
            &[stdout()][..]
        } else {
            &[stdout(), stderr()]
        };
        let pumps = files
            .iter()
            .map(|&file| Pump::start(file, ended.clone()))
            .collect::<io::Result<_>>()?;
        Ok(Self { pumps, tagged })
    }

    /// How many times `ended` is called.
    pub fn threads(&self) -> usize {
        self.pumps.len()
    }

    /// Copies what `rank` writes to these pipes.
    pub fn attach(&self, rank: u32, out: OwnedFd, errors: OwnedFd) {
        let label = if self.tagged { format!("[{rank}] ") } else { String::new() };
        let pipes = [(&self.pumps[0], out), (self.errors(), errors)];
        for (id, (pump, pipe)) in (2 * rank as usize..).zip(pipes) {
            let stream = Stream::new(id, label.clone());
            pump.order(Order::Attach(Source {
                pipe: pipe.into(),
                stream,
                last_read: Instant::now(),
            }));
        }
    }

    /// Prints a line on standard error, after all that ranks have written there so far.
    pub fn remark(&self, text: &str) {
        self.errors().order(Order::Remark(format!("tagweave run: {text}")));
    }

    /// Copies until all pipes are closed, or until what they hold at `deadline` is out.
    pub fn finish(&self, deadline: Instant) {
        self.pumps.iter().for_each(|pump| pump.order(Order::Finish(deadline)));
    }

    fn errors(&self) -> &Handle {
        &self.pumps[self.pumps.len() - 1]
    }
}

struct Handle {
    orders: Sender<Order>,
    bell: PipeWriter,
}

enum Order {
    Attach(Source),
    Remark(String),
    Finish(Instant),
}

impl Handle {
    fn order(&self, order: Order) {
        // A pump that has ended has said so, and a full bell is already ringing.
        if self.orders.send(order).is_ok() {
            let _ = (&self.bell).write(&[0]);
        }
    }
}

/// The thread that writes to one file.
struct Pump {
    merged: Merged<BufWriter<Blocking>>,
    terminal: bool,
    sources: Vec<Source>,
    orders: Receiver<Order>,
    bell: PipeReader,
    block: Vec<u8>,
}

struct Source {
    pipe: PipeReader,
    stream: Stream,
    last_read: Instant,
}

impl Pump {
    fn start(
        file: BorrowedFd<'static>,
        ended: impl Fn(io::Result<()>) + Send + 'static,
    ) -> io::Result<Handle> {
        let (sender, orders) = mpsc::channel();
        let (bell, ringer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&ringer, true)?;
        let mut pump = Self {
            merged: Merged::new(BufWriter::with_capacity(BLOCK, Blocking(file))),
            terminal: file.is_terminal(),
            sources: Vec::new(),
            orders,
            bell,
            block: vec![0; BLOCK],
        };
        // The pipes stay open until the failure is known, or the ranks' SIGPIPE would be blamed.
        thread::Builder::new().name("output".into()).spawn(move || ended(pump.run()))?;
        Ok(Handle { orders: sender, bell: ringer })
    }

    fn run(&mut self) -> io::Result<()> {
        let mut deadline = None;
        loop {
            match self.orders.try_recv() {
                Ok(Order::Attach(source)) => self.sources.push(source),
                Ok(Order::Remark(line)) => {
                    self.drain()?;
                    self.merged.remark(&line)?;
                }
                Ok(Order::Finish(time)) => deadline = Some(time),
                Err(TryRecvError::Disconnected) => break,
                Err(TryRecvError::Empty) => {
                    let left = deadline.map(|time| time.saturating_duration_since(Instant::now()));
                    if left.is_some_and(|left| left.is_zero() || self.sources.is_empty()) {
                        break;
                    }
                    self.merged.flush()?;
                    self.copy(left)?;
                }
            }
        }
        self.drain()?;
        self.sources.iter_mut().try_for_each(|source| source.stream.release(&mut self.merged))?;
        self.merged.flush()
    }

    /// Copies what the pipes hold now, and no more, since their writers may never pause.
    fn drain(&mut self) -> io::Result<()> {
        for source in &mut self.sources {
            let mut bytes = vec![0; rustix::io::ioctl_fionread(&source.pipe)? as usize];
            source.pipe.read_exact(&mut bytes)?;
            source.stream.feed(&bytes, &mut self.merged)?;
        }
        // This finds the pipes that have closed, whose last lines may be unfinished.
        self.copy(Some(Duration::ZERO))
    }

    /// Waits for output or an order, and copies one block from each pipe that has any.
    fn copy(&mut self, patience: Option<Duration>) -> io::Result<()> {
        let prompting =
            self.terminal && self.sources.iter().any(|source| source.stream.holds_something());
        let patience = patience.into_iter().chain(prompting.then_some(PROMPT_DELAY)).min();
        let pipes = self.sources.iter().map(|source| &source.pipe).chain([&self.bell]);
        let mut polled: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        wait(&mut polled, patience)?;
        let mut ready: Vec<_> = polled.iter().map(|pipe| !pipe.revents().is_empty()).collect();

        if ready.pop() == Some(true) {
            let _rings = self.bell.read(&mut self.block)?;
        }
        for (index, ready) in ready.into_iter().enumerate().rev() {
            let source = &mut self.sources[index];
            if ready {
                source.last_read = Instant::now();
                match source.pipe.read(&mut self.block)? {
                    0 => self.sources.swap_remove(index).stream.release(&mut self.merged)?,
                    len => source.stream.feed(&self.block[..len], &mut self.merged)?,
                }
            } else if prompting && source.last_read.elapsed() >= PROMPT_DELAY {
                source.stream.release(&mut self.merged)?;
            }
        }
        Ok(())
    }
}

/// Writes to a file and waits for room, even if its owner has made it non-blocking.
struct Blocking(BorrowedFd<'static>);

impl Write for Blocking {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match rustix::io::write(self.0, bytes) {
                Err(Errno::AGAIN) => wait(&mut [PollFd::new(&self.0, PollFlags::OUT)], None)?,
                result => return Ok(result?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn wait(files: &mut [PollFd<'_>], patience: Option<Duration>) -> io::Result<()> {
    let patience = patience.and_then(|patience| Timespec::try_from(patience).ok());
    match poll(files, patience.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(cause) => Err(cause.into()),
    }
}
