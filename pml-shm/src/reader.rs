//! Reads another process's memory by cross-memory attach, where the kernel allows that.

#![allow(unsafe_code)]

use std::ffi::c_void;

pub(crate) struct Reader {
    /// Zero once a read has been refused, as it is in most containers.
    pid: i32,
    /// Bytes that only the right process has, and where. Its id may pass to another when it dies.
    landmark: [u8; 16],
    landmark_address: usize,
}

impl Reader {
    pub(crate) fn new(pid: i32, landmark_address: usize, landmark: [u8; 16]) -> Self {
        Self { pid, landmark, landmark_address }
    }

    /// Returns whether it has filled `into` with the bytes at `address`.
    pub(crate) fn read(&mut self, address: usize, into: &mut [u8]) -> bool {
        let whole = self.pid != 0 && self.try_read(address, into);
        if !whole {
            self.pid = 0;
        }
        whole
    }

    fn try_read(&self, address: usize, into: &mut [u8]) -> bool {
        let span = |base: *mut c_void, iov_len| libc::iovec { iov_base: base, iov_len };
        let far = |address, len| span(std::ptr::without_provenance_mut(address), len);
        let mut seen = [0; 16];
        let local = [
            span(seen.as_mut_ptr().cast(), seen.len()),
            span(into.as_mut_ptr().cast(), into.len()),
        ];
        let remote = [far(self.landmark_address, seen.len()), far(address, into.len())];
        // SAFETY: the kernel writes only to the two local spans, and checks the remote ones.
        let count =
            unsafe { libc::process_vm_readv(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        count == (seen.len() + into.len()) as isize && seen == self.landmark
    }
}
