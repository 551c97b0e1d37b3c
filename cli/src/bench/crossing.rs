//! Times a cache line's way between the two ranks, outside any provider.
//!
//! A virtual machine's cores are sometimes near each other and sometimes far, which changes every
//! figure severalfold. This tells which figures may be compared.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use tagweave::{Communicator, Rank, Result, op};
use tagweave_host::Machine;

use crate::job::share;

const WARM_UP: u64 = 1000;
const TRIPS: u64 = 5000;

/// Ranks that need longer share a core, or one has died, and there is nothing to measure.
const PATIENCE: Duration = Duration::from_millis(100);

/// A pair of lines apart, so that the prefetcher leaves the other rank's alone.
#[repr(align(128))]
struct Line(AtomicU64);

/// One line per rank, in memory that both have mapped.
pub(super) struct Crossing {
    lines: NonNull<[Line; 2]>,
    leads: bool,
    /// The last number of the previous measurement.
    ball: u64,
}

impl Crossing {
    /// `None` unless the two ranks of `world` can share memory.
    pub fn between(world: &Communicator) -> Result<Option<Self>> {
        let leads = world.rank() == Rank(0);
        let created = if leads { create() } else { None };
        let path = created
            .as_ref()
            .map(|file| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()));
        let offers = share(world, &(Machine::here(), path))?;
        let path = offers[0].1.as_ref().filter(|_| offers[0].0.shares_pids_with(&offers[1].0));
        let file = path.and_then(|path| File::options().read(true).write(true).open(path).ok());
        let crossing = file.and_then(|file| Self::map(&file, leads));
        let mut both_have_it = [u8::from(crossing.is_some())];
        world.all_reduce(&mut both_have_it, op::min)?;
        Ok(crossing.filter(|_| both_have_it == [1]))
    }

    fn map(file: &File, leads: bool) -> Option<Self> {
        let (len, access) = (size_of::<[Line; 2]>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) };
        Some(Self { lines: NonNull::new(start.ok()?.cast())?, leads, ball: 0 })
    }

    /// The time of one crossing. Both ranks call this together.
    pub fn nanoseconds(&mut self) -> Option<f64> {
        let (first, deadline) = (self.ball + 1, Instant::now() + PATIENCE);
        self.ball += WARM_UP + TRIPS;
        (first..first + WARM_UP).try_for_each(|ball| self.trip(ball, deadline))?;
        let start = Instant::now();
        (first + WARM_UP..=self.ball).try_for_each(|ball| self.trip(ball, deadline))?;
        Some(start.elapsed().as_secs_f64() * 1e9 / (2 * TRIPS) as f64)
    }

    fn trip(&self, ball: u64, deadline: Instant) -> Option<()> {
        // SAFETY: the mapping lasts as long as `self`, and both ranks use it only as atomics.
        let [Line(serve), Line(answer)] = unsafe { self.lines.as_ref() };
        if self.leads {
            serve.store(ball, Ordering::Release);
            wait_for(answer, ball, deadline)
        } else {
            wait_for(serve, ball, deadline).map(|()| answer.store(ball, Ordering::Release))
        }
    }
}

impl Drop for Crossing {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no reference into it is left.
        let _ = unsafe { munmap(self.lines.as_ptr().cast(), size_of::<[Line; 2]>()) };
    }
}

fn create() -> Option<File> {
    let file = File::from(memfd_create("tagweave-bench", MemfdFlags::CLOEXEC).ok()?);
    file.set_len(size_of::<[Line; 2]>() as u64).ok().map(|()| file)
}

/// Its load pairs with the other rank's store in [`Crossing::trip`].
fn wait_for(line: &AtomicU64, ball: u64, deadline: Instant) -> Option<()> {
    while !(0..1 << 16).any(|_| line.load(Ordering::Acquire) >= ball) {
        if Instant::now() > deadline {
            return None;
        }
    }
    Some(())
}
