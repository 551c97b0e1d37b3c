//! Runs the engine against a peer whose every byte the fuzzer chooses.

use std::os::fd::RawFd;
use std::sync::mpsc::{self, Receiver};

use libfuzzer_sys::arbitrary::{self, Unstructured};
use tagweave_common::parameters::Origin;
use tagweave_common::*;
use tagweave_engine::{Engine, Frame, Link, Route, Sink, UNEXPECTED_BUDGET, Written};

/// The other process.
pub const PEER: PeerId = PeerId { job: 0, index: 1 };

const BUDGET: usize = 4096;
const GUARD: u8 = 0xa5;
const BUFFER: usize = 256;

/// The reading end of a link.
pub trait Reader: Send + 'static {
    /// Takes `bytes` as what [`PEER`] wrote next.
    fn read(&mut self, bytes: &[u8], sink: &mut impl Sink);
}

/// Follows `input` as a script of operations and of bytes from the peer. At the end the peer is
/// lost: every operation must then have ended once, and have kept within its buffer.
pub fn run(reader: impl Reader, input: &[u8]) {
    let mut parameters = Parameters::new([&UNEXPECTED_BUDGET.spec]);
    parameters.set(UNEXPECTED_BUDGET.spec.name, &BUDGET.to_string(), Origin::Code).unwrap();
    let context =
        Context { me: PeerId { index: 0, ..PEER }, job_size: 2, ..Context::alone(&parameters) };
    let (wire, arrivals) = mpsc::channel();
    let mut engine = Engine::new(Scripted { reader, arrivals }, &context).unwrap();
    engine.add_peer(&Peer { id: PEER, address: &[], same_node: true }).unwrap();

    let (mut operations, mut events) = (Vec::new(), Events::default());
    let mut script = Unstructured::new(input);
    while let Ok(&[step, len]) = script.bytes(2) {
        if step % 4 < 2 {
            let Ok(bytes) = script.bytes(len.into()) else { break };
            wire.send(bytes.to_vec()).unwrap();
            engine.progress(Effort::Thorough, &mut events);
        } else if let Ok(operation) =
            start(&mut engine, step, len.into(), operations.len(), &mut script)
        {
            operations.push(operation);
        }
    }
    engine.lose_peer(PEER);
    for (index, operation) in operations.iter().enumerate() {
        operation.handle.into_iter().for_each(|handle| engine.cancel(handle, Token(index as u32)));
    }
    engine.progress(Effort::Thorough, &mut events);
    for (index, Operation { buffer, len, pending, .. }) in operations.iter().enumerate() {
        let ends = events.completions.iter().filter(|end| end.token == Token(index as u32));
        assert_eq!(ends.count(), usize::from(*pending));
        assert!(buffer[*len..].iter().all(|byte| *byte == GUARD));
    }
}

struct Operation {
    buffer: Vec<u8>,
    len: usize,
    pending: bool,
    handle: Option<Handle>,
}

fn start(
    engine: &mut impl Provider,
    step: u8,
    len: usize,
    index: usize,
    script: &mut Unstructured<'_>,
) -> arbitrary::Result<Operation> {
    let (mut buffer, token) = (vec![GUARD; 2 * BUFFER], Token(index as u32));
    let (pending, handle) = if step % 4 == 2 {
        let pattern = Pattern {
            cid: LocalCid(0),
            source: script.arbitrary::<bool>()?.then_some(Rank(0)),
            tag: *script.choose(&[TagFilter::AnyUser, TagFilter::Exactly(Tag(0))])?,
        };
        // SAFETY: the operation keeps the buffer until the engine has ended it.
        let buffer = unsafe { RecvBuffer::contiguous(buffer.as_mut_ptr(), len) };
        match engine.receive(&RecvOp { pattern, peer: None, buffer, patience: 0, token }) {
            Ok(Received::Posted(handle)) => (true, Some(handle)),
            _ => (false, None),
        }
    } else {
        let mode = *script.choose(&[SendMode::Standard, SendMode::Synchronous])?;
        // SAFETY: as above.
        let buffer = unsafe { SendBuffer::contiguous(buffer.as_ptr(), len) };
        let send = SendOp {
            peer: PEER,
            envelope: Envelope::default(),
            buffer,
            mode,
            awaited: true,
            token,
        };
        (engine.send(&send) == Ok(Sent::Posted), None)
    };
    Ok(Operation { buffer, len, pending, handle })
}

struct Scripted<R> {
    reader: R,
    arrivals: Receiver<Vec<u8>>,
}

impl<R: Reader> Link for Scripted<R> {
    const SPANS_NODES: bool = true;

    fn open(_: &Context<'_>) -> Result<Self> {
        Err(Error::unavailable("it is made by the fuzzer"))
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn add_peer(&mut self, _: &Peer<'_>) -> Result<Option<Route>> {
        Ok(Some(Route { eager_limit: BUFFER / 2, description: String::new() }))
    }

    /// It reads the body as a real link would, so that a wrong length shows.
    fn write(&mut self, _: PeerId, frame: &mut Frame) -> Written {
        frame.append_to(&mut Vec::new(), usize::MAX);
        Written::All
    }

    fn poll(&mut self, _: Effort, sink: &mut impl Sink) -> bool {
        self.arrivals.try_recv().map(|bytes| self.reader.read(&bytes, sink)).is_ok()
    }

    fn arm(&mut self, _: &mut Vec<RawFd>) -> Arm {
        Arm::PollOnly
    }

    fn drain(&mut self, _: PeerId, _: &mut impl Sink) -> bool {
        true
    }
}
