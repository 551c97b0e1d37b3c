//! The parameters of the `ofi` provider. Those that Open MPI has keep its names.

use std::path::PathBuf;

use tagweave_common::Parameter;
use tagweave_common::parameters::{KEEP_GOING, Spec};

pub static LIBRARY: Parameter<Option<PathBuf>> =
    Parameter::path("mtl_ofi_library", "The libfabric to load, or its folder");

pub static INCLUDE: Parameter<Vec<String>> = Parameter::list(
    "mtl_ofi_provider_include",
    "",
    "The providers of libfabric to choose among, such as efa or tcp;ofi_rxm",
);

pub static EXCLUDE: Parameter<Vec<String>> =
    Parameter::list("mtl_ofi_provider_exclude", "", "The providers of libfabric to leave out");

pub static TAG_MODE: Parameter<&str> = Parameter::choice(
    "mtl_ofi_tag_mode",
    &["auto", "ofi_tag_full", "ofi_tag_1", "ofi_tag_2"],
    "How libfabric's tag is divided among CID, rank and tag",
);

pub static MATCHING: Parameter<&str> = Parameter::choice(
    "mtl_ofi_matching",
    &["auto", "libfabric", "tagweave"],
    "Who matches messages with receives",
);

pub static MESSAGE_LIMIT: Parameter<usize> = Parameter::size(
    "mtl_ofi_message_limit",
    4096,
    1 << 30,
    "1g",
    "The most bytes given to libfabric as one message; longer messages go in pieces",
);

pub static EAGER_LIMIT: Parameter<usize> = Parameter::size(
    "mtl_ofi_eager_limit",
    4096,
    1 << 30,
    "1g",
    "Where libfabric matches, the longest message that it is given before its receive is known",
);

pub static REGISTRATION: Parameter<&str> = Parameter::choice(
    "mtl_ofi_registration",
    &["auto", "always"],
    "Whether tagweave registers buffers only for a provider that cannot do without",
);

pub fn all() -> Vec<&'static Spec> {
    vec![
        &LIBRARY.spec,
        &INCLUDE.spec,
        &EXCLUDE.spec,
        &TAG_MODE.spec,
        &MATCHING.spec,
        &MESSAGE_LIMIT.spec,
        &EAGER_LIMIT.spec,
        &REGISTRATION.spec,
        &KEEP_GOING.spec,
    ]
}
