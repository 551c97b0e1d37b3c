//! Sends and receives.

#![allow(unsafe_code)]

use bytemuck::Pod;
use tagweave_common::{Error, Rank, RecvBuffer, Result, SendBuffer, SendMode, Status, Tag};
use tagweave_pml::{Attempt, Core, Incoming, OpId, Outgoing, Started};

use crate::{Communicator, Data, DataMut, Request};

/// Stands for any source, or any tag, in a receive or a probe.
#[derive(Clone, Copy, Debug)]
pub struct Any;

/// One rank or tag, or [`Any`]. Both convert to it, so it is seldom written out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Select<T>(pub(crate) Option<T>);

macro_rules! selectable {
    ($($type:ty),*) => {$(
        impl From<$type> for Select<$type> {
            fn from(one: $type) -> Self {
                Self(Some(one))
            }
        }

        impl From<Any> for Select<$type> {
            fn from(_: Any) -> Self {
                Self(None)
            }
        }
    )*};
}

selectable!(Rank, Tag);

/// What comes from [`Rank::ABSENT`].
pub(super) const NOTHING: Status = Status { source: Rank::ABSENT, tag: Tag(0), len: 0 };

impl Communicator {
    /// Sends `data`, and returns once it may be changed. A long message may wait for its receive.
    ///
    /// ```
    /// use tagweave::{Any, Rank, Tag};
    ///
    /// tagweave::local(2, |session| {
    ///     let world = session.world()?;
    ///     if world.rank() == Rank(0) {
    ///         world.send(&[1.5, 2.5], Rank(1), Tag(7))?;
    ///     } else {
    ///         let mut values = [0.0; 4];
    ///         let status = world.receive(&mut values, Any, Any)?;
    ///         assert_eq!((status.source, status.tag), (Rank(0), Tag(7)));
    ///         assert_eq!(values[..status.count::<f64>()], [1.5, 2.5]);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tagweave::Error>(())
    /// ```
    #[inline]
    pub fn send(&self, data: &(impl Data + ?Sized), to: Rank, tag: Tag) -> Result<()> {
        self.send_in_mode(data, to, self.user_tag(tag)?, SendMode::Standard)
    }

    /// Sends `data`, and returns once a receive has matched it.
    pub fn send_synchronous(&self, data: &(impl Data + ?Sized), to: Rank, tag: Tag) -> Result<()> {
        self.send_in_mode(data, to, self.user_tag(tag)?, SendMode::Synchronous)
    }

    /// Receives a message into `data`. A shorter one leaves the rest alone; a longer one is
    /// [`Error::Truncated`].
    #[inline]
    pub fn receive(
        &self,
        data: &mut (impl DataMut + ?Sized),
        from: impl Into<Select<Rank>>,
        tag: impl Into<Select<Tag>>,
    ) -> Result<Status> {
        self.receive_any_tag(data, from.into(), self.user_tags(tag.into())?)
    }

    /// Sends and receives at once, so that ranks in a ring do not wait for each other.
    pub fn send_receive(
        &self,
        outgoing: &(impl Data + ?Sized),
        to: Rank,
        send_tag: Tag,
        incoming: &mut (impl DataMut + ?Sized),
        from: impl Into<Select<Rank>>,
        receive_tag: impl Into<Select<Tag>>,
    ) -> Result<Status> {
        let (send_tag, receive_tag) =
            (self.user_tag(send_tag)?, self.user_tags(receive_tag.into())?);
        self.swap(outgoing, (to, send_tag), incoming, (from.into(), receive_tag))
    }

    /// Starts to send a vector, which [`Request::finish`] gives back.
    pub fn start_send<T: Pod + Send>(
        &self,
        data: Vec<T>,
        to: Rank,
        tag: Tag,
    ) -> Result<Request<'_, Vec<T>>> {
        self.start_owned_send(data, to, tag, SendMode::Standard)
    }

    /// As [`start_send`](Self::start_send), but it ends only once a receive has matched it.
    pub fn start_send_synchronous<T: Pod + Send>(
        &self,
        data: Vec<T>,
        to: Rank,
        tag: Tag,
    ) -> Result<Request<'_, Vec<T>>> {
        self.start_owned_send(data, to, tag, SendMode::Synchronous)
    }

    /// Starts to receive into a vector, which [`Request::finish`] gives back.
    pub fn start_receive<T: Pod + Send>(
        &self,
        mut data: Vec<T>,
        from: impl Into<Select<Rank>>,
        tag: impl Into<Select<Tag>>,
    ) -> Result<Request<'_, Vec<T>>> {
        let (from, tag) = (from.into(), self.user_tags(tag.into())?);
        // SAFETY: the request owns the vector, and leaks it or ends the operation.
        let started =
            self.post_receive(&mut self.pml().lock(), unsafe { data.lend_mut() }, from, tag, 0);
        Ok(Request::new(self, self.unboxed(started)?, Some(data)))
    }

    fn start_owned_send<T: Pod + Send>(
        &self,
        data: Vec<T>,
        to: Rank,
        tag: Tag,
        mode: SendMode,
    ) -> Result<Request<'_, Vec<T>>> {
        let tag = self.user_tag(tag)?;
        // SAFETY: the request owns the vector, and leaks it or ends the operation.
        let started =
            self.post_send(&mut self.pml().lock(), unsafe { data.lend() }, to, tag, mode, false);
        Ok(Request::new(self, self.unboxed(started)?, Some(data)))
    }

    #[inline(always)]
    pub(crate) fn send_in_mode(
        &self,
        data: &(impl Data + ?Sized),
        to: Rank,
        tag: Tag,
        mode: SendMode,
    ) -> Result<()> {
        // SAFETY: the operation ends before this call returns.
        self.complete(|core| self.post_send(core, unsafe { data.lend() }, to, tag, mode, true))
            .map(drop)
    }

    /// Takes a collective's tag too.
    #[inline(always)]
    pub(crate) fn receive_any_tag(
        &self,
        data: &mut (impl DataMut + ?Sized),
        from: Select<Rank>,
        tag: Select<Tag>,
    ) -> Result<Status> {
        // SAFETY: the operation ends before this call returns.
        let buffer = unsafe { data.lend_mut() };
        self.complete(|core| self.post_receive(core, buffer, from, tag, self.pml().patience()))
    }

    /// [`send_receive`](Self::send_receive), with a collective's tags too.
    pub(crate) fn swap(
        &self,
        outgoing: &(impl Data + ?Sized),
        (to, send_tag): (Rank, Tag),
        incoming: &mut (impl DataMut + ?Sized),
        (from, receive_tag): (Select<Rank>, Select<Tag>),
    ) -> Result<Status> {
        self.scope(|scope| {
            let mut receive = scope.receive_any_tag(incoming, from, receive_tag)?;
            scope.send_in_mode(outgoing, to, send_tag, SendMode::Standard)?.wait()?;
            receive.wait()
        })
    }

    /// Starts an operation and waits for it.
    #[inline(always)]
    pub(super) fn complete(&self, post: impl FnOnce(&mut Core) -> Attempt) -> Result<Status> {
        let started = post(&mut self.pml().lock());
        match self.unboxed(started)? {
            Started::Done(status) => Ok(status),
            Started::Pending(id) => self.await_outcome(id),
        }
    }

    #[inline(never)]
    fn await_outcome(&self, id: OpId) -> Result<Status> {
        self.unboxed(self.pml().finish(id))
    }

    #[inline(always)]
    pub(crate) fn post_send(
        &self,
        core: &mut Core,
        buffer: SendBuffer,
        to: Rank,
        tag: Tag,
        mode: SendMode,
        awaited: bool,
    ) -> Attempt {
        if to == Rank::ABSENT {
            return Ok(Started::Done(Status::default()));
        }
        core.send(Outgoing { cid: self.cid, to, tag, buffer, mode, awaited })
    }

    #[inline(always)]
    pub(crate) fn post_receive(
        &self,
        core: &mut Core,
        buffer: RecvBuffer,
        from: Select<Rank>,
        tag: Select<Tag>,
        patience: u32,
    ) -> Attempt {
        match self.incoming(from, tag) {
            Some(incoming) => core.receive(incoming, buffer, patience),
            None => Ok(Started::Done(NOTHING)),
        }
    }

    /// `None` if the source is absent.
    #[inline(always)]
    pub(super) fn incoming(
        &self,
        Select(from): Select<Rank>,
        Select(tag): Select<Tag>,
    ) -> Option<Incoming> {
        (from != Some(Rank::ABSENT)).then_some(Incoming { cid: self.cid, from, tag })
    }

    /// Keeps a program off the collectives' tags. The layer below checks the upper limit.
    #[inline(always)]
    pub(crate) fn user_tag(&self, tag: Tag) -> Result<Tag> {
        if tag.0 < 0 {
            return self.reported(Err(Error::TagOutOfRange {
                tag,
                max: self.pml().properties().layout.max_tag(),
            }));
        }
        Ok(tag)
    }

    #[inline(always)]
    pub(crate) fn user_tags(&self, Select(tag): Select<Tag>) -> Result<Select<Tag>> {
        tag.map(|tag| self.user_tag(tag)).transpose().map(Select)
    }
}
