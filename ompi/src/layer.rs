//! Opens and closes the layer, and finds its peers through Open MPI's modex.

use std::ffi::CString;
use std::fmt::Display;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use tagweave_common::{Capabilities, Context, Error, Log, PeerId, Result};
use tagweave_pml::parameters::VERBOSE;
use tagweave_pml::select::Selection;
use tagweave_pml::{Inbox, News, Pml, Registry, Runtime};

use crate::bridge::{Job, Limits, bridge_fetch, bridge_is_on_this_node, bridge_publish, free};
use crate::progress::Turns;
use crate::settings::{self, c_text};

static LAYER: AtomicPtr<Layer> = AtomicPtr::new(ptr::null_mut());

/// How often this process has opened the layer. Open MPI 5 starts over for a session that
/// follows the last one's end, and all ranks of a job do so together.
static OPENINGS: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Layer {
    pub(crate) pml: Pml,
    pub(crate) inbox: Inbox,
    pub(crate) fault_tolerant: bool,
    pub(crate) turns: Turns,
    modex: Modex,
    /// Always speaks.
    log: Log,
}

#[derive(Clone)]
struct Modex {
    own_job: u32,
    /// Peers may have cached a card of an earlier opening, so each opening has a key of its own.
    own_key: CString,
}

/// Where processes of other jobs, which cannot know the count of openings, find the card.
const LATEST_KEY: &std::ffi::CStr = c"tagweave.card";

/// The layer, for the calls that Open MPI makes only while the component is selected.
#[inline(always)]
pub(crate) fn layer() -> &'static Layer {
    open_layer().expect("Open MPI called the PML before it was opened or after it was closed")
}

#[inline(always)]
pub(crate) fn open_layer() -> Option<&'static Layer> {
    // SAFETY: the pointer is null or a leaked box, and Open MPI closes the layer only when no
    // other call into it is under way.
    unsafe { LAYER.load(Ordering::Acquire).as_ref() }
}

#[unsafe(no_mangle)]
extern "C" fn tagweave_open(job: &Job, limits: &mut Limits) -> bool {
    let log = Log::new(true, job.me.index);
    match Layer::open(job, log) {
        Ok(layer) => {
            let properties = layer.pml.properties();
            *limits = Limits {
                communicators: layer.most_communicators(),
                max_tag: properties.layout.max_tag().0,
                extended_cids: properties.capabilities.contains(Capabilities::EXTENDED_CID),
                inject: layer.pml.lock().inject_limit(),
            };
            LAYER.store(Box::into_raw(Box::new(layer)), Ordering::Release);
            true
        }
        Err(why) => {
            log.say(format_args!("error: {why}"));
            false
        }
    }
}

/// Whether `peer` has made the same choice of provider.
#[unsafe(no_mangle)]
extern "C" fn tagweave_check_peer(peer: PeerId) -> bool {
    let layer = layer();
    let verdict = layer.modex.card(peer).and_then(|card| layer.pml.lock().check_card(&card));
    verdict.map_err(|why| layer.complain(format_args!("{peer} {why}"))).is_ok()
}

#[unsafe(no_mangle)]
extern "C" fn tagweave_close() {
    let layer = LAYER.swap(ptr::null_mut(), Ordering::AcqRel);
    if !layer.is_null() {
        // SAFETY: `tagweave_open` leaked this box, and nothing else can reach it now.
        unsafe { Box::from_raw(layer) }.pml.flush();
    }
}

impl Layer {
    fn open(job: &Job, log: Log) -> Result<Self> {
        let registry = Registry::default();
        let parameters = &settings::read(&registry, job)?;
        if job.me.index == 0 {
            settings::unprefixed(&registry).for_each(|why| log.say(format_args!("warning: {why}")));
        }
        let context = Context {
            me: job.me,
            job_size: job.size,
            local_size: job.local_size,
            local_rank: job.local_rank,
            // Spawn and connect can bring in another machine at any time.
            one_machine: false,
            devices: &registry.devices(parameters, job.local_rank),
            parameters,
            log: Log::new(parameters.get(&VERBOSE), job.me.index),
        };
        let opened = Selection::new(&registry, &context, Capabilities::empty())?.choose()?;
        let opening = OPENINGS.fetch_add(1, Ordering::Relaxed);
        let modex =
            Modex { own_job: job.me.job, own_key: c_text(&format!("tagweave.card.{opening}")) };
        modex.publish(&opened.card())?;
        let inbox = Inbox::new()?;
        Ok(Self {
            pml: Pml::new(opened, Box::new(modex.clone()), inbox.clone(), &context),
            inbox,
            fault_tolerant: job.fault_tolerant,
            turns: Turns::default(),
            modex,
            log,
        })
    }

    /// Prints what an MPI error class cannot say.
    pub(crate) fn complain(&self, why: impl Display) {
        self.log.say(format_args!("error: {why}"));
    }
}

impl Modex {
    fn publish(&self, card: &[u8]) -> Result<()> {
        for key in [&self.own_key, LATEST_KEY] {
            // SAFETY: the key and the card outlive the call, which copies them.
            if !unsafe { bridge_publish(key.as_ptr(), card.as_ptr(), card.len()) } {
                return Err(Error::system("publish this rank's address", "PMIx refused it"));
            }
        }
        Ok(())
    }

    fn card(&self, peer: PeerId) -> Result<Vec<u8>, String> {
        let key = if peer.job == self.own_job { &self.own_key } else { LATEST_KEY };
        let mut len = 0;
        // SAFETY: the bridge answers with null, or with `len` bytes that are ours to free.
        let card = unsafe {
            let bytes = bridge_fetch(peer, key.as_ptr(), &mut len);
            let card = (!bytes.is_null()).then(|| std::slice::from_raw_parts(bytes, len).to_vec());
            free(bytes.cast());
            card
        };
        card.ok_or_else(|| "has published no address: give all ranks `--mca pml tagweave`".into())
    }
}

impl Runtime for Modex {
    fn request_card(&mut self, peer: PeerId, inbox: &Inbox) {
        let same_node = bridge_is_on_this_node(peer);
        inbox.post(News::Card { peer, card: self.card(peer), same_node });
    }

    fn request_cid(&mut self, _group: u64, _peer: PeerId, _inbox: &Inbox) {
        unreachable!("extended CIDs are gathered from the members, never looked up");
    }
}
