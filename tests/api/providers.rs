//! Providers that lack something or get something wrong, made by wrapping a built-in one.

use std::os::fd::RawFd;

use tagweave::provider::*;
use tagweave::{Builder, Registry, Session};
use tagweave_conformance::{Plan, Scale, Verdict};

use crate::{alone, assert_carries, job};

#[test]
fn without_extended_cids_all_members_hold_one_cid() {
    let rank = |session: Session| {
        let rank = session.group("mpi://WORLD")?.rank().unwrap();
        let _own = (0..rank.0 * 2).map(|_| alone(&session)).collect::<Result<Vec<_>>>()?;
        let world = session.world()?;
        let created = [world.dup()?, world.split(Some(0), -(rank.0 as i32))?.unwrap(), world];
        created.iter().try_for_each(|communicator| assert_carries(communicator, 0))?;
        Ok(created.each_ref().map(|communicator| communicator.local_cid().0))
    };
    assert_eq!(job(only(Quirk::GlobalCids), 3, rank).unwrap(), [[5, 6, 4]; 3]);
}

#[test]
fn without_extended_cids_communicators_pass_the_suite() {
    let verdicts = suite(Quirk::GlobalCids, &["cids::", "communicators::", "threads_create"]);
    assert!(verdicts.iter().all(|verdict| !matches!(verdict, Verdict::Failed(_))), "{verdicts:?}");
    assert!(verdicts.contains(&Verdict::Skipped("needs a provider with EXTENDED_CID".into())));
}

#[test]
fn without_extended_cids_a_provider_is_passed_over_where_they_are_needed() {
    let provider = |settings: Builder| job(settings, 2, |session| Ok(session.provider()));
    let needing = |settings: Builder| settings.set("cid_exchange", "pmix");
    assert_eq!(provider(among_others(Quirk::GlobalCids)).unwrap(), ["quirky"; 2]);
    assert_ne!(provider(needing(among_others(Quirk::GlobalCids))).unwrap(), ["quirky"; 2]);
    let error = provider(needing(only(Quirk::GlobalCids))).unwrap_err().to_string();
    assert!(error.contains("quirky: this job needs EXTENDED_CID, which it lacks"), "{error}");
}

#[test]
fn the_suite_catches_a_faulty_provider_and_goes_on() {
    for (quirk, check) in [
        (Quirk::NeverSynchronous, "synchronous_send_waits_for_its_receive"),
        (Quirk::IgnoresTags, "receive_selects_by_tag"),
    ] {
        let verdicts = suite(quirk, &[check, "non_blocking_barriers_overlap"]);
        assert!(matches!(verdicts[..], [Verdict::Failed(_), Verdict::Passed]), "{verdicts:?}");
    }
}

fn suite(quirk: Quirk, filters: &[&str]) -> Vec<Verdict> {
    let filters = filters.iter().map(|filter| filter.to_string()).collect();
    let plan = Plan { filters, scale: Scale::Quick, deadline: None };
    let outcomes = job(only(quirk), 3, move |session| plan.run(session, |_| Ok(()))).unwrap();
    outcomes[0].iter().map(|outcome| outcome.verdict.clone()).collect()
}

fn only(quirk: Quirk) -> Builder {
    among_others(quirk).set("pml", "quirky")
}

#[allow(unsafe_code)]
fn among_others(quirk: Quirk) -> Builder {
    // SAFETY: buffers go straight to a built-in provider.
    Session::builder().registry(unsafe { Registry::default().with(quirk) })
}

#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    GlobalCids,
    NeverSynchronous,
    IgnoresTags,
}

impl Component for Quirk {
    fn name(&self) -> &'static str {
        "quirky"
    }

    fn query(&self, _: &Context<'_>) -> Result<Offer> {
        Ok(Offer { priority: u8::MAX, reason: "it is under test".into() })
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Provider>> {
        let registry = Registry::default();
        let shm = registry.components().find(|component| component.name() == "shm").unwrap();
        Ok(Box::new(Quirky { quirk: *self, inner: shm.open(context)? }))
    }
}

struct Quirky {
    quirk: Quirk,
    inner: Box<dyn Provider>,
}

macro_rules! unchanged {
    ($($method:ident($($name:ident: $type:ty),*) -> $answer:ty;)*) => {$(
        fn $method(&mut self, $($name: $type),*) -> $answer {
            self.inner.$method($($name),*)
        }
    )*};
}

impl Provider for Quirky {
    fn properties(&self) -> Properties {
        let mut properties = self.inner.properties();
        properties.capabilities.set(Capabilities::EXTENDED_CID, self.quirk != Quirk::GlobalCids);
        properties
    }

    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn send(&mut self, send: &SendOp) -> Result<Sent, Fault> {
        let mode =
            if self.quirk == Quirk::NeverSynchronous { SendMode::Standard } else { send.mode };
        self.inner.send(&SendOp { mode, ..*send })
    }

    fn receive(&mut self, receive: &RecvOp) -> Result<Received, Fault> {
        let mut receive = *receive;
        if self.quirk == Quirk::IgnoresTags && receive.pattern.tag == TagFilter::Exactly(Tag(7)) {
            receive.pattern.tag = TagFilter::AnyUser;
        }
        self.inner.receive(&receive)
    }

    unchanged! {
        add_peer(peer: &Peer<'_>) -> Result<String>;
        lose_peer(peer: PeerId) -> ();
        probe(pattern: &Pattern, peer: Option<PeerId>) -> Result<Option<Status>, Fault>;
        claim(pattern: &Pattern, peer: Option<PeerId>) -> Result<Option<Found>, Fault>;
        receive_claimed(message: Handle, buffer: RecvBuffer, token: Token) -> Result<Received, Fault>;
        cancel(receive: Handle, token: Token) -> ();
        progress(effort: Effort, events: &mut Events) -> bool;
        arm(descriptors: &mut Vec<RawFd>) -> Arm;
        flush() -> Vec<PeerId>;
    }
}
