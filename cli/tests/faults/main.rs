//! Jobs whose ranks die, flood each other, or run on hosts that are short of something.
//! This program is also the one that its ranks run: each file has its tests, then their roles.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod deaths;
mod floods;
mod hosts;
mod networks;
mod soak;
mod traffic;

use std::env;
use std::process::{ExitCode, Termination};

use libtest_mimic::Arguments;
use rustix::process::{Signal, getpid, kill_process};
use support::{Job, TAGWEAVE, tagweave};
use tagweave::{Error, Result};

/// The variable that makes this program a rank, and says which.
const ROLE: &str = "FAULTS_TEST_ROLE";

const PROVIDERS: [&str; 4] = ["shm", "tcp", "ucx", "ofi"];

/// The status of a job in which a rank was killed.
const KILLED: i32 = 128 + 9;

/// A rank's whole program, and its name.
type Role = (&'static str, fn() -> Result<()>);

fn main() -> ExitCode {
    if let Ok(wanted) = env::var(ROLE) {
        let all = [deaths::ROLES, floods::ROLES, hosts::ROLES, networks::ROLES, soak::ROLES];
        let role = all.concat().into_iter().find(|(name, _)| *name == wanted);
        return role.expect("the role exists").1().report();
    }
    let tests =
        [deaths::tests(), floods::tests(), hosts::tests(), networks::tests(), soak::tests()];
    libtest_mimic::run(&Arguments::from_args(), tests.into_iter().flatten().collect()).exit_code()
}

/// `tagweave run` with these options, and this program in `role`.
fn job(options: &str, role: &str) -> Job {
    cast(tagweave(&format!("run {options}")).args(env::current_exe()), role)
}

/// A shell script under `wrapper`, in which `$RANK` is this program in `role`.
fn script(wrapper: &[&str], text: &str, role: &str) -> Job {
    let shell = Job::new(wrapper[0]).args(&wrapper[1..]).args(["sh", "-ec", text]);
    cast(shell.env("TAGWEAVE", TAGWEAVE).env("RANK", env::current_exe().unwrap()), role)
}

/// `FABRIC_LIBRARIES` may name a folder with another UCX and libfabric.
fn cast(job: Job, role: &str) -> Job {
    let job = job.env(ROLE, role);
    let Some(folder) = env::var_os("FABRIC_LIBRARIES") else { return job };
    job.env("TAGWEAVE_MCA_pml_ucx_library", &folder).env("TAGWEAVE_MCA_mtl_ofi_library", &folder)
}

/// A [`script`] on a host of its own, with only loopback and 16 MiB for shared-memory files.
/// All its processes end with it.
fn confined(text: &str, role: &str) -> Job {
    let mut unshare = vec!["unshare", "--net", "--ipc", "--pid", "--mount-proc", "--kill-child"];
    unshare.extend((!is_root()).then_some("--map-root-user"));
    let prepare = "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up
        mount -t sysfs sysfs /sys; mount -t tmpfs -o size=16m tmpfs /dev/shm";
    script(&unshare, &format!("{prepare}\n{text}"), role)
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A number from the environment, by which `make` asks for more than CI has time for.
fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect("the setting is a number"))
}

/// Checks that exactly `ranks` ranks got to their last line.
#[track_caller]
fn finished(job: Job, ranks: usize) -> Job {
    assert_eq!(job.stdout().lines().filter(|line| *line == "finished").count(), ranks);
    job
}

/// A rank's last line.
fn finish() -> Result<()> {
    println!("finished");
    Ok(())
}

fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!()
}

/// Checks that an operation failed in the name of the job's rank `victim`.
#[track_caller]
fn assert_lost<T>(outcome: Result<T>, victim: u32) {
    match outcome {
        Err(Error::PeerLost { peer, .. }) if peer.index == victim => {}
        other => panic!("the loss of rank {victim} gave {:?}", other.map(drop)),
    }
}
