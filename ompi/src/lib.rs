//! tagweave as a PML component of Open MPI.
//!
//! Open MPI's structures differ between versions and builds, so this crate sees none of them.
//! The C files in `ompi/c` unwrap them and call the `tagweave_*` functions here, and this crate
//! calls back through the `bridge_*` ones. `ompi/c/bridge.h` declares both sets.
//!
//! Every entry point is `extern "C"`, so a panic ends the process and never unwinds into C.

#![allow(unsafe_code)]

mod bridge;
mod comms;
mod cursor;
mod failure;
mod layer;
mod probe;
mod progress;
mod settings;
mod transfer;
