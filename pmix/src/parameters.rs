//! The parameters of launching and of being launched.

use std::path::PathBuf;
use std::time::Duration;

use tagweave_common::Parameter;

/// The parameter that names the library.
pub static LIBRARY: Parameter<Option<PathBuf>> = Parameter::path(
    "pmix_library",
    "The PMIx library or its folder, in place of the launcher's own or the system's",
);

/// How long the host of a [`Server`](crate::Server) gives ranks to end by themselves.
pub static SIGKILL_TIMEOUT: Parameter<Duration> = Parameter::duration(
    "odls_base_sigkill_timeout",
    "1",
    "How long `tagweave run` waits between telling ranks to stop and killing them",
);
