//! A lock that is free for the thread that made it, until another thread uses it.
//!
//! An atomic read-modify-write waits for every earlier store, and after a send those include a
//! store to a cache line that the receiver holds. So the first thread enters with plain stores.
//! A second thread ends that privilege for good: `membarrier` runs the fence that the first
//! thread left out, and from then on everyone takes the mutex.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, compiler_fence};

use parking_lot::RawMutex;
use parking_lot::lock_api::RawMutex as _;
use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

const NOBODY: usize = 0;

pub(crate) struct BiasedLock<T> {
    favourite: AtomicUsize,
    favourite_inside: AtomicBool,
    first_thread: usize,
    shared: AtomicBool,
    mutex: RawMutex,
    /// Whether every holder from now on holds the mutex. Only a holder of the lock touches it.
    by_mutex: UnsafeCell<bool>,
    value: UnsafeCell<T>,
}

// SAFETY: `lock` gives the value to one thread at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// Sole access to what a lock protects.
pub struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// The pointer keeps it on its thread.
    value: PhantomData<(&'a mut T, *const ())>,
}

impl<T> BiasedLock<T> {
    pub(crate) fn new(value: T) -> Self {
        let revocable = membarrier_query().contains_command(MembarrierCommand::PrivateExpedited);
        Self {
            favourite: AtomicUsize::new(if revocable { this_thread() } else { NOBODY }),
            favourite_inside: AtomicBool::new(false),
            first_thread: this_thread(),
            shared: AtomicBool::new(false),
            mutex: RawMutex::INIT,
            by_mutex: UnsafeCell::new(false),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        let me = this_thread();
        if self.favourite.load(Ordering::Relaxed) == me {
            assert!(
                !self.favourite_inside.load(Ordering::Relaxed),
                "tagweave was entered from inside itself"
            );
            self.favourite_inside.store(true, Ordering::Relaxed);
            // Pairs with the `membarrier` in `lock_shared`: it sees our store, or we see its.
            compiler_fence(Ordering::SeqCst);
            if self.favourite.load(Ordering::Relaxed) == me {
                return Guard { lock: self, value: PhantomData };
            }
            self.favourite_inside.store(false, Ordering::Release);
        }
        self.lock_shared();
        Guard { lock: self, value: PhantomData }
    }

    /// Whether more than one thread has used the lock.
    pub(crate) fn is_shared(&self) -> bool {
        self.shared.load(Ordering::Relaxed)
    }

    #[cold]
    fn unlock_shared(&self) {
        // SAFETY: the guard that is being dropped holds it.
        unsafe { self.mutex.unlock() }
    }

    #[cold]
    fn lock_shared(&self) {
        self.mutex.lock();
        if this_thread() != self.first_thread {
            self.shared.store(true, Ordering::Relaxed);
        }
        if self.favourite.load(Ordering::Relaxed) != NOBODY {
            self.favourite.store(NOBODY, Ordering::SeqCst);
            let fenced = membarrier(MembarrierCommand::RegisterPrivateExpedited)
                .and_then(|()| membarrier(MembarrierCommand::PrivateExpedited));
            if let Err(cause) = fenced {
                // Unwinding would let the next thread in while the first may be inside.
                eprintln!("tagweave: the kernel offered membarrier and then refused it: {cause}");
                std::process::abort();
            }
            // Pairs with the release in `Guard::drop`.
            while self.favourite_inside.load(Ordering::Acquire) {
                std::thread::yield_now();
            }
        }
        // SAFETY: this thread holds the lock now.
        unsafe { *self.by_mutex.get() = true };
    }
}

/// A number that no other living thread has. A thread-local value would do, but in a shared
/// library its address costs a call.
#[inline(always)]
fn this_thread() -> usize {
    let thread;
    // SAFETY: each of these only reads the thread pointer, where the platform's ABI puts it.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => std::arch::asm!(
                "mov {}, fs:0", out(reg) thread, options(pure, nomem, nostack, preserves_flags)
            ),
            target_arch = "aarch64" => std::arch::asm!(
                "mrs {}, tpidr_el0", out(reg) thread, options(pure, nomem, nostack, preserves_flags)
            ),
            _ => {
                unsafe extern "C" {
                    fn pthread_self() -> usize;
                }
                thread = pthread_self()
            }
        }
    }
    thread
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: only one guard exists at a time.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: only one guard exists at a time.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this guard holds the lock.
        if unsafe { *self.lock.by_mutex.get() } {
            self.lock.unlock_shared();
        } else {
            self.lock.favourite_inside.store(false, Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_while_the_privilege_is_revoked() {
        for _ in 0..50 {
            let lock = BiasedLock::new(0u64);
            let count = || (0..20_000).for_each(|_| *std::hint::black_box(&mut *lock.lock()) += 1);
            std::thread::scope(|scope| {
                scope.spawn(count);
                count();
            });
            assert!(lock.is_shared());
            assert_eq!(*lock.lock(), 40_000);
        }
    }
}
