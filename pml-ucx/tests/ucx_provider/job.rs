//! A few providers, driven by hand.

use std::collections::HashMap;
use std::sync::Once;
use std::time::{Duration, Instant};

use tagweave_common::*;
use tagweave_pml_ucx::Ucx;

const DEADLINE: Duration = Duration::from_secs(30);

pub struct Process {
    pub id: PeerId,
    pub provider: Box<dyn Provider>,
    pub notices: Vec<Notice>,
    results: HashMap<u32, Result<Status, Fault>>,
    handles: HashMap<u32, Handle>,
    next_token: u32,
}

pub fn processes<const N: usize>() -> [Process; N] {
    std::array::from_fn(|index| Process::start(index as u32))
}

impl Process {
    pub fn start(index: u32) -> Self {
        static LOOPBACK_ONLY: Once = Once::new();
        LOOPBACK_ONLY.call_once(|| {
            if std::env::var_os("UCX_NET_DEVICES").is_none() {
                // SAFETY: every test comes here before it runs C code that reads the environment.
                unsafe { std::env::set_var("UCX_NET_DEVICES", "lo") }
            }
        });
        let parameters = Parameters::default();
        let id = PeerId { job: 1, index };
        let provider = Ucx.open(&Context { me: id, ..Context::alone(&parameters) }).unwrap();
        let (notices, results, handles) = Default::default();
        Self { id, provider, notices, results, handles, next_token: 0 }
    }

    /// Returns the way that reaches the peer.
    pub fn add(&mut self, peer: &Process) -> String {
        let address = peer.provider.address();
        self.provider.add_peer(&Peer { id: peer.id, address: &address, same_node: true }).unwrap()
    }

    pub fn send(&mut self, to: PeerId, tag: i32, buffer: SendBuffer, mode: SendMode) -> Token {
        let token = self.token();
        let envelope = Envelope { cid: RemoteCid(0), source: Rank(self.id.index), tag: Tag(tag) };
        let send = SendOp { peer: to, envelope, buffer, mode, awaited: true, token };
        match self.provider.send(&send) {
            Ok(Sent::Posted) => {}
            ended => drop(self.results.insert(token.0, ended.map(|_| Status::default()))),
        }
        token
    }

    pub fn receive(&mut self, from: Option<PeerId>, tag: i32, buffer: RecvBuffer) -> Token {
        let token = self.token();
        let pattern = pattern(from, tag);
        match self.provider.receive(&RecvOp { pattern, peer: from, buffer, patience: 0, token }) {
            Ok(Received::Posted(handle)) => drop(self.handles.insert(token.0, handle)),
            Ok(Received::Done(status)) => drop(self.results.insert(token.0, Ok(status))),
            Err(fault) => drop(self.results.insert(token.0, Err(fault))),
        }
        token
    }

    pub fn cancel(&mut self, receive: Token) {
        if self.result(receive).is_none() {
            self.provider.cancel(self.handles[&receive.0], receive);
        }
    }

    pub fn result(&self, token: Token) -> Option<Result<Status, Fault>> {
        self.results.get(&token.0).copied()
    }

    /// Returns whether anything moved.
    pub fn poll(&mut self) -> bool {
        let mut events = Events::default();
        let moved = self.provider.progress(Effort::Thorough, &mut events);
        for Completion { token, result } in events.completions {
            assert!(self.results.insert(token.0, result).is_none(), "{token:?} completed twice");
        }
        for notice in events.notices {
            if let Notice::WhoIs(cid, rank) = notice {
                self.provider.introduce(cid, rank, Some(PeerId { job: 1, index: rank.0 }));
            }
            self.notices.push(notice);
        }
        moved
    }

    /// Gives up a peer that has ended, and waits until nothing more comes from it.
    pub fn lose(&mut self, peer: PeerId) {
        self.provider.lose_peer(peer);
        self.provider.note_end(peer);
        self.drain(peer);
    }

    /// The same for a peer that may be alive.
    pub fn give_up(&mut self, peer: PeerId) {
        self.provider.lose_peer(peer);
        self.drain(peer);
    }

    fn drain(&mut self, peer: PeerId) {
        run([self], |[me]| me.notices.contains(&Notice::Drained(peer)));
    }

    fn token(&mut self) -> Token {
        self.next_token += 1;
        Token(self.next_token)
    }
}

pub fn pattern(from: Option<PeerId>, tag: i32) -> Pattern {
    let source = from.map(|peer| Rank(peer.index));
    Pattern { cid: LocalCid(0), source, tag: TagFilter::Exactly(Tag(tag)) }
}

/// Polls the processes in turn until `done`.
#[track_caller]
pub fn run<const N: usize>(
    mut processes: [&mut Process; N],
    mut done: impl FnMut(&mut [&mut Process; N]) -> bool,
) {
    let start = Instant::now();
    while !done(&mut processes) {
        assert!(start.elapsed() < DEADLINE, "no end in sight");
        for process in &mut processes {
            process.poll();
        }
    }
}

/// Sends a message and returns what its receive reports.
#[track_caller]
pub fn pass(from: &mut Process, to: &mut Process, out: SendBuffer, into: RecvBuffer) -> Status {
    let sent = from.send(to.id, 0, out, SendMode::Synchronous);
    let received = to.receive(Some(from.id), 0, into);
    run([from, to], |[from, to]| from.result(sent).is_some() && to.result(received).is_some());
    from.result(sent).unwrap().unwrap();
    to.result(received).unwrap().unwrap()
}

/// Connects one process to another, which does not add it in turn. Returns the way.
pub fn connect(from: &mut Process, to: &mut Process) -> String {
    let way = from.add(to);
    pass(from, to, SendBuffer::EMPTY, RecvBuffer::EMPTY);
    way
}

/// Each test keeps its bytes until their operation has ended.
pub fn from(bytes: &[u8]) -> SendBuffer {
    // SAFETY: as above.
    unsafe { SendBuffer::contiguous(bytes.as_ptr(), bytes.len()) }
}

/// As [`from`].
pub fn into(bytes: &mut [u8]) -> RecvBuffer {
    // SAFETY: as above.
    unsafe { RecvBuffer::contiguous(bytes.as_mut_ptr(), bytes.len()) }
}
