//! Translates between PMIx's names for processes and [`PeerId`]s.

use std::collections::BTreeMap;
use std::ffi::CString;

use parking_lot::Mutex;
use tagweave_common::{Error, PeerId, Result};

use crate::value::Proc;

/// The namespaces that this process has heard of, by their hash.
#[derive(Default)]
pub(super) struct Names(Mutex<BTreeMap<u32, CString>>);

impl Names {
    pub fn peer(&self, proc: &Proc) -> PeerId {
        let peer = proc.peer();
        self.0.lock().entry(peer.job).or_insert_with(|| proc.namespace.clone());
        peer
    }

    pub fn proc(&self, peer: PeerId) -> Result<Proc> {
        let namespace = self.0.lock().get(&peer.job).cloned().ok_or_else(|| {
            Error::argument(format_args!("{peer} belongs to a job that the launcher has not named"))
        })?;
        Ok(Proc { namespace, rank: peer.index })
    }
}
