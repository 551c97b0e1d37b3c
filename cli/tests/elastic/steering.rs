//! What the owner of a job does to it from outside.

use std::os::unix::fs::PermissionsExt;
use std::{env, fs};

use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::steered::Steered;
use crate::support::{Job, TAGWEAVE, tagweave, until};
use crate::{KILLED, ROLE, job, member};

pub fn tests() -> Vec<Trial> {
    tests![
        the_demo_grows_heals_shrinks_and_ends_with_the_serial_answer,
        a_member_that_ignores_a_recall_is_killed_at_the_deadline_and_that_is_no_failure,
        only_as_many_members_are_replaced_as_respawn_allows,
        a_monitor_that_crashes_does_no_harm,
        requests_that_make_no_sense_are_refused_with_the_reason,
        newcomers_do_not_outlast_their_set,
        a_suspended_job_is_named_and_not_left_out,
    ]
}

/// A script that runs this program in `role`.
fn in_role(role: &str) -> String {
    format!("#!/bin/sh\n{ROLE}={role} exec {:?} \"$@\"\n", env::current_exe().unwrap())
}

fn the_demo_grows_heals_shrinks_and_ends_with_the_serial_answer() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/demo-elastic");
    let mut demo = Job::new(script).args([TAGWEAVE, "./heat", "./monitor"]);
    for role in ["heat", "monitor"] {
        demo = demo.file(role, &in_role(role));
        fs::set_permissions(demo.path(role), PermissionsExt::from_mode(0o700)).unwrap();
    }
    let demo = demo.exits(0).prints("a replacement has started").prints("monitor: step");
    demo.prints(": 5 ranks").prints(": 3 ranks").prints("equals a serial run").says("replaces it");
}

fn a_member_that_ignores_a_recall_is_killed_at_the_deadline_and_that_is_no_failure() {
    let mut job = Steered::start(3, "--respawn 1");
    job.processes()[2].signal(Signal::STOP);
    job.command("shrink 1 --deadline 0.1 --wait").exits(0).prints("left");
    job.settle(2);
    job.finish(0).says("process 2 has not gone in time");
}

fn only_as_many_members_are_replaced_as_respawn_allows() {
    let mut job = Steered::start(3, "--respawn 1");
    job.processes()[0].signal(member::FAIL);
    job.settle_without(3, &[0])[0].signal(Signal::KILL);
    job.settle(2);
    let job = job.finish(KILLED).says("process 0 exited with status 1; process 3 replaces it");
    job.says("process 1 was killed by SIGKILL; the others go on");
}

fn a_monitor_that_crashes_does_no_harm() {
    let mut solver = Steered(job("--elastic -n 2", "heat").args(["3000"]).start());
    solver.settle(2);
    for _ in 0..2 {
        let monitor = solver.command("attach").args(env::current_exe()).env(ROLE, "monitor");
        let mut monitor = monitor.start();
        until("the monitor has a reading", || monitor.stdout().contains("monitor: step"));
        assert_eq!(solver.processes()[2].state, "attached");
        monitor.signal(Signal::KILL);
        solver.settle(2);
    }
    let solver = solver.0.exits(0).prints("equals a serial run");
    assert_eq!(solver.stderr(), "");
}

fn requests_that_make_no_sense_are_refused_with_the_reason() {
    tagweave("grow 1").exits(1).says("you have no elastic job");
    tagweave("run --respawn 1 -n 1 true").exits(2).says("--elastic");
    tagweave("run --elastic --bind-to core -n 1 true").exits(1).says("not bound");

    let mut job = Steered::start(2, "");
    let folder = &job.0.leftovers()[0];
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    job.command("shrink 2").exits(1).says("`crew` must keep a member");
    job.command("shrink --id 7").exits(1).says("the job has no process 7");
    job.command("shrink 1 --deadline soon").exits(2).says("number of seconds");
    job.command("grow 1 --pset crow").exits(1).says("no set `crow`, only crew");
    job.command("grow 70000").exits(1).says("more processes, not 70000");
    job.command("grow 1 --job 1").exits(1).says("no elastic job 1");
    job.command("attach ./missing").exits(1).says("cannot start `./missing`");
    job.settle(2);
    job.finish(0);

    let mut plain = Steered(tagweave("run --elastic -n 1 sleep 100").start());
    until("the job is listed", || plain.processes().len() == 1);
    plain.command("grow 1").exits(1).says("no process of the job is in a versioned set");
}

fn newcomers_do_not_outlast_their_set() {
    let mut job = Steered::start(1, "--respawn 5");
    let founder = job.processes().remove(0);
    founder.signal(Signal::STOP);
    job.command("grow 2").exits(0);
    founder.signal(Signal::KILL);
    assert!(!job.0.exits(KILLED).stderr().contains("no member"));
}

fn a_suspended_job_is_named_and_not_left_out() {
    let mut job = Steered::start(1, "");
    job.0.signal(Signal::STOP);
    let listing = job.command("ps").exits(1);
    job.0.signal(Signal::CONT);
    listing.says("is it suspended?");
    job.finish(0);
}
