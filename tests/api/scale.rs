//! One real rank of a job of up to a million, whose other ranks are played by a mirror.
//!
//! In an exchange of equal words, what a rank sends to the one `d` below is just what it gets
//! from the one `d` above. So the link hands each frame back as that one's.

#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::time::Instant;

use tagweave::provider::*;
use tagweave_pml::select::Selection;
use tagweave_pml::{CommSpec, Inbox, Members, News, Pml, Registry, RemoteCids, Run, Runtime};

use crate::heap;

struct Mirror {
    size: u32,
    reflected: Vec<(PeerId, Header, Vec<u8>)>,
}

impl Link for Mirror {
    const SPANS_NODES: bool = true;

    fn open(context: &Context<'_>) -> Result<Self> {
        Ok(Self { size: context.job_size, reflected: Vec::new() })
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn add_peer(&mut self, _: &Peer<'_>) -> Result<Option<Route>> {
        Ok(Some(Route { eager_limit: 1024, description: "a mirror".into() }))
    }

    fn write(&mut self, to: PeerId, frame: &mut Frame) -> Written {
        let from = PeerId { index: self.size - to.index, ..to };
        // A control message starts with its sender's name.
        let (_, rest) =
            postcard::take_from_bytes::<PeerId>(frame.body.as_slice().unwrap()).unwrap();
        let body = [&postcard::to_stdvec(&from).unwrap(), rest].concat();
        let [first, second, _]: [u64; 3] = bytemuck::cast(frame.header);
        self.reflected.push((
            from,
            bytemuck::cast([first, second, (body.len() as u64) << 8]),
            body,
        ));
        Written::All
    }

    fn poll(&mut self, _: Effort, sink: &mut impl Sink) -> bool {
        self.reflected.drain(..).map(|(from, header, body)| sink.frame(from, header, &body)).count()
            > 0
    }

    fn arm(&mut self, _: &mut Vec<RawFd>) -> Arm {
        Arm::Busy
    }

    fn drain(&mut self, _: PeerId, _: &mut impl Sink) -> bool {
        true
    }
}

struct SameCard(Vec<u8>);

impl Runtime for SameCard {
    fn request_card(&mut self, peer: PeerId, inbox: &Inbox) {
        inbox.post(News::Card { peer, card: Ok(self.0.clone()), same_node: false });
    }

    fn request_cid(&mut self, _: u64, _: PeerId, _: &Inbox) {
        unreachable!("no communicator looks CIDs up");
    }
}

fn create(pml: &Pml, everyone: &Members, id: u64) {
    let cid = pml.lock().allocate_cid(LocalCid(0)).unwrap();
    pml.lock().exchange(id, everyone.clone(), [cid.0, 0, 0, 0]).unwrap();
    let runs = pml.wait(|core| core.take_exchange(id)).unwrap();
    let cids = RemoteCids::Known(Run::cid_table(&runs, 0, everyone.len()));
    let (peers, everyone) = (everyone.clone(), everyone.clone());
    pml.lock()
        .add_comm(CommSpec {
            cid,
            id: Some(id),
            rank: Rank(0),
            peers,
            everyone,
            cids,
            guarded: true,
        })
        .unwrap();
}

#[test]
fn a_million_ranks_cost_little_per_peer_and_nothing_per_member() {
    const LATER: u64 = 100;
    // SAFETY: the mirror copies each frame before it returns.
    let registry =
        unsafe { Registry::default().with(EngineComponent::<Mirror>::new("mirror", u8::MAX, "")) };
    // With this budget even a millionth of it is credit enough, so the mirror sees only messages.
    let mut parameters = Parameters::new(registry.specs());
    parameters.set("pml_base_unexpected_budget", "1024g", parameters::Origin::Code).unwrap();
    for size in [1 << 10, 1 << 15, 1 << 20] {
        let context = Context { job_size: size, ..Context::alone(&parameters) };
        let everyone = Members::range(context.me, size);
        let (before, began) = (heap::held(), Instant::now());
        let opened =
            Selection::new(&registry, &context, Capabilities::empty()).unwrap().choose().unwrap();
        let runtime = Box::new(SameCard(opened.card()));
        let pml = Pml::new(opened, runtime, Inbox::new().unwrap(), &context);
        create(&pml, &everyone, 0);
        let (started, start_time) = (heap::held(), began.elapsed());
        (1..=LATER).for_each(|id| create(&pml, &everyone, id));
        let each = (heap::held() - started) / LATER as isize;
        let each_time = (began.elapsed() - start_time) / LATER as u32;
        println!(
            "{size} ranks: start {start_time:.1?} and {} bytes; a communicator {each_time:.1?} and {each} bytes",
            started - before
        );
        assert!(started - before <= 64 * size as isize);
        assert!(each < 512);
    }
}
