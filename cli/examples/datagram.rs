//! A provider from outside the project: a [`Link`] on Unix datagram sockets.
//!
//! This program is the whole `tagweave` command with one more provider in it:
//!
//! ```text
//! cargo run -p tagweave-cli --example datagram -- validate --mca pml datagram
//! ```

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::ExitCode;

use tagweave::Registry;
use tagweave::provider::{Arm, Context, Effort, Error, Loss, Peer, PeerId, Result};
use tagweave_engine::{Decoder, EngineComponent, Frame, Link, Route, Sink, Written};
use tempfile::TempDir;

/// The three lines that give a link `info`, `bench`, `validate` and `run`.
#[allow(unsafe_code)]
pub fn main() -> ExitCode {
    let component = EngineComponent::<Datagrams>::new("datagram", 1, "it is only an example");
    // SAFETY: the link reads a frame's body during `write` and at no other time.
    let registry = unsafe { Registry::default().with(component) };
    tagweave_cli::main(&registry)
}

/// The longest datagram. Each is its sender's name and the next bytes of that sender's frames.
const LONGEST: usize = 32 << 10;

struct Datagrams {
    me: PeerId,
    socket: UnixDatagram,
    /// Holds the socket, and keeps other users from it.
    folder: TempDir,
    peers: HashMap<PeerId, (PathBuf, Decoder)>,
    blocked: HashSet<PeerId>,
    broken: HashMap<PeerId, Loss>,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

impl Link for Datagrams {
    const SPANS_NODES: bool = false;

    fn open(context: &Context<'_>) -> Result<Self> {
        let open = || {
            let private = PermissionsExt::from_mode(0o700);
            let folder = tempfile::Builder::new().permissions(private).tempdir()?;
            let socket = UnixDatagram::bind(folder.path().join("in"))?;
            socket.set_nonblocking(true).map(|()| (folder, socket))
        };
        let (folder, socket) = open().map_err(|cause| Error::system("open a socket", cause))?;
        let (peers, blocked, broken, outgoing) = Default::default();
        let (me, incoming) = (context.me, vec![0; LONGEST]);
        Ok(Self { me, socket, folder, peers, blocked, broken, outgoing, incoming })
    }

    fn address(&self) -> Vec<u8> {
        self.folder.path().join("in").into_os_string().into_encoded_bytes()
    }

    fn add_peer(&mut self, peer: &Peer<'_>) -> Result<Option<Route>> {
        let path = OsStr::from_bytes(peer.address);
        self.peers.entry(peer.id).or_insert_with(|| (path.into(), Decoder::default()));
        Ok(Some(Route { eager_limit: 64 << 10, description: "a Unix datagram socket".into() }))
    }

    fn write(&mut self, peer: PeerId, frame: &mut Frame) -> Written {
        let Some((path, _)) = self.peers.get(&peer) else { return Written::NotMine };
        while frame.taken < frame.total_len() {
            let taken_before = frame.taken;
            self.outgoing.clear();
            self.outgoing.extend(bytemuck::bytes_of(&self.me));
            frame.append_to(&mut self.outgoing, LONGEST);
            let Err(cause) = self.socket.send_to(&self.outgoing, path) else { continue };
            self.broken.extend(loss(&cause).map(|loss| (peer, loss)));
            self.blocked.insert(peer);
            frame.taken = taken_before;
            return Written::Blocked;
        }
        self.blocked.remove(&peer);
        Written::All
    }

    fn poll(&mut self, _: Effort, sink: &mut impl Sink) -> bool {
        self.broken.drain().for_each(|(peer, loss)| sink.broken(peer, loss));
        let mut any = false;
        while let Ok((len, from)) = self.socket.recv_from(&mut self.incoming) {
            let (name, bytes) = self.incoming[..len].split_at(size_of::<PeerId>());
            let peer = bytemuck::pod_read_unaligned(name);
            // The engine may answer a peer that was never added.
            let newcomer =
                || (from.as_pathname().unwrap_or("".as_ref()).into(), Decoder::default());
            self.peers.entry(peer).or_insert_with(newcomer).1.feed(peer, bytes, sink);
            any = true;
        }
        any
    }

    /// No descriptor tells when a peer's socket has room again.
    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Arm {
        descriptors.push(self.socket.as_raw_fd());
        if self.blocked.is_empty() { Arm::Sleep } else { Arm::PollOnly }
    }

    fn drain(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        self.broken.remove(&peer);
        self.poll(Effort::Thorough, sink);
        self.peers.remove(&peer);
        self.blocked.remove(&peer);
        true
    }
}

/// What a failed send says of its peer; nothing, if there is just no room yet.
fn loss(cause: &std::io::Error) -> Option<Loss> {
    match cause.kind() {
        ErrorKind::WouldBlock | ErrorKind::Interrupted => None,
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => Some(Loss::Exited),
        _ => Some(Loss::Failed(format!("cannot be reached: {cause}"))),
    }
}
