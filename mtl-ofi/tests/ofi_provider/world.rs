//! Several providers in one thread, and the little that `pml` would do for them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tagweave_common::parameters::Origin;
use tagweave_common::*;
use tagweave_mtl_ofi::Ofi;

const DEADLINE: Duration = Duration::from_secs(60);

/// Values of `mtl_ofi_` parameters, as `name=value` with spaces between, and the message limit.
pub type Setup = (&'static str, &'static str);

pub fn open(setup: Setup, index: u32) -> Result<Box<dyn Provider>> {
    let mut parameters = Parameters::new(Ofi.parameters());
    let settings = setup.0.split(' ').filter_map(|setting| setting.split_once('='));
    for (name, value) in settings.chain([("message_limit", setup.1)]) {
        parameters.set(&format!("mtl_ofi_{name}"), value, Origin::Code)?;
    }
    if let Ok(library) = std::env::var("TAGWEAVE_MCA_mtl_ofi_library") {
        parameters.set("mtl_ofi_library", &library, Origin::Code)?;
    }
    Ofi.open(&Context { me: id(index), job_size: 3, local_size: 3, ..Context::alone(&parameters) })
}

pub fn id(index: u32) -> PeerId {
    PeerId { job: 1, index }
}

/// The message that a test sends with this seed.
pub fn payload(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (seed + at + at / 251) as u8).collect()
}

/// Memory that stays in place until the world is dropped, and that can pose as scattered.
struct Memory(Vec<u8>);

impl Pack for Memory {
    fn pack(&self, offset: usize, piece: &mut [u8]) {
        piece.copy_from_slice(&self.0[offset..][..piece.len()]);
    }
}

impl Unpack for Memory {
    fn unpack(&mut self, offset: usize, piece: &[u8]) {
        self.0[offset..][..piece.len()].copy_from_slice(piece);
    }
}

/// What a receive's memory holds until it is written, also for a little beyond its capacity.
const UNTOUCHED: u8 = 0xee;
const GUARD: usize = 64;

pub struct World {
    /// A rank that is `None` has left, or is another process.
    pub ranks: Vec<Option<Box<dyn Provider>>>,
    pub addresses: Vec<Vec<u8>>,
    pub notices: Vec<Notice>,
    /// Whether new buffers are lent as packed ones.
    pub packed: bool,
    results: HashMap<u32, Result<Status, Fault>>,
    #[allow(clippy::vec_box)]
    memory: Vec<Box<Memory>>,
    started: Instant,
}

impl World {
    pub fn new(setup: Setup, size: u32) -> Self {
        eprintln!("{setup:?}");
        let ranks: Vec<_> = (0..size).map(|index| open(setup, index).unwrap()).collect();
        Self {
            addresses: ranks.iter().map(|rank| rank.address()).collect(),
            ranks: ranks.into_iter().map(Some).collect(),
            notices: Vec::new(),
            packed: false,
            results: HashMap::new(),
            memory: Vec::new(),
            started: Instant::now(),
        }
    }

    pub fn rank(&mut self, index: u32) -> &mut dyn Provider {
        self.ranks[index as usize].as_deref_mut().unwrap()
    }

    pub fn add(&mut self, rank: u32, peer: u32) {
        let address = self.addresses[peer as usize].clone();
        self.rank(rank)
            .add_peer(&Peer { id: id(peer), address: &address, same_node: true })
            .unwrap();
    }

    pub fn check_deadline(&self) {
        assert!(self.started.elapsed() < DEADLINE, "no end in sight; notices: {:?}", self.notices);
    }

    pub fn progress(&mut self) {
        self.check_deadline();
        for rank in 0..self.ranks.len() as u32 {
            let Some(provider) = &mut self.ranks[rank as usize] else { continue };
            let mut events = Events::default();
            provider.progress(Effort::Thorough, &mut events);
            for Completion { token, result } in events.completions {
                assert_eq!(self.results.insert(token.0, result), None, "completed twice");
            }
            for notice in events.notices {
                match notice {
                    Notice::AddressWanted(peer) => self.add(rank, peer.index),
                    Notice::Lost(peer, _) => self.rank(rank).lose_peer(peer),
                    _ => {}
                }
                self.notices.push(notice);
            }
        }
    }

    pub fn until<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> T {
        loop {
            if let Some(value) = ready(self) {
                return value;
            }
            self.progress();
        }
    }

    pub fn result(&self, token: Token) -> Option<Result<Status, Fault>> {
        self.results.get(&token.0).copied()
    }

    pub fn wait(&mut self, token: Token) -> Result<Status, Fault> {
        self.until(|world| world.result(token))
    }

    /// Waits until all that `rank` has sent has arrived.
    pub fn flush(&mut self, rank: u32) {
        self.until(|world| world.rank(rank).flush().is_empty().then_some(()));
    }

    /// The memory of an operation, which the provider must have let go of.
    pub fn memory(&mut self, token: Token) -> &mut [u8] {
        &mut self.memory[token.0 as usize].0
    }

    pub fn keep(&mut self, bytes: Vec<u8>) -> Token {
        self.memory.push(Box::new(Memory(bytes)));
        Token(self.memory.len() as u32 - 1)
    }

    pub fn send(&mut self, from: u32, to: u32, tag: i32, bytes: Vec<u8>, mode: SendMode) -> Token {
        let token = self.keep(bytes);
        let memory = &*self.memory[token.0 as usize];
        // SAFETY: the memory is changed only after its send, and outlives the providers.
        let buffer = unsafe {
            match self.packed {
                true => SendBuffer::packed(memory, memory.0.len()),
                false => SendBuffer::contiguous(memory.0.as_ptr(), memory.0.len()),
            }
        };
        let envelope = Envelope { cid: RemoteCid(5), source: Rank(from), tag: Tag(tag) };
        self.start(SendOp { peer: id(to), envelope, buffer, mode, awaited: false, token })
    }

    pub fn start(&mut self, send: SendOp) -> Token {
        let from = send.envelope.source.0;
        self.add(from, send.peer.index);
        match self.until(|world| {
            Some(world.rank(from).send(&send)).filter(|sent| *sent != Ok(Sent::TryAgain))
        }) {
            Ok(Sent::Posted) => {}
            done => _ = self.results.insert(send.token.0, done.map(|_| Status::default())),
        }
        send.token
    }

    pub fn room(&mut self, capacity: usize) -> (RecvBuffer, Token) {
        let token = self.keep(vec![UNTOUCHED; capacity + GUARD]);
        let memory = &mut *self.memory[token.0 as usize];
        // SAFETY: the memory is read only after its receive, and outlives the providers.
        let buffer = unsafe {
            match self.packed {
                true => RecvBuffer::unpacked(memory, capacity),
                false => RecvBuffer::contiguous(memory.0.as_mut_ptr(), capacity),
            }
        };
        (buffer, token)
    }

    /// Posts a receive at rank zero.
    pub fn receive(
        &mut self,
        from: Option<u32>,
        tag: Option<i32>,
        capacity: usize,
    ) -> (Token, Handle) {
        let (buffer, token) = self.room(capacity);
        let receive =
            RecvOp { pattern: pattern(from, tag), peer: from.map(id), buffer, patience: 0, token };
        let received = self.rank(0).receive(&receive);
        (token, self.note(token, received))
    }

    pub fn note(&mut self, token: Token, received: Result<Received, Fault>) -> Handle {
        match received.unwrap() {
            Received::Posted(handle) => return handle,
            Received::Done(status) => self.results.insert(token.0, Ok(status)),
        };
        Handle::default()
    }

    /// Waits for a receive, which must get as much of this message as fits and write nothing else.
    #[track_caller]
    pub fn expect(&mut self, token: Token, from: u32, tag: i32, message: &[u8]) {
        let status = Status { source: Rank(from), tag: Tag(tag), len: message.len() };
        assert_eq!(self.wait(token), Ok(status));
        let memory = &self.memory[token.0 as usize].0;
        let (written, rest) = memory.split_at(message.len().min(memory.len() - GUARD));
        assert!(message.starts_with(written), "wrong bytes in {status:?}");
        assert!(rest.iter().all(|&byte| byte == UNTOUCHED), "wrote past {status:?}");
    }
}

pub fn pattern(from: Option<u32>, tag: Option<i32>) -> Pattern {
    let tag = tag.map_or(TagFilter::AnyUser, |tag| TagFilter::Exactly(Tag(tag)));
    Pattern { cid: LocalCid(5), source: from.map(Rank), tag }
}
