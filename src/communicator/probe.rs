//! Looking at a message before receiving it.

#![allow(unsafe_code)]

use bytemuck::Pod;
use tagweave_common::{Error, Rank, Result, Status, Tag};
use tagweave_pml::{Claimed, Core, Incoming};

use super::messages::NOTHING;
use crate::{Communicator, DataMut, Select};

/// A message that a matched probe has taken, so that no other receive or thread can get it.
/// Dropping it discards it.
#[derive(Debug)]
pub struct Message<'a> {
    communicator: &'a Communicator,
    /// `None` for the message from [`Rank::ABSENT`].
    claimed: Option<Claimed>,
}

impl Communicator {
    /// Waits for a message, and describes it without receiving it.
    pub fn probe(
        &self,
        from: impl Into<Select<Rank>>,
        tag: impl Into<Select<Tag>>,
    ) -> Result<Status> {
        Ok(self.find(from.into(), tag.into(), Core::probe)?.unwrap_or(NOTHING))
    }

    /// As [`probe`](Self::probe), but returns `None` rather than wait.
    pub fn try_probe(
        &self,
        from: impl Into<Select<Rank>>,
        tag: impl Into<Select<Tag>>,
    ) -> Result<Option<Status>> {
        Ok(self
            .try_find(from.into(), tag.into(), Core::probe)?
            .map(|found| found.unwrap_or(NOTHING)))
    }

    /// Waits for a message, and takes it out of matching.
    pub fn matched_probe(
        &self,
        from: impl Into<Select<Rank>>,
        tag: impl Into<Select<Tag>>,
    ) -> Result<Message<'_>> {
        Ok(Message {
            communicator: self,
            claimed: self.find(from.into(), tag.into(), Core::claim)?,
        })
    }

    /// As [`matched_probe`](Self::matched_probe), but returns `None` rather than wait.
    pub fn try_matched_probe(
        &self,
        from: impl Into<Select<Rank>>,
        tag: impl Into<Select<Tag>>,
    ) -> Result<Option<Message<'_>>> {
        Ok(self
            .try_find(from.into(), tag.into(), Core::claim)?
            .map(|claimed| Message { communicator: self, claimed }))
    }

    /// Receives a message of any length.
    ///
    /// ```
    /// use tagweave::{Any, Rank, Tag};
    ///
    /// tagweave::local(2, |session| {
    ///     let world = session.world()?;
    ///     if world.rank() == Rank(0) {
    ///         return world.send("hello".as_bytes(), Rank(1), Tag(0));
    ///     }
    ///     let (bytes, _) = world.receive_vec::<u8>(Any, Any)?;
    ///     assert_eq!(bytes, b"hello");
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tagweave::Error>(())
    /// ```
    pub fn receive_vec<T: Pod>(
        &self,
        from: impl Into<Select<Rank>>,
        tag: impl Into<Select<Tag>>,
    ) -> Result<(Vec<T>, Status)> {
        self.matched_probe(from, tag)?.receive_vec()
    }

    /// Waits until `look` finds something. `None` is what an absent source sends.
    fn find<T>(&self, from: Select<Rank>, tag: Select<Tag>, look: Look<T>) -> Result<Option<T>> {
        let Some(incoming) = self.incoming(from, self.user_tags(tag)?) else { return Ok(None) };
        self.unboxed(self.pml().wait(|core| look(core, incoming).transpose())).map(Some)
    }

    fn try_find<T>(
        &self,
        from: Select<Rank>,
        tag: Select<Tag>,
        look: Look<T>,
    ) -> Result<Option<Option<T>>> {
        let Some(incoming) = self.incoming(from, self.user_tags(tag)?) else {
            return Ok(Some(None));
        };
        Ok(self.unboxed(self.poll(|core| look(core, incoming).transpose()).transpose())?.map(Some))
    }
}

type Look<T> = fn(&mut Core, Incoming) -> Result<Option<T>, Box<Error>>;

impl Message<'_> {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.claimed.as_ref().map_or(NOTHING, |claimed| claimed.status)
    }

    /// Receives it, as [`Communicator::receive`] does.
    pub fn receive(mut self, data: &mut (impl DataMut + ?Sized)) -> Result<Status> {
        let Some(claimed) = self.claimed.take() else { return Ok(NOTHING) };
        // SAFETY: the operation ends before this call returns.
        self.communicator.complete(|core| core.receive_claimed(claimed, unsafe { data.lend_mut() }))
    }

    /// Receives it into a new vector. Its length must be a whole number of values.
    pub fn receive_vec<T: Pod>(self) -> Result<(Vec<T>, Status)> {
        let status @ Status { source, len, .. } = self.status();
        let count = status.count::<T>();
        let room = if count * size_of::<T>() == len {
            let doing = format_args!("receive {len} bytes from rank {source}");
            bytemuck::try_zeroed_vec(count).map_err(|()| Error::system(doing, "out of memory"))
        } else {
            let kind = std::any::type_name::<T>();
            let why = format!("{len} bytes from rank {source} are not a whole number of {kind}");
            Err(Error::argument(why))
        };
        let mut values = self.communicator.reported(room)?;
        let status = self.receive(&mut values)?;
        Ok((values, status))
    }
}

impl Drop for Message<'_> {
    fn drop(&mut self) {
        if let Some(claimed) = self.claimed.take() {
            self.communicator.pml().lock().discard(claimed);
        }
    }
}
