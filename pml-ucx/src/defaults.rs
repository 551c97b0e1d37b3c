//! Where tagweave's defaults differ from UCX's. Whatever the user has set stands.

use tagweave_common::Device;

/// A UCX setting, named without `UCX_`.
pub type Setting = (&'static str, String);

/// UCX leaves these transports out of an endpoint that reports failures, unless it is told so.
const KEEP_LOCAL_TRANSPORTS: [(&str, &str); 3] = [
    ("MM_ERROR_HANDLING", "y"),
    ("CMA_MEMORY_INVALIDATE", "y"),
    // The same, as UCX 1.13 wants it spelt.
    ("MEMORY_INVALIDATE", "y"),
];

const TUNING: [(&str, &str); 1] = [
    // UCX 1.13's queue of 64 fills during a burst, and then both ends contend for its tail.
    ("MM_FIFO_SIZE", "256"),
];

/// The settings to make, given the names of the environment's variables, UCX's own
/// configuration as it prints it, and the ports that UCX could use, best first.
pub fn settings(variables: &[String], configuration: &str, ports: &[&Device]) -> Vec<Setting> {
    let fixed = KEEP_LOCAL_TRANSPORTS.iter().chain(&TUNING);
    let mut settings: Vec<Setting> = fixed.map(|&(name, value)| (name, value.into())).collect();
    if let [nearest, _, ..] = ports
        && leaves_ports_open(configuration)
    {
        settings.push(("NET_DEVICES", format!("{}:{}", nearest.name, nearest.port)));
    }
    settings.retain(|(name, _)| !variables.iter().any(|variable| sets(variable, name)));
    settings
}

/// Whether a variable bears on a setting. UCX takes `UCX_FIFO_SIZE`, `UCX_MM_FIFO_SIZE` and
/// `UCX_POSIX_FIFO_SIZE` for one field.
fn sets(variable: &str, setting: &str) -> bool {
    let field = ["MM_", "CMA_"].iter().find_map(|family| setting.strip_prefix(family));
    variable.starts_with("UCX_")
        && variable.strip_suffix(field.unwrap_or(setting)).is_some_and(|rest| rest.ends_with('_'))
}

/// Whether UCX is free to use any device, and to use verbs on it.
fn leaves_ports_open(configuration: &str) -> bool {
    let value = |name| configuration.lines().find_map(|line| line.strip_prefix(name));
    let transports = value("UCX_TLS=").unwrap_or("all");
    let names_verbs = transports
        .split([',', '^', '\\'])
        .any(|name| ["ib", "rc", "dc", "ud"].iter().any(|family| name.starts_with(family)));
    value("UCX_NET_DEVICES=") == Some("all")
        && (transports == "all" || names_verbs != transports.starts_with('^'))
}

#[cfg(test)]
mod tests {
    use tagweave_common::Fabric;

    use super::*;

    const UNTOUCHED: &str = "UCX_NET_DEVICES=all\nUCX_TLS=all\n";

    fn value(name: &str, variable: &str, configuration: &str, cards: &[&str]) -> Option<String> {
        let card = |name: &&str| Device {
            name: name.to_string(),
            port: 1,
            vendor: 0x02c9,
            fabric: Fabric::InfiniBand,
            active: true,
            numa_node: None,
        };
        let cards: Vec<Device> = cards.iter().map(card).collect();
        let made = settings(&[variable.into()], configuration, &cards.iter().collect::<Vec<_>>());
        made.into_iter().find(|(made, _)| *made == name).map(|(_, value)| value)
    }

    #[test]
    fn a_variable_wins_under_each_of_its_names() {
        for variable in ["UCX_FIFO_SIZE", "UCX_MM_FIFO_SIZE", "UCX_SYSV_FIFO_SIZE"] {
            assert_eq!(value("MM_FIFO_SIZE", variable, UNTOUCHED, &[]), None);
        }
        assert!(value("MM_FIFO_SIZE", "OTHER_FIFO_SIZE", UNTOUCHED, &[]).is_some());
    }

    #[test]
    fn the_nearest_of_several_ports_is_taken_unless_the_user_has_chosen() {
        let port = |variable, configuration| {
            value("NET_DEVICES", variable, configuration, &["mlx5_1", "mlx5_0"])
        };
        assert_eq!(port("HOME", UNTOUCHED).unwrap(), "mlx5_1:1");
        assert_eq!(port("UCX_TLS", "UCX_NET_DEVICES=all\nUCX_TLS=rc,sm").unwrap(), "mlx5_1:1");
        assert_eq!(port("UCX_TLS", "UCX_NET_DEVICES=all\nUCX_TLS=^tcp").unwrap(), "mlx5_1:1");
        assert_eq!(port("UCX_TLS", "UCX_NET_DEVICES=all\nUCX_TLS=tcp,self"), None);
        assert_eq!(port("UCX_TLS", "UCX_NET_DEVICES=all\nUCX_TLS=^ib"), None);
        assert_eq!(port("UCX_NET_DEVICES", UNTOUCHED), None);
        assert_eq!(port("HOME", "UCX_NET_DEVICES=mlx5_0:1\nUCX_TLS=all"), None);
        assert_eq!(value("NET_DEVICES", "HOME", UNTOUCHED, &["mlx5_0"]), None);
    }
}
