//! A network with no I/O, in which the test decides when each byte arrives.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use tagweave_common::parameters::Origin;
use tagweave_common::*;
use tagweave_engine::*;

pub const EAGER_LIMIT: usize = 200;
/// The bytes that fit between two processes, so that writes block.
const IN_FLIGHT: usize = 300;
/// Tells a message's header from the protocol's own, which have small numbers there.
pub const FIRST_CID: u32 = 1 << 20;

#[derive(Default)]
pub struct Wire {
    pub bytes: Vec<u8>,
    /// How many of them have arrived.
    pub arrived: usize,
    decoder: Decoder,
}

#[derive(Default)]
pub struct Network {
    /// By sender and receiver.
    pub wires: BTreeMap<(u32, u32), Wire>,
    /// The envelopes that have been delivered, in order.
    pub seen: Vec<Envelope>,
}

pub struct Simulated {
    me: u32,
    network: Arc<Mutex<Network>>,
}

pub fn peer(index: u32) -> PeerId {
    PeerId { job: 7, index }
}

pub fn job(size: u32, budget: usize) -> (Vec<Engine<Simulated>>, Arc<Mutex<Network>>) {
    let network = Arc::<Mutex<Network>>::default();
    let mut parameters = Parameters::new([&UNEXPECTED_BUDGET.spec]);
    parameters.set(UNEXPECTED_BUDGET.spec.name, &budget.to_string(), Origin::Code).unwrap();
    let start = |me| {
        let context = Context { me: peer(me), job_size: size, ..Context::alone(&parameters) };
        let mut engine = Engine::new(Simulated { me, network: network.clone() }, &context).unwrap();
        for other in 0..size {
            engine.add_peer(&Peer { id: peer(other), address: &[], same_node: true }).unwrap();
        }
        engine
    };
    ((0..size).map(start).collect(), network)
}

impl Link for Simulated {
    const SPANS_NODES: bool = true;

    fn open(_: &Context<'_>) -> Result<Self> {
        Err(Error::unavailable("it is made by the test"))
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn add_peer(&mut self, _: &Peer<'_>) -> Result<Option<Route>> {
        Ok(Some(Route { eager_limit: EAGER_LIMIT, description: "simulation".into() }))
    }

    fn write(&mut self, peer: PeerId, frame: &mut Frame) -> Written {
        let mut network = self.network.lock().unwrap();
        let wire = network.wires.entry((self.me, peer.index)).or_default();
        if frame.append_to(&mut wire.bytes, IN_FLIGHT) { Written::All } else { Written::Blocked }
    }

    fn write_short(&mut self, peer: PeerId, header: Header, body: &[u8]) -> bool {
        let mut network = self.network.lock().unwrap();
        let wire = network.wires.entry((self.me, peer.index)).or_default();
        let fits = body.len() < 20 && wire.bytes.len() + Header::LEN + body.len() <= IN_FLIGHT;
        if fits {
            wire.bytes.extend([bytemuck::bytes_of(&header), body].concat());
        }
        fits
    }

    fn poll(&mut self, _: Effort, sink: &mut impl Sink) -> bool {
        let Network { wires, seen } = &mut *self.network.lock().unwrap();
        let mut moved = false;
        for (&(from, _), wire) in wires.iter_mut().filter(|((_, to), _)| *to == self.me) {
            let bytes: Vec<u8> = wire.bytes.drain(..std::mem::take(&mut wire.arrived)).collect();
            wire.decoder.feed(peer(from), &bytes, &mut Witness(sink, seen));
            moved |= !bytes.is_empty();
        }
        moved
    }

    fn fetch(&mut self, _: PeerId, address: usize, into: &mut [u8]) -> bool {
        // SAFETY: the test keeps every send's bytes, and makes up no address.
        into.copy_from_slice(unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), into.len())
        });
        // A real link shows at once what has been written.
        self.network
            .lock()
            .unwrap()
            .wires
            .values_mut()
            .for_each(|wire| wire.arrived = wire.bytes.len());
        true
    }

    fn can_fetch(&self, _: PeerId) -> bool {
        self.me == 1
    }

    fn arm(&mut self, _: &mut Vec<RawFd>) -> Arm {
        Arm::PollOnly
    }

    fn drain(&mut self, lost: PeerId, sink: &mut impl Sink) -> bool {
        self.poll(Effort::Thorough, sink);
        self.network.lock().unwrap().wires.remove(&(lost.index, self.me));
        true
    }
}

struct Witness<'a, S>(&'a mut S, &'a mut Vec<Envelope>);

impl<S: Sink> Sink for Witness<'_, S> {
    fn frame(&mut self, peer: PeerId, header: Header, body: &[u8]) -> Flow {
        let envelope: Envelope = bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&header)[..12]);
        self.1.extend((envelope.cid.0 >= FIRST_CID).then_some(envelope));
        self.0.frame(peer, header, body)
    }

    fn body(&mut self, peer: PeerId, bytes: &[u8]) -> Flow {
        // As a link that reads into the user's buffer would.
        let Some(window) = self.0.window(peer).filter(|window| window.len() >= bytes.len()) else {
            return self.0.body(peer, bytes);
        };
        window[..bytes.len()].copy_from_slice(bytes);
        self.0.filled(peer, bytes.len())
    }

    fn window(&mut self, peer: PeerId) -> Option<&mut [u8]> {
        self.0.window(peer)
    }

    fn filled(&mut self, peer: PeerId, count: usize) -> Flow {
        self.0.filled(peer, count)
    }

    fn flushed(&mut self, peer: PeerId) {
        self.0.flushed(peer);
    }

    fn broken(&mut self, peer: PeerId, loss: Loss) {
        self.0.broken(peer, loss);
    }
}
