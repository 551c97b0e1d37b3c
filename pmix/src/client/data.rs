//! Publishes values and fetches those of other processes.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CStr, CString};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Sender};
use std::thread;

use parking_lot::Mutex;
use tagweave_common::{Error, PeerId, Result};
use tagweave_pmix_sys as sys;

use super::Client;
use super::events::Members;
use crate::Version;
use crate::call::wait;
use crate::value::{Info, Proc, Value, c_string};

#[derive(Default)]
pub(super) struct Gets {
    /// For each peer with a get under way, the gets that wait their turn. PMIx sends only the
    /// first of several to the server, and fails the others if its answer lacks their keys.
    waiting: Mutex<BTreeMap<PeerId, VecDeque<Get>>>,
    /// The way to the thread that runs [`Client::refresh`], which waits for the server.
    refresher: OnceLock<Sender<(PeerId, Get)>>,
}

struct Get {
    proc: Proc,
    key: CString,
    qualifier: Option<Info>,
    done: Box<dyn FnOnce(Result<Value>) + Send>,
}

impl Client {
    /// Sets a value for the next [`commit`](Self::commit). A key must never be used twice,
    /// because readers keep what they have fetched.
    pub fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        (self.0.connection.put(&c_string(key), &Value::Bytes(bytes.to_vec())))
            .map_err(|status| self.library().error(format_args!("publish `{key}`"), status))
    }

    /// Hands what was put to the launcher.
    pub fn commit(&self) -> Result<()> {
        self.0.connection.commit().map_err(|status| self.library().error("commit values", status))
    }

    /// Waits until the whole job has called this, after which all that was committed can be
    /// fetched. With `collect` it is brought to every node at once. Fails if a member has ended.
    pub fn fence(&self, collect: bool) -> Result<()> {
        let directives = [Info::new(sys::PMIX_COLLECT_DATA, Value::Flag(collect))];
        let members = Members::Job(self.job().me.job);
        wait(|done| {
            self.collective("wait for the job's other ranks", members, done, |connection, done| {
                connection.fence(&directives, done);
            });
        })
        .map(drop)
    }

    /// Whether values from other nodes can be fetched without a collecting fence. A PMIx 3 server
    /// answers a later client that they do not exist.
    pub fn fetches_on_demand(&self) -> bool {
        self.job().nodes == 1 || self.server_version().is_some_and(|Version(major, ..)| major >= 4)
    }

    /// Waits for the value that `peer` committed under `key` before a fence.
    pub fn get(&self, peer: PeerId, key: &str) -> Result<Vec<u8>> {
        wait(|done| self.get_then(peer, key, done))
    }

    /// Fetches the value that `peer` has committed under `key`, and gives it to `done`.
    pub fn get_then(
        &self,
        peer: PeerId,
        key: &str,
        done: impl FnOnce(Result<Vec<u8>>) + Send + 'static,
    ) {
        let bytes = |value| if let Value::Bytes(bytes) = value { Some(bytes) } else { None };
        self.fetch(peer, &c_string(key), None, bytes, done);
    }

    pub(super) fn fetch<T: 'static>(
        &self,
        peer: PeerId,
        key: &CStr,
        qualifier: Option<Info>,
        convert: fn(Value) -> Option<T>,
        done: impl FnOnce(Result<T>) + Send + 'static,
    ) {
        let proc = match self.0.names.proc(peer) {
            Ok(proc) => proc,
            Err(error) => return done(Err(error)),
        };
        let mistyped =
            move || Error::system(format_args!("read a value of {peer}"), "its type is wrong");
        let done = Box::new(move |answer: Result<Value>| {
            done(answer.and_then(|value| convert(value).ok_or_else(mistyped)));
        });
        let get = Get { proc, key: key.into(), qualifier, done };
        match self.0.gets.waiting.lock().entry(peer) {
            Entry::Occupied(mut waiting) => return waiting.get_mut().push_back(get),
            Entry::Vacant(idle) => idle.insert(VecDeque::new()),
        };
        self.start_get(peer, get);
    }

    fn start_get(&self, peer: PeerId, get: Get) {
        if get.qualifier.is_none() || !matches!(self.library().version(), Version(5, ..)) {
            return self.ask(peer, get);
        }
        let refresher = self.0.gets.refresher.get_or_init(|| {
            let (client, (refresher, gets)) = (self.clone(), mpsc::channel());
            thread::spawn(move || {
                gets.into_iter().for_each(|(peer, get)| client.refresh(peer, get))
            });
            refresher
        });
        refresher.send((peer, get)).expect("the thread lasts as long as the client");
    }

    /// A PMIx 5 server drops the qualifier of a value that is asked for by key, but keeps it when
    /// asked for all that a process has.
    fn refresh(&self, peer: PeerId, get: Get) {
        let directives = [Info::flag(sys::PMIX_GET_REFRESH_CACHE)];
        // If this fails, so does the get that follows.
        let _ = wait(|done| self.0.connection.get(&get.proc, None, &directives, done));
        self.ask(peer, get);
    }

    fn ask(&self, peer: PeerId, Get { proc, key, qualifier, done }: Get) {
        let client = self.clone();
        let doing = format!("fetch `{}` of {peer}", key.to_string_lossy());
        // A server that holds the whole job has all that was committed. It would wait for the
        // rest, and for ever if its owner has died.
        let at_once = self.0.hosted.then(|| Info::flag(sys::PMIX_IMMEDIATE));
        let directives: Vec<_> = qualifier.into_iter().chain(at_once).collect();
        self.0.connection.get(&proc, Some(&key), &directives, move |answer| {
            done(answer.map_err(|status| client.library().error(doing, status)));
            if let Some(next) = client.0.gets.next(peer) {
                client.start_get(peer, next);
            }
        });
    }
}

impl Gets {
    fn next(&self, peer: PeerId) -> Option<Get> {
        let mut gets = self.waiting.lock();
        let next = gets.get_mut(&peer)?.pop_front();
        if next.is_none() {
            gets.remove(&peer);
        }
        next
    }
}
