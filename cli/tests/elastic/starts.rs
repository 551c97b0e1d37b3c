//! Processes that are killed while they start. The tests, then what those processes do.

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use libtest_mimic::Trial;
use rustix::process::{Signal, getpid, getppid, kill_process};
use tagweave::{Result, Session};

use crate::steered::Steered;
use crate::{KILLED, job, setting};

/// The file that tells a starting member after how many microseconds to die, or else [`GREETING`].
const FUSE: &str = "fuse";
const GREETING: &str = "greeting";

pub fn tests() -> Vec<Trial> {
    tests![
        churn_of_newcomers_that_die_at_every_stage_of_their_start_holds_nobody_up,
        a_founder_that_dies_in_its_greeting_fails_the_others_with_its_name,
    ]
}

fn churn_of_newcomers_that_die_at_every_stage_of_their_start_holds_nobody_up() {
    let mut job = Steered::start(2, "");
    // From 0.1 ms to 0.1 s, by when a newcomer is a member.
    let steps = setting("CHANGES", 40) as i32;
    let fuses = (0..=steps).map(|step| 100.0 * 1000f64.powf(f64::from(step) / f64::from(steps)));
    let fuses = fuses.map(|micros| format!("{micros:.0}"));
    for fuse in [GREETING.into(), GREETING.into()].into_iter().chain(fuses) {
        fs::write(job.0.path(FUSE), fuse).unwrap();
        job.command("grow 1").exits(0);
        job.settle(2);
    }
    fs::remove_file(job.0.path(FUSE)).unwrap();
    job.command("grow 1 --wait").exits(0);
    job.settle(3);
    job.finish(KILLED);
}

fn a_founder_that_dies_in_its_greeting_fails_the_others_with_its_name() {
    // With these settings, a use of freed memory crashes the launcher.
    let job = job("--keep-going -n 3", "greet").env("MALLOC_PERTURB_", "165");
    let job = job.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0").exits(KILLED);
    assert_eq!(job.stderr().matches("Error: rank 0 was killed by SIGKILL").count(), 2);
}

/// The first rank dies, and the others connect after it.
pub fn greet() -> Result<()> {
    match env::var("PMIX_RANK").unwrap().as_str() {
        "0" => die_in_greeting(),
        _ => thread::sleep(Duration::from_secs(1)),
    }
    Session::open().map(drop)
}

/// Lights the fuse, if the test has laid one.
pub fn light_fuse() {
    match fs::read_to_string(FUSE).as_deref() {
        Ok(GREETING) => die_in_greeting(),
        Ok(micros) => die_after(Duration::from_micros(micros.parse().unwrap())),
        Err(_) => {}
    }
}

pub fn die_after(time: Duration) {
    thread::spawn(move || {
        thread::sleep(time);
        kill_process(getpid(), Signal::KILL)
    });
}

/// Suspends the launcher, so that it answers this process's greeting to PMIx only after its death.
fn die_in_greeting() {
    let launcher = getppid().unwrap();
    let resume = format!("sleep 0.4; kill -CONT {}", launcher.as_raw_pid());
    #[allow(clippy::zombie_processes)]
    Command::new("sh").args(["-c", &resume]).spawn().unwrap();
    kill_process(launcher, Signal::STOP).unwrap();
    die_after(Duration::from_millis(200));
}
