//! What each kind of operation does when its peer is killed, and how the survivors go on.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use libtest_mimic::Trial;
use tagweave::{Any, Communicator, Error, Rank, Result, Session, Tag};

use crate::{KILLED, PROVIDERS, Role, assert_lost, confined, die, finish, finished, job, traffic};

pub const ROLES: &[Role] = &[
    ("every-operation", every_operation),
    ("last-words", last_words),
    ("stale-collective", stale_collective),
    ("never-contacted", never_contacted),
    ("close", close),
    ("carry-on", carry_on),
    ("stopped", stopped),
    ("alone", alone),
    ("late-thread", late_thread),
    ("quiet-death", quiet_death),
];

const TAG: Tag = Tag(0);
const OTHER: Tag = Tag(1);
/// Longer than any provider sends before its receive is known.
const LARGE: usize = 4 << 20;
/// How long a victim lives on without a call, so that the others' operations are pending.
const LAST_MOMENTS: Duration = Duration::from_millis(50);

pub fn tests() -> Vec<Trial> {
    let all = SURVIVORS as usize + OPERATIONS.len();
    let kills = [
        ("every_pending_and_later_operation_names_the_dead", "every-operation", all, 3),
        ("what_arrived_is_matched_before_the_death_counts", "last-words", 2, 1),
        ("a_failed_collective_leaves_nothing_for_the_next", "stale-collective", 4, 3),
        ("a_peer_that_was_never_contacted_is_missed", "never-contacted", 8, 1),
        ("a_session_closes_with_sends_queued_for_the_dead", "close", 2, 1),
        ("survivors_acknowledge_revoke_and_go_on", "carry-on", 4, 3),
    ];
    let mut tests = tests![
        a_receive_that_nobody_can_answer_fails,
        a_receive_from_any_finds_every_death_without_the_launcher,
    ];
    for provider in PROVIDERS {
        for (name, role, ranks, finishers) in kills {
            tests.push(Trial::test(format!("{name}_on_{provider}"), move || {
                let job = job(&format!("--keep-going -n {ranks} --mca pml {provider}"), role);
                let job = finished(job.exits(KILLED), finishers);
                job.stdout().lines().filter(|line| line.contains(": ")).for_each(|line| {
                    println!("{provider}: {line}");
                });
                Ok(())
            }));
        }
        tests.push(under_prterun(provider));
        tests.push(Trial::test(format!("a_stopped_rank_is_not_dead_on_{provider}"), move || {
            let options = format!("-n 2 --mca pml {provider} --mca pml_base_host_timeout 500ms");
            finished(job(&options, "stopped").exits(0), 2);
            Ok(())
        }));
    }
    tests
}

fn a_receive_that_nobody_can_answer_fails() {
    let start = |provider, role| job(&format!("-n 1 --mca pml {provider}"), role).start();
    let jobs = PROVIDERS.map(|provider| start(provider, "alone"));
    for job in jobs.into_iter().chain([start("shm", "late-thread")]) {
        finished(job.exits(0), 1);
    }
}

/// This `mpirun` sends no events.
fn a_receive_from_any_finds_every_death_without_the_launcher() {
    const LINE: &str = r#"mpirun --allow-run-as-root --oversubscribe --bind-to none \
        --enable-recovery -n 20 sh -c '"$RANK" || true'"#;
    let mut job = confined(LINE, "quiet-death").env("TAGWEAVE_MCA_pml_base_verbose", "1");
    job = job.env("TAGWEAVE_MCA_pml", "shm");
    job.wait();
    let log = job.stderr();
    let (before, _) = log.split_once("answered").unwrap();
    let by_rank_0 =
        |line: &str| line.starts_with("[tagweave 0]") && line.ends_with("19 has exited");
    assert!(before.lines().any(by_rank_0));
}

/// `make test-faults-prterun` says where that launcher is.
fn under_prterun(provider: &'static str) -> Trial {
    const LINE: &str = r#""$PRTERUN" --allow-run-as-root --map-by :oversubscribe --bind-to none \
        --runtime-options recoverable,notifyerrors -n 4 "$RANK""#;
    let test = move || {
        for role in ["carry-on", "stale-collective"] {
            let mut job = confined(LINE, role).env("TAGWEAVE_MCA_pml", provider);
            job = job.env("TAGWEAVE_MCA_mpi_ft_enable", "1");
            job.wait();
            finished(job, 3);
        }
        Ok(())
    };
    Trial::test(format!("survivors_go_on_under_prterun_on_{provider}"), test)
        .with_ignored_flag(env::var_os("PRTERUN").is_none())
}

fn die_soon() -> ! {
    thread::sleep(LAST_MOMENTS);
    die()
}

const SURVIVORS: u32 = 3;
/// In a communicator of the survivors and one more.
const VICTIM: Rank = Rank(SURVIVORS);

type Operation = fn(&Communicator) -> Result<()>;

const OPERATIONS: &[(&str, Operation)] = &[
    ("small sends", |comm| (0..).try_for_each(|_| comm.send(&[0u8; 2000], VICTIM, OTHER))),
    ("large send", |comm| comm.send(&vec![0u8; LARGE], VICTIM, OTHER)),
    ("synchronous send", |comm| comm.send_synchronous(&0u8, VICTIM, OTHER)),
    ("receive", |comm| comm.receive(&mut 0u8, VICTIM, TAG).map(drop)),
    ("receive from any", |comm| comm.receive(&mut 0u8, Any, Any).map(drop)),
    ("probe", |comm| comm.probe(VICTIM, Any).map(drop)),
    ("matched probe of any", |comm| comm.matched_probe(Any, Any).map(drop)),
    ("barrier", Communicator::barrier),
    ("non-blocking barrier", |comm| comm.start_barrier()?.wait()),
    ("broadcast", |comm| comm.broadcast(&mut [0u8], VICTIM)),
    ("large reduction", |comm| comm.all_reduce(&mut vec![0u8; LARGE], u8::max)),
    ("large all-to-all", |comm| comm.all_to_all(&vec![0u8; 2 * LARGE]).map(drop)),
    ("split", |comm| comm.split(Some(0), 0).map(drop)),
    ("creation", |comm| comm.session().create_from_group(&comm.group(), "again").map(drop)),
];

/// Each operation has a victim of its own. No communicator is dropped or revoked on the way,
/// since that would free a survivor that waits for another.
fn every_operation() -> Result<()> {
    let session = Session::open()?;
    let everyone = session.group("mpi://WORLD")?;
    let with = |victim: Option<u32>| everyone.include((0..SURVIVORS).chain(victim).map(Rank));
    let mut used = Vec::new();
    for (victim, (name, operation)) in (SURVIVORS..).zip(OPERATIONS) {
        let group = with(Some(victim))?;
        if group.rank().is_none() {
            continue;
        }
        let comm = session.create_from_group(&group, name)?;
        if comm.rank() == VICTIM {
            (0..SURVIVORS).try_for_each(|_| comm.receive(&mut 0u8, Any, TAG).map(drop))?;
            die_soon();
        }
        comm.send(&0u8, VICTIM, TAG)?;
        let began = Instant::now();
        assert_lost(operation(&comm), victim);
        if comm.rank() == Rank(0) {
            println!("{name}: failed after {:.0?}", began.elapsed());
        }
        assert_lost(operation(&comm), victim);
        used.push(comm);
    }
    traffic::rounds(&session.create_from_group(&with(None)?, "survivors")?, 2)?;
    finish()
}

/// The victim leaves whole messages, and then a large one of which only the start has gone.
fn last_words() -> Result<()> {
    let world = Session::open()?.world()?;
    if world.rank() == Rank(1) {
        (0..50u32).try_for_each(|serial| world.send(&serial, Rank(0), TAG))?;
        let _cut_off = world.start_send(vec![1u8; LARGE], Rank(0), TAG)?;
        world.send_synchronous(&0u8, Rank(0), OTHER)?;
        die();
    }
    world.receive(&mut 0u8, Rank(1), OTHER)?;
    assert_lost(world.receive(&mut 0u8, Rank(1), OTHER), 1);
    for serial in 0..50u32 {
        assert_eq!(world.receive_vec::<u32>(Rank(1), TAG)?.0, [serial]);
    }
    assert_lost(world.receive(&mut vec![0u8; LARGE], Rank(1), TAG), 1);
    finish()
}

/// Rank 0 sends its part of a broadcast that rank 1 has already given up.
fn stale_collective() -> Result<()> {
    let world = Session::open()?.world()?;
    if world.rank() == VICTIM {
        (0..SURVIVORS).try_for_each(|_| world.receive(&mut 0u8, Any, TAG).map(drop))?;
        die();
    }
    world.send(&0u8, VICTIM, TAG)?;
    if world.rank() == Rank(1) {
        assert_lost(world.broadcast(&mut [0u8], Rank(0)), VICTIM.0);
        world.send_receive(&0u8, Rank(0), TAG, &mut 0u8, Rank(0), TAG)?;
        assert_lost(world.broadcast(&mut [0u8], Rank(0)), VICTIM.0);
        world.send(&0u8, Rank(2), TAG)?;
    } else {
        world.receive(&mut 0u8, Rank(1), TAG)?;
    }
    if world.rank() == Rank(0) {
        world.broadcast(&mut [1u8], Rank(0)).ok();
        world.send(&0u8, Rank(1), TAG)?;
    }
    finish()
}

/// Creation and barriers on eight ranks join rank 0 to all but ranks 3 and 5.
fn never_contacted() -> Result<()> {
    let world = Session::open()?.world()?;
    world.barrier().ok();
    match world.rank().0 {
        3 | 5 => die_soon(),
        0 => {
            let send = world.start_send_synchronous(vec![0u8], Rank(5), TAG);
            assert_lost(world.receive(&mut 0u8, Rank(3), TAG), 3);
            assert_lost(send.and_then(|mut send| send.wait()), 5);
            finish()
        }
        _ => Ok(()),
    }
}

fn close() -> Result<()> {
    let world = Session::open()?.world()?;
    if world.rank() == Rank(1) {
        world.receive(&mut 0u8, Rank(0), OTHER)?;
        die_soon();
    }
    world.send(&0u8, Rank(1), OTHER)?;
    (0..500).for_each(|_| mem::forget(world.start_send(vec![0u8; 30_000], Rank(1), TAG)));
    drop(world);
    finish()
}

fn carry_on() -> Result<()> {
    let session = Session::open()?;
    let (world, errors) = (session.world()?, Arc::new(AtomicU32::new(0)));
    let seen = errors.clone();
    session.on_error(move |_, _| _ = seen.fetch_add(1, Relaxed));
    if world.rank() == VICTIM {
        (0..SURVIVORS).try_for_each(|_| world.receive(&mut 0u8, Any, TAG).map(drop))?;
        die_soon();
    }
    world.send(&0u8, VICTIM, TAG)?;
    for _ in 0..2 {
        assert_lost(world.receive(&mut 0u8, Any, OTHER), VICTIM.0);
    }
    assert_eq!(errors.load(Relaxed), 2);
    let dead = world.acknowledge_failures();
    assert!(dead.members().map(|peer| peer.index).eq([VICTIM.0]));
    let survivors = session.create_from_group(&world.group().difference(&dead), "survivors")?;

    let next = survivors.around(1);
    world.send_receive(&0u8, next, OTHER, &mut 0u8, Any, OTHER)?;
    survivors.barrier()?;
    let freed = match world.rank().0 {
        0 => {
            thread::sleep(LAST_MOMENTS);
            world.revoke();
            world.barrier()
        }
        1 => world.receive(&mut 0u8, Rank(0), TAG).map(drop),
        _ => (0..).try_for_each(|_| world.send(&vec![0u8; LARGE], Rank(1), OTHER)),
    };
    assert_eq!(freed, Err(Error::Revoked));
    traffic::rounds(&survivors, 2)?;
    finish()
}

fn alone() -> Result<()> {
    let world = Session::open()?.world()?;
    world.send(&0u8, Rank(0), TAG)?;
    world.receive(&mut 0u8, Any, TAG)?;
    let outcomes = [world.receive(&mut 0u8, Any, TAG), world.probe(Rank(0), TAG)];
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Argument(_)))));
    finish()
}

/// A thread that has yet to make its first call can still answer.
fn late_thread() -> Result<()> {
    let world = Session::open()?.world()?;
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_secs(2));
            world.send(&0u8, Rank(0), TAG).unwrap();
        });
        world.receive(&mut 0u8, Any, TAG)
    })?;
    finish()
}

/// Rank 0 watches 16 members at a time, and only the last of 19 dies.
fn quiet_death() -> Result<()> {
    let world = Session::open()?.world()?;
    let last = world.size() as u32 - 1;
    world.barrier()?;
    match world.rank().0 {
        0 => {
            world.receive(&mut 0u8, Any, TAG)?;
            eprintln!("answered");
            return (1..last).try_for_each(|rank| world.send(&0u8, Rank(rank), TAG));
        }
        1 => {
            thread::sleep(Duration::from_secs(3));
            world.send(&0u8, Rank(0), TAG)?;
        }
        rank if rank == last => die_soon(),
        _ => {}
    }
    world.receive(&mut 0u8, Rank(0), TAG).map(drop)
}

/// Rank 1 is stopped for several host timeouts, while rank 0 fills every buffer on the way to it.
fn stopped() -> Result<()> {
    const SENDS: usize = 400;
    let world = Session::open()?.world()?;
    let mut bytes = vec![0u8; 60_000];
    world.barrier()?;
    if world.rank() == Rank(1) {
        let pause = "kill -STOP $PPID; sleep 3; kill -CONT $PPID";
        assert!(Command::new("sh").args(["-c", pause]).status().unwrap().success());
        (0..SENDS).try_for_each(|_| world.receive(&mut bytes, Rank(0), TAG).map(drop))?;
    } else {
        (0..SENDS).try_for_each(|_| world.send(&bytes, Rank(1), TAG))?;
    }
    world.barrier()?;
    finish()
}
