//! A process's two sockets: one through which rings are handed to it, and a bell that wakes it.
//!
//! Both have abstract names, which any user can see, so each end checks who the other is. In a user
//! namespace all other users can look like one's own, so a caller must also know the door's key.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use bytemuck::{Pod, Zeroable};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};
use tagweave_common::{Error, Loss, PeerId, Result};

use crate::mapping::Mapping;
use crate::reader::Reader;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The most descriptors that a hand-over needs at once.
const SPARES: usize = 2;
/// The most chimes or new callers that one look takes, so that a stranger cannot hold a rank up.
const CHIMES: usize = 64;

/// Names a door. Only the processes of the job learn the key.
#[derive(Clone, Copy, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct Name {
    public: [u8; 16],
    key: [u8; 16],
}

/// What comes with a ring.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    peer: PeerId,
    door: Name,
    /// Where the sender keeps the name of its door.
    landmark: u64,
    /// The key of the door that it comes to.
    key: [u8; 16],
}

/// A process that has handed a ring over.
pub(crate) struct Caller {
    pub(crate) peer: PeerId,
    pub(crate) door: Name,
    pub(crate) mapping: io::Result<Mapping>,
    pub(crate) reader: Reader,
}

pub(crate) struct Door {
    own: Box<Greeting>,
    listener: OwnedFd,
    bell: OwnedFd,
    /// Callers that have connected, and whose rings have not come yet.
    callers: Vec<OwnedFd>,
    /// Whether the last look left callers in the listener's queue.
    thronged: bool,
    /// Closed for the moment of a hand-over, so that it works when the program has used up its own.
    spares: Vec<OwnedFd>,
}

impl Name {
    fn address(self, part: &str) -> SocketAddrUnix {
        let name = format!("tagweave-{:032x}-{part}", u128::from_ne_bytes(self.public));
        SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short")
    }
}

impl Door {
    pub(crate) fn open(me: PeerId) -> Result<Self> {
        let name = Name { public: tagweave_host::random()?, key: tagweave_host::random()? };
        let bound = |kind, part| {
            let socket = net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)?;
            net::bind(&socket, &name.address(part)).map(|()| socket)
        };
        let sockets = bound(SocketType::SEQPACKET, "rings").and_then(|listener| {
            net::listen(&listener, i32::MAX)?;
            Ok((listener, bound(SocketType::DGRAM, "bell")?))
        });
        let (listener, bell) = sockets.map_err(|cause| {
            Error::system("open a Unix socket", tagweave_host::explain(cause.into()))
        })?;
        let mut own = Box::new(Greeting { peer: me, door: name, landmark: 0, key: name.key });
        own.landmark = (&raw const own.door.public).expose_provenance() as u64;
        let mut door =
            Self { own, listener, bell, callers: Vec::new(), thronged: false, spares: Vec::new() };
        door.with_spares(|_| ());
        Ok(door)
    }

    pub(crate) fn name(&self) -> Name {
        self.own.door
    }

    pub(crate) fn bell(&self) -> RawFd {
        self.bell.as_raw_fd()
    }

    /// Wakes another process. It fails if that one has chimes waiting, or is gone.
    #[cold]
    pub(crate) fn ring_bell(&self, other: Name) {
        let chime = |socket: &OwnedFd| {
            net::sendto(socket, &[0], SendFlags::NOSIGNAL, &other.address("bell"))
        };
        // Unheard chimes count against the socket that sent them, so a fresh one may get through.
        if chime(&self.bell) == Err(Errno::AGAIN) {
            let _ = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None)
                .and_then(|fresh| chime(&fresh));
        }
    }

    /// Silences the bell. Returns whether to look for new rings.
    pub(crate) fn has_callers(&mut self) -> bool {
        let chimes = (0..CHIMES)
            .take_while(|_| net::recv(&self.bell, &mut [0], RecvFlags::empty()).is_ok())
            .count();
        chimes > 0 || self.is_expecting()
    }

    pub(crate) fn is_expecting(&self) -> bool {
        self.thronged || !self.callers.is_empty()
    }

    /// Makes a ring and gives it to another process, which need not be listening just now.
    /// `None` means to try again later.
    pub(crate) fn hand_over(
        &mut self,
        other: Name,
        data_len: usize,
    ) -> Result<Option<Mapping>, Loss> {
        let handed = self.with_spares(|door| {
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
            net::connect(&socket, &other.address("rings"))?;
            if own_users_process(&socket).is_none() {
                return Err(Errno::ACCESS);
            }
            let (mapping, memory) = Mapping::create(data_len)?;
            let (mut space, descriptors) =
                ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [memory.as_fd()]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            net::sendmsg(
                &socket,
                &[IoSlice::new(bytemuck::bytes_of(&Greeting { key: other.key, ..*door.own }))],
                &mut control,
                SendFlags::NOSIGNAL,
            )?;
            Ok(mapping)
        });
        self.ring_bell(other);
        match handed {
            Ok(mapping) => Ok(Some(mapping)),
            Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::INTR) => Ok(None),
            Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => Err(Loss::Exited),
            Err(cause) => Err(Loss::Failed(format!(
                "cannot be given shared memory: {}",
                tagweave_host::explain(cause.into())
            ))),
        }
    }

    /// The next ring that has been handed over.
    pub(crate) fn admit(&mut self) -> Option<Caller> {
        self.with_spares(|door| {
            let mut earlier = std::mem::take(&mut door.callers);
            let (mut admitted, mut turns) = (None, 0..CHIMES);
            while admitted.is_none()
                && let Some(caller) = earlier.pop().or_else(|| {
                    turns.next().and_then(|_| net::accept_with(&door.listener, FLAGS).ok())
                })
            {
                match own_users_process(&caller).map(|pid| receive_ring(&caller, pid, door.own.key))
                {
                    Some(Err(Errno::AGAIN)) => door.callers.push(caller),
                    received => admitted = received.and_then(Result::ok),
                }
            }
            door.callers.append(&mut earlier);
            door.thronged = turns.is_empty();
            admitted
        })
    }

    fn with_spares<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.spares.clear();
        let result = work(self);
        self.spares.extend((0..SPARES).filter_map(|_| self.bell.try_clone().ok()));
        result
    }
}

/// The id of the process at the other end, if it is this user's. The id is zero for one in another
/// PID namespace, which rustix's wrapper cannot represent.
#[allow(unsafe_code)]
fn own_users_process(socket: &OwnedFd) -> Option<i32> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `peer`.
    let is_own = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        ) == 0
            && peer.uid == libc::geteuid()
    };
    is_own.then_some(peer.pid)
}

fn receive_ring(caller: &OwnedFd, pid: i32, key: [u8; 16]) -> rustix::io::Result<Caller> {
    let (mut greeting, mut space) =
        (Greeting::zeroed(), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let bytes = &mut [IoSliceMut::new(bytemuck::bytes_of_mut(&mut greeting))];
    if net::recvmsg(caller, bytes, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes
        != size_of::<Greeting>()
        || u128::from_ne_bytes(greeting.key) != u128::from_ne_bytes(key)
        || !greeting.peer.is_plausible()
    {
        return Err(Errno::BADMSG);
    }
    let memory = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    // The kernel drops a descriptor that it has no number for.
    let mapping = memory.ok_or(Errno::MFILE).and_then(Mapping::adopt);
    let Greeting { peer, door, landmark, .. } = greeting;
    let mapping = mapping.map_err(|cause| tagweave_host::explain(cause.into()));
    Ok(Caller { peer, door, mapping, reader: Reader::new(pid, landmark as usize, door.public) })
}
