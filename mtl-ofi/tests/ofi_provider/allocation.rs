//! Counts what this thread asks Rust's allocator for.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tagweave_common::*;

use crate::setups;
use crate::world::{World, id, pattern};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[test]
fn small_messages_allocate_nothing_whether_expected_or_not() {
    for setup in setups("1g") {
        let mut world = World::new(setup, 2);
        let first = world.send(1, 0, 0, Vec::new(), SendMode::Standard);
        let (room, token) = world.room(1000);
        world.add(0, 1);
        let envelope = Envelope { cid: RemoteCid(5), source: Rank(1), tag: Tag(1) };
        let receive = RecvOp {
            pattern: pattern(Some(1), Some(1)),
            peer: Some(id(1)),
            buffer: room,
            patience: 0,
            token,
        };
        let mut events = Events::default();
        for round in 0..200 {
            if round == 100 {
                ALLOCATIONS.set(0);
            }
            let buffer = SendBuffer::from_static(&[7; 1000][..[8, 1000][round / 2 % 2]]);
            let send = SendOp {
                peer: id(0),
                envelope,
                buffer,
                mode: SendMode::Standard,
                awaited: true,
                token: first,
            };
            let mut pending = usize::from(world.rank(1).send(&send).unwrap() == Sent::Posted);
            while round % 2 == 1 && world.rank(0).probe(&receive.pattern, receive.peer) == Ok(None)
            {
                world.check_deadline();
                world.rank(0).progress(Effort::Quick, &mut events);
            }
            pending +=
                usize::from(matches!(world.rank(0).receive(&receive), Ok(Received::Posted(_))));
            while events.completions.len() < pending {
                world.check_deadline();
                for rank in 0..2 {
                    world.rank(rank).progress(Effort::Quick, &mut events);
                }
            }
            events.completions.clear();
        }
        assert_eq!(ALLOCATIONS.get(), 0);
    }
}
