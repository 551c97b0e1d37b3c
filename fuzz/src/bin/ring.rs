//! The slots of a ring in shared memory.

#![no_main]
// The link keeps these modules to itself, and this uses only their reading half.
#![allow(dead_code, unused_imports, unexpected_cfgs)]

#[path = "../../../pml-shm/src/copy/mod.rs"]
mod copy;
#[path = "../../../pml-shm/src/mapping.rs"]
mod mapping;
#[path = "../../../pml-shm/src/ring/mod.rs"]
mod ring;

use std::fs::File;
use std::os::unix::fs::FileExt;

use mapping::{Mapping, SLOTS, SMALLEST_DATA};
use tagweave_engine::Sink;
use tagweave_fuzz::{PEER, Reader};

struct Ring {
    consumer: ring::Consumer<Mapping>,
    memory: File,
    written: u32,
}

impl Reader for Ring {
    /// A slot is a cache line that starts with its number.
    fn read(&mut self, bytes: &[u8], sink: &mut impl Sink) {
        for content in bytes.chunks(60) {
            let place = (self.written as usize % SLOTS * 64) as u64;
            self.written += 1;
            self.memory
                .write_all_at(&[&self.written.to_ne_bytes(), content].concat(), place)
                .unwrap();
            assert!(self.consumer.has_frames());
            self.consumer.read(PEER, sink, || ());
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mapping, memory) = Mapping::create(SMALLEST_DATA).unwrap();
    let consumer = ring::Consumer::new(mapping, Default::default());
    tagweave_fuzz::run(Ring { consumer, memory: memory.into(), written: 0 }, input);
});
