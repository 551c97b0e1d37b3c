//! The socket through which its owner steers an elastic job: one request and one reply, in JSON.
//!
//! It lies in the job's private folder, and both ends ask the kernel who the other is. A PMIx tool
//! connection would not do: it comes over TCP, where the server must believe any user id.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::guard::FOLDER_PREFIX;

const SOCKET: &str = "control";
/// How long a launcher may take to answer. One that is suspended never does.
const PATIENCE: Duration = Duration::from_secs(30);
/// The same for a list, which starts no process.
const PATIENCE_FOR_A_LIST: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    List,
    Grow {
        set: Option<String>,
        count: u32,
    },
    Shrink {
        set: Option<String>,
        whom: Whom,
        deadline: Duration,
    },
    /// The caller becomes a process of the launcher's, until it closes the connection.
    Attach {
        pid: u32,
        program: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Whom {
    /// That many members, from the highest rank down.
    Last(u32),
    Process(u32),
}

/// The processes that a request was about.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    pub processes: Vec<Listing>,
    /// What an attached process adds to its environment.
    pub variables: Vec<(OsString, OsString)>,
}

/// One line of `tagweave ps`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Listing {
    /// The launcher's process id.
    pub job: u32,
    /// Its number in the job, which is never reused.
    pub id: u32,
    pub pid: u32,
    pub set: Option<String>,
    pub version: Option<u64>,
    pub rank: Option<u32>,
    pub state: State,
    pub program: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Running,
    Joining,
    Member,
    Leaving,
    Left,
    Attached,
}

/// What the socket's threads tell the launcher.
pub(super) enum Call {
    Asked(Request, Sender<Result<Reply, String>>),
    /// The attached process with this number has ended.
    HungUp(u32),
}

/// Serves the socket in `folder` until the process exits.
pub(super) fn listen(
    folder: &Path,
    post: impl Fn(Call) + Clone + Send + 'static,
) -> io::Result<()> {
    let listener = at_socket(folder, |path| UnixListener::bind(path))?;
    let accept = move || {
        for stream in listener.incoming() {
            let post = post.clone();
            let served =
                stream.and_then(|stream| thread::Builder::new().spawn(move || serve(stream, post)));
            if served.is_err() {
                // Descriptors or threads have run out, and may come back.
                thread::sleep(Duration::from_millis(100));
            }
        }
    };
    thread::Builder::new().name("control".into()).spawn(accept).map(drop)
}

fn serve(mut stream: UnixStream, post: impl Fn(Call)) -> io::Result<()> {
    require_same_user(&stream)?;
    let request = read(&stream)?;
    let attaches = matches!(request, Request::Attach { .. });
    let (sender, replies) = mpsc::channel();
    post(Call::Asked(request, sender));
    let reply = replies.recv().unwrap_or_else(|_| Err("the job has ended".into()));
    let written = write(&stream, &reply);
    if let (true, Ok(Reply { processes, .. })) = (attaches, reply) {
        let _ = stream.read_to_end(&mut Vec::new());
        processes.iter().for_each(|process| post(Call::HungUp(process.id)));
    }
    written
}

/// A running `tagweave run --elastic` of this user's.
pub(crate) struct Remote {
    /// The launcher's process id.
    pub id: u32,
    folder: PathBuf,
}

impl Remote {
    /// Every one whose folder is in the temporary folder.
    pub fn all() -> Vec<Self> {
        let is_own = |entry: &fs::DirEntry| {
            entry.file_name().to_string_lossy().starts_with(FOLDER_PREFIX)
                && entry.metadata().is_ok_and(|facts| facts.uid() == geteuid().as_raw())
        };
        let answering = |folder: PathBuf| {
            let stream = at_socket(&folder, |path| UnixStream::connect(path)).ok()?;
            Some(Self { id: require_same_user(&stream).ok()?, folder })
        };
        let entries = fs::read_dir(env::temp_dir()).into_iter().flatten().flatten();
        let mut all: Vec<_> =
            entries.filter(is_own).filter_map(|entry| answering(entry.path())).collect();
        all.sort_by_key(|job| job.id);
        all
    }

    /// Whether the launcher still listens.
    pub fn is_running(&self) -> bool {
        at_socket(&self.folder, |path| UnixStream::connect(path)).is_ok()
    }

    /// Returns the launcher's reply or its reason for refusing, and the connection.
    pub fn ask(&self, request: &Request) -> io::Result<(Result<Reply, String>, UnixStream)> {
        let stream = at_socket(&self.folder, |path| UnixStream::connect(path))?;
        require_same_user(&stream)?;
        let is_list = matches!(request, Request::List);
        stream.set_read_timeout(Some(if is_list { PATIENCE_FOR_A_LIST } else { PATIENCE }))?;
        write(&stream, request)?;
        Ok((read(&stream)?, stream))
    }
}

/// A socket's path holds about a hundred bytes, which the folder's own may exceed.
fn at_socket<T>(folder: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = fs::File::open(folder)?;
    open(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())))
}

/// Returns the process id of the other end.
fn require_same_user(stream: &UnixStream) -> io::Result<u32> {
    let other = rustix::net::sockopt::socket_peercred(stream)?;
    if other.uid != geteuid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(other.pid.as_raw_pid() as u32)
}

fn write(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

fn read<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = String::new();
    if BufReader::new(stream).read_line(&mut line)? == 0 {
        return Err(io::ErrorKind::ConnectionReset.into());
    }
    Ok(serde_json::from_str(&line)?)
}
