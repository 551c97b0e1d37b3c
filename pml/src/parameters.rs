//! The parameters that belong to no single provider.

use std::time::Duration;

use tagweave_common::Parameter;
use tagweave_common::parameters::{NameFilter, Spec};

macro_rules! declare {
    ($($name:ident: $type:ty = $kind:ident($text:literal, $($rest:expr),* $(,)?);)*) => {
        $(#[doc = concat!("`", $text, "`.")] pub static $name: Parameter<$type> = Parameter::$kind($text, $($rest),*);)*

        pub(crate) fn all() -> Vec<&'static Spec> {
            vec![$(&$name.spec),*]
        }
    };
}

declare! {
    PML: NameFilter = filter("pml", "The providers to choose among (shm, tcp, ucx, ofi), or after ^ those to leave out");
    MTL: NameFilter = filter("mtl", "Open MPI's way to say whether `pml cm` may use ofi");
    VERBOSE: bool = flag("pml_base_verbose", "0", "Say which provider was chosen, why, and how each peer is reached");
    COUNTERS: bool = flag("pml_base_counters", "0", "Print each rank's message counters when it ends");
    SPIN: Duration = duration("pml_base_spin", "2ms", "How long a waiting rank polls before it sleeps");
    MAX_CID: usize = size(
        "pml_base_max_cid", 1, 1 << 30, "16m",
        "The most communicators alive at once in a Rust program, if the match bits allow as many",
    );
    CID_EXCHANGE: &'static str = choice(
        "cid_exchange", &["auto", "pmix", "fabric"],
        "How create_from_group learns the members' CIDs: from PMIx group info, or from the members",
    );
    COMM_VERBOSE: bool = flag("mpi_comm_verbose", "0", "Trace the allocation, exchange and lookup of CIDs");
    TIMING: bool = flag("timing", "0", "Print how long each phase of start-up took");
}
