//! The messages that open a TCP connection, from someone who lacks the secret.

#![no_main]

#[path = "../../../pml-tcp/src/handshake.rs"]
mod handshake;

use bytemuck::Pod;
use handshake::Secret;

fn message<T: Pod>(input: &[u8]) -> Option<T> {
    input.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // New each time, or the fuzzer would learn the proofs from the comparisons that it traces.
    let secret = Secret(tagweave_host::random().unwrap());
    let challenge = secret.challenge([0; 16]);
    assert!(message(input).and_then(|theirs| secret.hello(&theirs, tagweave_fuzz::PEER)).is_none());
    assert!(message(input).and_then(|hello| secret.caller(&challenge, &hello)).is_none());
    assert!(message(input).and_then(|verdict| secret.ruling(&challenge, &verdict)).is_none());
});
