//! tagweave's parameters as Open MPI variables: `NAME` is `pml_tagweave_NAME`.

use std::ffi::{CStr, CString};

use tagweave_common::parameters::{KEEP_GOING, Origin, Spec};
use tagweave_common::{Parameters, Result};
use tagweave_pml::Registry;
use tagweave_pml::parameters::{CID_EXCHANGE, MAX_CID, MTL, PML, TIMING, VERBOSE};

use crate::bridge::{Job, bridge_declare_parameter, bridge_parameter, free};

const PREFIX: &str = "pml_tagweave_";

/// Our parameters and a site's stock ones that stand in for them. Setting either of ours in a
/// pair overrides both, since an include list and an exclude list do not mix.
const INHERITED: [[(&str, &str); 2]; 2] = [
    [("pml_tcp_if_include", "btl_tcp_if_include"), ("pml_tcp_if_exclude", "btl_tcp_if_exclude")],
    [
        ("mtl_ofi_provider_include", "mtl_ofi_provider_include"),
        ("mtl_ofi_provider_exclude", "mtl_ofi_provider_exclude"),
    ],
];

/// Lists the parameters for `ompi_info`, and lets Open MPI's files and options set them.
#[unsafe(no_mangle)]
extern "C" fn tagweave_declare_parameters() {
    for spec in settable(&Registry::default()) {
        let help = format!("{} ({})", spec.help, spec.kind);
        let [name, preset, help] = [spec.name, spec.default, &help].map(c_text);
        // SAFETY: the strings outlive the call, which copies them.
        unsafe { bridge_declare_parameter(name.as_ptr(), preset.as_ptr(), help.as_ptr()) };
    }
}

/// The parameters as Open MPI's sources have set them.
pub(crate) fn read(registry: &Registry, job: &Job) -> Result<Parameters> {
    let mut parameters = Parameters::new(settable(registry).chain([&KEEP_GOING.spec]));
    let names: Vec<&str> = settable(registry).map(|spec| spec.name).collect();
    for (flag, value) in [(&VERBOSE, job.verbose), (&KEEP_GOING, job.fault_tolerant)] {
        parameters.set(flag.spec.name, &value.to_string(), Origin::Code)?;
    }
    let own = |name: &str| format!("{PREFIX}{name}");
    let inherited = INHERITED
        .iter()
        .filter(|pair| pair.iter().all(|(name, _)| variable(&own(name)).is_none()))
        .flatten()
        .filter(|(name, _)| names.contains(name))
        .map(|&(name, stock)| (name, stock.to_owned()));
    for (name, source) in inherited.chain(names.iter().map(|&name| (name, own(name)))) {
        if let Some(text) = variable(&source) {
            parameters.set(name, &text, Origin::Environment(source))?;
        }
    }
    // Open MPI passes over a misspelt name in silence.
    for (key, _) in std::env::vars_os() {
        if let Some(source) = key.to_str().and_then(|key| key.strip_prefix("OMPI_MCA_"))
            && let Some(name) = source.strip_prefix(PREFIX).filter(|name| !names.contains(name))
        {
            parameters.set(name, "", Origin::Environment(source.into()))?;
        }
    }
    Ok(parameters)
}

/// Advice for each parameter that was given to Open MPI under the name that it has elsewhere.
pub(crate) fn unprefixed(registry: &Registry) -> impl Iterator<Item = String> {
    let stock = INHERITED.iter().flatten().map(|(_, stock)| *stock);
    let stock: Vec<_> = stock.chain([PML.spec.name, VERBOSE.spec.name]).collect();
    let is_set = |name: &str| std::env::var_os(format!("OMPI_MCA_{name}")).is_some();
    settable(registry)
        .map(|spec| (spec.name, format!("{PREFIX}{}", spec.name)))
        .filter(move |(name, own)| !stock.contains(name) && is_set(name) && !is_set(own))
        .map(|(name, own)| {
            format!("`{name}` has no effect on tagweave under Open MPI: set `{own}`")
        })
}

/// All parameters but those that steer what Open MPI does for itself.
fn settable(registry: &Registry) -> impl Iterator<Item = &'static Spec> {
    let idle = [&CID_EXCHANGE.spec, &KEEP_GOING.spec, &MAX_CID.spec, &MTL.spec, &TIMING.spec];
    registry.specs().into_iter().filter(move |spec| idle.iter().all(|idle| idle.name != spec.name))
}

fn variable(name: &str) -> Option<String> {
    // SAFETY: the bridge answers with null, or with a string that is ours to free.
    unsafe {
        let value = bridge_parameter(c_text(name).as_ptr());
        let text = (!value.is_null()).then(|| CStr::from_ptr(value).to_string_lossy().into());
        free(value.cast());
        text
    }
}

pub(crate) fn c_text(text: &str) -> CString {
    CString::new(text).expect("our own texts hold no NUL")
}
