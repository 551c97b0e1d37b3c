//! One host that is short of something, keeps its ranks apart, or has other people on it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::sync::Arc;
use std::time::Duration;
use std::{iter, thread};

use libtest_mimic::Trial;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketType};
use rustix::process::{Signal, Uid, getpid, kill_process};
use tagweave::{Rank, Result, Session, Tag};

use crate::support::Job;
use crate::{PROVIDERS, Role, confined, finish, finished, is_root, traffic};

pub const ROLES: &[Role] = &[
    ("traffic", plain_traffic),
    ("no-descriptors", no_descriptors),
    ("signals-and-forks", signals_and_forks),
    ("strangers", strangers),
    ("another-user", another_user),
];

const NOBODY: u32 = 65534;

pub fn tests() -> Vec<Trial> {
    let mut tests = tests![
        sixteen_mebibytes_of_shared_memory_files_are_enough,
        ranks_in_their_own_pid_and_user_namespaces_talk,
        a_death_in_another_pid_namespace_is_found_without_the_launcher,
        sixty_four_descriptors_are_enough,
        a_rank_out_of_descriptors_goes_on_or_says_so,
        signals_and_forks_disturb_nothing,
        loopback_may_have_only_ipv6,
        strangers_at_the_port_do_not_stop_the_job,
    ];
    // Only root can become another user.
    let as_root = tests![another_user_is_kept_out_of_shared_memory,];
    tests.extend(as_root.into_iter().map(|test| test.with_ignored_flag(!is_root())));
    tests
}

/// `tagweave run` on a host of its own. `arguments` may end with a wrapper for the ranks.
fn run(arguments: &str, role: &str) -> Job {
    confined(&format!(r#""$TAGWEAVE" run {arguments} "$RANK""#), role)
}

fn sixteen_mebibytes_of_shared_memory_files_are_enough() {
    for provider in PROVIDERS {
        finished(run(&format!("-n 8 --mca pml {provider}"), "traffic").exits(0), 8);
    }
}

const APART: &str = "unshare --map-current-user --pid --fork --mount-proc";

/// That also denies them cross-memory attach.
fn ranks_in_their_own_pid_and_user_namespaces_talk() {
    for provider in PROVIDERS {
        finished(run(&format!("-n 3 --mca pml {provider} {APART}"), "traffic").exits(0), 3);
    }
}

/// The shell around each rank outlives it, and this launcher sends no events.
fn a_death_in_another_pid_namespace_is_found_without_the_launcher() {
    for wrapper in ["", APART] {
        let line = format!(
            r#"mpirun --allow-run-as-root --oversubscribe --enable-recovery -n 2 {wrapper} \
                sh -c '"$RANK"; sleep 1' || true"#
        );
        finished(confined(&line, "last-words").exits(0), 1);
    }
}

fn sixty_four_descriptors_are_enough() {
    for provider in PROVIDERS {
        let arguments = format!("-n 4 --mca pml {provider} prlimit --nofile=64");
        finished(run(&arguments, "traffic").exits(0), 4);
    }
}

fn a_rank_out_of_descriptors_goes_on_or_says_so() {
    let limited = |provider, limits| {
        run(&format!("-n 16 --mca pml {provider} prlimit --nofile={limits}"), "no-descriptors")
    };
    finished(limited("shm", "64:64").exits(0), 1);
    finished(limited("tcp", "64:1024").exits(0), 1);
    limited("tcp", "64:64").exits(1).says("ulimit -n");
}

fn signals_and_forks_disturb_nothing() {
    for provider in PROVIDERS {
        finished(run(&format!("-n 3 --mca pml {provider}"), "signals-and-forks").exits(0), 3);
    }
}

/// PMIx needs IPv4, so these ranks are threads.
fn loopback_may_have_only_ipv6() {
    let text = r#"ip address del 127.0.0.1/8 dev lo
        "$TAGWEAVE" validate --threads --quick --mca pml tcp --mca pml_base_verbose 1 wildcard"#;
    confined(text, "").exits(0).says("at ::1").prints(" passed, 0 failed");
}

fn strangers_at_the_port_do_not_stop_the_job() {
    let arguments = "-n 3 --mca pml tcp --mca pml_tcp_port_min 20000 --mca pml_tcp_port_range 9";
    finished(run(arguments, "strangers").exits(0), 3);
    let too_few = "-n 3 --mca pml tcp --mca pml_tcp_port_min 20000 --mca pml_tcp_port_range 2";
    run(too_few, "traffic").exits(1).says("from 20000 to 20001");
}

fn another_user_is_kept_out_of_shared_memory() {
    finished(run("-n 2 --mca pml shm", "another-user").exits(0), 2);
}

fn plain_traffic() -> Result<()> {
    traffic::rounds(&Session::open()?.world()?, 3)?;
    finish()
}

/// Rank 0 has used up its descriptors when those that it has never met send to it.
fn no_descriptors() -> Result<()> {
    let world = Session::open()?.world()?;
    world.barrier()?;
    let hoard = || iter::from_fn(|| File::open("/dev/null").ok()).collect::<Vec<_>>();
    let _hoard = (world.rank() == Rank(0)).then(hoard);
    world.barrier()?;
    if world.rank() != Rank(0) {
        world.send_synchronous(&0u8, Rank(0), Tag(0))?;
        return world.barrier();
    }
    world.ranks().skip(1).try_for_each(|from| world.receive(&mut 0u8, from, Tag(0)).map(drop))?;
    world.barrier()?;
    finish()
}

fn signals_and_forks() -> Result<()> {
    signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::default()).unwrap();
    thread::spawn(|| {
        while kill_process(getpid(), Signal::USR1).is_ok() {
            thread::sleep(Duration::from_micros(300));
        }
    });
    let world = Session::open()?.world()?;
    for serial in 0..6 {
        traffic::round(&world, serial)?;
        // Naming a user makes it a real `fork`.
        assert!(
            Command::new("true")
                .uid(rustix::process::getuid().as_raw())
                .status()
                .unwrap()
                .success()
        );
    }
    finish()
}

/// Before any two ranks have met, each fills the job's ports with callers that lack the secret.
fn strangers() -> Result<()> {
    let session = Session::open()?;
    let call = |port: u16| {
        TcpStream::connect_timeout(&([127, 0, 0, 1], port).into(), Duration::from_millis(50)).ok()
    };
    // The other ports are refused, or take only a caller or two.
    let takes_many = |port: &u16| (0..4).map_while(|_| call(*port)).collect::<Vec<_>>().len() == 4;
    let ports: Vec<u16> = (20000..20009).filter(takes_many).collect();
    assert!(!ports.is_empty());
    let mut callers: Vec<_> =
        ports.iter().cycle().take(600).filter_map(|port| call(*port)).collect();
    for (number, caller) in callers.iter_mut().enumerate() {
        caller.write_all(&vec![number as u8; [0, 5, 24, 4000][number % 4]]).ok();
    }
    thread::spawn(move || ports.iter().cycle().take(20_000).for_each(|port| drop(call(*port))));
    let world = session.world()?;
    traffic::rounds(&world, 3)?;
    // One that gave a wrong proof has had the challenge and no more.
    let mut heard = Vec::new();
    callers[2].read_to_end(&mut heard).ok();
    assert!(heard.len() <= 32);
    world.barrier()?;
    finish()
}

fn another_user() -> Result<()> {
    let world = Session::open()?.world()?;
    traffic::round(&world, 0)?;
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let ring = maps.lines().find(|line| line.contains("memfd:tagweave")).unwrap();
    let ring = format!("/proc/{}/map_files/{}", process::id(), ring.split(' ').next().unwrap());
    let reads = |user| Command::new("head").args(["-c1", &ring]).uid(user).output().unwrap();
    assert!(reads(0).status.success() && !reads(NOBODY).status.success());

    let sockets = fs::read_to_string("/proc/net/unix").unwrap();
    let door =
        sockets.lines().find_map(|line| line.split_once('@').filter(|_| line.ends_with("-rings")));
    let door = door.unwrap().1.to_owned();
    let caller = thread::spawn(move || {
        rustix::thread::set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
        let address = |name: &str| SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
        let [caller, chime] = [SocketType::SEQPACKET, SocketType::DGRAM]
            .map(|kind| net::socket(AddressFamily::UNIX, kind, None).unwrap());
        net::connect(&caller, &address(&door)).unwrap();
        let bell = address(&door.replace("-rings", "-bell"));
        net::sendto(&chime, &[0], net::SendFlags::empty(), &bell).unwrap();
        net::recv(&caller, &mut [0; 64], RecvFlags::empty()).map(|(count, _)| count)
    });
    let mut waiting = [1u8];
    while waiting == [1] {
        waiting = [u8::from(!caller.is_finished())];
        world.all_reduce(&mut waiting, u8::max)?;
    }
    assert_eq!(caller.join().unwrap(), Ok(0), "the door hangs up without a word");
    traffic::round(&world, 1)?;
    finish()
}
