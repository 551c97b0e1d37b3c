//! Answers what the PMIx library asks of its host. With every rank on one machine, a collective
//! call is complete as soon as the library has gathered it.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tagweave_pmix_sys as sys;

use super::{Namespace, Report, SpawnReply};
use crate::call::SUCCESS;
use crate::elastic::{STANDING, content};
use crate::value::{Arena, Info, Proc, Value, elements, read_text, until_null};

type Listener = Box<dyn Fn(&Namespace, u32, Report) + Send + Sync>;

/// Most upcalls carry no argument of the host's.
static HOST: OnceLock<Host> = OnceLock::new();

pub(super) struct Host {
    listener: Listener,
    sets: Mutex<BTreeMap<String, Vec<Proc>>>,
    next_context: AtomicUsize,
}

/// Later releases read more upcalls than the bindings know of, and must find them null.
#[repr(C)]
struct Module {
    known: sys::pmix_server_module_t,
    later: [usize; 32],
}

impl Host {
    /// Sets the process's one host, and returns it with its table of upcalls.
    pub fn install(
        listener: Listener,
        elastic: bool,
    ) -> (&'static Self, *mut sys::pmix_server_module_t) {
        let host = Self { listener, sets: Mutex::default(), next_context: AtomicUsize::new(1) };
        let known = sys::pmix_server_module_t {
            client_connected: Some(connected),
            client_finalized: Some(finalized),
            abort: Some(abort),
            fence_nb: Some(fence),
            query: Some(query),
            group: Some(group),
            job_control: Some(job_control),
            spawn: elastic.then_some(spawn),
            notify_event: elastic.then_some(notify),
            ..Default::default()
        };
        (
            HOST.get_or_init(|| host),
            Box::into_raw(Box::new(Module { known, later: [0; 32] })).cast(),
        )
    }

    /// Adds members to the process set of that name.
    pub fn extend_set(&self, name: &str, members: impl Iterator<Item = Proc>) {
        self.sets.lock().entry(name.into()).or_default().extend(members);
    }

    pub fn replace_set(&self, name: &str, members: Vec<Proc>) {
        let mut sets = self.sets.lock();
        if members.is_empty() {
            sets.remove(name)
        } else {
            sets.insert(name.into(), members)
        };
    }

    fn get() -> &'static Self {
        HOST.get().expect("the host is installed before the server starts")
    }

    fn answer(&self, key: &CStr, qualifiers: &Value) -> Option<Info> {
        let sets = self.sets.lock();
        let value = if key == sys::PMIX_QUERY_NUM_PSETS {
            Value::Size(sets.len())
        } else if key == sys::PMIX_QUERY_PSET_NAMES {
            Value::text(sets.keys().map(String::as_str).collect::<Vec<_>>().join(","))
        } else if key == sys::PMIX_QUERY_PSET_MEMBERSHIP {
            Value::Procs(sets.get(qualifiers.find(sys::PMIX_PSET_NAME)?.as_str()?)?.clone())
        } else {
            return None;
        };
        Some(Info::new(key, value))
    }

    /// The library stores the members' data and group info only if the host hands them back.
    fn construct(&self, members: Value, directives: Value) -> Vec<Info> {
        let context = self.next_context.fetch_add(1, Ordering::Relaxed);
        let mut results = vec![
            Info::new(sys::PMIX_GROUP_CONTEXT_ID, Value::Size(context)),
            Info::new(sys::PMIX_GROUP_MEMBERSHIP, members),
        ];
        if let Value::Infos(directives) = directives {
            let gathered = [sys::PMIX_GROUP_ENDPT_DATA, sys::PMIX_GROUP_INFO];
            results.extend(directives.into_iter().filter(|info| gathered.contains(&&*info.key)));
        }
        results
    }
}

/// # Safety
/// `proc` is valid.
unsafe fn report(proc: *const sys::pmix_proc_t, report: Report) -> sys::pmix_status_t {
    // SAFETY: the caller vouches for it.
    let Proc { namespace, rank } = Proc::from(unsafe { &*proc });
    (Host::get().listener)(&Namespace(namespace), rank, report);
    sys::PMIX_OPERATION_SUCCEEDED
}

unsafe extern "C" fn connected(
    proc: *const sys::pmix_proc_t,
    _object: *mut c_void,
    _done: sys::pmix_op_cbfunc_t,
    _data: *mut c_void,
) -> sys::pmix_status_t {
    // SAFETY: PMIx names the client.
    unsafe { report(proc, Report::Connected) }
}

unsafe extern "C" fn finalized(
    proc: *const sys::pmix_proc_t,
    _object: *mut c_void,
    _done: sys::pmix_op_cbfunc_t,
    _data: *mut c_void,
) -> sys::pmix_status_t {
    // SAFETY: PMIx names the client.
    unsafe { report(proc, Report::Finalized) }
}

unsafe extern "C" fn abort(
    proc: *const sys::pmix_proc_t,
    _object: *mut c_void,
    status: c_int,
    message: *const c_char,
    _targets: *mut sys::pmix_proc_t,
    _targets_len: usize,
    _done: sys::pmix_op_cbfunc_t,
    _data: *mut c_void,
) -> sys::pmix_status_t {
    // SAFETY: PMIx names the client, and the message is a string or null.
    unsafe {
        let message = read_text(message).to_string_lossy().into();
        report(proc, Report::Aborted { status, message })
    }
}

unsafe extern "C" fn spawn(
    proc: *const sys::pmix_proc_t,
    _directives: *const sys::pmix_info_t,
    _directives_len: usize,
    apps: *const sys::pmix_app_t,
    len: usize,
    done: sys::pmix_spawn_cbfunc_t,
    data: *mut c_void,
) -> sys::pmix_status_t {
    // SAFETY: PMIx names the client, the list is valid during this call, and only the reply answers.
    unsafe {
        let [app] = elements(apps, len) else { return sys::PMIX_ERR_NOT_SUPPORTED };
        report(proc, Report::Spawns(super::spawn::read(app), SpawnReply::new(done, data)));
    }
    SUCCESS
}

/// The library has already passed the event to the clients that it is for.
unsafe extern "C" fn notify(
    code: sys::pmix_status_t,
    source: *const sys::pmix_proc_t,
    _range: sys::pmix_data_range_t,
    details: *mut sys::pmix_info_t,
    len: usize,
    _done: sys::pmix_op_cbfunc_t,
    _data: *mut c_void,
) -> sys::pmix_status_t {
    // SAFETY: the source and the details are valid during this call.
    unsafe {
        if code == STANDING
            && let Some(bytes) = content(&Value::read_infos(details, len))
            && let Ok(standing) = postcard::from_bytes(bytes)
        {
            report(source, Report::Stands(standing));
        }
    }
    sys::PMIX_OPERATION_SUCCEEDED
}

unsafe extern "C" fn fence(
    _members: *const sys::pmix_proc_t,
    _members_len: usize,
    _directives: *const sys::pmix_info_t,
    _directives_len: usize,
    _gathered: *mut c_char,
    _len: usize,
    _done: sys::pmix_modex_cbfunc_t,
    _data: *mut c_void,
) -> sys::pmix_status_t {
    sys::PMIX_OPERATION_SUCCEEDED
}

unsafe extern "C" fn query(
    _asker: *mut sys::pmix_proc_t,
    queries: *mut sys::pmix_query_t,
    len: usize,
    done: sys::pmix_info_cbfunc_t,
    data: *mut c_void,
) -> sys::pmix_status_t {
    let mut results = Vec::new();
    // SAFETY: the queries, their keys and their qualifiers are valid during this call.
    unsafe {
        for query in elements(queries, len) {
            let qualifiers = Value::read_infos(query.qualifiers, query.nqual);
            let keys = until_null(query.keys).iter();
            results
                .extend(keys.filter_map(|&key| Host::get().answer(&read_text(key), &qualifiers)));
        }
        reply(
            if results.is_empty() { sys::PMIX_ERR_NOT_FOUND } else { SUCCESS },
            &results,
            done,
            data,
        )
    }
}

unsafe extern "C" fn group(
    operation: sys::pmix_group_operation_t,
    _name: *mut c_char,
    members: *const sys::pmix_proc_t,
    size: usize,
    directives: *const sys::pmix_info_t,
    len: usize,
    done: sys::pmix_info_cbfunc_t,
    data: *mut c_void,
) -> sys::pmix_status_t {
    if operation != sys::PMIX_GROUP_CONSTRUCT {
        return sys::PMIX_OPERATION_SUCCEEDED;
    }
    // SAFETY: both lists are valid during this call.
    unsafe {
        let (members, directives) =
            (Value::read_procs(members, size), Value::read_infos(directives, len));
        reply(SUCCESS, &Host::get().construct(members, directives), done, data)
    }
}

/// With this upcall present, the library itself removes the files that clients register, as
/// Open MPI does its shared memory. It passes on only the other requests.
unsafe extern "C" fn job_control(
    _asker: *const sys::pmix_proc_t,
    _targets: *const sys::pmix_proc_t,
    _targets_len: usize,
    _directives: *const sys::pmix_info_t,
    _directives_len: usize,
    _done: sys::pmix_info_cbfunc_t,
    _data: *mut c_void,
) -> sys::pmix_status_t {
    sys::PMIX_ERR_NOT_SUPPORTED
}

/// # Safety
/// `done` and `data` come from one upcall that has not been answered.
unsafe fn reply(
    status: sys::pmix_status_t,
    results: &[Info],
    done: sys::pmix_info_cbfunc_t,
    data: *mut c_void,
) -> sys::pmix_status_t {
    unsafe extern "C" fn release(arena: *mut c_void) {
        // SAFETY: PMIx hands back the box from below, once.
        drop(unsafe { Box::from_raw(arena.cast::<Arena>()) });
    }

    let Some(done) = done else { return sys::PMIX_ERR_NOT_SUPPORTED };
    let mut arena = Box::<Arena>::default();
    let infos = arena.infos(results);
    // SAFETY: the results live until PMIx releases them.
    unsafe { done(status, infos, results.len(), data, Some(release), Box::into_raw(arena).cast()) };
    SUCCESS
}
