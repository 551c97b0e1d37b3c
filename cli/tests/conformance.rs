//! The conformance suite on the built-in links, as real processes.

mod support;

use parking_lot::Mutex;
use support::tagweave;

/// Runs the suite, which must pass and skip no check but those whose reasons are in `excused`.
#[track_caller]
fn passes(options: &str, excused: &[&str]) {
    // Ranks that poll slow each other down more than two jobs at once would gain.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let suite = tagweave(&format!("validate {options}")).exits(0);
    let output = suite.stdout();
    let passed = output.lines().filter(|line| line.starts_with("ok ")).count();
    assert!(passed > 0 && output.ends_with(&format!("\n{passed} passed, 0 failed\n")));
    let mut skipped = output.lines().filter(|line| line.starts_with("skipped "));
    assert_eq!(skipped.find(|line| !excused.iter().any(|why| line.contains(why))), None);
}

/// Between them the sizes take each way of exchange, and a pool of CIDs that can run out.
fn passes_on_every_size(provider: &str, nodes: u32) {
    let few_cids = "--mca pml_base_max_cid 4095";
    let on = |ranks: u32| format!("-n {ranks} --nodes {} --mca pml {provider}", nodes.min(ranks));
    passes(&format!("{} {few_cids}", on(1)), &["--large", "needs 2 ranks"]);
    passes(&format!("{} --mca cid_exchange pmix", on(2)), &["--large", few_cids]);
    passes(&format!("{} --mca cid_exchange fabric {few_cids}", on(3)), &["--large"]);
    passes(&on(8), &["--large", few_cids]);
}

#[test]
fn shm_passes_with_1_2_3_and_8_ranks() {
    passes_on_every_size("shm", 1);
}

#[test]
fn tcp_passes_with_1_2_3_and_8_ranks() {
    passes_on_every_size("tcp", 1);
}

#[test]
fn shm_and_tcp_together_pass_with_1_2_3_and_8_ranks() {
    passes_on_every_size("shm,tcp", 2);
}

#[test]
fn huge_messages_and_a_long_flood_pass_on_each_link() {
    for link in ["shm", "tcp"] {
        passes(&format!("-n 2 --mca pml {link} --large _gib"), &[]);
    }
}

#[test]
fn threads_pass_as_ranks() {
    passes("--threads --quick", &["--large", "--quick", "pml_base_max_cid"]);
}
