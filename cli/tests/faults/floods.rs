//! How much memory a flood of unexpected messages takes. `--nocapture` shows the figures.

use std::time::{Duration, Instant};
use std::{env, fs};

use libtest_mimic::Trial;
use tagweave::{Rank, Result, Session, Tag};

use crate::{PROVIDERS, Role, job, setting};

pub const ROLES: &[Role] = &[("blocking-flood", blocking), ("non-blocking-flood", non_blocking)];

/// The default of `pml_base_unexpected_budget`.
const BUDGET: u64 = 64 << 20;

pub fn tests() -> Vec<Trial> {
    let mut tests = tests![a_sender_that_overdraws_its_credit_is_refused,];
    for provider in PROVIDERS {
        // The others are only measured, by `make floods`.
        let bounded = matches!(provider, "shm" | "tcp");
        let trial = |name: &str, test: fn(&str, bool)| {
            let run = move || {
                test(provider, bounded);
                Ok(())
            };
            Trial::test(format!("{name}_on_{provider}"), run).with_ignored_flag(!bounded)
        };
        tests.push(trial("a_flood_of_blocking_sends_arrives", blocking_sends_arrive));
        tests.push(trial("a_flood_is_received_last_first", sends_are_received_last_first));
    }
    tests
}

fn blocking_sends_arrive(provider: &str, bounded: bool) {
    let bytes = if bounded { setting("FLOOD_BYTES", 300_000_000) } else { 300_000_000 };
    let growth = growth(provider, "blocking-flood", bytes / 1000);
    assert!(!bounded || growth.iter().all(|growth| *growth <= BUDGET));
}

fn sends_are_received_last_first(provider: &str, bounded: bool) {
    let count = match provider {
        "shm" => 1_000_000,
        // Each one beyond the budget costs a round trip.
        "tcp" => setting("FLOOD_MESSAGES", 300_000),
        _ => 50_000,
    };
    let [receiver, _] = growth(provider, "non-blocking-flood", count);
    assert!(!bounded || receiver <= BUDGET + 128 * count);
}

/// It believes in a larger budget than the receiver has.
fn a_sender_that_overdraws_its_credit_is_refused() {
    let thrifty = "-n 1 env TAGWEAVE_MCA_pml_base_unexpected_budget=64k";
    let job = job(thrifty, "blocking-flood").args([":", "-n", "1"]).args(env::current_exe());
    job.env("COUNT", "100000").exits(1).says("rank 1 sent more than its credit");
}

/// How many bytes the receiver and the sender grew by.
fn growth(provider: &str, role: &str, count: u64) -> [u64; 2] {
    let job = job(&format!("-n 2 --mca pml {provider}"), role).env("COUNT", count.to_string());
    let lines = job.exits(0).sorted_lines();
    let of = |rank| lines.iter().find_map(|line| line.strip_prefix(rank)?.parse().ok()).unwrap();
    let growth: [u64; 2] = ["0 grew by ", "1 grew by "].map(of);
    let [receiver, sender] = growth.map(|bytes| bytes as f64 / f64::from(1 << 20));
    println!("{role} of {count} on {provider}: receiver {receiver:.1} MiB, sender {sender:.1} MiB");
    growth
}

/// The receiver polls for something else at first.
fn blocking() -> Result<()> {
    let world = Session::open()?.world()?;
    let (before, mut message) = (memory("VmRSS:"), [0u64; 125]);
    let late = Instant::now() + Duration::from_secs(2);
    while world.rank() == Rank(0) && Instant::now() < late {
        assert_eq!(world.try_probe(Rank(1), Tag(1))?, None);
    }
    for serial in 0..setting("COUNT", 0) {
        if world.rank() == Rank(0) {
            world.receive(&mut message, Rank(1), Tag(0))?;
            assert_eq!(message, [serial; 125]);
        } else {
            world.send(&[serial; 125], Rank(0), Tag(0))?;
        }
    }
    println!("{} grew by {}", world.rank(), memory("VmHWM:").saturating_sub(before));
    Ok(())
}

fn non_blocking() -> Result<()> {
    let world = Session::open()?.world()?;
    let messages: Vec<[i32; 16]> = (0..setting("COUNT", 0) as i32).map(|tag| [tag; 16]).collect();
    let before = memory("VmRSS:");
    if world.rank() == Rank(0) {
        let mut received = [0; 16];
        for message in messages.iter().rev() {
            world.receive(&mut received, Rank(1), Tag(message[0]))?;
            assert_eq!(received, *message);
        }
    } else {
        world.scope(|scope| {
            for message in &messages {
                scope.send(message, Rank(0), Tag(message[0]))?;
            }
            Ok(())
        })?;
    }
    println!("{} grew by {}", world.rank(), memory("VmHWM:").saturating_sub(before));
    Ok(())
}

/// A line of the kernel's account of this process, in bytes.
fn memory(name: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}
