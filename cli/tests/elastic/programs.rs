//! Changes that programs make by themselves, under each launcher. The tests, then their roles.

use std::env;
use std::time::Duration;

use libtest_mimic::Trial;
use rustix::process::{Signal, getpid, kill_process};
use tagweave::{Any, ElasticSet, Error, Rank, Result, Session, Tag};

use crate::support::{Job, tagweave};
use crate::{KILLED, PROVIDERS, ROLE, Role, job, starts, traffic};

pub const ROLES: &[Role] = &[
    ("heal", heal),
    ("grow", || Session::open()?.join("any")?.grow(1)),
    ("spawn-missing", || Session::open()?.spawn(2, "./missing", ["x"])),
    ("visit-nobody", || Session::open()?.world()?.visit("nobody").map(drop)),
    ("couple", couple),
    ("orphaned-visit", orphaned_visit),
];

const MOVED: &str = "ocean has 3 slots and air 1\nocean has 2 slots and air 2\n";

pub fn tests() -> Vec<Trial> {
    let mut tests = tests![
        a_launcher_that_cannot_grow_a_job_is_named_at_once,
        a_program_that_cannot_be_started_is_an_error_for_its_parent,
        a_visit_to_a_set_that_does_not_exist_fails,
        several_processes_visit_together,
        a_visit_fails_if_the_first_visitor_dies_while_it_waits,
    ];
    for provider in PROVIDERS {
        tests.push(Trial::test(format!("programs_change_their_jobs_on_{provider}"), move || {
            let options = |size| format!("--elastic -n {size} --mca pml {provider}");
            job(&options(1), "scheduler").exits(0).prints(MOVED);
            healed(&job(&options(2), "heal").exits(KILLED));
            Ok(())
        }));
        tests.push(under_prterun(provider));
    }
    tests
}

/// `make test-elastic-prterun` says where that launcher is.
fn under_prterun(provider: &'static str) -> Trial {
    const OPTIONS: &str = "--allow-run-as-root --map-by :oversubscribe --bind-to none \
        --runtime-options recoverable,notifyerrors -n";
    let run = move |size, role| {
        let job = Job::new(env::var_os("PRTERUN").unwrap()).args(OPTIONS.split_whitespace());
        let job = job.args([size]).args(env::current_exe()).env(ROLE, role);
        let mut job = job.env("TAGWEAVE_MCA_pml", provider).env("TAGWEAVE_MCA_mpi_ft_enable", "1");
        job.wait();
        job
    };
    let test = move || {
        run("1", "scheduler").prints(MOVED);
        healed(&run("2", "heal"));
        Ok(())
    };
    Trial::test(format!("programs_change_their_jobs_under_prterun_on_{provider}"), test)
        .with_ignored_flag(env::var_os("PRTERUN").is_none())
}

#[track_caller]
fn healed(job: &Job) {
    let lines = job.sorted_lines();
    let lines: Vec<_> = lines.iter().filter(|line| line.starts_with("rank")).collect();
    assert_eq!(lines, ["rank 0: false", "rank 1: false", "rank 2: true"]);
}

fn a_launcher_that_cannot_grow_a_job_is_named_at_once() {
    let program = env::current_exe().unwrap();
    job("-n 1", "grow").exits(1).says("was not given `--elastic`");
    Job::new(&program).env(ROLE, "grow").exits(1).says("this job has no launcher");
    let mpirun = Job::new("mpirun.openmpi").args(["--allow-run-as-root", "-n", "1"]);
    let mut mpirun = mpirun.args([&program]).env(ROLE, "grow");
    assert!(!mpirun.wait().success());
    mpirun.says("this launcher cannot add processes");
}

fn a_program_that_cannot_be_started_is_an_error_for_its_parent() {
    let job = job("--elastic -n 1", "spawn-missing").exits(1);
    job.says("there is no such file").says("cannot start 2 of ./missing");
}

fn a_visit_to_a_set_that_does_not_exist_fails() {
    job("--elastic -n 1", "visit-nobody").exits(1).says("no member of a set `nobody` has answered");
}

fn hosts_and_guests(role: &str) -> Job {
    let program = env::current_exe().unwrap();
    let job = tagweave("run --elastic -n 3 --pset hosts").args([&program]);
    job.args(": -n 2 --pset guests".split(' ')).args([&program]).env(ROLE, role)
}

fn several_processes_visit_together() {
    assert_eq!(
        hosts_and_guests("couple").exits(0).sorted_lines(),
        ["2 meet 3", "2 meet 3", "3 meet 2", "3 meet 2", "3 meet 2"]
    );
}

fn a_visit_fails_if_the_first_visitor_dies_while_it_waits() {
    hosts_and_guests("orphaned-visit").exits(KILLED).prints("lost rank 0\n");
}

/// Two founders grow to three. The newcomer dies unseen by its launch, and they replace it.
fn heal() -> Result<()> {
    let mut set = Session::open()?.join("heal")?;
    loop {
        let bubble = set.advance()?;
        let (leads, died) = (bubble.rank() == Rank(0), set.version().died.size() as u32);
        if bubble.size() == 2 {
            match died {
                0 if leads => set.grow(1)?,
                1 if leads => set.replace(died)?,
                _ => {}
            }
            assert!(set.wait_for_change(Duration::MAX));
        } else if set.version().number > 2 {
            // A communicator may span launches like any other.
            traffic::rounds(&bubble.session().create_from_group(&bubble.group(), "again")?, 2)?;
            println!("rank {}: {}", bubble.rank(), set.is_replacement());
            return Ok(());
        } else if bubble.rank() == Rank(2) {
            kill_process(getpid(), Signal::KILL).unwrap();
        } else {
            // Nothing here names the dead member, and the other founder lives.
            let outcome = bubble.receive(&mut 0u8, Any, Any);
            assert!(matches!(outcome, Err(Error::PeerLost { .. } | Error::Revoked)));
        }
    }
}

fn couple() -> Result<()> {
    let session = Session::open()?;
    let guests = session.group("guests")?;
    let (both, _set) = match guests.rank() {
        Some(_) => (session.create_from_group(&guests, "guests")?.visit("hosts")?, None),
        None => {
            let mut set = session.join("hosts")?;
            (await_visitors(&mut set)?, Some(set))
        }
    };
    let remote = both.remote_group().unwrap().size();
    (0..remote as u32).try_for_each(|rank| both.send(&both.rank().0, Rank(rank), Tag(0)))?;
    for rank in (0..remote as u32).map(Rank) {
        assert_eq!(both.receive_vec::<u32>(rank, Any)?.0, [rank.0]);
    }
    traffic::rounds(&both.merge(guests.rank().is_some())?, 1)?;
    println!("{} meet {remote}", both.size());
    Ok(())
}

/// The hosts answer calls, but make no move until the second guest has given up.
fn orphaned_visit() -> Result<()> {
    let session = Session::open()?;
    let (world, guests) = (session.world()?, session.group("guests")?);
    let Some(rank) = guests.rank() else {
        let mut set = session.join("hosts")?;
        set.advance()?;
        return world.receive(&mut 0u8, Rank(4), Tag(0)).map(drop);
    };
    let party = session.create_from_group(&guests, "guests")?;
    if rank == Rank(0) {
        starts::die_after(Duration::from_millis(500));
    }
    if let Err(Error::PeerLost { rank, .. }) = party.visit("hosts") {
        println!("lost rank {rank}");
    }
    (0..3).try_for_each(|host| world.send(&0u8, Rank(host), Tag(0)))
}

fn await_visitors(set: &mut ElasticSet) -> Result<tagweave::Communicator> {
    loop {
        set.wait_for_change(Duration::MAX);
        set.advance()?;
        if let Some(visitors) = set.take_visitors() {
            return Ok(visitors);
        }
    }
}
