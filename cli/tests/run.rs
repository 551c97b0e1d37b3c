//! `tagweave run`, as its users see it. This program is also the one that its ranks run.

mod ranks;
#[macro_use]
mod support;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::{ExitCode, Stdio, Termination};
use std::{env, fs};

use libtest_mimic::Arguments;
use rustix::process::Signal;
use support::{Job, TAGWEAVE, tagweave, until};

fn main() -> ExitCode {
    if let [_, first, role] = &env::args().collect::<Vec<_>>()[..]
        && first == ranks::RANK
    {
        return ranks::main(role).report();
    }
    let tests = tests![
        ranks_learn_their_nodes_and_process_sets,
        group_info_gives_each_members_cid_in_each_group,
        parameters_reach_the_ranks_as_text,
        bad_input_is_refused_by_name,
        ranks_are_bound_to_different_processors_when_they_fit,
        only_rank_zero_reads_the_input,
        a_terminal_feeds_rank_zero_and_shows_its_prompt,
        lines_stay_whole_however_long,
        an_unfinished_line_is_kept_and_never_joined_to_another,
        a_slow_reader_loses_nothing,
        a_stalled_reader_does_not_keep_the_job_alive,
        a_closed_or_full_output_ends_the_job,
        the_first_failure_is_named_and_gives_the_status,
        a_rank_that_ignores_sigterm_is_killed,
        signals_reach_every_rank,
        an_ignored_hangup_stays_ignored,
        nothing_outlives_a_killed_launcher,
        a_rank_that_leaves_early_ends_the_job,
        survivors_hear_of_a_loss_and_do_not_wait_for_it,
        the_job_is_closed_to_other_users,
        a_stray_connection_does_not_stall_the_job,
        ranks_get_the_users_files_and_none_of_the_launchers,
        a_session_that_panics_is_named_before_the_peers_that_miss_it,
        short_sessions_end_cleanly,
        tasks_without_pmix_refuse_to_run_alone,
        an_allocation_of_several_nodes_gets_the_srun_line,
    ];
    libtest_mimic::run(&Arguments::from_args(), tests).exit_code()
}

/// `tagweave run` with ranks that run a shell script.
fn script(options: &str, text: &str) -> Job {
    tagweave(&format!("run {options} sh -c")).args([text])
}

/// `tagweave run`, where `@ROLE` stands for this program as a rank.
fn roles(arguments: &str) -> Job {
    arguments.split_whitespace().fold(tagweave("run"), |job, word| match word.strip_prefix('@') {
        Some(role) => job.args([env::current_exe().unwrap()]).args([ranks::RANK, role]),
        None => job.args([word]),
    })
}

/// Starts the job and waits for that many lines of output.
fn ready(job: Job, lines: usize) -> Job {
    let job = job.start();
    until("the ranks are ready", || job.stdout().lines().count() >= lines);
    job
}

fn has_ended(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok().is_none_or(|stat| stat.contains(") Z "))
}

fn ranks_learn_their_nodes_and_process_sets() {
    let job = roles("--nodes 2 -n 1 @describe : -n 2 --pset ocean @describe").exits(0);
    let rest = "2 nodes [0, 0, 1], app://0=[0] ocean=[1, 2]";
    let expected = ["0: 0 of 2", "1: 1 of 2", "2: 0 of 1"].map(|place| format!("{place}, {rest}"));
    assert_eq!(job.sorted_lines(), expected);
}

fn group_info_gives_each_members_cid_in_each_group() {
    for options in ["-n 1", "-n 3", "-n 4 --nodes 2"] {
        assert_eq!(roles(&format!("{options} @groups")).exits(0).stderr(), "");
    }
}

fn parameters_reach_the_ranks_as_text() {
    let show = r#"cd /; echo "$TAGWEAVE_MCA_odls_base_sigkill_timeout" "$@"; cat "$TAGWEAVE_TUNE""#;
    let job = script("-n 1 --mca odls_base_sigkill_timeout 5ms --tune my.conf", show)
        .args(["name", "-n", "$(id) *", "--mca"])
        .file("my.conf", "# mine\n");
    assert_eq!(job.exits(0).stdout(), "5ms -n $(id) * --mca\n# mine\n");
}

fn bad_input_is_refused_by_name() {
    for (arguments, status, message) in [
        ("-n 0 true", 2, "0 is not in 1..=65535"),
        ("-n 2", 2, "<PROGRAM>"),
        ("-n 1 true :", 2, "-n <N>"),
        ("-n 1 : -n 1 true", 1, "a program must come before `:`"),
        ("-n 1 --tag-ouput true", 2, "--tag-output"),
        ("-n 1 --pset mpi://WORLD true", 2, "belong to MPI"),
        ("-n 2 --nodes 3 true", 1, "it takes from 1 to 2"),
        ("-n 1 --mca odls_base_sigkil_timeout 1 true", 1, "nearest is `odls_base_sigkill_timeout`"),
        ("-n 1 --mca odls_base_sigkill_timeout soon true", 1, "cannot be `soon`"),
        ("-n 1 --mca pmix_library /nowhere/libpmix.so true", 1, "apt install libpmix2"),
        ("-n 1 --mca pml uxc true", 1, "unknown provider `uxc`"),
        ("-n 1 --mca pml=tcp true", 2, "write `--mca pml tcp`"),
        ("-n 1 stdout", 127, "the one in this folder is ./stdout"),
        ("-n 1 --tune missing.conf true", 1, "missing.conf"),
        ("-n 1 sleep 600 : -n 1 no-such-program", 127, "rank 1 could not start `no-such-program`"),
        ("-n 1 ./stdout", 126, "Permission denied"),
    ] {
        tagweave(&format!("run {arguments}")).exits(status).says(message);
    }
    let crowded = Job::new("sh").args(["-c", "ulimit -n 64; exec \"$0\" run -n 64 true", TAGWEAVE]);
    crowded.exits(1).says("`ulimit -Hn` allows 64");
}

fn ranks_are_bound_to_different_processors_when_they_fit() {
    let processors = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let places = |options: String| {
        let mut places =
            script(&options, "grep Cpus_allowed: /proc/self/status").exits(0).sorted_lines();
        places.dedup();
        places.len()
    };
    assert_eq!(places(format!("-n {processors}")), processors);
    assert_eq!(places(format!("-n {processors} --bind-to none")), 1);
    assert_eq!(places(format!("-n {}", processors + 1)), 1);
}

fn only_rank_zero_reads_the_input() {
    let job = tagweave("run -n 3 --tag-output cat").file("input", "a\nb\n");
    let input = fs::File::open(job.path("input")).unwrap();
    assert_eq!(job.with(|command| command.stdin(input)).exits(0).stdout(), "[0] a\n[0] b\n");
}

fn a_terminal_feeds_rank_zero_and_shows_its_prompt() {
    // `script` gives the launcher a terminal, and types there what it reads itself.
    let line = r#""$TAGWEAVE" run -n 1 sh -c 'printf "n? "; read n; echo "got $n"'"#;
    let mut job = Job::new("script")
        .args(["-qec", line, "/dev/null"])
        .env("TAGWEAVE", TAGWEAVE)
        .env("SHELL", "/bin/sh")
        .with(|command| command.stdin(Stdio::piped()))
        .start();
    until("the prompt shows", || job.stdout() == "n? ");
    job.child().stdin.as_mut().unwrap().write_all(b"7\n").unwrap();
    assert!(job.exits(0).stdout().contains("got 7"));
}

fn lines_stay_whole_however_long() {
    let write = r#"for len in 10 70000 3000000; do
        head -c $len /dev/zero | tr '\0' $PMIX_RANK; echo
        head -c $len /dev/zero | tr '\0' $PMIX_RANK >&2; echo >&2
    done"#;
    let both = "\"$0\" run -n 3 --tag-output sh -c \"$1\" 2>&1 | cat";
    let job = Job::new("sh").args(["-c", both, TAGWEAVE, write]).exits(0);
    let line = |rank: usize, len| format!("[{rank}] {}", rank.to_string().repeat(len));
    let lengths = [10, 10, 70_000, 70_000, 3_000_000, 3_000_000];
    let expected: Vec<_> = (0..3).flat_map(|rank| lengths.map(|len| line(rank, len))).collect();
    assert!(job.sorted_lines() == expected);
}

fn an_unfinished_line_is_kept_and_never_joined_to_another() {
    assert_eq!(script("-n 1", "printf 'a\\0\\nb'").exits(0).stdout(), "a\0\nb");
    assert_eq!(script("-n 3", "printf end").exits(0).stdout(), "end\nend\nend");
    let failure = script("-n 1", "printf why >&2; exit 3").exits(3);
    assert_eq!(failure.stderr(), "why\ntagweave run: rank 0 exited with status 3\n");
}

fn a_slow_reader_loses_nothing() {
    // Each rank's output fits its pipe, so all have exited before the first byte is read.
    let mut job = script("-n 4 --mca odls_base_sigkill_timeout 0", "seq 10000; echo $$ >&2")
        .with(|command| command.stdout(Stdio::piped()))
        .start();
    until("the ranks end", || job.stderr().lines().filter(|pid| has_ended(pid)).count() == 4);
    let mut text = String::new();
    job.child().stdout.take().unwrap().read_to_string(&mut text).unwrap();
    job.exits(0);
    assert_eq!(text.lines().map(|line| line.parse::<u64>().unwrap()).sum::<u64>(), 4 * 50_005_000);
}

fn a_stalled_reader_does_not_keep_the_job_alive() {
    let mut job = script("-n 2", "echo $$ >&2; exec yes")
        .with(|command| command.stdout(Stdio::piped()))
        .start();
    until("the ranks start", || job.stderr().lines().count() == 2);
    job.signal(Signal::TERM);
    assert!(job.exits(143).stderr().lines().all(has_ended));
}

fn a_closed_or_full_output_ends_the_job() {
    let mut job = tagweave("run -n 2 yes").with(|command| command.stdout(Stdio::piped()));
    assert_eq!(
        BufReader::new(job.child().stdout.take().unwrap()).lines().next().unwrap().unwrap(),
        "y"
    );
    assert_eq!(job.exits(141).stderr(), "");

    let full = fs::File::create("/dev/full").unwrap();
    tagweave("run -n 1 echo").with(|command| command.stdout(full)).exits(1).says("No space left");
}

fn the_first_failure_is_named_and_gives_the_status() {
    for (end, status, how) in
        [("exit 7", 7, "exited with status 7"), ("kill -KILL $$", 137, "was killed by SIGKILL")]
    {
        let job = script("-n 2 sleep 600 : -n 1", end).exits(status);
        assert_eq!(job.stderr(), format!("tagweave run: rank 2 {how}\n"));
    }
    roles("--keep-going -n 1 @wait : -n 1 @abort")
        .exits(1)
        .says("rank 1 aborted the job with status 256: the input is wrong");
}

fn a_rank_that_ignores_sigterm_is_killed() {
    let stubborn = "trap '' TERM; sleep 600 & echo $!; wait";
    let mut job = ready(script("-n 2 --mca odls_base_sigkill_timeout 50ms", stubborn), 2);
    job.signal(Signal::TERM);
    let job = job.exits(143);
    until("the ranks' children end", || job.stdout().lines().all(has_ended));
}

fn signals_reach_every_rank() {
    let listen = "trap 'echo USR1' USR1; trap 'echo TERM; exit' TERM; echo ready; while :; do sleep 0.02; done";
    let mut job = ready(script("-n 2 --mca odls_base_sigkill_timeout 100", listen), 2);
    job.signal(Signal::USR1);
    let mut job = ready(job, 4);
    job.signal(Signal::TERM);
    assert_eq!(job.exits(143).sorted_lines(), ["TERM", "TERM", "USR1", "USR1", "ready", "ready"]);
}

fn an_ignored_hangup_stays_ignored() {
    let mut job = ready(
        Job::new("nohup").args([TAGWEAVE, "run", "-n", "1", "sh", "-c", "echo; sleep 600"]),
        1,
    );
    job.signal(Signal::HUP);
    job.signal(Signal::TERM);
    job.exits(143);
}

fn nothing_outlives_a_killed_launcher() {
    let mut job = ready(script("-n 3", "trap '' TERM HUP; sleep 600 & echo $$ $!; wait"), 3);
    job.signal(Signal::KILL);
    job.wait();
    until("the ranks and their children end", || job.stdout().split_whitespace().all(has_ended));
    until("the job's folder is gone", || job.leftovers().is_empty());
}

fn a_rank_that_leaves_early_ends_the_job() {
    roles("-n 1 @describe : -n 1 @vanish").exits(1).says("rank 1 exited without closing");
    roles("-n 1 @describe : -n 1 true").exits(1).says("rank 1 exited without joining");
    tagweave("run -n 1 true : -n 1 sleep 0.1").exits(0);
}

fn survivors_hear_of_a_loss_and_do_not_wait_for_it() {
    for (leaver, status, how) in [
        ("false", 1, "exited with status 1"),
        ("true", 1, "exited without joining the job, which other ranks did"),
        ("@vanish", 1, "exited without closing its session or finalizing"),
        ("@finish", 0, "has exited"),
    ] {
        let job = roles(&format!("--keep-going -n 1 {leaver} : -n 1 @survive")).exits(status);
        assert_eq!(
            job.stdout(),
            format!("construct: rank 0 {how}\nfence: rank 0 {how}\nevent: process 0\n")
        );
    }
}

fn the_job_is_closed_to_other_users() {
    let jobs = [(); 2].map(|()| ready(roles("-n 1 @wait"), 1));
    let [name, other] = jobs.each_ref().map(|job| job.stdout().trim().to_owned());
    assert_ne!(name, other);
    let secret = name.strip_prefix("tagweave-").unwrap();
    assert_eq!(secret.len(), 32);
    let [folder] = &jobs[0].leftovers()[..] else { panic!("a job has one folder") };
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o077, 0);
    assert!(!folder.to_string_lossy().contains(secret));

    // A process that has all but the job's name cannot join it.
    let guess = format!("PMIX_NAMESPACE=tagweave-{:032x}", 0);
    roles(&format!("-n 1 env {guess} @finish"))
        .exits(1)
        .says("cannot reach the launcher's PMIx server");
}

fn a_stray_connection_does_not_stall_the_job() {
    let rank = r#"echo "${PMIX_SERVER_URI4##*/}"; read -r go; exec "$0" "$1" describe"#;
    let job = script("-n 1", rank).args([env::current_exe().unwrap()]).args([ranks::RANK]);
    let mut job = ready(job.with(|command| command.stdin(Stdio::piped())), 1);
    let [_silent, mut halting] = [(); 2].map(|()| TcpStream::connect(job.stdout().trim()).unwrap());
    halting.write_all(b"hi").unwrap();
    drop(job.child().stdin.take());
    job.exits(0);
}

fn ranks_get_the_users_files_and_none_of_the_launchers() {
    // The last rank starts while the first ones are connected.
    let line = r#""$0" run -n 24 "$1" "$2" finish : -n 1 sh -c 'ls -l /proc/$$/fd/; exec "$@"' - "$1" "$2" finish 7<mine"#;
    let job = Job::new("sh")
        .args(["-c", line, TAGWEAVE])
        .args([env::current_exe().unwrap()])
        .args([ranks::RANK]);
    let files = job.file("mine", "").exits(0).stdout();
    assert!(files.contains("/mine") && !files.contains("socket:"), "{files}");
}

fn a_session_that_panics_is_named_before_the_peers_that_miss_it() {
    for _ in 0..5 {
        roles("-n 3 @session-panic").exits(101).says("tagweave run: rank 2 exited with status 101");
    }
}

fn short_sessions_end_cleanly() {
    for options in ["-n 2 @session-open", "-n 10 --nodes 2 @session-open"].repeat(5) {
        assert_eq!(roles(options).exits(0).stderr(), "");
    }
}

fn tasks_without_pmix_refuse_to_run_alone() {
    let task = |name, value| {
        Job::new(env::current_exe().unwrap()).args([ranks::RANK, "session-open"]).env(name, value)
    };
    task("SLURM_STEP_NUM_TASKS", "1").exits(0);
    task("SLURM_STEP_NUM_TASKS", "4").exits(1).says("start the job with: srun --mpi=pmix -n 4 ");
    task("PMI_SIZE", "2").exits(1).says("start the job with: tagweave run -n 2 ");
    task("PMIX_RANK", "0").exits(1).says("offers no PMIx");
    task("PMIX_NAMESPACE", "job")
        .env("TAGWEAVE_MCA_pmix_library", "/nowhere")
        .exits(1)
        .says("apt install libpmix2");
}

fn an_allocation_of_several_nodes_gets_the_srun_line() {
    let job = tagweave("run -n 2 true").args(["two words"]).env("SLURM_JOB_NUM_NODES", "4");
    job.exits(0).says("srun --mpi=pmix -n 2 true 'two words'");
}
