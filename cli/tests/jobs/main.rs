//! Programs on the crate, as real processes. This program is also the one that its ranks run.

#[path = "../../../examples/bfs.rs"]
mod bfs;
#[path = "../../examples/datagram.rs"]
mod datagram;
#[path = "../../../examples/heat.rs"]
mod heat;
#[path = "../../../examples/ring.rs"]
mod ring;
mod roles;
#[macro_use]
#[path = "../support/mod.rs"]
mod support;

use std::env;
use std::path::Path;
use std::process::{ExitCode, Termination};

use libtest_mimic::Arguments;
use support::{Job, tagweave};

/// The variable that makes this program a rank, and says which.
const ROLE: &str = "JOBS_TEST_ROLE";

const LINKS: [&str; 3] = ["--mca pml shm", "--mca pml tcp", "--mca pml shm,tcp --nodes 2"];

fn main() -> ExitCode {
    match env::var(ROLE).as_deref() {
        Ok("bfs") => return bfs::main().report(),
        Ok("datagram") => return datagram::main(),
        Ok("heat") => return heat::main().report(),
        Ok("ring") => return ring::main().report(),
        Ok(role) => return roles::main(role).report(),
        Err(_) => {}
    }
    let tests = tests![
        cids_differ_and_come_through_pmix_on_every_provider,
        cids_differ_and_need_no_lookup_over_the_fabric,
        the_solver_is_right_on_uneven_blocks,
        the_search_is_right,
        sixty_four_ranks_finish_the_ring,
        a_program_without_a_launcher_is_a_job_of_one,
        an_outside_link_gets_info_bench_and_validate,
        a_waiting_rank_sleeps,
        a_send_followed_by_exit_is_delivered,
        no_file_outlives_a_job_even_a_killed_one,
        a_wrong_rank_or_tag_ends_the_job_with_the_limit,
        a_rank_that_panics_exits_or_aborts_ends_the_job_with_its_name,
        a_panic_with_a_send_pending_ends_the_job,
        a_rank_that_finishes_early_fails_those_that_wait_for_it,
    ];
    libtest_mimic::run(&Arguments::from_args(), tests).exit_code()
}

/// `tagweave run` with these options, and this program in `role`.
fn job(options: &str, role: &str) -> Job {
    tagweave(&format!("run {options}")).args(env::current_exe()).env(ROLE, role)
}

/// This program in `role`, without a launcher.
fn alone(role: &str, arguments: &str) -> Job {
    Job::new(env::current_exe().unwrap()).args(arguments.split_whitespace()).env(ROLE, role)
}

/// Each of four ranks looks up its two neighbours at least, and no rank twice.
fn cids_differ_and_come_through_pmix_on_every_provider() {
    for provider in LINKS.into_iter().chain(["--mca pml ucx", "--mca pml ofi"]) {
        let solver = job(&format!("-n 4 {provider}"), "heat").args(["64", "10"]).exits(0);
        let name = provider.split(' ').nth(2).unwrap();
        let solver = solver
            .prints(&format!("on 2 x 2 ranks over {name}\n"))
            .prints("local CIDs [0, 1, 2, 3], learnt from PMIx group info in ")
            .prints("equals a serial run");
        let output = solver.stdout();
        let lookups = output.split(" lookups").next().and_then(|text| text.rsplit(' ').next());
        assert!((8..=16).contains(&lookups.unwrap().parse::<u32>().unwrap()));
    }
}

fn cids_differ_and_need_no_lookup_over_the_fabric() {
    let solver = job("-n 4 --mca cid_exchange fabric --mca mpi_comm_verbose 1", "heat");
    let solver = solver.args(["64", "10"]).exits(0).says("CID 3: allocated");
    let solver = solver.prints("local CIDs [0, 1, 2, 3], learnt from the members themselves");
    assert!(!solver.stderr().contains("PMIx"));
}

fn the_solver_is_right_on_uneven_blocks() {
    for (ranks, side) in [(1, "5"), (3, "3"), (6, "101")] {
        job(&format!("-n {ranks}"), "heat").args([side, "20"]).exits(0).prints("equals a serial");
    }
    alone("heat", "wide").exits(1).says("`wide` is not a number");
}

fn the_search_is_right() {
    job("-n 5 --nodes 2", "bfs").exits(0).prints("the distances equal a serial search");
}

fn sixty_four_ranks_finish_the_ring() {
    job("-n 64 --nodes 4", "ring").exits(0).prints("passed 64 of 64 ranks over shm,tcp");
}

fn a_program_without_a_launcher_is_a_job_of_one() {
    alone("ring", "").exits(0).prints("passed 1 of 1 ranks");
}

fn an_outside_link_gets_info_bench_and_validate() {
    alone("datagram", "info").exits(0).prints("datagram: available at priority 1");
    alone("datagram", "bench --mca pml datagram latency:8").exits(0).prints("over datagram");
    let suite = alone("datagram", "validate --quick --mca pml datagram").exits(0);
    suite.prints("checking datagram on 3 ranks").prints(" passed, 0 failed\n");
}

/// The ranks measure themselves. They all wait at once, to keep this short.
fn a_waiting_rank_sleeps() {
    for job in LINKS.map(|link| job(&format!("-n 3 {link}"), "sleep").start()) {
        assert_eq!(job.exits(0).stdout(), "slept\nslept\n");
    }
}

fn a_send_followed_by_exit_is_delivered() {
    for link in LINKS {
        job(&format!("-n 3 {link}"), "send-and-exit").exits(0).prints("all arrived");
    }
}

/// Other jobs use the shared-memory folder too, so the ranks say which files are theirs.
fn no_file_outlives_a_job_even_a_killed_one() {
    for (role, status) in [("list-files", 0), ("list-files-and-die", 128 + 9)] {
        let job = job("-n 4 --nodes 2", role).exits(status).prints("tagweave");
        let files = job.stdout();
        assert_eq!(files.lines().find(|file| Path::new(file).exists()), None);
    }
}

fn a_wrong_rank_or_tag_ends_the_job_with_the_limit() {
    job("-n 2", "wrong-rank").exits(1).says("rank 2 is out of range: there are 2 members");
    job("-n 2 --mca pml ucx", "wrong-tag").exits(1).says("takes tags from 0 to 8388607");
    let hoarder = job("-n 2 --mca pml_base_max_cid 20", "hoard").exits(1);
    hoarder.says("has used all 20 CIDs").says("`pml_base_max_cid`");
}

/// Rank 0 may hear of it and fail before the launcher does, so the status can be either's.
fn a_rank_that_panics_exits_or_aborts_ends_the_job_with_its_name() {
    for link in LINKS {
        for role in ["panic", "exit"] {
            let mut job = job(&format!("-n 2 {link}"), role);
            assert!(!job.wait().success());
            job.says("rank 1");
        }
    }
    job("-n 2", "abort").exits(42).says("rank 1").says("the input is wrong");
}

fn a_panic_with_a_send_pending_ends_the_job() {
    job("-n 2", "panic-while-sending")
        .exits(1)
        .says("rank 1")
        .says("that left a scope with a send");
}

fn a_rank_that_finishes_early_fails_those_that_wait_for_it() {
    for link in LINKS {
        job(&format!("-n 2 {link}"), "finish").exits(1).says("Error: rank 1");
    }
}
