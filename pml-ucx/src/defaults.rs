//! Where tagweave's defaults differ from UCX's. Whatever the user has set stands.

use tagweave_common::Device;

/// A UCX setting, named without `UCX_`. Some come twice below, because UCX 1.13 wants the name
/// without its transport and later versions want it with.
pub type Setting = (&'static str, String);

const ALWAYS: [(&str, &str); 5] = [
    // Connecting must not wait, and a refusal must not look like a lack of transports.
    ("TCP_CONN_NB", "y"),
    ("CONN_NB", "y"),
    // An endpoint that reports failures makes no use of cross-memory attach without this.
    ("CMA_MEMORY_INVALIDATE", "y"),
    ("MEMORY_INVALIDATE", "y"),
    // UCX 1.13's queue of 64 fills during a burst.
    ("MM_FIFO_SIZE", "256"),
];

/// UCX 1.13 completes a zero-copy send twice if its TCP connection breaks, and aborts. Copying
/// in larger pieces costs less than that way saved. UCX 1.22 is the first seen to be sound.
const COPY_ON_TCP: [(&str, &str); 3] =
    [("ZCOPY_THRESH", "inf"), ("TCP_TX_SEG_SIZE", "64k"), ("TX_SEG_SIZE", "64k")];
const SOUND_ON_TCP: [u32; 3] = [1, 22, 0];

/// Without verbs, a rendezvous costs a round trip and a system call. UCX would begin that at 8 KiB,
/// where it halves the rate of a stream.
const EAGER_WITHOUT_VERBS: (&str, &str) = ("RNDV_THRESH", "128k");

/// What a rank needs in `/dev/shm`, where UCX takes 4 MiB at a time and fails if it cannot.
const POSIX_ROOM: u64 = 32 << 20;

/// How the names of the transports on verbs begin.
const VERBS: [&str; 4] = ["ib", "rc", "dc", "ud"];

/// What the defaults depend on.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    /// UCX's version.
    pub version: [u32; 3],
    /// The names of the environment's variables.
    pub variables: &'a [String],
    /// UCX's own configuration, as it prints it.
    pub configuration: &'a str,
    /// The ports that UCX could use, best first.
    pub ports: &'a [&'a Device],
    /// Whether the job goes on after a process is killed.
    pub keep_going: bool,
    /// The bytes that are free in `/dev/shm` for each rank of this node.
    pub shared_file_room: u64,
}

impl Situation<'_> {
    /// The settings to make.
    pub fn defaults(&self) -> Vec<Setting> {
        let mut fixed = ALWAYS.to_vec();
        let verbs = !self.ports.is_empty() && self.allows(&VERBS);
        let tcp = self.allows(&["tcp"]);
        // This lets such an endpoint use shared memory, whose queue a killed sender can block.
        // A job that is to go on does without, if there is another way.
        if !(self.keep_going && (verbs || tcp)) {
            fixed.push(("MM_ERROR_HANDLING", "y"));
        }
        // UCX's check is part of every poll. The layer above finds dead peers without it, and a cut
        // link to a live one ends the job from the side that sends, unless the job is to go on.
        if !self.keep_going {
            fixed.push(("KEEPALIVE_INTERVAL", "inf"));
        }
        if !verbs {
            fixed.push(EAGER_WITHOUT_VERBS);
        }
        if tcp && !verbs && self.version < SOUND_ON_TCP {
            fixed.extend(COPY_ON_TCP);
        }
        // System V shared memory does the same work.
        if self.shared_file_room < POSIX_ROOM && self.value("UCX_TLS=") == "all" {
            fixed.push(("TLS", "^posix"));
        }
        let mut settings: Vec<Setting> =
            fixed.iter().map(|&(name, value)| (name, value.into())).collect();
        if let [nearest, _, ..] = self.ports
            && verbs
            && self.value("UCX_NET_DEVICES=") == "all"
        {
            settings.push(("NET_DEVICES", format!("{}:{}", nearest.name, nearest.port)));
        }
        settings.retain(|(name, _)| !self.variables.iter().any(|variable| sets(variable, name)));
        settings
    }

    /// Whether `UCX_TLS` lets UCX use transports whose names begin as one of `families`.
    fn allows(&self, families: &[&str]) -> bool {
        let transports = self.value("UCX_TLS=");
        let listed = transports
            .split([',', '^', '\\'])
            .any(|name| families.iter().any(|family| name.starts_with(family)));
        transports == "all" || listed != transports.starts_with('^')
    }

    fn value(&self, assignment: &str) -> &str {
        self.configuration.lines().find_map(|line| line.strip_prefix(assignment)).unwrap_or("all")
    }
}

/// Whether a variable bears on a setting. UCX takes `UCX_FIFO_SIZE`, `UCX_MM_FIFO_SIZE` and
/// `UCX_POSIX_FIFO_SIZE` for one field.
fn sets(variable: &str, setting: &str) -> bool {
    let field = ["MM_", "CMA_", "TCP_"].iter().find_map(|family| setting.strip_prefix(family));
    variable.starts_with("UCX_")
        && variable.strip_suffix(field.unwrap_or(setting)).is_some_and(|rest| rest.ends_with('_'))
}

#[cfg(test)]
mod tests {
    use tagweave_common::Fabric;

    use super::*;

    const PLAIN: Situation = Situation {
        version: [1, 13, 1],
        variables: &[],
        configuration: "",
        ports: &[],
        keep_going: false,
        shared_file_room: u64::MAX,
    };

    fn value(name: &str, situation: Situation) -> Option<String> {
        situation.defaults().into_iter().find(|(made, _)| *made == name).map(|(_, value)| value)
    }

    #[test]
    fn a_variable_wins_under_each_of_its_names() {
        let size = |variable: &str| {
            value("MM_FIFO_SIZE", Situation { variables: &[variable.into()], ..PLAIN })
        };
        for variable in ["UCX_FIFO_SIZE", "UCX_MM_FIFO_SIZE", "UCX_SYSV_FIFO_SIZE"] {
            assert_eq!(size(variable), None);
        }
        assert!(size("OTHER_FIFO_SIZE").is_some());
    }

    #[test]
    fn a_job_that_goes_on_uses_shared_memory_only_for_want_of_another_way() {
        let shares_memory = |keep_going, configuration| {
            value("MM_ERROR_HANDLING", Situation { keep_going, configuration, ..PLAIN }).is_some()
        };
        assert!(shares_memory(false, "UCX_TLS=all"));
        assert!(!shares_memory(true, "UCX_TLS=all"));
        assert!(shares_memory(true, "UCX_TLS=sm,self"));
        assert!(shares_memory(true, "UCX_TLS=^tcp"));
    }

    #[test]
    fn a_job_that_goes_on_keeps_the_check_that_finds_a_cut_link() {
        assert!(value("KEEPALIVE_INTERVAL", PLAIN).is_some());
        assert!(value("KEEPALIVE_INTERVAL", Situation { keep_going: true, ..PLAIN }).is_none());
    }

    #[test]
    fn zero_copy_is_given_up_only_where_it_can_abort() {
        assert!(value("ZCOPY_THRESH", PLAIN).is_some());
        assert!(value("ZCOPY_THRESH", Situation { version: SOUND_ON_TCP, ..PLAIN }).is_none());
        assert!(
            value("ZCOPY_THRESH", Situation { configuration: "UCX_TLS=sm", ..PLAIN }).is_none()
        );
    }

    #[test]
    fn the_nearest_of_several_ports_is_taken_unless_the_user_has_chosen() {
        let card = |name: &str| Device {
            name: name.into(),
            port: 1,
            vendor: 0x02c9,
            fabric: Fabric::InfiniBand,
            active: true,
            numa_node: None,
        };
        let two = Situation { ports: &[&card("mlx5_1"), &card("mlx5_0")], ..PLAIN };
        let port = |configuration| value("NET_DEVICES", Situation { configuration, ..two });
        for open in ["UCX_TLS=all", "UCX_TLS=rc,sm", "UCX_TLS=^tcp"] {
            assert_eq!(port(open).unwrap(), "mlx5_1:1");
        }
        for chosen in ["UCX_TLS=tcp,self", "UCX_TLS=^ib", "UCX_NET_DEVICES=mlx5_0:1"] {
            assert_eq!(port(chosen), None);
        }
        let variables = &["UCX_NET_DEVICES".into()];
        assert_eq!(value("NET_DEVICES", Situation { variables, ..two }), None);
        assert_eq!(value("NET_DEVICES", Situation { ports: &two.ports[..1], ..two }), None);
    }
}
