//! Chooses the processors that each rank runs on.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

use super::BindTo;

/// The processors of each rank, taken in turn from those that the launcher may use. It is empty
/// if ranks are not bound.
pub(super) fn places(wish: Option<BindTo>, ranks: u32) -> Vec<CpuSet> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for processor in (0..CpuSet::MAX_CPU).filter(|&processor| allowed.is_set(processor)) {
        cores.entry(first_sibling(processor).unwrap_or(processor)).or_default().push(processor);
    }
    let set = |processors: Vec<usize>| {
        let mut set = CpuSet::new();
        processors.into_iter().for_each(|processor| set.set(processor));
        set
    };
    share(cores.into_values().collect(), wish, ranks as usize).into_iter().map(set).collect()
}

/// Names a core by the lowest of its hardware threads.
fn first_sibling(processor: usize) -> Option<usize> {
    let file = format!("/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list");
    fs::read_to_string(file).ok()?.split([',', '-', '\n']).next()?.parse().ok()
}

/// Gives each rank a core if there are enough, else a hardware thread if there are enough.
fn share(cores: Vec<Vec<usize>>, wish: Option<BindTo>, ranks: usize) -> Vec<Vec<usize>> {
    let threads = cores.concat();
    match wish {
        Some(BindTo::None) => Vec::new(),
        // A lone rank has nobody to keep clear of, and may want every core for its threads.
        None if ranks == 1 || ranks > threads.len() => Vec::new(),
        None if ranks > cores.len() => {
            threads.into_iter().map(|thread| vec![thread]).take(ranks).collect()
        }
        None | Some(BindTo::Core) => cores.into_iter().cycle().take(ranks).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_cores_then_threads_and_share_only_on_request() {
        let share = |wish, ranks| share(vec![vec![0, 2], vec![1, 3]], wish, ranks);
        assert_eq!(share(None, 2), [[0, 2], [1, 3]]);
        assert_eq!(share(None, 3), [[0], [2], [1]]);
        assert!(share(None, 5).is_empty());
        assert!(share(Some(BindTo::None), 2).is_empty());
        assert_eq!(share(Some(BindTo::Core), 3), [[0, 2], [1, 3], [0, 2]]);
    }
}
