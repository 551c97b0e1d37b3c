//! The stream of frames on a TCP connection.

#![no_main]

use tagweave_engine::{Decoder, Sink};
use tagweave_fuzz::{PEER, Reader};

struct Stream(Decoder);

impl Reader for Stream {
    fn read(&mut self, bytes: &[u8], sink: &mut impl Sink) {
        self.0.feed(PEER, bytes, sink);
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| tagweave_fuzz::run(Stream(Decoder::default()), input));
