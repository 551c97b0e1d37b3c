//! What a peer publishes: its card, and the address of each link inside. Nothing is dialled.

#![no_main]

use std::cell::RefCell;

use tagweave_common::{Context, Parameters, Peer};
use tagweave_engine::Link;
use tagweave_fuzz::PEER;
use tagweave_pml::Registry;
use tagweave_pml_shm::Shm;
use tagweave_pml_tcp::Tcp;

thread_local! {
    static LINKS: RefCell<(Shm, Tcp)> = {
        let parameters = Parameters::new(Registry::default().specs());
        let context = Context::alone(&parameters);
        RefCell::new((Shm::open(&context).unwrap(), Tcp::open(&context).unwrap()))
    };
}

libfuzzer_sys::fuzz_target!(|address: &[u8]| {
    let _ = tagweave_pml::check_card(address, "");
    let peer = Peer { id: PEER, address, same_node: true };
    LINKS.with_borrow_mut(|(shm, tcp)| drop((shm.add_peer(&peer), tcp.add_peer(&peer))));
});
