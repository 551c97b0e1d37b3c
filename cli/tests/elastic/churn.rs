//! Random changes and kills, many of them at once, under traffic in which every byte is checked.

use std::time::Duration;
use std::{fs, thread};

use libtest_mimic::Trial;
use rustix::process::Signal;
use tagweave_conformance::Random;

use crate::steered::{Process, Steered};
use crate::support::until;
use crate::{PROVIDERS, member, setting};

/// The size at the start, and whenever resources are counted.
const USUAL: usize = 3;
const LARGEST: usize = 6;
/// The changes before resources are first counted.
const WARM_UP: usize = 20;

pub fn tests() -> Vec<Trial> {
    let (changes, seed) = (setting("CHANGES", 2 * WARM_UP), setting("SEED", 1) as u64);
    let trial = |name, test: Box<dyn FnOnce() + Send>| {
        Trial::test(name, || {
            test();
            Ok(())
        })
    };
    let flat = PROVIDERS.map(|provider| {
        let test = move || resources_stay_flat(provider, seed, changes);
        trial(format!("churn_leaks_nothing_on_{provider}"), Box::new(test))
    });
    let total = move || {
        let mut churn = Churn::start("shm,tcp --nodes 2", seed, None);
        churn.run(changes);
        churn.job.finish(0);
    };
    flat.into_iter().chain([trial("churn_may_take_any_member".into(), Box::new(total))]).collect()
}

/// The last founder is spared, so that there is one process to watch from start to end.
fn resources_stay_flat(provider: &str, seed: u64, changes: usize) {
    let mut churn = Churn::start(provider, seed, Some(USUAL as u32 - 1));
    churn.run(WARM_UP);
    let before = churn.usage();
    churn.stillborn = 0;
    churn.run(changes - WARM_UP);
    let after = churn.usage();
    println!("\n{provider}, change {WARM_UP}: {before:?}\n{provider}, change {changes}: {after:?}");
    let stillborn = churn.stillborn;
    churn.job.finish(0);
    assert_eq!((after.files, after.launcher_files), (before.files, before.launcher_files));
    assert_eq!(after.shared_maps, before.shared_maps);
    // Buffers come and go, most of all on `ofi`. `docs/elastic.md` has what stays of each process.
    let (ended, ripple) = (changes - WARM_UP, if provider == "ofi" { 96 } else { 24 });
    assert!(after.heap_kib <= before.heap_kib + ripple + ended / 5);
    assert!(after.launcher_kib <= before.launcher_kib + 512 + 4 * ended + 64 * stillborn);
}

#[derive(Debug)]
struct Usage {
    heap_kib: usize,
    files: usize,
    shared_maps: usize,
    launcher_kib: usize,
    launcher_files: usize,
}

struct Churn {
    job: Steered,
    random: Random,
    spared: Option<u32>,
    /// The size that the set will have once all changes so far have been made.
    size: usize,
    /// The members that no change under way has picked.
    steady: Vec<Process>,
    doomed: Vec<u32>,
    /// How many newcomers were killed while they started, whose jobs PMIx may have to keep.
    stillborn: usize,
}

impl Churn {
    fn start(provider: &str, seed: u64, spared: Option<u32>) -> Self {
        let mut job = Steered::start(USUAL, &format!("--respawn 100000 --mca pml {provider}"));
        let steady = job.processes();
        Self {
            job,
            random: Random::new(seed),
            spared,
            size: USUAL,
            steady,
            doomed: Vec::new(),
            stillborn: 0,
        }
    }

    fn run(&mut self, changes: usize) {
        for _ in 0..changes {
            self.change();
            if self.steady.len() < 2 || self.random.below(3) == 0 {
                self.settle();
            }
        }
        self.settle();
    }

    fn settle(&mut self) {
        self.steady = self.job.settle_without(self.size, &self.doomed);
    }

    fn change(&mut self) {
        let kind = match self.size {
            ..=2 => self.random.below(5),
            LARGEST.. => 3 + self.random.below(5),
            _ => self.random.below(8),
        };
        match kind {
            0 => _ = self.grow(2),
            1 => {
                // It must live to ask, so no other change may pick it.
                self.steady.remove(self.random.below(self.steady.len())).signal(member::GROW);
                self.size += 1;
            }
            2 => {
                let newcomer = self.grow(1);
                thread::sleep(Duration::from_millis(self.random.below(40) as u64));
                let mut all = self.job.processes().into_iter();
                all.find(|process| process.id == newcomer).unwrap().signal(Signal::KILL);
                self.doomed.push(newcomer);
                self.stillborn += 1;
            }
            3 => self.doom(0).signal(Signal::KILL),
            4 => self.doom(0).signal(member::DIE_MOVING),
            5 => self.doom(1).signal(member::LEAVE),
            6 => self.shrink("", |_| {}),
            _ => self.shrink("--deadline 0.05", |process| process.signal(Signal::STOP)),
        }
    }

    /// Returns the id of the last newcomer.
    fn grow(&mut self, count: usize) -> u32 {
        self.size += count;
        let table = self.job.command(&format!("grow {count}")).exits(0).stdout();
        table.lines().last().unwrap().split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    fn shrink(&mut self, options: &str, before: fn(&Process)) {
        let process = self.doom(1);
        before(&process);
        self.job.command(&format!("shrink --id {} {options}", process.id)).exits(0);
    }

    /// Picks a member that is to go, and to leave the set smaller by `loss`.
    fn doom(&mut self, loss: usize) -> Process {
        let mut order = self.random.order(self.steady.len()).into_iter();
        let at = order.find(|at| Some(self.steady[*at].id) != self.spared).unwrap();
        let process = self.steady.remove(at);
        self.size -= loss;
        self.doomed.push(process.id);
        process
    }

    /// The least of several counts, taken at the usual size.
    fn usage(&mut self) -> Usage {
        while self.size != USUAL {
            if self.size < USUAL {
                _ = self.grow(1)
            } else {
                self.shrink("", |_| {})
            }
            self.settle();
        }
        // Exits are announced a little late.
        thread::sleep(Duration::from_millis(300));
        let watched = self.steady.iter().find(|process| Some(process.id) == self.spared).unwrap();
        let launcher = self.job.0.child().id() as i32;
        let counts = [(); 8].map(|()| {
            let heaps = || {
                let output = self.job.0.stdout();
                output.lines().filter_map(|line| line.strip_prefix("heap ")?.parse().ok()).collect()
            };
            let earlier: Vec<usize> = heaps();
            watched.signal(member::WEIGH);
            until("the member has weighed its heap", || heaps() != earlier);
            let maps = read(watched.pid, "maps");
            [
                heaps()[earlier.len()] >> 10,
                files(watched.pid),
                maps.lines().filter(|line| line.contains("-s ")).count(),
                anonymous_kib(launcher),
                files(launcher),
            ]
        });
        let [heap_kib, files, shared_maps, launcher_kib, launcher_files] =
            std::array::from_fn(|kind| counts.iter().map(|count| count[kind]).min().unwrap());
        Usage { heap_kib, files, shared_maps, launcher_kib, launcher_files }
    }
}

fn read(pid: i32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap()
}

fn files(pid: i32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

fn anonymous_kib(pid: i32) -> usize {
    let status = read(pid, "status");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}
