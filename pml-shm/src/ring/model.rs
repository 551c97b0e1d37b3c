//! Has loom try every interleaving of the two ends of a tiny ring.
//!
//! Both fences are real ones here. That stands for the short first sleep, by the end of which the
//! other end's store has come out.

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, Ordering, fence};
use loom::sync::{Arc, Notify};
use tagweave_common::{Arm, Loss, PeerId, SendBuffer};
use tagweave_engine::{Flow, Frame, Header, Sink};

use super::{Consumer, Content, Control, LINE, Memory, Producer, Shuttles, shuttles_len};

const DATA_LEN: u32 = 4 * LINE;

const PAYLOAD: usize = DATA_LEN as usize + shuttles_len(DATA_LEN as usize);

struct Model {
    control: Control<AtomicU32>,
    slots: [(AtomicU32, UnsafeCell<Content>); 2],
    data: std::cell::UnsafeCell<[u8; PAYLOAD]>,
    /// Tells loom of each access to a line of `data`.
    lines: [UnsafeCell<()>; PAYLOAD / LINE as usize],
}

// SAFETY: loom runs one thread at a time, and reports any access that is not ordered.
unsafe impl Sync for Model {}

impl Memory for Arc<Model> {
    type Word = AtomicU32;
    const SLOTS: u32 = 2;
    const STRETCH: u32 = LINE;

    fn data_len(&self) -> u32 {
        DATA_LEN
    }

    fn control(&self) -> &Control<AtomicU32> {
        &self.control
    }

    fn stamp(&self, slot: u32) -> &AtomicU32 {
        &self.slots[slot as usize % 2].0
    }

    fn with_content<T>(&self, slot: u32, access: impl FnOnce(*mut Content) -> T) -> T {
        self.slots[slot as usize % 2].1.with_mut(access)
    }

    fn with_data<T>(&self, start: u32, len: u32, access: impl FnOnce(*mut u8) -> T) -> T {
        (start / LINE..(start + len).div_ceil(LINE))
            .for_each(|line| self.lines[line as usize].with_mut(drop));
        access(self.data.get().cast::<u8>().wrapping_add(start as usize))
    }

    fn light_fence() {
        fence(Ordering::SeqCst);
    }

    fn heavy_fence() {
        fence(Ordering::SeqCst);
    }
}

fn ring() -> Arc<Model> {
    let slot = |_| {
        (
            AtomicU32::new(0),
            UnsafeCell::new(Content {
                piece: 0,
                place: 0,
                header: Header::default(),
                inline: [0; _],
            }),
        )
    };
    Arc::new(Model {
        control: Control::default(),
        slots: std::array::from_fn(slot),
        data: [0; _].into(),
        lines: Default::default(),
    })
}

#[derive(Default)]
struct Bodies {
    bodies: Vec<Vec<u8>>,
    left_out: usize,
    broken: bool,
}

impl Sink for Bodies {
    fn frame(&mut self, peer: PeerId, _: Header, body: &[u8]) -> Flow {
        self.bodies.push(Vec::new());
        self.body(peer, body)
    }

    fn body(&mut self, _: PeerId, bytes: &[u8]) -> Flow {
        self.bodies.last_mut().into_iter().for_each(|body| body.extend(bytes));
        Flow::More
    }

    fn window(&mut self, _: PeerId) -> Option<&mut [u8]> {
        None
    }

    fn filled(&mut self, _: PeerId, count: usize) -> Flow {
        self.left_out += count;
        Flow::More
    }

    fn flushed(&mut self, _: PeerId) {}

    fn broken(&mut self, _: PeerId, _: Loss) {
        self.broken = true;
    }
}

/// The header of an eager message.
fn header(len: usize) -> Header {
    bytemuck::cast([0, 0, (len as u64) << 8])
}

fn frame(body: &'static [u8]) -> Frame {
    Frame {
        header: header(body.len()),
        body: SendBuffer::from_static(body),
        taken: 0,
        awaited: true,
        unwanted: false,
    }
}

const fn counting<const LEN: usize>() -> [u8; LEN] {
    let (mut body, mut at) = ([0; LEN], 0);
    while at < LEN {
        body[at] = (at % 251) as u8;
        at += 1;
    }
    body
}

/// Each end sleeps whenever it cannot go on, so a lost wake-up is a deadlock, which loom reports.
fn transfer(bodies: &'static [&'static [u8]], preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let (memory, bells) = (ring(), Arc::new([Notify::new(), Notify::new()]));
        let (mut producer, their_bells) =
            (Producer::new(memory.clone(), Default::default()), bells.clone());
        let writer = loom::thread::spawn(move || {
            for body in bodies {
                let mut frame = frame(body);
                while !producer.write(&mut frame, || their_bells[0].notify()) {
                    if producer.ask_for_room() != Arm::Busy {
                        their_bells[1].wait();
                    }
                }
            }
        });
        let (mut consumer, mut sink) =
            (Consumer::new(memory, Default::default()), Bodies::default());
        while sink.bodies != bodies {
            if consumer.has_frames() || consumer.ask_for_frames() == Arm::Busy {
                consumer.read(PeerId::default(), &mut sink, || bells[1].notify());
            } else {
                bells[0].wait();
            }
            assert!(!sink.broken);
        }
        writer.join().unwrap();
    });
}

#[test]
fn short_frames_go_round_the_ring_and_wake_both_ends() {
    transfer(&[b"one", b"", b"three"], 3);
}

#[test]
fn a_body_longer_than_the_ring_arrives_whole() {
    static BODY: [u8; 400] = counting();
    static BODIES: [&[u8]; 1] = [&BODY];
    transfer(&BODIES, 1);
}

/// Each end answers what it has read with a body of its own, so the shuttles change hands.
#[test]
fn a_shuttle_is_written_only_after_its_last_stretch_has_been_read() {
    static BODIES: [[&[u8]; 3]; 2] =
        [[&[1; 40], &[2; 64], &[3; 40]], [&[4; 40], &[5; 64], &[6; 40]]];
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let rings = [ring(), ring()];
        let ends = [0, 1].map(|end| {
            let shuttles = std::sync::Arc::new(Shuttles::default());
            let mut producer = Producer::new(rings[end].clone(), shuttles.clone());
            let mut consumer = Consumer::new(rings[1 - end].clone(), shuttles);
            move || {
                let mut sink = Bodies::default();
                for (turn, body) in BODIES[end].iter().enumerate() {
                    let mut frame = frame(body);
                    while !producer.write(&mut frame, || ()) {
                        loom::thread::yield_now();
                    }
                    while sink.bodies.len() <= turn {
                        match consumer.has_frames() {
                            true => _ = consumer.read(PeerId::default(), &mut sink, || ()),
                            false => loom::thread::yield_now(),
                        }
                    }
                }
                assert_eq!(sink.bodies, BODIES[1 - end]);
            }
        });
        let [mut first, second] = ends;
        let second = loom::thread::spawn(second);
        first();
        second.join().unwrap();
        let is_unused = |ring: &Arc<Model>| {
            // SAFETY: the other thread has ended.
            ring.with_data(0, 1, |data| unsafe { *data == 0 })
        };
        assert!(rings.iter().all(is_unused));
    });
}

#[test]
fn a_body_longer_than_the_shuttles_goes_on_in_the_ring_and_its_answer_takes_them_all() {
    static BODY: [u8; 250] = counting();
    loom::model(|| {
        let rings = [ring(), ring()];
        let mut ends = [0, 1].map(|end| {
            let shuttles = std::sync::Arc::new(Shuttles::default());
            let producer = Producer::new(rings[end].clone(), shuttles.clone());
            (producer, Consumer::new(rings[1 - end].clone(), shuttles))
        });
        for from in [0, 1] {
            let (mut frame, mut sink, mut whole) = (frame(&BODY), Bodies::default(), false);
            while !whole {
                whole = ends[from].0.write(&mut frame, || ());
                while ends[1 - from].1.has_frames() {
                    ends[1 - from].1.read(PeerId::default(), &mut sink, || ());
                }
            }
            assert_eq!(sink.bodies, [BODY]);
        }
        // SAFETY: no other thread exists.
        let first_bytes = rings.map(|ring| ring.with_data(0, 1, |data| unsafe { *data }));
        assert_eq!(first_bytes, [BODY[shuttles_len(DATA_LEN as usize)], 0]);
    });
}

#[test]
fn an_unwanted_body_ends_without_room_for_it() {
    loom::model(|| {
        let (memory, mut sink) = (ring(), Bodies::default());
        let mut producer = Producer::new(memory.clone(), Default::default());
        let mut consumer = Consumer::new(memory, Default::default());
        let mut long = frame(&[7; 1000]);
        assert!(!producer.write(&mut long, || ()));
        consumer.read(PeerId::default(), &mut sink, || ());
        long.unwanted = true;
        assert!(producer.write(&mut long, || ()) && producer.write(&mut frame(b"next"), || ()));
        consumer.read(PeerId::default(), &mut sink, || ());
        assert_eq!(sink.bodies[0].len() + sink.left_out, 1000);
        assert!(sink.bodies[1] == b"next" && !sink.broken);
    });
}

#[test]
fn a_piece_outside_the_ring_or_its_frame_is_refused() {
    let in_the_ring = [(DATA_LEN as u16 + 1, 1000), (u16::MAX, usize::MAX >> 8), (65, 64), (0, 33)];
    // A shuttle that is too short, one that was never lent, one past the last, and no place at all.
    let elsewhere = [(2, (65, 129)), (3, (64, 64)), (6, (64, 64)), (1, (64, 64))];
    for (place, (piece, len)) in
        in_the_ring.map(|lengths| (0, lengths)).into_iter().chain(elsewhere)
    {
        loom::model(move || {
            let memory = ring();
            // SAFETY: no other thread exists.
            memory.with_content(0, |content| unsafe {
                *content = Content { piece, place, header: header(len), inline: [0; _] }
            });
            memory.stamp(0).store(1, Ordering::Release);
            let mut sink = Bodies::default();
            Consumer::new(memory, Default::default()).read(PeerId::default(), &mut sink, || ());
            assert!(sink.broken && sink.bodies.is_empty());
        });
    }
}
