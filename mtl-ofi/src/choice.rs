//! Chooses among the providers and devices that libfabric lists.

use tagweave_common::parameters::KEEP_GOING;
use tagweave_common::{Context, Device, Error, Fabric, Result};

use crate::fabric::Description;
use crate::parameters::{EXCLUDE, INCLUDE};

/// Providers that reach no other machine.
const ONE_MACHINE: &[&str] = &["shm"];
/// Providers that run on the kernel's sockets.
const ON_SOCKETS: &[&str] = &["tcp", "net", "udp"];
/// Providers that are slow, experimental or short of reach, and are taken only if nothing else is.
const LAST_RESORT: &[&str] = &["shm", "net", "usnic", "ofi_rxd", "ofi_mrail"];
/// Providers that stall however they are used: the first is deprecated, the second experimental.
const UNSOUND: &[&str] = &["sockets", "sm2"];

/// The first active port whose native interface is libfabric, and the name of its fabric.
pub fn own_fabric(devices: &[Device]) -> Option<(&Device, &'static str)> {
    devices.iter().filter(|device| device.active).find_map(|device| match device.fabric {
        Fabric::Efa => Some((device, "EFA")),
        Fabric::Slingshot => Some((device, "Slingshot")),
        Fabric::OmniPath => Some((device, "Omni-Path")),
        _ => None,
    })
}

/// The position in `listed` of the best endpoint for this process.
pub fn choose(listed: &[Description], context: &Context<'_>) -> Result<usize> {
    let (include, exclude) = (context.parameters.get(&INCLUDE), context.parameters.get(&EXCLUDE));
    let allowed = listed.iter().filter(|entry| {
        (include.is_empty() || entry.is_any_of(&include)) && !entry.is_any_of(&exclude)
    });
    let named_exactly =
        |entry: &Description| include.iter().any(|name| name.eq_ignore_ascii_case(&entry.provider));
    // By itself `tcp` cannot close the connection to a host that has vanished. Under `ofi_rxm` it can.
    let clings =
        |entry: &Description| entry.provider == "tcp" && context.parameters.get(&KEEP_GOING);
    let best = allowed
        .min_by_key(|entry| {
            let (unsound, last) = (entry.is_any_of(UNSOUND), entry.is_any_of(LAST_RESORT));
            (unsound, last, !named_exactly(entry), clings(entry))
        })
        .ok_or_else(|| nothing_allowed(listed, &include, &exclude))?;
    check_fitness(best, !include.is_empty(), context)?;

    let position_of_device = |entry: &Description| {
        let on = |device: &Device| device.active && is_on(&entry.domain, &device.name);
        context.devices.iter().position(on).unwrap_or(usize::MAX)
    };
    let entries = listed.iter().enumerate().filter(|(_, entry)| entry.provider == best.provider);
    let chosen = entries.min_by_key(|(_, entry)| {
        (position_of_device(entry), entry.loopback != context.one_machine)
    });
    Ok(chosen.map_or(0, |(position, _)| position))
}

impl Description {
    /// Whether one of `names` is this provider or one of its layers.
    pub fn is_any_of(&self, names: &[impl AsRef<str>]) -> bool {
        let mut own = self.provider.split(';').chain([self.provider.as_str()]);
        own.any(|own| names.iter().any(|name| name.as_ref().eq_ignore_ascii_case(own)))
    }

    /// Whether it is of the kinds that a machine without RDMA hardware has too.
    pub fn needs_no_hardware(&self) -> bool {
        [ON_SOCKETS, ONE_MACHINE].iter().any(|names| self.is_any_of(names))
    }

    /// Whether no other machine can reach it.
    pub fn is_confined(&self) -> bool {
        self.loopback || self.is_any_of(ONE_MACHINE)
    }
}

/// A domain is named after its device, with a suffix in some providers: `efa_0-rdm`.
fn is_on(domain: &str, device: &str) -> bool {
    domain.strip_prefix(device).is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
}

fn check_fitness(best: &Description, asked_for: bool, context: &Context<'_>) -> Result<()> {
    let provider = &best.provider;
    if best.is_any_of(UNSOUND) {
        return Err(Error::unavailable(format!(
            "libfabric's `{provider}` can stall; set `{}` to `tcp` or `shm`",
            INCLUDE.spec.name
        )));
    }
    if best.is_any_of(ONE_MACHINE) && !context.one_machine && context.local_size < context.job_size
    {
        return Err(Error::unavailable(format!(
            "libfabric's `{provider}` reaches no other node; name another in `{}`",
            INCLUDE.spec.name
        )));
    }
    // Having outbid the other providers for the hardware's sake, this one must not crawl instead.
    let asked_for = asked_for || std::env::var_os("FI_PROVIDER").is_some();
    match own_fabric(context.devices) {
        Some((device, fabric)) if !asked_for && best.is_any_of(ON_SOCKETS) => {
            Err(Error::unavailable(format!(
                "{} is an active {fabric} port, but this libfabric has no provider for it; load one \
                 that has, or set `{}` to `{provider}`",
                device.name, INCLUDE.spec.name
            )))
        }
        _ => Ok(()),
    }
}

fn nothing_allowed(listed: &[Description], include: &[String], exclude: &[String]) -> Error {
    let mut offered: Vec<_> = listed.iter().map(|entry| entry.provider.as_str()).collect();
    offered.sort_unstable();
    offered.dedup();
    if offered.is_empty() {
        return Error::unavailable(
            "libfabric offers no provider of tagged messages here; look at `FI_PROVIDER` and the \
             other `FI_` variables, or set `FI_LOG_LEVEL=info` for its reasons",
        );
    }
    let settings = [(INCLUDE.spec.name, include), (EXCLUDE.spec.name, exclude)];
    let settings = settings.iter().filter(|(_, names)| !names.is_empty());
    let settings: Vec<_> =
        settings.map(|(parameter, names)| format!("`{parameter} = {}`", names.join(","))).collect();
    Error::unavailable(format!(
        "no provider of libfabric is left by {}; it offers {}",
        settings.join(" and "),
        offered.join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use tagweave_common::Parameters;
    use tagweave_common::parameters::Origin;

    use super::*;

    const EFA_NODE: &[(&str, &str)] = &[
        ("efa", "efa_1-rdm"),
        ("efa", "efa_10-rdm"),
        ("efa", "efa_0-rdm"),
        ("tcp;ofi_rxm", "eth0"),
    ];
    const LAPTOP: &[(&str, &str)] = &[
        ("shm", "shm"),
        ("tcp;ofi_rxm", "eth0"),
        ("tcp;ofi_rxm", "lo"),
        ("tcp", "eth0"),
        ("tcp", "lo"),
    ];

    fn chosen(
        node: &[(&'static str, &'static str)],
        settings: &[(&str, &str)],
        efa_devices: &[&str],
        one_machine: bool,
    ) -> Result<(&'static str, &'static str)> {
        let describe = |&(provider, domain): &(&str, &str)| Description {
            provider: provider.into(),
            domain: domain.into(),
            loopback: domain == "lo",
            ..Default::default()
        };
        let device = |name: &&str| Device {
            name: (*name).into(),
            port: 1,
            vendor: 0x1d0f,
            fabric: Fabric::Efa,
            active: true,
            numa_node: None,
        };
        let mut parameters = Parameters::new(crate::parameters::all());
        for (name, value) in settings {
            parameters.set(name, value, Origin::Code)?;
        }
        let devices: Vec<_> = efa_devices.iter().map(device).collect();
        let context =
            Context { devices: &devices, one_machine, job_size: 2, ..Context::alone(&parameters) };
        Ok(node[choose(&node.iter().map(describe).collect::<Vec<_>>(), &context)?])
    }

    #[test]
    fn the_device_that_is_listed_first_is_used() {
        assert_eq!(chosen(EFA_NODE, &[], &["efa_0", "efa_1"], false), Ok(("efa", "efa_0-rdm")));
        assert_eq!(chosen(EFA_NODE, &[], &["efa_10", "efa_1"], false), Ok(("efa", "efa_10-rdm")));
    }

    #[test]
    fn loopback_is_used_exactly_when_the_job_is_on_one_machine() {
        assert_eq!(chosen(LAPTOP, &[], &[], true), Ok(("tcp;ofi_rxm", "lo")));
        assert_eq!(chosen(LAPTOP, &[], &[], false), Ok(("tcp;ofi_rxm", "eth0")));
    }

    #[test]
    fn a_name_selects_its_provider_before_the_layers_above_it() {
        let tcp = [(INCLUDE.spec.name, "tcp")];
        assert_eq!(chosen(LAPTOP, &tcp, &[], true), Ok(("tcp", "lo")));
        assert_eq!(chosen(EFA_NODE, &tcp, &["efa_0"], true), Ok(("tcp;ofi_rxm", "eth0")));
        assert_eq!(chosen(LAPTOP, &[(EXCLUDE.spec.name, "tcp")], &[], true), Ok(("shm", "shm")));
    }

    #[test]
    fn a_job_that_is_to_go_on_takes_the_tcp_that_can_close_a_connection() {
        let node = &[("tcp", "lo"), ("tcp;ofi_rxm", "lo")];
        assert_eq!(chosen(node, &[], &[], true), Ok(node[0]));
        assert_eq!(chosen(node, &[(KEEP_GOING.spec.name, "true")], &[], true), Ok(node[1]));
    }

    #[test]
    fn a_refusal_names_the_cause() {
        let refusal = |settings, devices| chosen(LAPTOP, settings, devices, false).unwrap_err();
        let unknown = refusal(&[("mtl_ofi_provider_include", "cxi")], &[]).to_string();
        assert!(unknown.ends_with("= cxi`; it offers shm, tcp, tcp;ofi_rxm"), "{unknown}");
        let confined = refusal(&[("mtl_ofi_provider_include", "shm")], &[]).to_string();
        assert!(confined.contains("reaches no other node"), "{confined}");
        let missing = refusal(&[], &["efa_0"]).to_string();
        assert!(missing.contains("no provider for it"), "{missing}");
    }
}
