//! Jobs that grow, shrink and heal. This program is also the one that their processes run.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

#[path = "../../../examples/elastic_heat.rs"]
mod elastic_heat;
#[path = "../../../examples/monitor.rs"]
mod monitor;
#[path = "../../../examples/scheduler.rs"]
mod scheduler;
#[allow(dead_code)]
#[path = "../faults/traffic.rs"]
mod traffic;

mod churn;
mod member;
mod programs;
mod starts;
mod steered;
mod steering;

use std::env;
use std::process::{ExitCode, Termination};

use libtest_mimic::Arguments;
use support::{Job, tagweave};
use tagweave::Result;

/// The variable that makes this program a process of a job, and says which.
const ROLE: &str = "ELASTIC_TEST_ROLE";

const PROVIDERS: [&str; 4] = ["shm", "tcp", "ucx", "ofi"];

/// The status of a job in which a process was killed and not replaced.
const KILLED: i32 = 128 + 9;

/// A process's whole program, and its name.
type Role = (&'static str, fn() -> Result<()>);

const ROLES: &[Role] = &[
    ("heat", elastic_heat::main),
    ("monitor", monitor::main),
    ("scheduler", scheduler::main),
    ("member", member::main),
    ("greet", starts::greet),
];

fn main() -> ExitCode {
    if let Ok(wanted) = env::var(ROLE) {
        let role = ROLES.iter().chain(programs::ROLES).find(|(name, _)| *name == wanted);
        return role.expect("the role exists").1().report();
    }
    let tests = [churn::tests(), programs::tests(), starts::tests(), steering::tests()];
    libtest_mimic::run(&Arguments::from_args(), tests.into_iter().flatten().collect()).exit_code()
}

/// A number that `make churn` may set.
fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// `tagweave run` with these options, and this program in `role`.
fn job(options: &str, role: &str) -> Job {
    tagweave(&format!("run {options}")).args(env::current_exe()).env(ROLE, role)
}
