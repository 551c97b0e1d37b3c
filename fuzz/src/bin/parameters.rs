//! Parameter files, and each parameter's values.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use tagweave_common::Parameters;
use tagweave_common::parameters::Origin;
use tagweave_host::Network;
use tagweave_pml::Registry;

static DEFAULTS: LazyLock<Parameters> =
    LazyLock::new(|| Parameters::new(Registry::default().specs()));

libfuzzer_sys::fuzz_target!(|input: (u8, &str)| {
    let (choice, text) = input;
    let _ = DEFAULTS.clone().load_text(text, Path::new("file"));
    let Some(setting) = DEFAULTS.iter().nth(choice.into()) else { return };
    let mut parameters = DEFAULTS.clone();
    // Interface lists and port ranges are read further when they are used.
    if parameters.set(setting.spec.name, text, Origin::Code).is_ok()
        && setting.spec.name.starts_with("pml_tcp")
    {
        let _ = Network::survey(&parameters);
    }
});
