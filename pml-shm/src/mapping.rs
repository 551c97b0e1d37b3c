//! The shared memory of one ring.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, compiler_fence, fence};

use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::io::{Errno, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use crate::copy::LONGEST_PIECE;
use crate::ring::{Content, Control, Memory, shuttles_len};

pub(crate) const SLOTS: usize = 1024;
pub(crate) const SMALLEST_DATA: usize = 64 << 10;
pub(crate) const LARGEST_DATA: usize = 64 << 20;

/// What comes before the payload bytes.
#[repr(C, align(4096))]
struct Front {
    slots: [Slot; SLOTS],
    control: Control<AtomicU32>,
}

/// One cache line.
#[repr(C, align(64))]
struct Slot {
    stamp: AtomicU32,
    content: UnsafeCell<Content>,
}

const _: () = assert!(size_of::<Slot>() == 64);

/// The memory lasts as long as any clone.
#[derive(Clone)]
pub(crate) struct Mapping {
    region: Region,
    _owner: Arc<Owner>,
}

#[derive(Clone, Copy)]
struct Region {
    front: NonNull<Front>,
    data_len: usize,
}

struct Owner(Region);

// SAFETY: it is plain memory, and the ring's protocol orders all access to it.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

const fn total_len(data_len: usize) -> usize {
    size_of::<Front>() + data_len + shuttles_len(data_len)
}

impl Mapping {
    /// New memory, all zero, and the descriptor to share it by.
    pub(crate) fn create(data_len: usize) -> Result<(Self, OwnedFd)> {
        let memory = memfd_create("tagweave", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&memory, total_len(data_len) as u64)?;
        fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&memory, data_len)?, memory))
    }

    /// Maps a peer's memory. Only sealed memory is taken: any other could shrink, and fault.
    pub(crate) fn adopt(memory: OwnedFd) -> Result<Self> {
        let sealed = fcntl_get_seals(&memory)?.contains(SealFlags::SHRINK);
        let len = fstat(&memory)?.st_size as usize;
        let mut sizes = (SMALLEST_DATA.ilog2()..=LARGEST_DATA.ilog2()).map(|power| 1 << power);
        let data_len = sizes.find(|data_len| sealed && total_len(*data_len) == len);
        Self::map(&memory, data_len.ok_or(Errno::INVAL)?)
    }

    fn map(memory: &OwnedFd, data_len: usize) -> Result<Self> {
        let len = total_len(data_len);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let base = unsafe {
            mmap(
                ptr::null_mut(),
                len,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                memory,
                0,
            )
        }?;
        // SAFETY: this only keeps the new mapping out of core dumps, which would fill it in.
        let _ = unsafe { madvise(base, len, Advice::LinuxDontDump) };
        let region = Region { front: NonNull::new(base.cast()).ok_or(Errno::NOMEM)?, data_len };
        Ok(Self { region, _owner: Arc::new(Owner(region)) })
    }

    #[inline(always)]
    fn front(&self) -> &Front {
        // SAFETY: it is mapped, any bytes are valid for it, and all of it is atomic or a cell.
        unsafe { self.region.front.as_ref() }
    }
}

impl Memory for Mapping {
    type Word = AtomicU32;
    const SLOTS: u32 = SLOTS as u32;
    const STRETCH: u32 = LONGEST_PIECE as u32;

    #[inline(always)]
    fn data_len(&self) -> u32 {
        self.region.data_len as u32
    }

    #[inline(always)]
    fn control(&self) -> &Control<AtomicU32> {
        &self.front().control
    }

    #[inline(always)]
    fn stamp(&self, slot: u32) -> &AtomicU32 {
        &self.front().slots[slot as usize % SLOTS].stamp
    }

    #[inline(always)]
    fn with_content<T>(&self, slot: u32, access: impl FnOnce(*mut Content) -> T) -> T {
        access(self.front().slots[slot as usize % SLOTS].content.get())
    }

    #[inline(always)]
    fn with_data<T>(&self, start: u32, len: u32, access: impl FnOnce(*mut u8) -> T) -> T {
        let Region { front, data_len } = self.region;
        assert!(start as usize + len as usize <= data_len + shuttles_len(data_len));
        // SAFETY: the payload bytes follow the front, and the range is among them.
        access(unsafe { front.as_ptr().add(1).cast::<u8>().add(start as usize) })
    }

    #[inline(always)]
    fn light_fence() {
        compiler_fence(Ordering::SeqCst);
    }

    fn heavy_fence() {
        fence(Ordering::SeqCst);
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows it any more.
        let _ = unsafe { munmap(self.0.front.as_ptr().cast(), total_len(self.0.data_len)) };
    }
}
